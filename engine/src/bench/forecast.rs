//! How fast a model will run, from the memory plan and a few rates, without reading it.

use std::sync::Arc;

use moonwell_storage::drives::{self, Drive};
use serde::Serialize;

use super::hardware::{FORMS, Hardware, Rates};
use crate::api::{Other, Settings, means};
use crate::backend::{Memory, Tier};
use crate::cluster::Link;
use crate::error::Result;
use crate::install::Model;
use crate::scheduler::draft_lengths;
use crate::weights::{
    MOST_HELPED_TOKENS, Member, Partition, Plan, ROUND_TRIP, SpineForm, USUAL_ACCEPTANCE, WIDE_BATCH, conditional,
    share_hit, share_wanted,
};

/// A GPU's small kernels and its read-back, in seconds.
const GPU_LAYER: f64 = 4e-4;
/// A CPU's small operations, for each of a layer's hidden dimensions.
const CPU_LAYER: f64 = 1e-7;
/// What a layer adds when its experts cross a link: waking the I/O threads, and running the last to arrive.
const HANDOVER: f64 = 6e-4;
/// And when they come from several drives, as each read waits for its slowest part.
const STRIPED: f64 = 1.1e-3;
/// Of the CPU for a layer whose spine is all on the host.
const ROUND_TRIPS: f64 = 10.0;
/// How full a staging buffer is, as tiles differ in size.
const USED_STAGING: f64 = 0.65;
/// The share of a token's reads of experts that guessing makes early.
const GUESSED: f64 = 0.2;
/// A sweep of more rows than this is a prompt's, which wants most of the next layer's experts anyway.
const FEW_ROWS: usize = 16;

/// The seconds that a message adds beside the link's own: reading back, encrypting, and waking threads.
const MESSAGE: f64 = 2e-4;

/// One machine's part of a model.
struct Stage<'a> {
    hardware: &'a Hardware,
    model: Model,
    plan: Plan,
}

/// What a sweep asks of one. Times are seconds.
struct Load {
    bytes: f64,
    /// Its layers' spine and its experts, which take turns, and the least that its pipes allow for both.
    spine: f64,
    experts: f64,
    pipes: f64,
    /// How many of a layer's experts it reads.
    reads: f64,
}

#[derive(Debug, Serialize)]
pub struct MachineForecast {
    pub name: String,
    pub devices: Vec<String>,
    pub layers: usize,
    pub experts_of_a_layer: usize,
    /// With the packed spine.
    pub disk_bytes: u64,
}

/// Sizes are bytes.
#[derive(Debug, Serialize)]
pub struct Forecast {
    pub spine: &'static str,
    pub is_exact: bool,
    pub spine_bytes: u64,
    pub resident_bytes: u64,
    pub cached_experts: usize,
    /// With every expert, and with none.
    pub full_disk_bytes: u64,
    pub streaming_disk_bytes: u64,
    pub bytes_per_token: f64,
    pub seconds_per_token: f64,
    pub prefill_seconds: f64,
    /// `None` if there is no drafter, or it is left out.
    pub with_drafts: Option<Drafted>,
}

/// If drafts are kept as often as is usual.
#[derive(Debug, Serialize)]
pub struct Drafted {
    /// How many a sweep checks.
    pub drafts: usize,
    pub bytes_per_token: f64,
    pub seconds_per_token: f64,
}

#[derive(Debug, Serialize)]
pub struct Upgrade {
    pub what: &'static str,
    pub spine: &'static str,
    pub seconds_per_token: f64,
}

impl Model {
    /// Of its converted spine.
    pub(super) fn converted_bytes(&self) -> u64 {
        self.catalog.spine().flat_map(|matrix| &matrix.converted).map(|row_block| row_block.span.len as u64).sum()
    }
}

impl Hardware {
    /// What a run would warn of.
    pub fn warnings(&self, model: &Model) -> Result<Vec<String>> {
        let stages = self.stages(model, 1, false)?.into_iter();
        Ok(stages.flat_map(|stage| [stage.hardware.warnings.clone(), stage.plan.warnings].concat()).collect())
    }

