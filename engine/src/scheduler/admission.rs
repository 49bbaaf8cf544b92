//! Sharing out the memory for state: which requests run, and how much else may be kept.

use super::{Generation, Queue, Scheduler};
use crate::model::Sequence;

impl Scheduler {
    /// The bytes of state that the live requests will have after their next sweeps.
    fn live_bytes(&self) -> usize {
        self.live().map(|generation| self.plan.footprint.state(1, generation.tokens.len())).sum()
    }

    /// How many snapshots the sweeps under way will leave.
    pub(super) fn cuts_under_way(&self) -> usize {
        self.flights.iter().flatten().flat_map(|flight| &flight.sweep.segments).map(|segment| segment.cuts.len()).sum()
    }

    /// Makes what is kept give way to the live requests, to one that is about to join them, and to so many new cuts.
    pub(super) fn trim(&mut self, newcomer: Option<&Generation>, cuts: usize) {
        let (footprint, work) = (&self.plan.footprint, &self.plan.work);
        let joining = newcomer.map_or(0, |generation| footprint.state(1, generation.tokens.len()));
        let taken = self.live_bytes() + joining + footprint.state(self.cuts_under_way() + cuts, 0);
        let room = (work.live_bytes + footprint.state(work.snapshots, 0)).saturating_sub(taken);
        let heirs: Vec<_> = self.idle.iter().map(|(generation, _)| generation).chain(newcomer).collect();
        self.kept.shrink_to(room, &heirs, footprint, self.pass.page);
    }

    /// Replies grow, so the youngest may have to go back to the queue, and later be prefilled again.
    pub(super) fn make_way(&mut self, queue: &mut Queue) {
        while self.live_bytes() > self.plan.work.live_bytes
            && self.live().count() > 1
            && let youngest = self.live().map(|generation| generation.number).max()
            && let Some((generation, sequence)) =
                self.idle.pop_if(|(generation, _)| Some(generation.number) == youngest)
        {
            if let Some(saved) = self.saved.as_mut().filter(|_| !generation.is_private()) {
                saved.save(&self.pass, &generation.snapshot(sequence, None));
            }
            queue.put_back(generation);
        }
    }

    /// In the order of arrival.
    pub(super) fn admit(&mut self, queue: &mut Queue) {
        while let Some(mut generation) = queue.waiting.pop_front_if(|next| self.has_room_for(next)) {
            generation.start(&self.model);
            let sequence = self.head_start(&mut generation);
            self.rest(generation, sequence);
        }
    }

    fn has_room_for(&self, next: &Generation) -> bool {
        let (footprint, work) = (&self.plan.footprint, &self.plan.work);
        let need = footprint.state(1, next.tokens.len());
        // With room to grow by half a page, or it would soon give way again.
        let growth = footprint.state(0, next.room_left(work.context).min(self.pass.page / 2));
        let count = self.live().count();
        count < work.sequences && (count == 0 || self.live_bytes() + need + growth <= work.live_bytes)
    }

    /// Makes room for a newcomer, and takes it as far as any snapshot in memory or on disk can.
    fn head_start(&mut self, generation: &mut Generation) -> Sequence {
        let in_memory = self.kept.find(generation).cloned();
        if let (Some(saved), Some(snapshot)) = (&self.saved, &in_memory)
            && !generation.is_private()
        {
            saved.touch(&snapshot.marks);
        }
        self.trim(Some(generation), 0);
        let reached = in_memory.as_ref().map_or(0, |snapshot| snapshot.sequence.len);
        let on_disk = self.saved.as_ref().and_then(|saved| saved.find(&self.pass, generation, reached));
        on_disk.or(in_memory).map(|snapshot| generation.resume(&self.model, &snapshot)).unwrap_or_default()
    }
}
