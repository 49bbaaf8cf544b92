//! The engine's thread: puts the live requests' rows into sweeps, and turns logits into events.

mod generation;
mod sampling;
mod snapshots;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

pub use generation::Generation;

use self::snapshots::Snapshots;
use crate::error::{Error, Result};
use crate::model::{Lap, Pass, Routes, Segment, Sequence, Sweep};
use crate::open::Model;
use crate::request::{Event, Progress};
use crate::settings::Settings;
use crate::weights::Plan;

pub struct Scheduler {
    model: Arc<Model>,
    pass: Pass,
    plan: Plan,
    sequences: usize,
    trace: Option<Arc<File>>,
    sweeps: usize,
    snapshots: Option<Snapshots>,
    /// The requests that are between sweeps, oldest first.
    live: Vec<(Generation, Sequence)>,
}

/// A request in a sweep, and the positions that it has there.
type Rider = (Generation, Range<usize>);

impl Scheduler {
    pub fn new(model: Arc<Model>, pass: Pass, plan: Plan, settings: &Settings) -> Self {
        Self {
            model,
            pass,
            plan,
            sequences: settings.sequences,
            trace: settings.trace.clone(),
            sweeps: 0,
            snapshots: settings.keeps_last_request.then(Snapshots::default),
            live: Vec::new(),
        }
    }

    /// Returns when the engine has been dropped and its requests have ended.
    pub fn run(mut self, queue: &Receiver<Generation>) {
        loop {
            if self.live.is_empty() {
                let Ok(first) = queue.recv() else { return };
                self.admit(first);
            }
            while self.live.len() < self.sequences
                && let Ok(generation) = queue.try_recv()
            {
                self.admit(generation);
            }
            if !self.live.is_empty() {
                self.sweep();
            }
        }
    }

    fn admit(&mut self, mut generation: Generation) {
        let sequence = self.snapshots.as_mut().map(|kept| kept.resume(&generation.tokens)).unwrap_or_default();
        generation.stats.cached_tokens = sequence.len;
        self.keep_or_finish(generation, sequence);
    }

    fn keep_or_finish(&mut self, generation: Generation, sequence: Sequence) {
        match generation.reason_to_finish(&self.model, self.plan.context) {
            Some(reason) => generation.finish(reason),
            None => self.live.push((generation, sequence)),
        }
    }

    fn sweep(&mut self) {
        let unread: Vec<_> =
            self.live.iter().map(|(generation, sequence)| generation.tokens.len() - sequence.len).collect();
        let (mut riders, mut segments) = (Vec::new(), Vec::new());
        for ((generation, sequence), rows) in
            std::mem::take(&mut self.live).into_iter().zip(share(&unread, self.plan.sweep_rows))
        {
            if rows == 0 {
                self.keep_or_finish(generation, sequence);
                continue;
            }
            let positions = sequence.len..sequence.len + rows;
            let logits = usize::from(positions.end == generation.tokens.len());
            segments.push(Segment { sequence, tokens: generation.tokens[positions.clone()].to_vec(), logits });
            riders.push((generation, positions));
        }

        let start = self.pass.now("");
        match self.carry(&mut riders, segments, &start) {
            Ok(outcomes) => {
                for ((mut generation, _), (sequence, logits)) in riders.into_iter().zip(outcomes) {
                    self.account(&mut generation, &start);
                    if let Some(snapshots) = &mut self.snapshots {
                        snapshots.keep(&generation.tokens, &sequence, generation.prompt_len());
                    }
                    if !logits.is_empty() {
                        generation.extend(&self.model, &logits);
                    }
                    self.keep_or_finish(generation, sequence);
                }
            }
            Err(error) => riders.iter().for_each(|(generation, _)| generation.send(Err(error.clone()))),
        }
        self.pass.laps.iter_mut().for_each(Vec::clear);
        self.sweeps += 1;
    }

    /// Takes a sweep through the layers. Riders that are cancelled on the way leave it.
    fn carry(
        &mut self,
        riders: &mut Vec<Rider>,
        segments: Vec<Segment>,
        start: &Lap,
    ) -> Result<Vec<(Sequence, Vec<f32>)>> {
        let model = self.model.clone();
        let layers = model.config.num_hidden_layers;
        let mut sweep = Sweep::start(&mut self.pass, &model.network, segments)?;
        for layer in 0..layers {
            for (generation, positions) in riders.iter() {
                generation.send(Ok(Event::Progress(Progress { layer, layers, positions: positions.clone() })));
            }
            if let Some(routes) = sweep.step(&mut self.pass, &model.network)? {
                self.write_trace(layer, &routes)?;
            }

            let mut keep = Vec::new();
            for (mut generation, positions) in std::mem::take(riders) {
                let reason = generation.reason_to_finish(&model, self.plan.context);
                keep.push(reason.is_none());
                if let Some(reason) = reason {
                    self.account(&mut generation, start);
                    generation.finish(reason);
                } else {
                    riders.push((generation, positions));
                }
            }
            if riders.is_empty() {
                return Ok(Vec::new());
            } else if riders.len() < keep.len() {
                sweep.retain(&self.pass, &keep);
            }
        }
        sweep.finish(&mut self.pass, &model.network)
    }

    fn account(&self, generation: &mut Generation, start: &Lap) {
        generation.account(start, self.pass.laps.as_deref().unwrap_or_default(), &self.pass.now(""));
    }

    fn write_trace(&self, layer: usize, routes: &Routes) -> Result<()> {
        let Some(mut file) = self.trace.as_deref() else { return Ok(()) };
        // Rust prints lists of finite numbers as JSON has them, and each f32 in its shortest form.
        let Routes { ids, weights, .. } = routes;
        let line = format!("{{\"step\": {}, \"layer\": {layer}, \"ids\": {ids:?}, \"w\": {weights:?}}}\n", self.sweeps);
        file.write_all(line.as_bytes()).map_err(|cause| Error::Device(format!("cannot write the trace: {cause}")))
    }
}

/// How many of each request's unread tokens a sweep takes: one each while there is room, then the rest by seniority.
fn share(unread: &[usize], mut room: usize) -> Vec<usize> {
    let mut shares = vec![0; unread.len()];
    for most in [1, usize::MAX] {
        for (share, unread) in shares.iter_mut().zip(unread) {
            let more = (unread - *share).min(most).min(room);
            (*share, room) = (*share + more, room - more);
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_prompt_leaves_a_row_for_each_reply() {
        assert_eq!(super::share(&[100, 1, 7, 1], 10), [7, 1, 1, 1]);
        assert_eq!(super::share(&[3, 1, 7], 100), [3, 1, 7]);
        assert_eq!(super::share(&[1, 1, 1], 2), [1, 1, 0]);
    }
}
