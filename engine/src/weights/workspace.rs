//! What is set aside for tokens and sequences, in the memory where kernels work. Pure logic.

use serde::{Deserialize, Serialize};

use super::budget::{Budget, OnlyRequest};
use super::catalog::Catalog;
use super::machine::Machine;
use super::pool::Pool;
use crate::backend::Memory;

/// The positions that each further sequence is given at the least.
const SHORT_CONTEXT: u64 = 1024;
const DRAFT_TOKENS: u64 = 16;
/// No image has more tokens, once it has been shrunk.
const LARGEST_IMAGE: usize = 17_000;

/// What the forward pass needs beside its weights, in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub batch: usize,
    pub token: usize,
    /// What a token takes of the host's memory on its way to a discrete GPU.
    pub embedded_token: usize,
    /// How much of `token` it needs between layers.
    pub suspended_token: usize,
    /// What a draft needs on top.
    pub draft_token: usize,
    /// How many drafts the drafter makes at once: none, if there is no drafter.
    pub block: usize,
    /// Attention takes tokens in blocks, so this is needed for at most `query_block` of them.
    pub query: usize,
    pub query_block: usize,
    /// What a token takes of the largest single buffer.
    pub widest_token: usize,
    pub logits: usize,
    pub sequence: usize,
    pub position: usize,
    /// Positions in a page of MLA's cache.
    pub page: usize,
    pub longest_context: usize,
    /// What the vision tower needs for each token of an image, in all and of the largest single buffer.
    pub image_token: usize,
    pub widest_image_token: usize,
    /// What the first grammar takes of the host's memory.
    pub grammar: usize,
}

impl Footprint {
    /// For so many sequences, with so many positions among them.
    pub fn state(&self, sequences: usize, positions: usize) -> usize {
        sequences * (self.sequence + self.logits) + positions * self.position
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workspace {
    /// The most tokens in a batch, and how many of them may be drafts.
    pub batch_tokens: usize,
    pub draft_tokens: usize,
    /// The most requests that are live at once, and the most positions in one.
    pub sequences: usize,
    pub context: usize,
    /// For the state of all the live requests. What they leave is lent to snapshots.
    pub live_bytes: usize,
    /// How many snapshots there is always room for.
    pub snapshots: usize,
    pub spare_bytes: usize,
    /// The vision tower works in the tokens' memory, and has this much with what is added for it.
    pub image_bytes: usize,
    /// The most tokens in an image.
    pub image_tokens: usize,
}

impl Workspace {
    /// The leader asks no more of another member than that has room for.
    pub fn limit_to(&mut self, other: &Self) {
        self.batch_tokens = self.batch_tokens.min(other.batch_tokens);
        self.draft_tokens = self.draft_tokens.min(other.draft_tokens);
        self.sequences = self.sequences.min(other.sequences);
        self.context = self.context.min(other.context);
        self.live_bytes = self.live_bytes.min(other.live_bytes);
        self.snapshots = self.snapshots.min(other.snapshots);
    }

    /// Each step takes its share of what the ones before it have left.
    pub fn reserve(
        pool: &mut Pool,
        catalog: &Catalog,
        footprint: &Footprint,
        machine: &Machine,
        budget: &Budget,
    ) -> Self {
        let largest_buffer = machine.device.largest_buffer;
        let mut steps = Reservation { pool, footprint, budget, is_gpu: machine.device.memory != Memory::Host };
        steps.constants(catalog);
        let sequences = steps.sequences();
        let context = steps.context();
        let positions = steps.positions(sequences, context);
        let snapshots = steps.snapshots();
        let draft_tokens = steps.drafts(sequences);
        let batch_tokens = steps.batch(positions, draft_tokens, largest_buffer / footprint.widest_token);
        let image_tokens = steps.image(batch_tokens, context);
        Self {
            batch_tokens,
            draft_tokens,
            sequences,
            context,
            live_bytes: footprint.state(sequences, positions),
            snapshots,
            spare_bytes: footprint.batch
                + batch_tokens * footprint.token
                + batch_tokens.min(footprint.query_block) * footprint.query,
            image_bytes: image_tokens * footprint.image_token,
            image_tokens: image_tokens.min(largest_buffer / footprint.widest_image_token.max(1)),
        }
    }
}

struct Reservation<'a> {
    pool: &'a mut Pool,
    footprint: &'a Footprint,
    budget: &'a Budget,
    is_gpu: bool,
}

impl Reservation<'_> {
    /// A GPU's buffers are rounded up.
    fn lasting(&self, bytes: usize) -> usize {
        if self.is_gpu { bytes + bytes / 8 } else { bytes }
    }

