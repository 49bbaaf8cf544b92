//! How fast a model will run, from the memory plan and a few rates, without reading it.

use std::sync::Arc;

use moonwell_storage::drives::{self, Drive};
use serde::Serialize;

use super::probe::Bandwidths;
use crate::api::Settings;
use crate::backend::{Info, Memory, Tier};
use crate::error::Result;
use crate::install::Model;
use crate::scheduler::draft_lengths;
use crate::weights::{Machine, Plan, SpineForm, USUAL_ACCEPTANCE, share_hit, share_wanted};

const FORMS: [SpineForm; 3] = [SpineForm::Bf16, SpineForm::Packed, SpineForm::Int8];
/// A GPU's small kernels and its read-back, in seconds.
const GPU_LAYER: f64 = 4e-4;
/// What a layer adds when its experts cross a link: waking the I/O threads, and running the last to arrive.
const HANDOVER: f64 = 6e-4;
/// And when they come from several drives, as each read waits for its slowest part.
const STRIPED: f64 = 1.1e-3;
/// The share of a token's reads of experts that guessing makes early.
const GUESSED: f64 = 0.2;
/// A sweep of more rows than this is a prompt's, which wants most of the next layer's experts anyway.
const FEW_ROWS: usize = 16;

/// A machine that is not this one. Sizes are bytes, and rates are a second.
pub struct Description {
    pub ram: u64,
    /// A discrete GPU's memory. Without one, the GPU shares the RAM.
    pub vram: Option<u64>,
    pub bandwidths: Bandwidths,
}

#[derive(Clone)]
pub struct Hardware {
    machine: Machine,
    settings: Settings,
    pub bandwidths: Bandwidths,
    /// Their rates add up to that of storage.
    pub drives: Vec<Drive>,
    /// For a streaming install: the share of the experts that is on disk, and the network's rate.
    pub(super) streaming: Option<(f64, f64)>,
    /// Bytes a second through the one-row kernels, for each form of the spine, and through the experts'.
    spine_rates: Vec<(SpineForm, f64)>,
    expert_rate: f64,
    /// Operations a second in the many-row kernels.
    many_rows: f64,
    warnings: Vec<String>,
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
    pub fn describe(Description { ram, vram, bandwidths }: Description, settings: &Settings) -> Self {
        let (name, memory) = match vram {
            Some(vram) => ("a described machine with a GPU", Memory::Discrete { free: vram, mappable: None }),
            None => ("a described machine with unified memory", Memory::Unified(None)),
        };
        let device = Info {
            name: name.into(),
            arithmetic: String::new(),
            largest_buffer: (1 << 31) - 8192,
            alignment: 16,
            memory,
            ..Info::default()
        };
        let machine = Machine { ram, available: None, cgroup: None, in_use: 400_000_000, threads: 8, device };
        // The shares of their limits that our kernels reach on the one GPU that they have been measured on.
        let shares = [(SpineForm::Bf16, 0.9), (SpineForm::Packed, 0.8), (SpineForm::Int8, 0.8)];
        let spine_rates = shares.map(|(form, share)| (form, share * bandwidths.memory)).into();
        let [expert_rate, many_rows] = [0.6 * bandwidths.memory, 0.5 * bandwidths.peak];
        Self {
            machine,
            settings: settings.clone(),
            bandwidths,
            drives: vec![Drive::with_rate(bandwidths.storage as u64)],
            streaming: None,
            spine_rates,
            expert_rate,
            many_rows,
            warnings: Vec::new(),
        }
    }

