//! Putting a batch together: whose tokens, which drafts, and where to take snapshots.

use std::ops::Range;

use super::policy::{self, MANY_TOKENS, Phase};
use super::running::{RunningBatch, Scheduled, SnapshotPositions};
use super::{Queue, Scheduler, Sequence};
use crate::error::Result;
use crate::runner::{BatchId, Chunk, Draft, ImagePart};
use crate::weights::SpanEnd;

const LONGEST_DRAFT: usize = 15;
/// So many of the requests that wait are looked at for prefixes that they share.
const LOOK_AHEAD: usize = 64;

/// What one idle sequence gets of the next batch.
struct Share {
    tokens: usize,
    drafts: Vec<u32>,
    snapshots: SnapshotPositions,
}

impl Scheduler {
    /// Fails only if the device has.
    pub(super) fn schedule(&mut self, phase: Phase, queue: &Queue) -> Result<()> {
        let uncomputed: Vec<_> = self.idle.iter().map(|sequence| self.uncomputed(sequence, phase)).collect();
        if (0..uncomputed.len()).any(|index| uncomputed[index] > 0 && self.resume_suspended(phase, index, queue)) {
            return Ok(());
        }
        let room = self.sharing.room(phase, self.running.iter().flatten().map(RunningBatch::tokens).sum());
        let start = self.runner.now();
        let Some(shares) = self.share_out(&uncomputed, room, queue) else { return Ok(()) };
        self.make_room(&shares, room);

        let idle = std::mem::take(&mut self.idle).into_iter().zip(shares);
        let (members, chunks): (Vec<_>, _) = idle.filter_map(|(sequence, share)| self.chunk(sequence, share)).unzip();
        if members.is_empty() {
            return self.runner.check_device();
        }
        match self.runner.start(chunks) {
            Ok(id) => self.begin(phase, id, 0, members, start),
            Err(error) => return self.fail(members, &error),
        }
        Ok(())
    }

    /// How many tokens a sequence has for a batch of this phase.
    fn uncomputed(&self, sequence: &Sequence, phase: Phase) -> usize {
        let tokens = sequence.tokens.len() - sequence.cache.len;
        if self.sharing.phase_for(tokens) == phase && !self.waits_for_an_earlier(sequence) { tokens } else { 0 }
    }

    /// Whether an earlier request is about to work out a long prefix that this one shares.
    fn waits_for_an_earlier(&self, later: &Sequence) -> bool {
        let reached = later.cache.len;
        self.plan.workspace.snapshots > 0
            && later.prompt_len >= reached + MANY_TOKENS
            && self.live().any(|earlier| {
                earlier.number < later.number
                    && later.shared_with(earlier) >= earlier.cache.len.max(reached) + MANY_TOKENS
            })
    }

    /// Returns whether a sequence has taken up a chunk that another client left.
    fn resume_suspended(&mut self, phase: Phase, index: usize, queue: &Queue) -> bool {
        let reached = self.idle[index].cache.len;
        let layers = self.config.num_hidden_layers;
        let Some(suspended) = self.prefix_cache.take_suspended(&self.idle[index].lookup(), reached, layers) else {
            return false;
        };
        let mut snapshots = self.snapshot_positions(index, suspended.positions.end - reached, &mut 0, queue);
        // Those were fixed when the batch began.
        snapshots.inside = suspended.snapshots;
        let mut sequence = self.idle.remove(index);
        sequence.count_cached(suspended.positions.start);
        sequence.cache = suspended.cache;
        // They are of no use to a sequence that already goes further.
        let drafts = if sequence.tokens.len() == suspended.positions.end { suspended.drafts } else { Vec::new() };
        let member = Scheduled::new(sequence, suspended.positions, drafts, snapshots);
        self.begin(phase, suspended.batch, suspended.next_layer, vec![member], self.runner.now());
        true
    }

    /// `None` if no sequence gets a token.
    fn share_out(&mut self, uncomputed: &[usize], room: usize, queue: &Queue) -> Option<Vec<Share>> {
        let tokens = policy::share(uncomputed, room);
        let total = Some(tokens.iter().sum::<usize>()).filter(|&total| total > 0)?;
        let drafts = self.drafts(&tokens, (room - total).min(self.plan.workspace.draft_tokens));
        let mut spare = self.plan.workspace.snapshots.saturating_sub(self.snapshots_under_way());
        let shares = tokens.into_iter().zip(drafts).enumerate().map(|(index, (tokens, drafts))| Share {
            tokens,
            drafts,
            snapshots: self.snapshot_positions(index, tokens, &mut spare, queue),
        });
        Some(shares.collect())
    }

    /// For each idle sequence, if it gets so many tokens.
    fn drafts(&mut self, tokens: &[usize], room: usize) -> Vec<Vec<u32>> {
        let context = self.context();
        let longest = self.idle.iter().zip(tokens).map(|(sequence, &tokens)| {
            let reached = sequence.cache.len;
            let is_decoding = tokens == 1 && reached >= sequence.prompt_len && reached + 1 == sequence.tokens.len();
            if is_decoding { LONGEST_DRAFT.min(room).min(sequence.room_left(context).saturating_sub(1)) } else { 0 }
        });
        let longest: Vec<_> = longest.collect();
        let blocks = self.blocks(&longest, room);
        let proposals = self.idle.iter_mut().zip(longest).zip(blocks).map(|((sequence, most), block)| {
            if most > 0 { sequence.draft(most, block).into_iter().unzip() } else { Default::default() }
        });
        let (mut drafts, probabilities): (Vec<Vec<u32>>, Vec<Vec<f32>>) = proposals.unzip();
        let lengths = policy::draft_lengths(&probabilities, tokens, |runs| self.plan.cost.seconds(runs), room);
        for ((sequence, drafts), len) in self.idle.iter_mut().zip(&mut drafts).zip(lengths) {
            if !drafts.is_empty() {
                drafts.truncate(len);
                sequence.deal(drafts, context);
            }
        }
        drafts
    }

