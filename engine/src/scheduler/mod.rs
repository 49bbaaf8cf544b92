//! The engine's thread: puts the live requests' rows into sweeps, and turns logits into events.

mod generation;
mod queue;
mod sampling;
mod snapshots;
mod stops;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use generation::Generation;
pub use queue::{Queue, Totals};

use self::snapshots::Snapshots;
use crate::awake::Awake;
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
    recorder: Option<std::sync::mpsc::Sender<Record>>,
    snapshots: Option<Snapshots>,
    /// The requests that are between sweeps, oldest first.
    live: Vec<(Generation, Sequence)>,
}

/// For benchmarks: a sweep that has ended.
pub struct Record {
    pub start: Lap,
    pub end: Lap,
    pub rows: usize,
    /// The experts of each layer that has them.
    pub routes: Vec<Vec<usize>>,
}

/// A request in a sweep, and the positions that it has there.
type Rider = (Generation, Range<usize>);

/// Serves requests until the engine has been dropped and they have ended. When the device fails, so do the requests on
/// it, and the next request has `restart` set everything up again.
pub fn serve(first: Scheduler, mut queue: Queue, mut restart: impl FnMut() -> Result<Scheduler>) {
    let (mut sound, broken) = (Some(first), |_| Err(Error::Device("the GPU cannot be opened again; restart".into())));
    while queue.wait() {
        let _awake = Awake::keep();
        // wgpu panics on some failures of a device: in using it, in closing it, and in opening it again.
        let scheduler =
            sound.take().map_or_else(|| catch_unwind(AssertUnwindSafe(&mut restart)).unwrap_or_else(broken), Ok);
        match scheduler {
            Ok(mut scheduler) => {
                let work = AssertUnwindSafe(|| if scheduler.work(&mut queue) { Some(scheduler) } else { None });
                sound = catch_unwind(work).unwrap_or(None);
            }
            Err(error) => queue.pop().iter().for_each(|generation| generation.send(Err(error.clone()))),
        }
    }
}

impl Scheduler {
    pub fn new(model: Arc<Model>, pass: Pass, plan: Plan, settings: &Settings) -> Self {
        let (sequences, trace) = (settings.sequences, settings.trace.clone());
        let snapshots = settings.keeps_last_request.then(Snapshots::default);
        Self { model, pass, plan, sequences, trace, recorder: settings.recorder.clone(), snapshots, live: Vec::new() }
    }

    /// Until there is nothing to do. Returns whether the device still works.
    fn work(&mut self, queue: &mut Queue) -> bool {
        loop {
            while self.live.len() < self.sequences
                && let Some(mut generation) = queue.pop()
            {
                let sequence =
                    self.snapshots.as_mut().map(|kept| kept.resume(generation.skippable())).unwrap_or_default();
                generation.stats.cached_tokens = sequence.len;
                self.keep_or_finish(generation, sequence);
            }
            if self.live.is_empty() {
                return true;
            } else if !self.sweep(queue)
                && let Err(error) = self.pass.backend.finish()
            {
                self.live.iter().for_each(|(generation, _)| generation.send(Err(error.clone())));
                return false;
            }
        }
    }

    fn keep_or_finish(&mut self, generation: Generation, sequence: Sequence) {
        match generation.reason_to_finish(self.plan.context) {
            Some(reason) => generation.finish(reason),
            None => self.live.push((generation, sequence)),
        }
    }

    /// Returns whether it succeeded.
    fn sweep(&mut self, queue: &mut Queue) -> bool {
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
            let (tokens, logits) =
                (generation.tokens[positions.clone()].to_vec(), generation.logits_wanted(&positions));
            segments.push(Segment { sequence, tokens, logits });
            riders.push((generation, positions));
        }

