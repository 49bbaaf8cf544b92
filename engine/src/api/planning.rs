//! A model's memory plan: with its drafter, in the form that is quickest, or without.

use std::sync::Arc;

use super::Settings;
use crate::error::Result;
use crate::install::{DraftModel, Model};
use crate::runner::footprint;
use crate::weights::{Catalog, Footprint, Machine, Member, Owner, Plan, SpineForm};

/// A member beside the leader.
#[derive(Clone, Debug)]
pub struct Other {
    pub catalog: Arc<Catalog>,
    pub member: Member,
    /// With the leader.
    pub shares_drives: bool,
}

impl Other {
    pub fn plan(&self, footprint: &Footprint) -> Result<Plan> {
        Plan::new(&self.catalog, footprint, &self.member.machine, &self.member.budget)
    }
}

/// The leader's, with the cost of a whole sweep. Another member that cannot plan will say why itself.
fn plan_beside_others(
    catalog: &Catalog,
    footprint: &Footprint,
    machine: &Machine,
    settings: &Settings,
) -> Result<Plan> {
    let mut plan = Plan::new(catalog, footprint, machine, &settings.budget())?;
    for other in &settings.others {
        if let Ok(theirs) = other.plan(footprint) {
            plan.cost.add(&theirs.cost, other.shares_drives);
            plan.workspace.limit_to(&theirs.workspace);
        }
    }
    Ok(plan)
}

impl Model {
    pub(crate) fn plan(&self, machine: &Machine, settings: &Settings) -> Result<Plan> {
        let plain =
            plan_beside_others(&self.catalog, &footprint(&self.config, None, settings.page), machine, settings)?;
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
        let plan = |form| plan_beside_others(&drafter.after(&self.catalog, form), &footprint, machine, settings);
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
