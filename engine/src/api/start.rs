//! Setting a model up on a device: its back end, memory plan, runner and scheduler.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use moonwell_storage::hexadecimal;
use moonwell_storage::store::Home;
use sha2::{Digest, Sha256};

use super::Settings;
use super::device::open_backend;
use super::group::Group;
use crate::backend::{Backend, Tier};
use crate::error::{Result, size};
use crate::install::Model;
use crate::runner::{ARITHMETIC, ModelRunner, Saved};
use crate::scheduler::Scheduler;
use crate::weights::{Executor, Machine, Member, Partition, Plan, RequestMemory, SpineForm};

/// What an engine chose when it started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    pub device: String,
    /// One line for people: the device, the memory plan and the way of reading.
    pub summary: String,
    /// What the user should hear about, such as a safe path that was taken.
    pub warnings: Vec<String>,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// The most requests that run at once.
    pub sequences: usize,
    /// The most tokens in one image.
    pub image_tokens: usize,
    /// The bytes of weights other than the embedding that were read to get ready.
    pub bytes_read: u64,
    /// Whether prompts are multiplied in 16 bits.
    pub is_approximate: bool,
    /// Names the spine and `approximates`, and changes whenever the same request could give other bits.
    pub fingerprint: String,
    /// How long a GPU's self-check took.
    pub self_check: Duration,
    /// Stands for all that a reply depends on, but for its request and the device.
    #[doc(hidden)]
    pub weights: String,
    pub(super) requests: RequestMemory,
    pub(crate) members: Vec<Member>,
}

impl Model {
    /// Plans memory for a back end, and allocates it.
    pub(crate) fn load(&self, backend: Rc<dyn Backend>, settings: &Settings) -> Result<(Executor, Plan)> {
        let plan = self.plan(&Machine::here(backend.info(), settings.thread_count()), settings)?;
        let drafter = self.drafter_in(&plan);
        let catalog =
            drafter.map_or_else(|| self.catalog.clone(), |own| own.after(&self.catalog, SpineForm::Bf16).into());
        let mut ex =
            match (Executor::new(backend.clone(), self.source.clone(), catalog, self.config.clone(), &plan), drafter) {
                (Err(error), Some(drafter)) => {
                    let loaded = Self { drafter: None, ..self.clone() }.load(backend, settings);
                    return loaded.inspect(|_| drafter.trained.warn_of(&error));
                }
                (ex, _) => ex?,
            };
        ex.spans = settings.profile.then(Vec::new);
        Ok((ex, plan))
    }

    #[cfg(test)]
    pub(crate) fn scheduler(&self, loaded: (Executor, Plan), settings: &Settings) -> Result<Scheduler> {
        let arithmetic = loaded.0.backend.info().arithmetic.clone();
        self.lead(loaded, settings, &arithmetic, None)
    }

    fn lead(
        &self,
        (ex, plan): (Executor, Plan),
        settings: &Settings,
        arithmetic: &str,
        partition: Option<Arc<Partition>>,
    ) -> Result<Scheduler> {
        let mut saved = None;
        if let Some(home) = settings.state_home.clone().filter(|_| settings.keeps_state).map(Home::at) {
            let weights = format!("{} {}", self.identity()?, self.spine.name());
            saved = Some(Saved::open(
                &home,
                settings.state_size,
                ex.page,
                [&self.anchor, &weights, arithmetic, &self.mirrors],
            ));
        }
        let mut runner = ModelRunner::new(ex, &plan, self.network.clone(), self.tower.clone());
        runner.drafter = self.drafter_in(&plan).map(|drafter| drafter.trained.clone());
        runner.saved = saved;
        runner.partition = partition;
        runner.trace = settings.trace.clone();
        let mut scheduler = Scheduler::new(runner, self.config.clone(), plan, settings.budget());
        scheduler.recorder = settings.recorder.clone();
        Ok(scheduler)
    }