        let start = self.pass.now("");
        let outcome = self.carry(&mut riders, segments, &start, queue);
        queue.totals.sweeps.fetch_add(1, Relaxed);
        queue.totals.bytes_read.fetch_add(self.pass.now("").traffic.bytes - start.traffic.bytes, Relaxed);
        let has_succeeded = outcome.is_ok();
        match outcome {
            Ok(sequences) => {
                for (mut rider, sequence) in riders.into_iter().zip(sequences) {
                    self.account(&mut rider, &start);
                    if let Some(snapshots) = &mut self.snapshots {
                        snapshots.keep(&rider.0.tokens, &sequence, rider.0.prompt_len());
                    }
                    self.keep_or_finish(rider.0, sequence);
                }
            }
            Err(error) => riders.iter().for_each(|(generation, _)| generation.send(Err(error.clone()))),
        }
        self.pass.laps.iter_mut().for_each(Vec::clear);
        has_succeeded
    }

    /// Takes a sweep through the layers, and gives the riders their logits. Those that are cancelled on the way leave.
    fn carry(
        &mut self,
        riders: &mut Vec<Rider>,
        segments: Vec<Segment>,
        start: &Lap,
        queue: &mut Queue,
    ) -> Result<Vec<Sequence>> {
        let model = self.model.clone();
        let layers = model.config.num_hidden_layers;
        let mut sweep = Sweep::start(&mut self.pass, &model.network, segments)?;
        let mut all_routes = Vec::new();
        for layer in 0..layers {
            for (generation, positions) in riders.iter() {
                generation.send(Ok(Event::Progress(Progress { layer, layers, positions: positions.clone() })));
            }
            if let Some(routes) = sweep.step(&mut self.pass, &model.network)? {
                self.write_trace(queue.totals.sweeps.load(Relaxed), layer, &routes)?;
                all_routes.push(routes.ids);
            }
            queue.drop_finished();

            let mut keep = Vec::new();
            for mut rider in std::mem::take(riders) {
                let reason = rider.0.reason_to_finish(self.plan.context);
                keep.push(reason.is_none());
                if let Some(reason) = reason {
                    self.account(&mut rider, start);
                    rider.0.finish(reason);
                } else {
                    riders.push(rider);
                }
            }
            if riders.is_empty() {
                return Ok(Vec::new());
            } else if riders.len() < keep.len() {
                sweep.retain(&self.pass, &keep);
            }
        }
        // A row of logits takes about as much memory as four rows of a sweep, which have no more use for theirs.
        let at_once = (self.plan.sweep_rows / 4).min(64).max(self.sequences);
        let sequences =
            sweep.finish(&mut self.pass, &model.network, at_once, |rider, logits| riders[rider].0.take(&model, logits));
        if let Some(recorder) = &self.recorder {
            let rows = riders.iter().map(|(_, positions)| positions.len()).sum();
            let _ = recorder.send(Record { start: start.clone(), end: self.pass.now(""), rows, routes: all_routes });
        }
        sequences
    }

    fn account(&self, (generation, positions): &mut Rider, start: &Lap) {
        generation.account(positions, start, self.pass.laps.as_deref().unwrap_or_default(), &self.pass.now(""));
    }

    fn write_trace(&self, step: u64, layer: usize, routes: &Routes) -> Result<()> {
        let Some(mut file) = self.trace.as_deref() else { return Ok(()) };
        // Rust prints lists of finite numbers as JSON has them, and each f32 in its shortest form.
        let Routes { ids, weights, .. } = routes;
        let line = format!("{{\"step\": {step}, \"layer\": {layer}, \"ids\": {ids:?}, \"w\": {weights:?}}}\n");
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
    use std::rc::Rc;
    use std::sync::mpsc;

    use super::*;
    use crate::backend::tests::gpu;
    use crate::{Prompt, Request, support};

    #[test]
    fn a_long_prompt_leaves_a_row_for_each_reply() {
        assert_eq!(share(&[100, 1, 7, 1], 10), [7, 1, 1, 1]);
        assert_eq!(share(&[3, 1, 7], 100), [3, 1, 7]);
        assert_eq!(share(&[1, 1, 1], 2), [1, 1, 0]);
    }

    #[test]
    fn a_lost_gpu_fails_the_request_in_flight_and_the_next_gets_a_new_one() {
        let Some(_) = gpu() else { return };
        let folder = moonwell_storage::Folder::open(support::fixture("k3-tiny")).unwrap();
        let model = Arc::new(Model::open(Arc::new(folder)).unwrap());
        let ((sender, receiver), (tell, devices)) = (mpsc::channel(), mpsc::channel());
        let engine = std::thread::spawn(move || {
            let start = || {
                let (gpu, settings) =
                    (gpu().unwrap(), Settings { context: Some(9999), sweep_rows: Some(8), ..Settings::default() });
                tell.send(gpu.raw_device()).unwrap();
                model
                    .load(Rc::new(gpu), &settings)
                    .map(|(pass, plan)| Scheduler::new(model.clone(), pass, plan, &settings))
            };
            serve(start().unwrap(), Queue::new(receiver, 9999, Arc::default()), start);
        });
        let submit = || {
            let (generation, reply) =
                Generation::new(Request { is_endless: true, ..Request::new(Prompt::raw(vec![267])) });
            sender.send(vec![generation]).map(|()| reply).unwrap()
        };
        let next_token = |reply: &mut crate::Reply| loop {
            if let Event::Token(token) = reply.wait()? {
                return Ok::<_, Error>(token.logprob);
            }
        };
        let (mut doomed, mut waiting) = (submit(), submit());
        let expected = next_token(&mut doomed).unwrap();
        devices.recv().unwrap().destroy();
        let error = std::iter::repeat_with(|| next_token(&mut doomed)).find_map(Result::err).unwrap();
        assert!(error.to_string().contains("GPU"), "{error}");
        assert_eq!(next_token(&mut waiting).unwrap(), expected);
        drop((waiting, sender));
        engine.join().unwrap();
    }
}
