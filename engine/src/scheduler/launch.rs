//! Putting a sweep together: whose rows, which drafts, and where to take snapshots.

use super::flight::{Cuts, Flight, Rider};
use super::policy::{self, Lane, MANY_TOKENS};
use super::{Generation, Queue, Scheduler};
use crate::error::Result;
use crate::model::{Lap, Segment, Sequence, Sweep};

const LONGEST_DRAFT: usize = 15;
/// So many of the requests that wait are looked at for prefixes that they share.
const LOOK_AHEAD: usize = 64;

impl Scheduler {
    /// Fails only if the device has.
    pub(super) fn launch(&mut self, lane: Lane, queue: &Queue) -> Result<()> {
        let room = self.lanes.room(lane, self.flights.iter().flatten().map(|flight| flight.sweep.rows()).sum());
        let unread = self.idle.iter().map(|(generation, sequence)| {
            let unread = generation.tokens.len() - sequence.len;
            let rides = self.lanes.lane_for(unread) == lane && !self.waits_for_a_senior(generation, sequence.len);
            if rides { unread } else { 0 }
        });
        let unread: Vec<_> = unread.collect();
        if (0..unread.len()).any(|index| unread[index] > 0 && self.unpark(lane, index, queue)) {
            return Ok(());
        }
        let shares = policy::share(&unread, room);
        let rows: usize = shares.iter().sum();
        if rows == 0 {
            return Ok(());
        }
        let drafts = self.drafts(&shares, (room - rows).min(self.plan.work.draft_rows));
        let mut spare_cuts = self.plan.work.snapshots.saturating_sub(self.cuts_under_way());
        let cuts: Vec<_> =
            (0..shares.len()).map(|index| self.cuts(index, shares[index], &mut spare_cuts, queue)).collect();
        self.kept.leave_rows(room - rows - drafts.iter().map(Vec::len).sum::<usize>(), &self.plan);
        self.trim(None, cuts.iter().map(|cuts| cuts.inside.len()).sum());

        let start = self.pass.now("");
        let (mut riders, mut segments) = (Vec::new(), Vec::new());
        let seats = shares.into_iter().zip(drafts).zip(cuts);
        for ((mut generation, sequence), ((share, drafts), cuts)) in
            std::mem::take(&mut self.idle).into_iter().zip(seats)
        {
            let positions = sequence.len..sequence.len + share;
            let images = match self.see(&generation, &positions).inspect_err(|error| generation.fail(error)) {
                Ok(Some(images)) if share > 0 => images,
                _ => {
                    self.rest(generation, sequence);
                    continue;
                }
            };
            segments.push(Segment {
                sequence,
                tokens: [&generation.tokens[positions.clone()], &drafts].concat(),
                logits: generation.logits_wanted(&positions) + drafts.len(),
                drafts: drafts.len(),
                cuts: cuts.inside.iter().copied().map(Sequence::cut_at).collect(),
                images,
                drafted: Vec::new(),
            });
            riders.push(Rider::new(generation, positions, drafts, cuts));
        }
        if riders.is_empty() {
            return self.pass.backend.finish();
        }
        match Sweep::start(&mut self.pass, &self.model.network, segments) {
            Ok(sweep) => self.take_off(lane, sweep, riders, start),
            Err(error) => return self.fail(riders, &error),
        }
        Ok(())
    }

    fn take_off(&mut self, lane: Lane, sweep: Sweep, mut riders: Vec<Rider>, start: Lap) {
        self.account(&mut riders, &start);
        self.flights[lane as usize] = Some(Flight { sweep, riders, step: self.launched, start, routes: Vec::new() });
        self.launched += 1;
    }

