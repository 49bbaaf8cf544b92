//! A running batch: its layers, the sequences that leave on the way, and its end.

use std::ops::Range;
use std::sync::Arc;

use super::activity::UnderWay;
use super::policy::{MANY_TOKENS, Phase};
use super::prefix_cache::Suspended;
use super::{Scheduler, Sequence};
use crate::error::{Error, Result};
use crate::runner::{BatchId, CacheId, ExpertUse, HeadOutput, Wanted};
use crate::weights::SpanEnd;

/// For benchmarks: a batch that has ended.
pub struct Record {
    pub start: SpanEnd,
    pub end: SpanEnd,
    /// Its rows, and for each sequence how many of those were drafts, and how many drafts were kept.
    pub rows: usize,
    pub drafts: Vec<[usize; 2]>,
    /// The experts of each layer that has them.
    pub routes: Vec<Vec<usize>>,
}

pub struct RunningBatch {
    pub id: BatchId,
    pub next_layer: usize,
    /// One for each chunk.
    pub members: Vec<Scheduled>,
    pub start: SpanEnd,
    pub routes: Vec<Vec<usize>>,
}

#[derive(Default)]
pub struct SnapshotPositions {
    pub inside: Vec<usize>,
    /// Whether another request wants to go on from the chunk's last token.
    pub is_end_awaited: bool,
}

/// A sequence that has a chunk in a batch.
pub struct Scheduled {
    pub sequence: Sequence,
    /// Of its tokens, but for the drafts that follow them.
    positions: Range<usize>,
    drafts: Vec<u32>,
    accepted: usize,
    pub snapshots: SnapshotPositions,
    /// The logits that snapshots will want, each after so many tokens.
    logits: Vec<(usize, Arc<[f32]>)>,
}

impl Scheduled {
    pub fn new(
        mut sequence: Sequence,
        positions: Range<usize>,
        drafts: Vec<u32>,
        snapshots: SnapshotPositions,
    ) -> Self {
        sequence.stats.sweeps += 1;
        sequence.stats.drafted += drafts.len();
        Self { sequence, positions, drafts, accepted: 0, snapshots, logits: Vec::new() }
    }

    fn is_prefill(&self) -> bool {
        self.sequence.is_prefill(self.positions.start)
    }

    /// A prompt that waits behind another advances by a token or so, which is not worth a snapshot.
    fn is_worth_keeping(&self) -> bool {
        self.is_prefill() && (self.ends_prefill() || self.positions.len() >= MANY_TOKENS)
    }

    fn ends_prefill(&self) -> bool {
        self.positions.end >= self.sequence.given_len
    }

    /// The lengths after which it needs the head.
    fn lengths_for_head(&self) -> Range<usize> {
        self.sequence.lookup().next.min(self.positions.end + 1)..self.positions.end + 1 + self.drafts.len()
    }

    fn wanted(&self, len: usize) -> Wanted {
        match self.sequence.tokens.get(len) {
            Some(&token) if len < self.positions.end && !self.snapshots.inside.contains(&len) => {
                Wanted::Score { token, top: self.sequence.lookup().top_logprobs }
            }
            _ => Wanted::Logits,
        }
    }

    /// What follows a draft counts only if the draft is the token that was chosen in its place.
    fn take(&mut self, len: usize, output: HeadOutput, context: usize) {
        let logits = match output {
            HeadOutput::Logits(logits) => logits,
            HeadOutput::Score(score) => return self.sequence.take_score(score),
        };
        if let Some(draft) = len.checked_sub(self.positions.end + 1) {
            let is_chosen = draft == self.accepted && self.sequence.tokens.get(len - 1) == Some(&self.drafts[draft]);
            if !is_chosen || self.sequence.reason_to_finish(context).is_some() {
                return;
            }
            self.accepted += 1;
        }
        self.sequence.take(&logits);
        let ends_prefill = len == self.positions.end && self.is_prefill();
        let ends_reply = len >= self.positions.end && self.sequence.reason_to_finish(context).is_some();
        if ends_prefill || ends_reply || self.snapshots.inside.contains(&len) {
            self.logits.push((len, logits[..].into()));
        }
    }
}

impl RunningBatch {
    pub fn tokens(&self) -> usize {
        self.members.iter().map(|member| member.positions.len() + member.drafts.len()).sum()
    }

    pub fn under_way(&self, layers: usize) -> UnderWay {
        let is_prefill = self.members.iter().any(Scheduled::is_prefill);
        UnderWay { layer: self.next_layer, layers, rows: self.tokens(), is_prefill }
    }
}

impl Scheduler {
    /// Runs a batch's next layer, or its head. Fails only if the device has.
    pub(super) fn step(&mut self, phase: Phase) -> Result<()> {
        let batch = self.running[phase as usize].take().expect("a batch is running");
        let start = self.runner.now();
        let is_at_head = batch.next_layer == self.config.num_hidden_layers;
        let outcome = if is_at_head { self.finish(batch, &start) } else { self.run_layer(phase, batch, &start) };
        self.sharing.count(phase, start.ended.elapsed());
        outcome
    }

    fn run_layer(&mut self, phase: Phase, mut batch: RunningBatch, start: &SpanEnd) -> Result<()> {
        for member in &batch.members {
            member.sequence.report(batch.next_layer, self.config.num_hidden_layers, &member.positions);
        }
        let stepped = self.runner.step(&batch.id);
        self.account(&mut batch.members, start);
        match stepped {
            Ok(Some(experts)) => self.note_experts(&mut batch, experts),
            Ok(None) => {}
            Err(error) => return self.fail(batch.members, &error),
        }
        batch.next_layer += 1;
        self.running[phase as usize] = Some(batch);
        Ok(())
    }

