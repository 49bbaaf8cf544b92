//! What a sweep costs, by the bytes that its tokens add. Pure logic.

use super::{Catalog, Machine, Owner, Plan};
use crate::backend::{Memory, Tier};

/// How often a trained drafter's first drafts are all kept: what is published of one for K3.1, over all kinds of text.
pub const USUAL_ACCEPTANCE: [f32; 7] = [0.79, 0.61, 0.46, 0.35, 0.27, 0.21, 0.17];
/// For a share of a layer's experts in memory, the share of a token's that are among them: see `docs/performance.md`.
const HITS: [(f64, f64); 6] = [(0.0, 0.0), (0.0134, 0.27), (0.027, 0.40), (0.054, 0.53), (0.22, 0.78), (1.0, 1.0)];
/// Typical rates in bytes a second, and the seconds of a layer's small operations. Only their ratios matter.
const STORAGE: f64 = 7e9;
const NETWORK: f64 = 1.25e8;
const UPLOAD: f64 = 25e9;
const LAYER: f64 = 2e-4;

/// How often each draft is kept once all before it are, from cumulative rates.
pub fn conditional(rates: &[f32]) -> impl Iterator<Item = f32> {
    rates.iter().zip([&1.0].into_iter().chain(rates)).map(|(rate, before)| rate / before.max(f32::MIN_POSITIVE))
}

/// The share of a layer's experts that runs of consecutive tokens want, where one token wants the share `chosen`. In
/// K3's traces, a run of `n` wants as many as `n^0.75` tokens would if they chose at random.
pub fn share_wanted(chosen: f64, runs: &[usize]) -> f64 {
    1.0 - (1.0 - chosen).powf(runs.iter().map(|&tokens| (tokens as f64).powf(0.75)).sum())
}

/// How much of a sweep's experts a cache has, given the share of them all that it holds, and how many times one token's
/// the sweep wants.
pub fn share_hit(cached: f64, times: f64) -> f64 {
    let share = cached / times;
    let [(x0, y0), (x1, y1)] = *HITS.array_windows().find(|[_, (x, _)]| share <= *x).unwrap_or(&[HITS[4], HITS[5]]);
    cached.max(y0 + (y1 - y0) * (share - x0) / (x1 - x0))
}

/// In seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct SweepCost {
    /// Whatever its tokens: the spine, and a drafter's block if there is one.
    pub fixed: f64,
    /// The arithmetic of each.
    pub token: f64,
    /// Reading every expert from storage, and from memory.
    pub stored_experts: f64,
    pub experts: f64,
    /// The shares of the experts that a token wants, and that are cached.
    pub chosen: f64,
    pub cached: f64,
}

impl SweepCost {
    pub(super) fn new(plan: &Plan, catalog: &Catalog, machine: &Machine) -> Self {
        let cores = machine.threads as f64;
        let cpu = ((1e10 * cores).min(1e11), 3e10 * cores);
        let (memory, peak) = if machine.device.memory == Memory::Host { cpu } else { (4e11, 5e12) };
        // The CPU takes about half of what lies on the host, and then each token costs it arithmetic too.
        let helped = if plan.helper.is_some() { plan.spine_in(Some(Tier::Host)) as f64 / 2.0 } else { 0.0 };
        let upload = if plan.helper.is_some() { 2.0 * UPLOAD } else { UPLOAD };
        let head = catalog.head();
        let tiles = plan.tiles.iter().filter(|tile| tile.owner != Owner::Vision).map(|tile| {
            let transfer = match tile.tier {
                None => 1.0 / STORAGE,
                Some(Tier::Host) if plan.device_budget.is_some() => 1.0 / upload,
                Some(_) => 0.0,
            };
            let uses = if tile.matrix == head && plan.footprint.block > 0 { 2.0 } else { 1.0 };
            uses * tile.row_block.span.len as f64 * (transfer + 1.0 / memory)
        });
        let block = 2.0 * (plan.footprint.block * catalog.weights_of_a_draft()) as f64 / peak;
        let count = catalog.expert_count().max(1) as f64;
        let expert_bytes = count * catalog.expert_bytes as f64;
        Self {
            fixed: tiles.sum::<f64>() + block + catalog.layers().len() as f64 * LAYER,
            token: 2.0 * catalog.weights_of_a_row() as f64 / peak + helped / (4.0 * cpu.1),
            stored_experts: expert_bytes * (1.0 / STORAGE + catalog.remote_experts / NETWORK),
            experts: expert_bytes / memory,
            chosen: catalog.chosen(),
            cached: plan.experts() as f64 / count,
        }
    }

    /// With another member's. Stages take turns, and experts are read at once, unless from the same drives.
    pub fn add(&mut self, other: &Self, shares_drives: bool) {
        let all = self.experts + other.experts;
        self.cached = (self.cached * self.experts + other.cached * other.experts) / all.max(f64::MIN_POSITIVE);
        self.fixed += other.fixed;
        self.token += other.token;
        self.experts = all;
        self.stored_experts = match shares_drives {
            true => self.stored_experts + other.stored_experts,
            false => self.stored_experts.max(other.stored_experts),
        };
    }

    /// For runs of consecutive tokens.
    pub fn seconds(&self, runs: &[usize]) -> f64 {
        let wanted = share_wanted(self.chosen, runs);
        let missed = 1.0 - share_hit(self.cached, wanted / self.chosen);
        self.fixed
            + wanted * (self.experts + missed * self.stored_experts)
            + runs.iter().sum::<usize>() as f64 * self.token
    }

    /// For a token of a reply and one of a prompt, on a chip of that peak, half of which is reached. It leaves out the
    /// reading of memory, for comparing chips that share theirs.
    pub fn on_shared_memory(&self, plan: &Plan, catalog: &Catalog, peak: f64) -> f64 {
        let experts = self.chosen * (1.0 - share_hit(self.cached, 1.0)) * self.stored_experts;
        let arithmetic = 4.0 * catalog.weights_of_a_row() as f64 / peak;
        // A reply's token also decodes each weight, which costs several times its one multiplication.
        plan.spine_in(None) as f64 / STORAGE + experts + (1.0 + 3.0) * arithmetic
    }

    /// Of so many replies together, with the best number of up to so many drafts, if those are kept as is usual.
    pub fn seconds_a_token(&self, replies: usize, most_drafts: usize) -> f64 {
        let with_drafts = |drafts: usize| {
            let tokens = 1.0 + f64::from(USUAL_ACCEPTANCE[..drafts].iter().sum::<f32>());
            self.seconds(&vec![1 + drafts; replies]) / tokens / replies as f64
        };
        (0..=most_drafts.min(USUAL_ACCEPTANCE.len())).map(with_drafts).fold(f64::MAX, f64::min)
    }
}