    /// A GPU also keeps a batch's worth of spare ones.
    fn passing(&self, bytes: usize) -> usize {
        if self.is_gpu { bytes + self.lasting(bytes) } else { bytes }
    }

    fn only_request(&self) -> OnlyRequest {
        self.budget.workload.only.unwrap_or_default()
    }

    fn constants(&mut self, catalog: &Catalog) {
        let vectors =
            catalog.vectors.iter().filter(|it| catalog.holds(it.owner, it.layer)).flat_map(|vector| &vector.parts);
        let vector_bytes = vectors.map(|(span, dtype)| span.len * 32 / dtype.bitsize()).sum();
        self.pool.taken += (self.lasting(vector_bytes) + self.passing(self.footprint.batch)) as u64;
    }

    fn sequences(&mut self) -> usize {
        let offline = self.budget.workload.offline;
        let (fraction, most) = if offline.is_some() { (2, 512) } else { (16, 16) };
        let each = self.lasting(self.footprint.state(1, 0)) as u64;
        let short = each + SHORT_CONTEXT * self.lasting(self.footprint.position) as u64;
        let fitting = (self.pool.left() / fraction / short).clamp(1, most) as usize;
        let sequences = self.budget.sequences.unwrap_or(fitting).min(offline.unwrap_or(usize::MAX));
        self.pool.taken += sequences as u64 * each;
        sequences
    }

    fn context(&mut self) -> usize {
        let OnlyRequest { prompt, reply, .. } = self.only_request();
        let wanted = prompt.saturating_add(reply.unwrap_or(usize::MAX)).min(self.footprint.longest_context) as u64;
        let least = self.budget.context.map_or(prompt as u64 + SHORT_CONTEXT, |context| context as u64).min(wanted);
        let most = if self.budget.context.is_some() { least } else { wanted };
        self.pool.take(self.lasting(self.footprint.position), 32, (least, most))
    }

    /// For all the sequences together.
    fn positions(&mut self, sequences: usize, context: usize) -> usize {
        let others = sequences as u64 - 1;
        let least = others * SHORT_CONTEXT.min(context as u64);
        let most = if self.budget.context.is_some() { others * context as u64 } else { least };
        context + self.pool.take(self.lasting(self.footprint.position), 32, (least, most))
    }

    fn snapshots(&mut self) -> usize {
        let bounds = match self.budget.workload.only {
            _ if !self.budget.keeps_state => (0, 0),
            // One request can only leave snapshots for later ones on disk.
            Some(only) => (0, if self.budget.saves_state { (only.prompt as u64 / 64).min(4) } else { 0 }),
            None => (1, 64),
        };
        self.pool.take(self.lasting(self.footprint.state(1, 0)), 32, bounds)
    }

    fn drafts(&mut self, sequences: usize) -> usize {
        let has_drafts = self.budget.drafts || self.budget.workload.only.is_none_or(|only| only.is_constrained);
        let most = u64::from(has_drafts) * DRAFT_TOKENS * sequences.min(4) as u64;
        self.pool.take(self.lasting(self.footprint.draft_token), 128, (0, most))
    }

    fn batch(&mut self, positions: usize, draft_tokens: usize, most_in_a_buffer: usize) -> usize {
        let prompt = self.only_request().prompt;
        // A second batch of a prompt reads nearly every expert again, so a known prompt may take more.
        let fraction = match self.budget.batch_tokens {
            Some(_) => 2,
            None if prompt > 0 || self.budget.workload.offline.is_some() => 4,
            None => 16,
        };
        let wanted = if prompt > 0 { prompt + draft_tokens } else { positions };
        let most = wanted.min(most_in_a_buffer).min(self.budget.batch_tokens.unwrap_or(usize::MAX));
        let Footprint { token, query, query_block, .. } = *self.footprint;
        let first =
            self.pool.take(self.passing(token) + self.passing(query), fraction, (1, most.min(query_block) as u64));
        let rest = if first < query_block { 0 } else { most - first };
        first + self.pool.take(self.passing(token), fraction, (0, rest as u64))
    }

    fn image(&mut self, batch_tokens: usize, context: usize) -> usize {
        let Footprint { token, query, query_block, image_token, .. } = *self.footprint;
        let each = self.lasting(image_token).max(1);
        let in_batch =
            (batch_tokens * self.passing(token) + batch_tokens.min(query_block) * self.passing(query)) / each;
        let lacking = |tokens: usize| tokens.saturating_sub(in_batch) as u64;
        let bounds = match self.budget.workload.only {
            Some(only) => (lacking(only.largest_image), 0),
            None => (0, lacking(context.min(LARGEST_IMAGE))),
        };
        in_batch + self.pool.take(each, 64, bounds)
    }
}