    /// Without a rate for storage, it is measured by reading the model.
    pub fn measure(model: &Model, settings: &Settings, storage: Option<f64>) -> Result<Self> {
        let mut warnings = Vec::new();
        let config = &model.config;
        let probe = model.probe(settings, &mut warnings)?;
        let storage = storage.map_or_else(|| model.storage_rate(0), Ok)?;
        let mut machine = Machine::here(probe.backend.info(), settings.thread_count());
        // A run would not have the probe's pool.
        machine.in_use =
            machine.in_use.saturating_sub(if probe.pool.buffer.host.is_some() { probe.pool_bytes as u64 } else { 0 });
        let bandwidths = probe.bandwidths(storage)?;
        let mut spine_rates = Vec::new();
        let mut many_rows = 0.0;
        let (outputs, rows) = if machine.device.memory == Memory::Host { (1024, 128) } else { (4096, 512) };
        for form in FORMS {
            let matrix = probe.matrix(form.usual_format(0), outputs.min(config.vocab_size), config.hidden_size)?;
            let one = matrix.kernel(1);
            let many = matrix.kernel(rows);
            spine_rates.push((form, one.bytes as f64 / one.seconds(&probe)?));
            many_rows += many.operations as f64 / many.seconds(&probe)? / FORMS.len() as f64;
        }
        let experts = probe.experts(config)?;
        let expert_rate = experts.bytes as f64 / experts.seconds(&probe)?;
        Ok(Self {
            machine,
            settings: settings.clone(),
            bandwidths,
            drives: vec![Drive::with_rate(storage as u64)],
            streaming: None,
            spine_rates,
            expert_rate,
            many_rows,
            warnings,
        })
    }

    /// With these drives, slowed alike to any cap on their rate.
    pub fn with_drives(mut self, mut drives: Vec<Drive>, cap: Option<u64>) -> Self {
        let all: f64 = drives.iter().map(|drive| drive.rate as f64).sum();
        self.bandwidths.storage = cap.map_or(all, |cap| all.min(cap as f64));
        drives.iter_mut().for_each(|drive| drive.rate = (drive.rate as f64 * self.bandwidths.storage / all) as u64);
        Self { drives, ..self }
    }

    pub fn name(&self) -> &str {
        &self.machine.device.name
    }

    /// What a run would warn of.
    pub fn warnings(&self, model: &Model) -> Result<Vec<String>> {
        Ok([self.warnings.clone(), self.plan(model, 1, &self.settings)?.warnings].concat())
    }

    /// For each form of the spine, with the budgets that they share: the host's, and a discrete GPU's.
    pub fn forecasts(&self, model: &Model, prompt: usize) -> Result<(Vec<Forecast>, u64, Option<u64>)> {
        let plan = self.plan(model, 1, &self.settings)?;
        let forecasts = FORMS.into_iter().map(|form| self.forecast(model, form, prompt));
        Ok((forecasts.collect::<Result<_>>()?, plan.host_budget, plan.device_budget))
    }

    fn plan(&self, model: &Model, prompt: usize, settings: &Settings) -> Result<Plan> {
        model.plan(&self.machine, &settings.expecting(prompt, 1024, 1))
    }

    pub(super) fn forecast(&self, model: &Model, form: SpineForm, prompt: usize) -> Result<Forecast> {
        let model = &mut model.clone().with_usual_spine(form);
        Arc::make_mut(&mut model.catalog).remote_experts = self.streaming.map_or(0.0, |(on_disk, _)| 1.0 - on_disk);
        Arc::make_mut(&mut model.catalog).has_unequal_drives = drives::are_unequal(&self.drives_for(model));
        let plan = self.plan(model, 1, &self.settings)?;
        let catalog = &model.catalog;
        let (bytes_per_token, seconds_per_token) = self.batch(model, &plan, form, 1);
        let wide = self.plan(model, prompt.min(model.config.longest_context() / 2), &self.settings)?;
        let sweeps = prompt.div_ceil(wide.workspace.batch_tokens);
        let converted = model.converted_bytes();
        let experts = catalog.expert_count() * catalog.expert_bytes;
        Ok(Forecast {
            spine: form.name(),
            is_exact: form != SpineForm::Int8,
            spine_bytes: catalog.spine_bytes() as u64,
            resident_bytes: catalog.spine_bytes() as u64 - plan.spine_in(None),
            cached_experts: plan.experts(),
            full_disk_bytes: model.bytes + converted,
            streaming_disk_bytes: model.bytes + converted - experts as u64,
            bytes_per_token,
            seconds_per_token,
            prefill_seconds: sweeps as f64 * self.batch(model, &wide, form, prompt.div_ceil(sweeps)).1,
            with_drafts: self.drafted(model, form)?,
        })
    }

