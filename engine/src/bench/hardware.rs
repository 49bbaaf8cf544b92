//! A machine as a forecast knows it: measured, described, or as a worker reports itself.

use std::path::Path;

use moonwell_storage::drives::Drive;
use serde::{Deserialize, Serialize};

use super::probe::{Bandwidths, Probe};
use crate::api::{Cluster, Request, Settings, Workers, members, open_others};
use crate::backend::{Info, Memory};
use crate::cluster::Link;
use crate::error::Result;
use crate::install::Model;
use crate::weights::{Budget, Machine, Plan, SpineForm};

pub(super) const FORMS: [SpineForm; 3] = [SpineForm::Bf16, SpineForm::Packed, SpineForm::Int8];
/// Assumed of a described machine's CPU: its f32 peak.
const CPU_PEAK: f64 = 1e12;
/// What each GPU after the first sets aside for itself, about.
const SCRATCH: u64 = 2_000_000_000;

/// A machine that is not this one. Sizes are bytes, and rates are a second.
pub struct Description {
    pub ram: u64,
    /// A discrete GPU's memory. Without one, the GPU shares the RAM.
    pub vram: Option<u64>,
    pub bandwidths: Bandwidths,
}

/// Of a chip's kernels.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Rates {
    /// Bytes a second for one row, for each of the [`FORMS`] of the spine, and for the experts.
    spine: [f64; 3],
    pub experts: f64,
    /// Operations a second for many.
    pub many_rows: f64,
}

impl Rates {
    /// The shares of their limits that our kernels reach on the chips that they have been measured on.
    fn usual(memory: f64, peak: f64) -> Self {
        Self { spine: [0.9, 0.8, 0.8].map(|share| share * memory), experts: 0.6 * memory, many_rows: 0.5 * peak }
    }

    fn measure(probe: &Probe, model: &Model) -> Result<Self> {
        let config = &model.config;
        let (outputs, rows) = if probe.backend.info().memory == Memory::Host { (2048, 64) } else { (4096, 512) };
        let (mut spine, mut many_rows) = ([0.0; 3], 0.0);
        for (form, rate) in FORMS.into_iter().zip(&mut spine) {
            let matrix = probe.matrix(form.usual_format(0), outputs.min(config.vocab_size), config.hidden_size)?;
            let [one, many] = [1, rows].map(|rows| matrix.kernel(rows));
            *rate = one.bytes as f64 / one.seconds(probe)?;
            many_rows += many.operations as f64 / many.seconds(probe)? / FORMS.len() as f64;
        }
        let experts = probe.experts(config)?.kernel(1);
        Ok(Self { spine, experts: experts.bytes as f64 / experts.seconds(probe)?, many_rows })
    }

