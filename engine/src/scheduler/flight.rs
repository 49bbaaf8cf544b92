//! A sweep under way: its layers, the riders that leave on the way, and its end.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use super::kept::Parked;
use super::policy::{Lane, MANY_TOKENS};
use super::scoring::Scorer;
use super::{Generation, Scheduler};
use crate::activity::SweepUnderWay;
use crate::error::{Error, Result};
use crate::model::{Lap, Routes, Sweep};
use crate::open::Model;

/// For benchmarks: a sweep that has ended.
pub struct Record {
    pub start: Lap,
    pub end: Lap,
    pub rows: usize,
    /// The experts of each layer that has them.
    pub routes: Vec<Vec<usize>>,
}

pub struct Flight {
    pub sweep: Sweep,
    /// One for each segment.
    pub riders: Vec<Rider>,
    /// Its number in the trace.
    pub step: u64,
    pub start: Lap,
    pub routes: Vec<Vec<usize>>,
}

/// Where a rider's snapshots are wanted.
#[derive(Default)]
pub struct Cuts {
    pub inside: Vec<usize>,
    /// Whether another request wants to go on from its last row.
    pub is_end_awaited: bool,
}

pub struct Rider {
    pub generation: Generation,
    /// Of its rows, but for the drafts that follow them.
    pub positions: Range<usize>,
    drafts: Vec<u32>,
    accepted: usize,
    cuts: Cuts,
    /// The logits that snapshots will want, each after so many tokens.
    logits: Vec<(usize, Arc<[f32]>)>,
    /// The length that the next logits come after.
    shown: usize,
}

impl Rider {
    pub fn new(mut generation: Generation, positions: Range<usize>, drafts: Vec<u32>, cuts: Cuts) -> Self {
        generation.stats.sweeps += 1;
        generation.stats.drafted += drafts.len();
        let shown = positions.end + 1 - generation.logits_wanted(&positions);
        Self { generation, positions, drafts, accepted: 0, cuts, logits: Vec::new(), shown }
    }

    fn is_prefill(&self) -> bool {
        self.positions.start < self.generation.prompt_len
    }

    /// A prompt that waits behind another advances by a row or so, which is not worth a snapshot.
    fn is_worth_keeping(&self) -> bool {
        self.is_prefill() && (self.positions.end >= self.generation.prompt_len || self.positions.len() >= MANY_TOKENS)
    }

    /// For each row whose logits are wanted: a scorer if its score is all that is needed of them.
    fn wants(&self, rows: usize) -> impl Iterator<Item = Wanted> {
        (self.shown..self.shown + rows).map(|len| {
            let is_for_a_snapshot = len >= self.positions.end || self.cuts.inside.contains(&len);
            self.generation.scorer(len).filter(|_| !is_for_a_snapshot).map_or(Wanted::Logits(Vec::new()), Wanted::Score)
        })
    }

    /// A draft's row counts only if the draft is the token that was chosen in its place.
    fn take(&mut self, model: &Model, context: usize, logits: &[f32]) {
        let len = self.shown;
        self.shown += 1;
        if let Some(draft) = len.checked_sub(self.positions.end + 1) {
            let is_chosen = draft == self.accepted && self.generation.tokens.get(len - 1) == Some(&self.drafts[draft]);
            if !is_chosen || self.generation.reason_to_finish(context).is_some() {
                return;
            }
            self.accepted += 1;
        }
        self.generation.take(model, logits);
        let ends_prefill = len == self.positions.end && self.is_prefill();
        let ends_reply = len >= self.positions.end && self.generation.reason_to_finish(context).is_some();
        if ends_prefill || ends_reply || self.cuts.inside.contains(&len) {
            self.logits.push((len, logits.into()));
        }
    }
}

enum Wanted {
    Logits(Vec<f32>),
    Score(Scorer),
}

