//! Sharing out the memory for caches: which requests run, and how much else may be kept.

use std::collections::HashSet;

use super::{Queue, Scheduler, Sequence};
use crate::weights::Plan;

impl Scheduler {
    /// What the live sequences' caches will take after their next batches.
    fn live_bytes(&self) -> usize {
        self.live().map(|sequence| self.plan.footprint.state(1, sequence.tokens.len())).sum()
    }

    /// How many snapshots the running batches will leave.
    pub(super) fn snapshots_under_way(&self) -> usize {
        self.scheduled().map(|member| member.snapshots.inside.len()).sum()
    }

    /// Makes the prefix cache give way to the live sequences, to one that is about to join them, and to new snapshots.
    pub(super) fn trim(&mut self, newcomer: Option<&Sequence>, snapshots: usize) {
        let Plan { footprint, workspace, .. } = &self.plan;
        let joining = newcomer.map_or(0, |sequence| footprint.state(1, sequence.tokens.len()));
        let taken = self.live_bytes() + joining + footprint.state(self.snapshots_under_way() + snapshots, 0);
        let room = (workspace.live_bytes + footprint.state(workspace.snapshots, 0)).saturating_sub(taken);
        let live_pages: HashSet<_> = self.live().chain(newcomer).flat_map(|live| live.cache.pages.clone()).collect();
        let reusers: Vec<_> = self.idle.iter().chain(newcomer).collect();
        self.prefix_cache.shrink_to(room, &reusers, &live_pages, footprint);
    }

    /// Replies grow, so the youngest may have to go back to the queue, and later be prefilled again.
    pub(super) fn preempt(&mut self, queue: &mut Queue) {
        while self.live_bytes() > self.plan.workspace.live_bytes
            && self.live().count() > 1
            && let youngest = self.live().map(|sequence| sequence.number).max()
            && let Some(mut sequence) = self.idle.pop_if(|sequence| Some(sequence.number) == youngest)
        {
            let cache = std::mem::take(&mut sequence.cache);
            if !sequence.is_private() {
                self.runner.save(&sequence.snapshot(cache, None));
            }
            queue.put_back(sequence);
        }
    }

    /// In the order of arrival.
    pub(super) fn admit(&mut self, queue: &mut Queue) {
        while let Some(mut sequence) = queue.waiting.pop_front_if(|next| self.has_room_for(next)) {
            sequence.start(self.context());
            if sequence.reason_to_finish(self.context()).is_none() {
                self.look_up_prefix(&mut sequence);
            }
            self.make_idle(sequence);
        }
    }

    fn has_room_for(&self, next: &Sequence) -> bool {
        let Plan { footprint, workspace, .. } = &self.plan;
        // With room to grow by half a page, or it would soon be preempted.
        let need = footprint.state(1, next.tokens.len() + next.room_left(workspace.context).min(footprint.page / 2));
        let count = self.live().count();
        count < workspace.sequences && (count == 0 || self.live_bytes() + need <= workspace.live_bytes)
    }

    /// Makes room for a newcomer, and takes it as far as any snapshot in memory or on disk can.
    fn look_up_prefix(&mut self, sequence: &mut Sequence) {
        let in_memory = self.prefix_cache.find(&sequence.lookup()).cloned();
        if let Some(snapshot) = &in_memory {
            sequence.cache = snapshot.cache.clone();
            self.runner
                .saved
                .iter()
                .filter(|_| !sequence.is_private())
                .for_each(|saved| _ = saved.touch(&snapshot.keys));
        }
        self.trim(Some(sequence), 0);
        if let Some(snapshot) = self.runner.load(&sequence.lookup(), sequence.cache.len).or(in_memory) {
            sequence.resume(&snapshot);
        }
    }
}
