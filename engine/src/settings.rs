//! How an engine is to use the machine. None of this changes a bit of any result, except the device and `approximates`.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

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

/// The form in which everything but the routed experts is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpineForm {
    /// The best exact one: packed if it has been built, or else BF16.
    #[default]
    Auto,
    /// As published.
    Bf16,
    /// Three quarters of the size, and the same bits out.
    Packed,
    /// Half of the size, and not exact.
    Int8,
}

pub(crate) const TILE_BYTES: usize = 64 << 20;

/// The one request that an engine will be given, so that it sets aside no more memory than that needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    pub prompt: usize,
    pub reply: Option<usize>,
    /// The tokens of its largest image.
    pub image: usize,
    /// What decoding its images takes.
    pub decoding_bytes: usize,
    /// Whether some of its tokens may be forced.
    pub is_guided: bool,
}

/// Sizes are bytes. What is `None` is chosen to suit the machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub device: Device,
    pub threads: Option<usize>,
    /// A ceiling for the whole process.
    pub memory: Option<u64>,
    pub gpu_memory: Option<u64>,
    /// A cap on resident and cached weights. With 0, everything is read for every sweep.
    pub weight_memory: Option<u64>,
    /// Only the spine of this many first layers may stay resident. The head counts as one more layer.
    pub pinned_layers: Option<usize>,
    pub read_ahead: bool,
    /// Reads the experts that the next layer will probably want, when storage would otherwise idle.
    pub guesses: bool,
    /// Lets a GPU multiply many rows at once in 16 bits. Results are then neither exact nor independent of the batch.
    pub approximates: bool,
    /// The tokens, prompt and reply together, that a request has room for.
    pub context: Option<usize>,
    /// The most rows in a sweep. A longer prompt takes several.
    pub sweep_rows: Option<usize>,
    /// How many requests may share a sweep.
    pub sequences: Option<usize>,
    /// Lets guesses at a reply's next tokens ride in its sweeps, where that is likely to pay.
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
    /// How many requests there are, if nobody is waiting for any one of them.
    pub(crate) batch: Option<usize>,
    /// Whether requests will be nothing but a person's typing, and so need little memory.
    pub(crate) is_typed: bool,
    pub(crate) workload: Option<Workload>,
    pub(crate) recorder: Option<std::sync::mpsc::Sender<crate::scheduler::Record>>,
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
            approximates: false,
            context: None,
            sweep_rows: None,
            sequences: Some(1),
            drafts: true,
            keeps_state: true,
            state_home: None,
            state_size: 20_000_000_000,
            batch: None,
            profile: false,
            trace: None,
            is_typed: false,
            workload: None,
            recorder: None,
            tile_bytes: TILE_BYTES,
            page: 1024,
        }
    }
}

impl Settings {
    /// Fits the memory plan to one request, which leaves the most for weights.
    pub fn expect_only(&mut self, model: &crate::Model, request: &crate::Request) -> crate::Result<()> {
        let (tokens, images) = model.lay_out(&request.prompt)?;
        let image = images.iter().map(|(places, _)| places.len()).max().unwrap_or(0);
        let is_guided = request.prompt.grammar.is_some() || request.thinking_budget.is_some();
        let patch = model.config.vision.map_or(1, |vision| vision.patch_size);
        let decoding_bytes = images.iter().map(|(_, image)| image.decoding_bytes(patch)).max().unwrap_or(0);
        self.workload =
            Some(Workload { prompt: tokens.len(), reply: request.max_tokens, image, decoding_bytes, is_guided });
        Ok(())
    }

    /// Puts throughput first: as many of so many requests as fit share every sweep, and state is kept only for the
    /// starts that they have in common.
    pub fn expect_batch(&mut self, requests: usize) {
        self.batch = Some(requests.max(1));
    }

    /// Sets aside no memory for images, schemas or large requests.
    #[doc(hidden)]
    pub fn expect_typing(&mut self) {
        self.is_typed = true;
    }

    /// For a benchmark: this many replies at once to prompts of one token, or one to a longer prompt.
    pub(crate) fn expect(&mut self, prompt: usize, reply: usize, streams: usize) {
        self.workload = Some(Workload {
            prompt: prompt.max(streams),
            reply: Some(reply + 1),
            image: 0,
            decoding_bytes: 0,
            is_guided: false,
        });
        (self.sequences, self.batch, self.drafts, self.keeps_state) = (Some(streams), Some(streams), false, false);
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        let counts = [
            ("threads", self.threads, 1024),
            ("sequences", self.sequences, 4096),
            ("context", self.context, usize::MAX),
            ("sweep rows", self.sweep_rows, usize::MAX),
        ];
        match counts.into_iter().find(|(_, count, most)| count.is_some_and(|count| count == 0 || count > *most)) {
            Some((name, Some(0), _)) => Err(crate::Error::Request(format!("{name} must be at least 1"))),
            Some((name, _, most)) => Err(crate::Error::Request(format!("{name} must be at most {most}"))),
            None => Ok(()),
        }
    }
}