    pub fn spine(&self, form: SpineForm) -> f64 {
        self.spine[FORMS.iter().position(|each| *each == form).expect("each form has a rate")]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hardware {
    /// Several GPUs count as one, with their memory together.
    pub(super) machine: Machine,
    /// What its owner lets it spend.
    pub(super) budget: Budget,
    #[serde(skip)]
    pub(super) settings: Settings,
    /// Each with its own memory, if it has any.
    pub devices: Vec<(String, Option<u64>)>,
    pub bandwidths: Bandwidths,
    /// Their rates add up to that of storage.
    #[serde(skip)]
    pub drives: Vec<Drive>,
    /// For a streaming install: the share of the experts that is on disk, and the network's rate.
    pub(super) streaming: Option<(f64, f64)>,
    pub(super) rates: Rates,
    /// The CPU's, if it works beside the GPU.
    pub(super) helper: Option<Rates>,
    pub(super) warnings: Vec<String>,
    /// Each with its name, and the link to them.
    #[serde(skip)]
    pub(super) workers: Option<(Vec<(String, Hardware)>, Link)>,
}

impl Hardware {
    fn new(machine: Machine, settings: &Settings, bandwidths: Bandwidths, rates: Rates, helper: Option<Rates>) -> Self {
        let devices = vec![(machine.device.name.clone(), Plan::budgets(&machine, &settings.budget()).1)];
        let drives = vec![Drive::with_rate(bandwidths.storage as u64)];
        let (budget, settings) = (settings.budget(), settings.clone());
        let (streaming, warnings, workers) = Default::default();
        Self { machine, budget, settings, devices, bandwidths, drives, streaming, rates, helper, warnings, workers }
    }

    pub fn describe(Description { ram, vram, mut bandwidths }: Description, settings: &Settings) -> Self {
        let (name, memory) = match vram {
            Some(vram) => ("a described machine with a GPU", Memory::Discrete { free: vram, mappable: None }),
            None => ("a described machine with unified memory", Memory::Unified(None)),
        };
        let (name, matching_cpu) = (name.into(), Some(String::new()));
        let device =
            Info { name, largest_buffer: (1 << 31) - 8192, alignment: 16, memory, matching_cpu, ..Info::default() };
        let machine = Machine { ram, available: None, cgroup: None, in_use: 400_000_000, threads: 8, device };
        bandwidths.cpu = bandwidths.cpu.filter(|_| settings.cpu_helps);
        let helper = bandwidths.cpu.map(|rate| Rates::usual(rate, CPU_PEAK));
        Self::new(machine, settings, bandwidths, Rates::usual(bandwidths.memory, bandwidths.peak), helper)
    }

    /// Without a rate for storage, it is measured by reading the model.
    pub fn measure(model: &Model, settings: &Settings, storage: Option<f64>) -> Result<Self> {
        let mut warnings = Vec::new();
        let probe = model.probe(settings, &mut warnings)?;
        let storage = storage.map_or_else(|| model.storage_rate(0), Ok)?;
        let mut machine = Machine::here(probe.backend.info(), settings.thread_count());
        // A run would not have the probes' pools.
        let on_the_host =
            [&probe].into_iter().chain(probe.helper.as_deref()).filter(|it| it.pool.buffer.host.is_some());
        machine.in_use = machine.in_use.saturating_sub(on_the_host.map(|probe| probe.pool_bytes as u64).sum());
        let bandwidths = probe.bandwidths(storage)?;
        let helper = probe.helper.as_ref().map(|helper| Rates::measure(helper, model)).transpose()?;
        let mut hardware = Self::new(machine, settings, bandwidths, Rates::measure(&probe, model)?, helper);

        let others = open_others(model, settings, probe.backend.info(), &mut warnings)?;
        let devices: Vec<_> =
            [probe.backend.info()].into_iter().chain(others.iter().map(|other| &other.info)).collect();
        for member in members::divide(&devices, settings, settings.budget()).into_iter().skip(1) {
            hardware.add_gpu(member.machine.device.name.clone(), Plan::budgets(&member.machine, &member.budget).1);
        }
        others.into_iter().for_each(members::Waiting::close);
        Ok(Self { warnings, ..hardware })
    }

    fn add_gpu(&mut self, name: String, memory: Option<u64>) {
        self.devices.push((name, memory));
        if let Memory::Discrete { free, .. } = &mut self.machine.device.memory {
            let all =
                self.devices.iter().filter_map(|(_, memory)| *memory).reduce(|a, b| a + b.saturating_sub(SCRATCH));
            *free = all.unwrap_or(0) / 19 * 20 + 20;
            self.budget.gpu_memory = all;
        }
    }

    pub(crate) fn measure_worker(model: &Model, settings: &Settings, home: &Path) -> Result<Self> {
        Self::measure(model, settings, Some(model.drive_rate(home)?))
    }

    /// With workers that measure themselves. The link to them is timed unless it is given.
    pub fn with_cluster(self, model: &Model, cluster: &Cluster, link: Option<Link>) -> Result<Self> {
        let workers = Workers::connect(Some(cluster))?;
        let link = link.map_or_else(|| workers.time_link(), Ok)?;
        workers.ask(|_| Request::Measure(model.widths()))?;
        let measured = workers.answers::<Self>()?.into_iter().map(|mut worker| {
            worker.drives = vec![Drive::with_rate(worker.bandwidths.storage as u64)];
            worker
        });
        Ok(self.with_workers(cluster.workers.iter().cloned().zip(measured).collect(), link))
    }

    pub fn with_workers(self, workers: Vec<(String, Self)>, link: Link) -> Self {
        Self { workers: Some((workers, link)), ..self }
    }

    pub fn link(&self) -> Option<Link> {
        self.workers.as_ref().map(|(_, link)| *link)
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
}
