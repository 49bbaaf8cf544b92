//! How an engine is to use the machine. None of this changes a bit of any result, except the device and `approximates`.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Cluster, Other};
use crate::error::{Error, Result};
use crate::install::Model;
use crate::scheduler::{Record, Request};
use crate::weights::{Budget, Help, OnlyRequest, TILE_BYTES, Workload};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A real GPU if there is one that works, else the CPU. A model of a few megabytes is quicker on the CPU.
    #[default]
    Auto,
    /// Any GPU, even a software one.
    Gpu,
    Cpu,
}

/// Sizes are bytes. What is `None` is chosen to suit the machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub device: Device,
    pub threads: Option<usize>,
    /// A ceiling for the whole process.
    pub memory: Option<u64>,
    /// For each GPU.
    pub gpu_memory: Option<u64>,
    /// The GPUs to use, a stage each, numbered as `moonwell plan` lists them. With none named, every discrete one.
    pub gpus: Vec<usize>,
    /// In place of `gpu_memory`, one for each of the `gpus`.
    pub each_gpus_memory: Vec<u64>,
    #[doc(hidden)]
    pub cluster: Option<Cluster>,
    /// A cap on resident and cached weights. With 0, everything is read for every sweep.
    pub weight_memory: Option<u64>,
    /// Only the spine of this many first layers may stay resident. The head counts as one more layer.
    pub pinned_layers: Option<usize>,
    pub read_ahead: bool,
    /// Reads the experts that the next layer will probably want, when storage would otherwise idle.
    pub guesses: bool,
    /// Lets the CPU multiply weights that lie in host memory, when it would finish before a discrete GPU could.
    pub cpu_helps: bool,
    /// For benchmarks: a cap on the link to a discrete GPU, in bytes a second.
    #[doc(hidden)]
    pub link_rate: Option<u64>,
    /// Lets a GPU multiply many rows at once in 16 bits. Results are then neither exact nor independent of the batch.
    pub approximates: bool,
    /// The tokens, prompt and reply together, that a request has room for.
    pub context: Option<usize>,
    /// The most rows in a sweep. A longer prompt takes several.
    pub sweep_rows: Option<usize>,
    /// How many requests may share a sweep.
    pub sequences: Option<usize>,
    /// Lets drafts of a reply's next tokens be checked in its sweeps, where that is likely to pay. They come from
    /// n-grams, and from the model's drafter.
    pub drafts: bool,
    /// Keeps snapshots, so that a request that starts as an earlier one did prefills only what is new.
    pub keeps_state: bool,
    /// The store's folder, if snapshots are also to be saved on disk, and a cap on their size there.
    pub state_home: Option<PathBuf>,
    pub state_size: u64,
    /// Fills [`Stats::profile`](crate::Stats::profile), at some cost in speed on a GPU.
    pub profile: bool,
    /// Receives a line of JSON for each sweep and MoE layer. So that every token has its routes, no state is reused.
    pub trace: Option<Arc<File>>,
    pub(crate) others: Vec<Other>,
    pub(crate) help: Help,
    pub(crate) workload: Workload,
    pub(crate) recorder: Option<std::sync::mpsc::Sender<Record>>,
    /// For benchmarks: the rates at which a trained drafter's drafts are made to be right.
    pub(crate) acceptance: Option<Vec<f32>>,
    pub(crate) tile_bytes: usize,
    /// Positions in a page of MLA's cache. It fixes the order of attention's sums, so only tests change it.
    pub(crate) page: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            threads: None,
            memory: None,
            gpu_memory: None,
            weight_memory: None,
            pinned_layers: None,
            read_ahead: true,
            guesses: true,
            cpu_helps: true,
            link_rate: None,
            help: Help::WhereQuicker,
            approximates: false,
            context: None,
            sweep_rows: None,
            sequences: Some(1),
            drafts: true,
            keeps_state: true,
            state_home: None,
            state_size: 20_000_000_000,
            profile: false,
            trace: None,
            gpus: Vec::new(),
            each_gpus_memory: Vec::new(),
            cluster: None,
            others: Vec::new(),
            workload: Workload::default(),
            recorder: None,
            acceptance: None,
            tile_bytes: TILE_BYTES,
            page: 1024,
        }
    }
}