    /// For each form of the spine, with the budgets that they share: the host's, and a discrete GPU's.
    pub fn forecasts(&self, model: &Model, prompt: usize) -> Result<(Vec<Forecast>, u64, Option<u64>)> {
        let (host, device) = Plan::budgets(&self.machine, &self.budget);
        let forecasts = FORMS.into_iter().map(|form| self.forecast(model, form, prompt));
        Ok((forecasts.collect::<Result<_>>()?, host, device))
    }

    /// The workers, and then this one.
    pub fn machines(&self, model: &Model) -> Result<Vec<MachineForecast>> {
        let stages = self.stages(&model.clone().with_usual_spine(SpineForm::Packed), 1, false)?;
        let names = self.workers.iter().flat_map(|(workers, _)| workers).map(|(name, _)| &name[..]).chain(["this one"]);
        let machines = stages.into_iter().zip(names).map(|(Stage { hardware, model, .. }, name)| {
            let catalog = &model.catalog;
            let published =
                catalog.held().map(|it| it.span.len).sum::<usize>() + catalog.expert_count() * catalog.expert_bytes;
            MachineForecast {
                name: name.into(),
                devices: hardware.devices.iter().map(|(name, _)| name.clone()).collect(),
                layers: catalog.layers().len(),
                experts_of_a_layer: catalog.expert_count() / catalog.experts.len().max(1),
                disk_bytes: published as u64 + model.converted_bytes(),
            }
        });
        Ok(machines.collect())
    }