impl Flight {
    pub fn under_way(&self, model: &Model) -> SweepUnderWay {
        let (layers, is_prefill) = (model.config.num_hidden_layers, self.riders.iter().any(Rider::is_prefill));
        SweepUnderWay { layer: self.sweep.next_layer, layers, rows: self.sweep.rows(), is_prefill }
    }
}

impl Scheduler {
    /// Runs a lane's next layer, or its head. Fails only if the device has.
    pub(super) fn step(&mut self, lane: Lane) -> Result<()> {
        let flight = self.flights[lane as usize].take().expect("the lane is busy");
        let start = self.pass.now("");
        let outcome = if flight.sweep.next_layer == self.model.config.num_hidden_layers {
            self.land(flight, &start)
        } else {
            self.run_layer(lane, flight, &start)
        };
        self.lanes.count(lane, start.ended.elapsed());
        outcome
    }

    fn run_layer(&mut self, lane: Lane, mut flight: Flight, start: &Lap) -> Result<()> {
        let (layer, layers) = (flight.sweep.next_layer, self.model.config.num_hidden_layers);
        flight.riders.iter().for_each(|rider| rider.generation.report(layer, layers, &rider.positions));
        let stepped = flight.sweep.step(&mut self.pass, &self.model.network);
        self.account(&mut flight.riders, start);
        let noted =
            stepped.and_then(|routes| routes.map_or(Ok(()), |routes| self.note_routes(&mut flight, layer, routes)));
        if let Err(error) = noted {
            return self.fail(flight.riders, &error);
        }
        self.flights[lane as usize] = Some(flight);
        Ok(())
    }

    /// A failed sweep takes only its own riders with it, unless the device is why.
    pub(super) fn fail(&mut self, mut riders: Vec<Rider>, error: &Error) -> Result<()> {
        self.board.activity().sweeps += 1;
        riders.iter_mut().for_each(|rider| rider.generation.fail(error));
        self.pass.backend.finish()
    }

    /// Counts the work since `start`, and all that has been read since the last count, as reads outlast steps.
    pub(super) fn account(&mut self, riders: &mut [Rider], start: &Lap) {
        let laps = self.pass.laps.as_mut().map(std::mem::take).unwrap_or_default();
        let end = self.pass.now("");
        let start = &Lap { traffic: std::mem::replace(&mut self.counted, end.traffic), ..start.clone() };
        riders.iter_mut().for_each(|rider| rider.generation.account(rider.positions.start, start, &laps, &end));
        let mut activity = self.board.activity();
        activity.bytes_read += end.traffic.bytes - start.traffic.bytes;
        activity.reading_seconds += (end.traffic.busy - start.traffic.busy).as_secs_f64();
    }

    fn note_routes(&self, flight: &mut Flight, layer: usize, Routes { ids, weights, .. }: Routes) -> Result<()> {
        if let Some(mut file) = self.settings.trace.as_deref() {
            // Rust prints lists of finite numbers as JSON has them, and each f32 in its shortest form.
            let line =
                format!("{{\"step\": {}, \"layer\": {layer}, \"ids\": {ids:?}, \"w\": {weights:?}}}\n", flight.step);
            file.write_all(line.as_bytes())
                .map_err(|cause| Error::Device(format!("cannot write the trace: {cause}")))?;
        }
        if self.settings.recorder.is_some() {
            flight.routes.push(ids.clone());
        }
        let set = layer - self.model.config.first_k_dense_replace;
        self.board.post_experts(set, self.pass.weights.experts.in_memory(set), ids);
        Ok(())
    }

    /// Ends the riders that were cancelled. What a prefill has done so far is parked.
    pub(super) fn let_riders_leave(&mut self, lane: Lane) {
        while let Some(flight) = &mut self.flights[lane as usize]
            && let Some(index) = flight.riders.iter().position(|rider| rider.generation.is_cancelled())
        {
            let mut rider = flight.riders.remove(index);
            let sweep = if flight.riders.is_empty() {
                self.board.activity().sweeps += 1;
                self.flights[lane as usize].take().expect("it is there").sweep
            } else {
                flight.sweep.remove(&self.pass, index)
            };
            rider.generation.finish_if_over(self.plan.work.context);
            if rider.is_prefill() && self.settings.keeps_state {
                self.kept.park(Parked {
                    marks: rider.generation.marks[..rider.positions.end].into(),
                    positions: rider.positions,
                    sweep,
                });
            }
        }
    }

