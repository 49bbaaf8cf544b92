//! What a memory plan may spend, and on what. Sizes are bytes, and what is `None` is chosen to suit the machine.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Budget {
    pub memory: Option<u64>,
    pub gpu_memory: Option<u64>,
    pub weight_memory: Option<u64>,
    pub pinned_layers: Option<usize>,
    pub tile_bytes: usize,
    pub read_ahead: bool,
    pub prefetches: bool,
    pub help: Help,
    /// For benchmarks: a cap on the link to a discrete GPU, a second.
    pub link_rate: Option<u64>,
    pub context: Option<usize>,
    pub batch_tokens: Option<usize>,
    pub sequences: Option<usize>,
    pub drafts: bool,
    /// Whether snapshots are kept at all, and on disk too.
    pub keeps_state: bool,
    pub saves_state: bool,
    pub workload: Workload,
}

impl Budget {
    /// What is to be done is the leader's to say, and what may be spent on it each machine's owner's.
    pub fn for_work(self, leaders: &Self) -> Self {
        let Self { context, batch_tokens, sequences, drafts, keeps_state, saves_state, workload, .. } = *leaders;
        Self { context, batch_tokens, sequences, drafts, keeps_state, saves_state, workload, ..self }
    }
}

/// How the CPU works beside a discrete GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Help {
    Off,
    WhereQuicker,
    /// For tests, with a seed.
    AtRandom(u64),
}

/// What an engine will be given, so that it sets aside no more memory than that needs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Workload {
    /// How many requests there are, if nobody is waiting for any one of them.
    pub offline: Option<usize>,
    /// Whether requests are nothing but a person's typing.
    pub is_typed: bool,
    pub only: Option<OnlyRequest>,
}

/// Counts are tokens.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OnlyRequest {
    pub prompt: usize,
    pub reply: Option<usize>,
    pub largest_image: usize,
    /// What decoding its images takes.
    pub decoding_bytes: usize,
    /// Whether some of its tokens may be forced.
    pub is_constrained: bool,
}
