//! A model's memory plan: with its drafter, in the form that is quickest, or without.

use super::Settings;
use crate::error::Result;
use crate::install::{DraftModel, Model};
use crate::runner::footprint;
use crate::weights::{Machine, Owner, Plan, SpineForm};

impl Model {
    pub(crate) fn plan(&self, machine: &Machine, settings: &Settings) -> Result<Plan> {
        let plain =
            Plan::new(&self.catalog, &footprint(&self.config, None, settings.page), machine, &settings.budget())?;
        let Some(drafter) = self.drafter.as_ref().filter(|_| settings.drafts) else { return Ok(plain) };
        let seconds = |plan: &Plan| {
            let replies = if settings.workload.offline.is_some() { plan.workspace.sequences } else { 1 };
            plan.cost.seconds_a_token(replies, plan.footprint.block.min(plan.workspace.draft_tokens / replies))
        };
        // A drafter must not cost a request its room.
        let has_room =
            |plan: &Plan| plan.workspace.draft_tokens > 0 && plan.workspace.context >= plain.workspace.context * 3 / 4;
        let plan = self
            .plan_with(drafter, machine, settings)
            .ok()
            .filter(has_room)
            .filter(|plan| drafter.is_named || seconds(plan) < seconds(&plain));
        Ok(plan.unwrap_or(plain))
    }

    /// A drafter cannot change the output, so where memory is short it is held as int8.
    fn plan_with(&self, drafter: &DraftModel, machine: &Machine, settings: &Settings) -> Result<Plan> {
        let footprint = footprint(&self.config, Some(&drafter.trained.network.config), settings.page);
        let plan = |form| Plan::new(&drafter.after(&self.catalog, form), &footprint, machine, &settings.budget());
        let published = plan(SpineForm::Bf16)?;
        if published.holds_all(&self.catalog) {
            return Ok(published);
        }
        // It is converted as it is read, so streaming it would gain nothing.
        Ok(plan(SpineForm::Int8).ok().filter(|plan| plan.bytes_in(Owner::Drafter, None) == 0).unwrap_or(published))
    }

    pub(crate) fn drafter_in(&self, plan: &Plan) -> Option<&DraftModel> {
        self.drafter.as_deref().filter(|_| plan.footprint.block > 0)
    }
}