    /// Gives each rider its rows' logits, or only their scores where there are too many to hold.
    fn run_head(&mut self, sweep: &mut Sweep, riders: &mut [Rider]) -> Result<()> {
        let (model, work) = (&self.model, &self.plan.work);
        let Some(x) = sweep.head_input(&self.pass, &model.network) else { return Ok(()) };
        let owners =
            sweep.segments.iter().enumerate().flat_map(|(index, segment)| std::iter::repeat_n(index, segment.logits));
        let owners: Vec<_> = owners.collect();
        // A row of logits takes about as much memory as four rows of a sweep, which have no more use for theirs.
        let at_once = (work.sweep_rows / 4).min(64).max(work.sequences + work.draft_rows);
        if x.count <= at_once {
            let take = |row: usize, _, logits: &[f32]| riders[owners[row]].take(model, work.context, logits);
            return model.network.logits(&mut self.pass, &x, at_once, take);
        }
        let wants = riders.iter().zip(&sweep.segments).flat_map(|(rider, segment)| rider.wants(segment.logits));
        let mut wants: Vec<_> = wants.collect();
        model.network.logits(&mut self.pass, &x, at_once, |row, first, part| match &mut wants[row] {
            Wanted::Logits(logits) => logits.extend(part),
            Wanted::Score(scorer) => scorer.look(first, part),
        })?;
        model.network.logits(&mut self.pass, &x, at_once, |row, _, part| {
            if let Wanted::Score(scorer) = &mut wants[row] {
                scorer.add(part);
            }
        })?;
        for (wanted, owner) in wants.into_iter().zip(owners) {
            let rider = &mut riders[owner];
            match wanted {
                Wanted::Logits(logits) => rider.take(model, work.context, &logits),
                Wanted::Score(scorer) => {
                    rider.shown += 1;
                    rider.generation.take_score(scorer.finish());
                }
            }
        }
        Ok(())
    }

    fn land(&mut self, Flight { mut sweep, mut riders, start: launch, routes, .. }: Flight, start: &Lap) -> Result<()> {
        let (model, context, rows) = (self.model.clone(), self.plan.work.context, sweep.rows());
        let outcome = self.run_head(&mut sweep, &mut riders);
        self.account(&mut riders, start);
        if let Err(error) = outcome {
            return self.fail(riders, &error);
        }
        let segments = sweep.segments;
        self.board.activity().sweeps += 1;
        if let Some(recorder) = &self.settings.recorder {
            let _ = recorder.send(Record { start: launch, end: self.pass.now(""), rows, routes });
        }

        for (mut rider, segment) in riders.into_iter().zip(segments) {
            let (sequence, mut snapshots) = segment.commit(&self.pass, &model.network, rider.accepted);
            rider.generation.stats.accepted += rider.accepted;
            let is_milestone = rider.is_worth_keeping() || rider.generation.reason_to_finish(context).is_some();
            if rider.cuts.is_end_awaited || (is_milestone && self.settings.keeps_state && self.settings.batch.is_none())
            {
                snapshots.push(sequence.clone());
            }
            // Before the request ends, so that whatever its client does next finds them.
            for sequence in snapshots {
                let logits =
                    rider.logits.iter().find(|(len, _)| *len == sequence.len).map(|(_, logits)| logits.clone());
                self.keep(rider.generation.snapshot(sequence, logits), rider.generation.is_private());
            }
            self.rest(rider.generation, sequence);
        }
        self.trim(None, 0);
        Ok(())
    }
}
