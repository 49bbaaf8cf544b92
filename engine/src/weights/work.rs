//! What is set aside for rows and sequences, in the memory where kernels work. Pure logic.

use super::catalog::Catalog;
use super::machine::Machine;
use super::pool::Pool;
use crate::backend::Memory;
use crate::settings::Settings;

/// The positions that each further sequence is given at the least.
const SHORT_CONTEXT: u64 = 1024;
/// For requests that people wait for, and for a batch: the share of memory that sequences get, and the most of them.
const SEQUENCES: [(u64, u64); 2] = [(16, 16), (2, 512)];
const DRAFT_ROWS: u64 = 16;
/// No image has more tokens, once it has been shrunk.
const LARGEST_IMAGE: u64 = 17_000;

/// What the forward pass needs beside its weights, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub sweep: usize,
    pub row: usize,
    /// What a row takes of the host's memory on its way to a card.
    pub embedded_row: usize,
    /// How much of `row` it needs between layers.
    pub resting_row: usize,
    /// What a draft's row needs on top.
    pub draft_row: usize,
    /// Attention takes rows in chunks, so this is needed for at most `chunk` of them.
    pub chunk_row: usize,
    pub chunk: usize,
    /// What a row takes of the largest single buffer.
    pub widest_row: usize,
    pub logits: usize,
    pub sequence: usize,
    pub position: usize,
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

#[derive(Clone, Debug)]
pub struct Work {
    /// The most rows in a sweep, and how many of them may be drafts.
    pub sweep_rows: usize,
    pub draft_rows: usize,
    /// The most requests that are live at once, and the most positions in one.
    pub sequences: usize,
    pub context: usize,
    /// For the state of all the live requests. What they leave is lent to snapshots.
    pub live_bytes: usize,
    /// How many snapshots there is always room for.
    pub snapshots: usize,
    pub spare_bytes: usize,
    /// The vision tower works in the rows' memory, and has this much with what is added for it.
    pub image_bytes: usize,
    /// The most tokens in an image.
    pub image_tokens: usize,
}

impl Work {
    pub fn reserve(
        pool: &mut Pool,
        catalog: &Catalog,
        footprint: &Footprint,
        machine: &Machine,
        settings: &Settings,
    ) -> Self {
        // A GPU's buffers are rounded up, and it keeps a sweep's worth of spare ones.
        let is_gpu = machine.device.memory != Memory::Host;
        let lasting = |bytes: usize| if is_gpu { bytes + bytes / 8 } else { bytes };
        let passing = |bytes: usize| if is_gpu { bytes + lasting(bytes) } else { bytes };
        let vectors = catalog.vectors.iter().flat_map(|vector| &vector.parts);
        let vector_bytes: usize = vectors.map(|(span, dtype)| span.len * 32 / dtype.bitsize()).sum();
        pool.taken += (lasting(vector_bytes) + passing(footprint.sweep)) as u64;

        let (sequence, position, workload) =
            (lasting(footprint.state(1, 0)), lasting(footprint.position), settings.workload);
        let (fraction, most) = SEQUENCES[usize::from(settings.batch.is_some())];
        let fitting =
            (pool.left() / fraction / (sequence as u64 + SHORT_CONTEXT * position as u64)).clamp(1, most) as usize;
        let sequences = settings.sequences.unwrap_or(fitting).min(settings.batch.unwrap_or(usize::MAX));
        pool.taken += (sequences * sequence) as u64;

        let longest = footprint.longest_context as u64;
        let (prompt, reply) = workload.map_or((0, None), |workload| (workload.prompt as u64, workload.reply));
        let wanted = reply.map_or(longest, |reply| prompt.saturating_add(reply as u64)).min(longest);
        let least = settings.context.map_or(prompt + SHORT_CONTEXT, |context| context as u64).min(wanted);
        let context = pool.take(position, 32, (least, if settings.context.is_some() { least } else { wanted })) as u64;
        let [least, most] = [context.min(SHORT_CONTEXT), context].map(|each| each * (sequences as u64 - 1));
        let positions =
            context as usize + pool.take(position, 32, (least, if settings.context.is_some() { most } else { least }));

        let snapshots = match (settings.keeps_state, workload) {
            (false, _) => (0, 0),
            // One request can only leave snapshots for later ones on disk.
            (_, Some(_)) => (0, if settings.state_home.is_some() { (prompt / 64).min(4) } else { 0 }),
            _ => (1, 64),
        };
        let snapshots = pool.take(sequence, 32, snapshots);
        let has_drafts = settings.drafts || workload.is_none_or(|workload| workload.is_guided);
        let draft_rows = pool.take(
            lasting(footprint.draft_row),
            128,
            (0, u64::from(has_drafts) * DRAFT_ROWS * sequences.min(4) as u64),
        );

        // A second sweep of a prompt reads nearly every expert again, so a known prompt may take more.
        let (fraction, wanted) = if prompt > 0 { (4, prompt + draft_rows as u64) } else { (16, positions as u64) };
        let fraction = if settings.sweep_rows.is_some() {
            2
        } else if settings.batch.is_some() {
            4
        } else {
            fraction
        };
        let most = wanted.min((machine.device.largest_buffer / footprint.widest_row) as u64);
        let most = most.min(settings.sweep_rows.map_or(most, |rows| rows as u64));
        let (row, chunk_row) = (passing(footprint.row), passing(footprint.chunk_row));
        let chunk = pool.take(row + chunk_row, fraction, (1, most.min(footprint.chunk as u64)));
        let rows = chunk + if chunk < footprint.chunk { 0 } else { pool.take(row, fraction, (0, most - chunk as u64)) };

        let (image_token, for_rows) = (lasting(footprint.image_token).max(1), rows * row + chunk * chunk_row);
        let lacking = |tokens: u64| tokens.saturating_sub((for_rows / image_token) as u64);
        let (least, most) = workload.map_or((0, context.min(LARGEST_IMAGE)), |workload| (workload.image as u64, 0));
        let image_tokens = for_rows / image_token + pool.take(image_token, 64, (lacking(least), lacking(most)));
        Self {
            sweep_rows: rows,
            draft_rows,
            sequences,
            context: context as usize,
            live_bytes: footprint.state(sequences, positions),
            snapshots,
            spare_bytes: footprint.sweep + rows * footprint.row + chunk * footprint.chunk_row,
            image_bytes: image_tokens * footprint.image_token,
            image_tokens: image_tokens.min(machine.device.largest_buffer / footprint.widest_image_token.max(1)),
        }
    }
}