    /// Returns whether a request has taken up a prefill that another client left.
    fn unpark(&mut self, lane: Lane, index: usize, queue: &Queue) -> bool {
        let (generation, sequence) = &self.idle[index];
        let Some(mut parked) = self.kept.unpark(generation, sequence.len, self.model.config.num_hidden_layers) else {
            return false;
        };
        let mut cuts = self.cuts(index, parked.positions.end - sequence.len, &mut 0, queue);
        let (mut generation, _) = self.idle.remove(index);
        generation.count_cached(parked.positions.start);
        let segment = &mut parked.sweep.segments[0];
        segment.logits = generation.logits_wanted(&parked.positions);
        // Those were fixed when the sweep began.
        cuts.inside = segment.cuts.iter().map(|cut| cut.len).collect();
        let rider = Rider::new(generation, parked.positions, Vec::new(), cuts);
        self.take_off(lane, parked.sweep, vec![rider], self.pass.now(""));
        true
    }

    /// Whether an older request is about to work out a long start that this one shares.
    fn waits_for_a_senior(&self, junior: &Generation, reached: usize) -> bool {
        let idle = self.idle.iter().map(|(generation, sequence)| (generation, sequence.len));
        let mut others = idle.chain(self.riders().map(|rider| (&rider.generation, rider.positions.start)));
        self.plan.work.snapshots > 0
            && junior.prompt_len >= reached + MANY_TOKENS
            && others.any(|(senior, done)| {
                senior.number < junior.number && junior.shared_with(senior) >= done.max(reached) + MANY_TOKENS
            })
    }

    /// For each request that is between sweeps, if so many of its rows ride.
    fn drafts(&mut self, shares: &[usize], room: usize) -> Vec<Vec<u32>> {
        let proposals = self.idle.iter_mut().zip(shares).map(|((generation, sequence), &share)| {
            let is_decoding =
                share == 1 && sequence.len >= generation.prompt_len && sequence.len + 1 == generation.tokens.len();
            let most = LONGEST_DRAFT.min(room).min(generation.room_left(self.plan.work.context).saturating_sub(1));
            if is_decoding && most > 0 { generation.draft(most).into_iter().unzip() } else { (Vec::new(), Vec::new()) }
        });
        let (mut drafts, chances): (Vec<Vec<u32>>, Vec<Vec<f32>>) = proposals.unzip();
        let lengths = policy::draft_lengths(&chances, shares.iter().sum(), self.plan.row_cost, room);
        drafts.iter_mut().zip(lengths).for_each(|(drafts, len)| drafts.truncate(len));
        drafts
    }

    /// Where to take snapshots if so many of a request's rows ride. Those inside them are taken from `spare`.
    fn cuts(&self, index: usize, rows: usize, spare: &mut usize, queue: &Queue) -> Cuts {
        let (generation, sequence) = &self.idle[index];
        let positions = sequence.len..sequence.len + rows;
        if rows == 0 || positions.start >= generation.prompt_len || !self.settings.keeps_state {
            return Cuts::default();
        }
        let juniors = self.idle[index + 1..].iter().map(|(junior, sequence)| (junior, sequence.len));
        let juniors = juniors.chain(queue.waiting.iter().take(LOOK_AHEAD).map(|junior| (junior, 0)));
        let shared = juniors.map(|(junior, reached)| (junior.shared_with(generation), reached.max(positions.start)));
        let mut shared: Vec<_> =
            shared.filter(|(len, reached)| *len >= reached + MANY_TOKENS).map(|(len, _)| len).collect();
        // The shortest serves them all.
        shared.sort_unstable();

        let is_end = |at: &usize| self.model.config.stop_tokens.contains(&generation.tokens[at - 1]);
        let ends: Vec<_> = (1..generation.prompt_len).filter(is_end).collect();
        // These may never be asked for, so they leave half of the room to earlier snapshots.
        let most = if self.settings.batch.is_some() { 0 } else { self.plan.work.snapshots.div_ceil(2) };
        let landmarks = policy::landmarks(&ends, generation.prompt_len).filter(|at| positions.contains(at)).take(most);
        let inside = policy::cuts(shared.iter().copied().chain(landmarks), &positions, *spare);
        *spare -= inside.len();
        Cuts { inside, is_end_awaited: shared.last().is_some_and(|&len| len >= positions.end) }
    }
}