impl Settings {
    /// Fits the memory plan to one request, which leaves the most for weights.
    pub fn expect_only(&mut self, model: &Model, request: &Request) -> Result<()> {
        let (tokens, images) = model.lay_out(&request.prompt)?;
        let patch = model.config.vision.map_or(1, |vision| vision.patch_size);
        self.workload.only = Some(OnlyRequest {
            prompt: tokens.len(),
            reply: request.max_tokens,
            largest_image: images.iter().map(|(pads, _)| pads.len()).max().unwrap_or(0),
            decoding_bytes: images.iter().map(|(_, image)| image.decoding_bytes(patch)).max().unwrap_or(0),
            is_constrained: request.prompt.grammar.is_some() || request.thinking_budget.is_some(),
        });
        Ok(())
    }

    /// Puts throughput first: as many of so many requests as fit share every sweep, and state is kept only for the
    /// starts that they have in common.
    pub fn expect_batch(&mut self, requests: usize) {
        self.workload.offline = Some(requests.max(1));
    }

    /// Sets aside no memory for schemas or large requests, and less for images.
    #[doc(hidden)]
    pub fn expect_typing(&mut self) {
        self.workload.is_typed = true;
    }

    /// For a benchmark: this many replies at once to prompts of one token, or one to a longer prompt.
    pub(crate) fn expecting(&self, prompt: usize, reply: usize, streams: usize) -> Self {
        let only = OnlyRequest { prompt: prompt.max(streams), reply: Some(reply + 1), ..OnlyRequest::default() };
        let workload = Workload { offline: Some(streams), is_typed: false, only: Some(only) };
        Self { workload, sequences: Some(streams), drafts: false, keeps_state: false, ..self.clone() }
    }

    pub(crate) fn budget(&self) -> Budget {
        Budget {
            memory: self.memory,
            gpu_memory: self.gpus_memory().next().flatten(),
            weight_memory: self.weight_memory,
            pinned_layers: self.pinned_layers,
            tile_bytes: self.tile_bytes,
            read_ahead: self.read_ahead,
            prefetches: self.guesses,
            help: if self.cpu_helps { self.help } else { Help::Off },
            link_rate: self.link_rate,
            context: self.context,
            batch_tokens: self.sweep_rows,
            sequences: self.sequences,
            drafts: self.drafts,
            keeps_state: self.keeps_state,
            saves_state: self.state_home.is_some(),
            workload: self.workload,
        }
    }

    /// With one member's part of the memory.
    pub(crate) fn spending(self, &Budget { memory, gpu_memory, weight_memory, .. }: &Budget) -> Self {
        Self { memory, gpu_memory, weight_memory, each_gpus_memory: Vec::new(), ..self }
    }

    /// For each device in turn.
    pub(crate) fn gpus_memory(&self) -> impl Iterator<Item = Option<u64>> {
        self.each_gpus_memory.iter().copied().map(Some).chain(std::iter::repeat(self.gpu_memory))
    }

    pub(crate) fn for_model(&self, model: &Model) -> Self {
        let device = match self.device {
            Device::Auto if !self.gpus.is_empty() => Device::Gpu,
            Device::Auto if model.is_small() => Device::Cpu,
            device => device,
        };
        Self { device, ..self.clone() }
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if ![0, self.gpus.len()].contains(&self.each_gpus_memory.len()) {
            return Err(Error::Request("give --gpu-memory once, or once for each --gpu".into()));
        }
        let counts = [
            ("threads", self.threads, 1024),
            ("GPUs", Some(self.gpus.len().max(1)), 64),
            ("sequences", self.sequences, 4096),
            ("context", self.context, usize::MAX),
            ("sweep rows", self.sweep_rows, usize::MAX),
        ];
        match counts.into_iter().find(|(_, count, most)| count.is_some_and(|count| count == 0 || count > *most)) {
            Some((name, Some(0), _)) => Err(Error::Request(format!("{name} must be at least 1"))),
            Some((name, _, most)) => Err(Error::Request(format!("{name} must be at most {most}"))),
            None => Ok(()),
        }
    }
}