    /// This machine's comes last.
    fn stages(&self, model: &Model, prompt: usize, drafts: bool) -> Result<Vec<Stage<'_>>> {
        let settings = Settings { drafts, ..self.settings.expecting(prompt, 1024, 1) }.spending(&self.budget);
        let Some((workers, _)) = &self.workers else {
            return Ok(vec![Stage {
                hardware: self,
                model: model.clone(),
                plan: model.plan(&self.machine, &settings)?,
            }]);
        };
        let all: Vec<_> = workers.iter().map(|(_, worker)| worker).chain([self]).collect();
        let member = |own: &&Self| {
            vec![Member { machine: own.machine.clone(), budget: own.budget.for_work(&settings.budget()) }]
        };
        let members: Vec<_> = all.iter().map(member).collect();
        let rates: Vec<_> = all.iter().map(|own| own.bandwidths.storage).collect();
        let partition = Partition::new(&model.catalog, &means(&members, &rates));
        let models: Vec<_> =
            (0..all.len()).map(|number| model.with_share(partition.share(number..number + 1))).collect();
        let others = models.iter().zip(members.concat()).take(workers.len());
        let others =
            others.map(|(model, member)| Other { catalog: model.catalog.clone(), member, shares_drives: false });
        let settings = Settings { others: others.collect(), ..settings };
        let own = models[workers.len()].plan(&self.machine, &settings)?;
        let mut plans = settings.others.iter().map(|other| other.plan(&own.footprint)).collect::<Result<Vec<_>>>()?;
        plans.push(own);
        Ok(all
            .into_iter()
            .zip(models)
            .zip(plans)
            .map(|((hardware, model), plan)| Stage { hardware, model, plan })
            .collect())
    }

    pub(super) fn forecast(&self, model: &Model, form: SpineForm, prompt: usize) -> Result<Forecast> {
        let model = &mut model.clone().with_usual_spine(form);
        Arc::make_mut(&mut model.catalog).remote_experts = self.streaming.map_or(0.0, |(on_disk, _)| 1.0 - on_disk);
        Arc::make_mut(&mut model.catalog).has_unequal_drives = drives::are_unequal(&self.drives_for(model));
        let stages = self.stages(model, 1, false)?;
        let catalog = &model.catalog;
        let (bytes_per_token, seconds_per_token) = self.sweep(&stages, form, 1);
        let wide = self.stages(model, prompt.min(model.config.longest_context() / 2), false)?;
        let sweeps = prompt.div_ceil(wide[wide.len() - 1].plan.workspace.batch_tokens);
        let converted = model.converted_bytes();
        let experts = catalog.expert_count() * catalog.expert_bytes;
        Ok(Forecast {
            spine: form.name(),
            is_exact: form != SpineForm::Int8,
            spine_bytes: catalog.spine_bytes() as u64,
            resident_bytes: catalog.spine_bytes() as u64 - stages.iter().map(|it| it.plan.spine_in(None)).sum::<u64>(),
            cached_experts: stages.iter().map(|stage| stage.plan.experts()).sum(),
            full_disk_bytes: model.bytes + converted,
            streaming_disk_bytes: model.bytes + converted - experts as u64,
            bytes_per_token,
            seconds_per_token,
            prefill_seconds: sweeps as f64 * self.sweep(&wide, form, prompt.div_ceil(sweeps)).1,
            with_drafts: self.drafted(model, form)?,
        })
    }

    fn drafted(&self, model: &Model, form: SpineForm) -> Result<Option<Drafted>> {
        let stages = self.stages(model, 1, true)?;
        let plan = &stages[stages.len() - 1].plan;
        let Some(drafter) = model.drafter_in(plan) else { return Ok(None) };
        let block = plan.footprint.block;
        let probabilities = conditional(&USUAL_ACCEPTANCE).take(block).collect();
        let drafts =
            draft_lengths(&[probabilities], &[1], |runs| plan.cost.seconds(runs), plan.workspace.draft_tokens)[0];
        let tokens = 1.0 + f64::from(USUAL_ACCEPTANCE[..drafts].iter().sum::<f32>());

        let catalog = drafter.after(&model.catalog, SpineForm::Bf16);
        let bytes_where = |is_there: &dyn Fn(Option<Tier>) -> bool| -> f64 {
            let tiles = plan.tiles.iter().filter(|tile| tile.matrix >= catalog.head() && is_there(tile.tier));
            tiles.map(|tile| tile.row_block.span.len as f64).sum()
        };
        let read = bytes_where(&|tier| tier.is_none());
        let sent = self.bandwidths.upload.map_or(0.0, |rate| bytes_where(&|tier| tier != Some(Tier::Device)) / rate);
        let operations = 2.0 * (block * catalog.weights_of_a_draft()) as f64;
        let work = (bytes_where(&|_| true) / self.rates.spine(form)).max(operations / self.rates.many_rows);
        let (bytes, seconds) = self.sweep(&stages, form, 1 + drafts);
        Ok(Some(Drafted {
            drafts,
            bytes_per_token: (bytes + read) / tokens,
            seconds_per_token: (seconds + work.max(sent).max(read / self.bandwidths.storage)) / tokens,
        }))
    }

    /// The bytes that a sweep of a text's rows reads, and its seconds.
    fn sweep(&self, stages: &[Stage], form: SpineForm, rows: usize) -> (f64, f64) {
        let loads: Vec<_> = stages.iter().map(|it| it.hardware.load(&it.model, &it.plan, form, rows)).collect();
        let machines = stages.len() as f64;
        let config = &stages[0].model.config;
        // A layer waits for whichever machine chance has given the most to read.
        let slowest = |load: &Load| {
            let spread = ((1.0 - 1.0 / machines) * machines.log2() / load.reads.max(0.5)).sqrt();
            load.experts * (1.0 + if rows > FEW_ROWS { 0.0 } else { 0.8 * spread })
        };
        let mut experts = loads.iter().map(slowest).fold(0.0, f64::max);
        if let Some(Link { rate, latency }) = self.link() {
            let layers = config.num_hidden_layers as f64;
            let row = layers * (4 * rows * config.expert_width()) as f64 / rate;
            // What passes between two workers goes through the leader.
            let hops = 2.0 * (machines - 1.0) / machines;
            let outputs = row * config.num_experts_per_token as f64 * (machines - 1.0) / machines * hops;
            let messages = 2.0 * (hops + (machines - 1.0) / machines);
            // Outputs come back while later experts are read.
            experts = experts.max(outputs) + row * machines + layers * messages * (latency + MESSAGE);
        }
        let in_turn = experts + loads.iter().map(|load| load.spine).sum::<f64>();
        (loads.iter().map(|load| load.bytes).sum(), loads.iter().map(|load| load.pipes).fold(in_turn, f64::max))
    }

    fn load(&self, model: &Model, plan: &Plan, form: SpineForm, rows: usize) -> Load {
        let catalog = &model.catalog;
        let bandwidths = &self.bandwidths;
        let count = catalog.expert_count().max(1) as f64;
        let [layers, sets] = [catalog.layers().len(), model.config.num_hidden_layers].map(|layers| layers as f64);
        let wanted = share_wanted(plan.cost.chosen, &[rows]);
        let experts = count * catalog.expert_bytes as f64 * wanted;
        let missed = |homes: usize| experts * (1.0 - share_hit(homes as f64 / count, wanted / plan.cost.chosen));
        let upload = |bytes: f64| bandwidths.upload.map_or(0.0, |rate| bytes / rate);
        let spine = catalog.spine_bytes() as f64;
        let streamed = plan.spine_in(None) as f64;
        let operations = model.operations(rows, 1) as f64;
        let spine_operations =
            2.0 * rows as f64 * catalog.spine().map(|matrix| matrix.span.len as f64 / 2.0).sum::<f64>();

        // What stays on the host is packed as it loads.
        let (kept_as, narrowing) =
            if plan.packs && form == SpineForm::Bf16 { (SpineForm::Packed, 0.75) } else { (form, 1.0) };
        let on_host = plan.spine_in(Some(Tier::Host)) as f64;
        let work = |rates: &Rates| {
            let reading = (spine - on_host) / rates.spine(form) + narrowing * on_host / rates.spine(kept_as);
            let of_experts = (experts / rates.experts).max((operations - spine_operations) / rates.many_rows);
            [reading.max(spine_operations / rates.many_rows), of_experts]
        };
        let [mut spine_work, expert_work] = work(&self.rates);
        let on_a_cpu = CPU_LAYER * model.config.hidden_size as f64;
        spine_work += layers * if self.machine.device.memory == Memory::Host { on_a_cpu } else { GPU_LAYER };
        let on_device = match plan.device_repeats_host {
            true => experts - missed(plan.experts_on_device),
            false => (experts - missed(plan.experts())) * plan.experts_on_device as f64 / plan.experts().max(1) as f64,
        };
        let [spine_sent, experts_sent] = [streamed + narrowing * on_host, experts - on_device].map(upload);
        let on_disk = self.streaming.map(|(on_disk, _)| plan.experts().max((on_disk * count) as usize));
        let [spine_read, experts_read] =
            self.reads(model, streamed, missed(plan.experts()), on_disk.map_or(0.0, missed));
        // Each layer's experts wait for its spine, but for those that are prefetched, and what can be staged of the
        // spine is sent while the experts before it are read.
        let helper = self.helper.filter(|_| rows <= MOST_HELPED_TOKENS);
        // The CPU's help leaves a guess little time to be read in.
        let guesses = plan.prefetches && helper.is_none();
        let guesses_all = guesses && rows > FEW_ROWS;
        let unguessed = match (guesses, guesses_all) {
            (_, true) => 0.0,
            (true, _) => 1.0 - GUESSED,
            _ => 1.0,
        };
        let sent_early = upload(layers * (plan.spine_staging.device * plan.tile_bytes) as f64);
        let striped = if self.drives.len() > 1 { experts_read.min(sets * STRIPED) } else { 0.0 };
        let waiting = (unguessed * experts_read).max(expert_work);
        let handover = experts_sent.min(sets * HANDOVER);

        let (spine_turn, experts_turn, sending) = match helper {
            None => {
                // A prompt's prefetched experts cross the link during attention, as far as there is staging for them.
                let lent = if rows >= WIDE_BATCH { plan.lent_bytes() } else { 0 };
                let staging = plan.expert_staging.device * catalog.expert_bytes + lent;
                let prefetched = if guesses_all { upload(sets * staging as f64).min(spine_work) } else { 0.0 };
                (spine_sent - sent_early, waiting.max(experts_sent - prefetched), spine_sent + experts_sent)
            }
            Some(helper) => {
                // The link and the CPU share what is left, each at its rate.
                let together = |link: f64, cpu: f64| link * cpu / (link + cpu).max(f64::MIN_POSITIVE);
                let [spine_alone, experts_alone] = work(&helper);
                let experts_turn = waiting.max(together(experts_sent, experts_alone * (1.0 - on_device / experts)));
                let left = 1.0
                    - (USED_STAGING * sent_early).min(experts_turn).min(spine_sent) / spine_sent.max(f64::MIN_POSITIVE);
                let round_trips = layers * ROUND_TRIPS * ROUND_TRIP * on_host / spine.max(1.0);
                (
                    left * (together(spine_sent, spine_alone * on_host / spine.max(1.0)) + round_trips),
                    experts_turn,
                    upload(streamed),
                )
            }
        };
        Load {
            bytes: streamed + missed(plan.experts()),
            spine: spine_read.max(spine_turn).max(spine_work),
            experts: experts_turn + handover + striped,
            pipes: (spine_read + experts_read).max(sending) + striped,
            reads: missed(plan.experts()) / catalog.expert_bytes.max(1) as f64 / sets,
        }
    }

    /// With the shares that a pull would give them.
    fn drives_for(&self, model: &Model) -> Vec<Drive> {
        let mut drives = self.drives.clone();
        let remote = model.catalog.remote_experts * (model.catalog.expert_count() * model.catalog.expert_bytes) as f64;
        drives::share_out(&mut drives, model.bytes - remote as u64, model.converted_bytes());
        drives
    }

    /// The seconds that so many bytes of the spine add to reading so many of experts, and those that these take.
    fn reads(&self, model: &Model, spine: f64, experts: f64, downloaded: f64) -> [f64; 2] {
        let drives = self.drives_for(model);
        let [shards, converted] = if model.converted_bytes() > 0 { [experts, spine] } else { [experts + spine, 0.0] };
        let alone = drives::seconds(&drives, experts, 0.0);
        let download = self.streaming.map_or(0.0, |(_, rate)| downloaded / rate);
        [drives::seconds(&drives, shards, converted) - alone, alone.max(download)]
    }

    /// What would most speed up the quickest exact spine, if anything would by a tenth.
    pub fn best_upgrade(&self, model: &Model) -> Result<Option<Upgrade>> {
        type Change = fn(&mut Hardware);
        let changes: [(_, Change); 4] = [
            ("nothing", |_| ()),
            ("one more drive, as fast as the fastest and with room for its share (`pull --to`)", |hardware| {
                let fastest = hardware.drives.iter().map(|drive| drive.rate).max().unwrap_or(0) as f64;
                hardware.drives.push(Drive::with_rate(fastest as u64));
                hardware.bandwidths.storage += fastest;
            }),
            ("twice the RAM", |Hardware { machine, budget, .. }| {
                (machine.ram, machine.available, machine.cgroup) =
                    (2 * machine.ram, None, machine.cgroup.map(|limit| 2 * limit));
                budget.memory = budget.memory.map(|bytes| 2 * bytes);
                if let Memory::Unified(limit) = &mut machine.device.memory {
                    *limit = None;
                }
            }),
            ("a GPU with twice the memory", |Hardware { machine, budget, .. }| {
                if let Memory::Discrete { free, .. } = &mut machine.device.memory {
                    *free *= 2;
                    budget.gpu_memory = budget.gpu_memory.map(|bytes| 2 * bytes);
                }
            }),
        ];
        let mut upgrades = Vec::new();
        for (what, change) in changes {
            let mut hardware = self.clone();
            change(&mut hardware);
            let [bf16, packed] =
                [hardware.forecast(model, SpineForm::Bf16, 1)?, hardware.forecast(model, SpineForm::Packed, 1)?];
            let Forecast { spine, seconds_per_token, .. } =
                if packed.seconds_per_token < bf16.seconds_per_token { packed } else { bf16 };
            upgrades.push(Upgrade { what, spine, seconds_per_token });
        }
        let worthwhile = upgrades[0].seconds_per_token / 1.1;
        upgrades.retain(|upgrade| upgrade.seconds_per_token < worthwhile);
        Ok(upgrades.into_iter().min_by(|a, b| a.seconds_per_token.total_cmp(&b.seconds_per_token)))
    }
}