    /// What the trained drafter proposes, for the oldest of the idle sequences that may have drafts.
    fn blocks(&mut self, longest: &[usize], room: usize) -> Vec<Vec<Draft>> {
        let due = (0..longest.len()).filter(|&index| longest[index] > 0 && self.idle[index].wants_a_block());
        let due: Vec<_> = due.take(room.div_ceil(self.plan.footprint.block.max(1))).collect();
        let anchors: Vec<_> =
            due.iter().map(|&index| &self.idle[index]).map(|own| (&own.cache, own.tokens[own.cache.len])).collect();
        let made = self.runner.draft(&anchors, |anchor, drafts, logits| self.idle[due[anchor]].guess(drafts, logits));
        let mut blocks = vec![Vec::new(); longest.len()];
        due.into_iter().zip(made).for_each(|(index, block)| blocks[index] = block);
        blocks
    }

    /// If an idle sequence gets so many tokens. The snapshots inside them are taken from `spare`.
    fn snapshot_positions(&self, index: usize, tokens: usize, spare: &mut usize, queue: &Queue) -> SnapshotPositions {
        let sequence = &self.idle[index];
        let positions = sequence.cache.len..sequence.cache.len + tokens;
        if tokens == 0 || positions.start >= sequence.prompt_len || !self.budget.keeps_state {
            return SnapshotPositions::default();
        }
        let later = self.idle[index + 1..].iter().chain(queue.waiting.iter().take(LOOK_AHEAD));
        let shared = later.map(|later| (later.shared_with(sequence), later.cache.len.max(positions.start)));
        let mut shared: Vec<_> =
            shared.filter(|(len, reached)| *len >= reached + MANY_TOKENS).map(|(len, _)| len).collect();
        // The shortest serves them all.
        shared.sort_unstable();

        let is_end = |at: &usize| self.config.stop_tokens.contains(&sequence.tokens[at - 1]);
        let ends: Vec<_> = (1..sequence.prompt_len).filter(is_end).collect();
        // These may never be asked for, so they leave half of the room to earlier snapshots.
        let most = if self.budget.workload.offline.is_some() { 0 } else { self.plan.workspace.snapshots.div_ceil(2) };
        let likely = policy::likely_prefixes(&ends, sequence.prompt_len).filter(|at| positions.contains(at)).take(most);
        let inside = policy::first_inside(shared.iter().copied().chain(likely), &positions, *spare);
        *spare -= inside.len();
        SnapshotPositions { inside, is_end_awaited: shared.last().is_some_and(|&len| len >= positions.end) }
    }

    fn make_room(&mut self, shares: &[Share], room: usize) {
        let tokens: usize = shares.iter().map(|share| share.tokens + share.drafts.len()).sum();
        self.prefix_cache.leave_tokens(room - tokens, &self.plan.footprint);
        self.trim(None, shares.iter().map(|share| share.snapshots.inside.len()).sum());
    }

    /// `None` if the sequence has no share, or has ended over its images.
    fn chunk(
        &mut self,
        mut sequence: Sequence,
        Share { tokens, drafts, snapshots }: Share,
    ) -> Option<(Scheduled, Chunk)> {
        let positions = sequence.cache.len..sequence.cache.len + tokens;
        let images = self.encode_images(&sequence, &positions).inspect_err(|error| sequence.fail(error));
        let Some(images) = images.ok().flatten().filter(|_| tokens > 0) else {
            self.make_idle(sequence);
            return None;
        };
        let chunk = Chunk {
            request: sequence.number - 1,
            cache: sequence.cache.take(),
            tokens: [&sequence.tokens[positions.clone()], &drafts].concat(),
            drafts: drafts.len(),
            snapshots: snapshots.inside.clone(),
            images,
        };
        Some((Scheduled::new(sequence, positions, drafts, snapshots), chunk))
    }

    /// What lies among some positions. `None` if the client left meanwhile.
    fn encode_images(&mut self, sequence: &Sequence, positions: &Range<usize>) -> Result<Option<Vec<ImagePart>>> {
        let mut parts = Vec::new();
        for (pads, image) in &sequence.images {
            let part = pads.start.max(positions.start)..pads.end.min(positions.end);
            if part.is_empty() {
                continue;
            }
            let mut id = self.last_image.take().filter(|(digest, _)| *digest == image.digest).map(|(_, id)| id);
            if id.is_none() {
                self.prefix_cache.leave_tokens(0, &self.plan.footprint);
                id = self.runner.encode(image, &sequence.cancelled)?;
            }
            let Some(id) = id else { return Ok(None) };
            self.last_image = (part.end < pads.end).then(|| (image.digest, id.clone()));
            let tokens = part.start - pads.start..part.end - pads.start;
            parts.push(ImagePart { image: id, tokens, first: part.start - positions.start });
        }
        Ok(Some(parts))
    }

    fn begin(&mut self, phase: Phase, id: BatchId, next_layer: usize, mut members: Vec<Scheduled>, start: SpanEnd) {
        self.account(&mut members, &start);
        self.running[phase as usize] = Some(RunningBatch { id, next_layer, members, start, routes: Vec::new() });
    }
}