    fn note_experts(&self, batch: &mut RunningBatch, experts: ExpertUse) {
        if self.recorder.is_some() {
            batch.routes.push(experts.used.clone());
        }
        self.monitor.post_experts(experts);
    }

    /// A failed batch takes only its own sequences with it, unless the device is why.
    pub(super) fn fail(&mut self, mut members: Vec<Scheduled>, error: &Error) -> Result<()> {
        self.monitor.activity().sweeps += 1;
        members.iter_mut().for_each(|member| member.sequence.fail(error));
        self.runner.check_device()
    }

    /// Counts the work since `start`, and all that has been read since the last count, as reads outlast steps.
    pub(super) fn account(&mut self, members: &mut [Scheduled], start: &SpanEnd) {
        let spans = self.runner.take_spans();
        let end = self.runner.now();
        let start = &SpanEnd { counters: std::mem::replace(&mut self.counted, end.counters), ..start.clone() };
        members.iter_mut().for_each(|member| member.sequence.account(member.positions.start, start, &spans, &end));
        let mut activity = self.monitor.activity();
        activity.bytes_read += end.counters.bytes - start.counters.bytes;
        activity.reading_seconds += (end.counters.busy - start.counters.busy).as_secs_f64();
    }

    /// What has been done for them so far is suspended, for a client that tries again.
    pub(super) fn remove_cancelled(&mut self, phase: Phase) {
        while let Some(batch) = &mut self.running[phase as usize]
            && let Some(index) = batch.members.iter().position(|member| member.sequence.is_cancelled())
        {
            let mut member = batch.members.remove(index);
            let next_layer = batch.next_layer;
            let batch = if batch.members.is_empty() {
                self.monitor.activity().sweeps += 1;
                self.running[phase as usize].take().expect("it is there").id
            } else {
                self.runner.split(&batch.id, index)
            };
            member.sequence.finish_if_over(self.context());
            if self.budget.keeps_state {
                let Scheduled { sequence: Sequence { cache, keys, .. }, positions, drafts, snapshots, .. } = member;
                let keys = keys[..positions.end].into();
                let snapshots = snapshots.inside;
                self.prefix_cache.suspend(Suspended { batch, next_layer, keys, positions, drafts, cache, snapshots });
            }
        }
    }

    /// Returns the uses of experts that the layers have not. Routes that are not finite fail it before any token is taken.
    fn run_head(&mut self, RunningBatch { id, members, .. }: &mut RunningBatch) -> Result<Vec<ExpertUse>> {
        let late_experts = self.runner.late_experts(id);
        let wanted = members.iter().map(|member| member.lengths_for_head().map(|len| member.wanted(len)).collect());
        let rows = members.iter().flat_map(|member| member.lengths_for_head().map(|len| (&member.sequence, len)));
        let rows: Vec<_> = rows.collect();
        let show = |row: usize, first, logits: &[f32]| rows[row].0.show_logits(rows[row].1, first, logits);
        let mut outputs = self.runner.head(id, &wanted.collect::<Vec<_>>(), &show)?.into_iter();
        let late_experts = late_experts()?;
        for member in members {
            for (len, output) in member.lengths_for_head().zip(&mut outputs) {
                member.take(len, output, self.context());
            }
        }
        self.runner.extend_drafter(id);
        Ok(late_experts)
    }

    fn finish(&mut self, mut batch: RunningBatch, start: &SpanEnd) -> Result<()> {
        let outcome = self.run_head(&mut batch);
        self.account(&mut batch.members, start);
        match outcome {
            Ok(late) => late.into_iter().for_each(|experts| self.note_experts(&mut batch, experts)),
            Err(error) => return self.fail(batch.members, &error),
        }
        self.monitor.activity().sweeps += 1;
        if let Some(recorder) = &self.recorder {
            let rows = batch.tokens();
            let drafts = batch.members.iter().map(|member| [member.drafts.len(), member.accepted]).collect();
            let _ = recorder.send(Record {
                start: batch.start,
                end: self.runner.now(),
                rows,
                drafts,
                routes: batch.routes,
            });
        }
        let accepted: Vec<_> = batch.members.iter().map(|member| member.accepted).collect();
        for (member, (cache, snapshots)) in batch.members.into_iter().zip(self.runner.commit(batch.id, &accepted)) {
            self.finish_chunk(member, cache, snapshots);
        }
        self.trim(None, 0);
        Ok(())
    }

    fn finish_chunk(&mut self, mut member: Scheduled, cache: CacheId, mut snapshots: Vec<CacheId>) {
        let is_milestone = member.is_worth_keeping() || member.sequence.reason_to_finish(self.context()).is_some();
        let keeps_milestones = self.budget.keeps_state && self.budget.workload.offline.is_none();
        if member.snapshots.is_end_awaited || (is_milestone && keeps_milestones) {
            snapshots.push(cache.clone());
        }
        // Offline, state is not kept for others, but a long prefill is not lost either.
        if !keeps_milestones && member.is_worth_keeping() && !member.ends_prefill() && !member.sequence.is_private() {
            self.runner.save(&member.sequence.snapshot(cache.clone(), None));
        }
        // Before the request ends, so that whatever its client does next finds them.
        for cache in snapshots {
            let logits = member.logits.iter().find(|(len, _)| *len == cache.len).map(|(_, logits)| logits.clone());
            self.keep(member.sequence.snapshot(cache, logits), member.sequence.is_private());
        }
        member.sequence.stats.accepted += member.accepted;
        member.sequence.cache = cache;
        self.make_idle(member.sequence);
    }
}