    /// What a plan keeps in memory, for people.
    pub(super) fn holdings(&self, plan: &Plan) -> Vec<String> {
        let mut memory = format!("{} of memory", size(plan.host_budget));
        if let Some(budget) = plan.device_budget {
            memory += &format!(" and {} on the GPU", size(budget));
        }
        let resident = plan.spine_in(Some(Tier::Device)) + plan.spine_in(Some(Tier::Host));
        let form = if self.spine == SpineForm::Bf16 { String::new() } else { format!("{} ", self.spine.name()) };
        let parts = [
            memory,
            format!("{} of the {} {form}spine resident", size(resident), size(resident + plan.spine_in(None))),
            format!("room for {} of {} experts", plan.experts(), self.catalog.expert_count()),
        ];
        self.catalog.share.iter().map(ToString::to_string).chain(parts).collect()
    }
}

/// What stands for the bits that some members give. Where those differ, so does what each has to do.
fn arithmetic(members: &[Member], partition: Option<&Partition>) -> String {
    let mut each: Vec<_> = members.iter().map(|member| &member.machine.device.arithmetic).collect();
    if each.iter().all(|own| *own == each[0]) { each.remove(0).clone() } else { format!("{each:?} {partition:?}") }
}

pub fn prepare(model: &Model, settings: &Settings) -> Result<(Scheduler, Setup)> {
    let mut warnings = Vec::new();
    let settings = &settings.for_model(model);
    let backend = open_backend(model, settings, &mut warnings)?;
    if model.spine == SpineForm::Int8 {
        warnings.push("the int8 spine is lossy, so this is not exactly the published model; --spine bf16 is".into());
    }
    let group = Group::gather(model, settings, backend.info(), &mut warnings)?;
    let members = group.machines.concat();
    let cluster = settings.cluster.as_ref();
    let partition = (!group.is_alone()).then(|| group.partition_to_run(model, cluster).map(Arc::new)).transpose()?;
    let own = partition.as_ref().map(|partition| group.leaders_part(model, settings, partition));
    let (model, settings) = own.as_ref().map_or((model, settings), |(model, settings)| (model, settings));
    let (mut ex, mut plan) = model.load(backend, settings)?;
    warnings.extend(plan.warnings.iter().cloned());
    let mut others = String::new();
    if let Some(partition) = &partition {
        let (peers, ready) = group.start(partition, plan.footprint, cluster)?;
        ex.join(peers, partition);
        for ready in ready {
            plan.workspace.limit_to(&ready.workspace);
            warnings.extend(ready.warnings);
            others += &format!("; also {}", ready.summary);
        }
    }
    let info = ex.backend.info();
    let identity = model.identity()?;
    let arithmetic = arithmetic(&members, partition.as_deref());
    let hash = hexadecimal(&Sha256::digest(format!("{identity} {ARITHMETIC} {arithmetic}"))[..6]);
    let approx = if info.is_approximate() { "-approx" } else { "" };
    let setup = Setup {
        device: info.name.clone(),
        summary: summary(model, &info.name, &plan, settings) + &others,
        warnings,
        context: plan.workspace.context,
        sequences: plan.workspace.sequences,
        image_tokens: plan.workspace.image_tokens,
        bytes_read: ex.now().counters.bytes,
        is_approximate: info.is_approximate(),
        fingerprint: format!("{}{approx}-{hash}", model.spine.name()),
        self_check: info.self_check,
        weights: format!("{identity} {}{approx} {}", model.spine.name(), hexadecimal(&Sha256::digest(&model.mirrors))),
        requests: plan.requests,
        members,
    };
    Ok((model.lead((ex, plan), settings, &arithmetic, partition)?, setup))
}

fn summary(model: &Model, device: &str, plan: &Plan, settings: &Settings) -> String {
    let parts = [
        Some(format!("{} on {device}", model.source)),
        Some(model.holdings(plan).join("; ")),
        Some(format!("context {}", plan.workspace.context)),
        (plan.workspace.sequences > 1).then(|| format!("{} requests at once", plan.workspace.sequences)),
        model.drafter.as_ref().filter(|_| settings.drafts).map(|drafter| drafter.summary(plan)),
        model.source.method(),
        (plan.spine_staging.host == 1).then(|| "no reading ahead".into()),
        plan.helper.map(|_| format!("{} threads of the CPU helping", plan.threads)),
        plan.prefetches.then(|| "guessing experts ahead".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