    fn drafted(&self, model: &Model, form: SpineForm) -> Result<Option<Drafted>> {
        let plan = model.plan(&self.machine, &Settings { drafts: true, ..self.settings.expecting(1, 1024, 1) })?;
        let Some(drafter) = model.drafter_in(&plan) else { return Ok(None) };
        let block = plan.footprint.block;
        let before = [1.0].into_iter().chain(USUAL_ACCEPTANCE);
        let probabilities =
            USUAL_ACCEPTANCE.iter().zip(before).map(|(rate, before)| rate / before).take(block).collect();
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
        let work = (bytes_where(&|_| true) / self.spine_rate(form)).max(operations / self.many_rows);
        let (bytes, seconds) = self.batch(model, &plan, form, 1 + drafts);
        Ok(Some(Drafted {
            drafts,
            bytes_per_token: (bytes + read) / tokens,
            seconds_per_token: (seconds + work.max(sent).max(read / self.bandwidths.storage)) / tokens,
        }))
    }

    fn spine_rate(&self, form: SpineForm) -> f64 {
        self.spine_rates.iter().find(|(each, _)| *each == form).expect("each form has a rate").1
    }

    /// The bytes that a sweep of a text's rows reads, and its seconds.
    fn batch(&self, model: &Model, plan: &Plan, form: SpineForm, rows: usize) -> (f64, f64) {
        let catalog = &model.catalog;
        let config = &model.config;
        let bandwidths = &self.bandwidths;
        let count = catalog.expert_count().max(1) as f64;
        let layers = config.num_hidden_layers as f64;
        let wanted = share_wanted(plan.cost.chosen, &[rows]);
        let experts = count * catalog.expert_bytes as f64 * wanted;
        let missed = |homes: usize| experts * (1.0 - share_hit(homes as f64 / count, wanted / plan.cost.chosen));
        let upload = |bytes: f64| bandwidths.upload.map_or(0.0, |rate| bytes / rate);
        let spine = catalog.spine_bytes() as f64;
        let streamed = plan.spine_in(None) as f64;
        let operations = model.operations(rows, 1) as f64;
        let spine_operations =
            2.0 * rows as f64 * catalog.spine().map(|matrix| matrix.span.len as f64 / 2.0).sum::<f64>();

        let spine_work = (spine / self.spine_rate(form)).max(spine_operations / self.many_rows)
            + if self.machine.device.memory == Memory::Host { 0.0 } else { layers * GPU_LAYER };
        let expert_work = (experts / self.expert_rate).max((operations - spine_operations) / self.many_rows);
        let on_device = match plan.device_repeats_host {
            true => experts - missed(plan.experts_on_device),
            false => (experts - missed(plan.experts())) * plan.experts_on_device as f64 / plan.experts().max(1) as f64,
        };
        let [spine_sent, experts_sent] =
            [spine - plan.spine_in(Some(Tier::Device)) as f64, experts - on_device].map(upload);
        let on_disk = self.streaming.map(|(on_disk, _)| plan.experts().max((on_disk * count) as usize));
        let [spine_read, experts_read] =
            self.reads(model, streamed, missed(plan.experts()), on_disk.map_or(0.0, missed));
        // Each layer's experts wait for its spine, but for those that are prefetched, and what can be staged of the
        // spine is sent while the experts before it are read.
        let unguessed = if plan.prefetches { if rows > FEW_ROWS { 0.0 } else { 1.0 - GUESSED } } else { 1.0 };
        let sent_early = upload(layers * (plan.spine_staging.device * plan.tile_bytes) as f64);
        let in_turn = spine_read.max(spine_sent - sent_early).max(spine_work)
            + (unguessed * experts_read).max(experts_sent).max(expert_work)
            + experts_sent.min(layers * HANDOVER);
        let seconds = in_turn.max(spine_read + experts_read).max(spine_sent + experts_sent);
        let striped = if self.drives.len() > 1 { experts_read.min(layers * STRIPED) } else { 0.0 };
        (streamed + missed(plan.experts()), seconds + striped)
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
            ("twice the RAM", |Hardware { machine, settings, .. }| {
                (machine.ram, machine.available, machine.cgroup) =
                    (2 * machine.ram, None, machine.cgroup.map(|limit| 2 * limit));
                settings.memory = settings.memory.map(|bytes| 2 * bytes);
                if let Memory::Unified(limit) = &mut machine.device.memory {
                    *limit = None;
                }
            }),
            ("a GPU with twice the memory", |Hardware { machine, settings, .. }| {
                if let Memory::Discrete { free, .. } = &mut machine.device.memory {
                    *free *= 2;
                    settings.gpu_memory = settings.gpu_memory.map(|bytes| 2 * bytes);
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
