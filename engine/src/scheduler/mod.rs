//! The engine's thread: admits requests, launches sweeps of their rows, and steps those a layer at a time.

mod admission;
mod drafts;
mod flight;
mod generation;
mod guide;
mod images;
mod kept;
mod launch;
mod policy;
mod queue;
mod sampling;
mod saved;
mod scoring;
mod states;
mod stops;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use flight::Record;
pub use generation::Generation;
pub use queue::Queue;
pub use states::States;

use self::flight::Flight;
use self::kept::{Kept, Snapshot};
use self::policy::{Lane, Lanes};
use self::saved::Saved;
use crate::activity::Board;
use crate::awake::Awake;
use crate::backend::Rows;
use crate::error::{Error, Result};
use crate::model::{Pass, Sequence};
use crate::open::Model;
use crate::settings::Settings;
use crate::weights::{Plan, Traffic};

pub struct Scheduler {
    model: Arc<Model>,
    pass: Pass,
    plan: Plan,
    settings: Settings,
    board: Arc<Board>,
    lanes: Lanes,
    /// The sweep under way in each lane.
    flights: [Option<Flight>; 2],
    /// The requests that are between sweeps, oldest first.
    idle: Vec<(Generation, Sequence)>,
    kept: Kept,
    saved: Option<Saved>,
    /// The rows of an image that did not fit one sweep, with its digest.
    last_image: Option<([u8; 32], Rows)>,
    launched: u64,
    /// How much of the reading has been put down to some request.
    counted: Traffic,
}

/// Serves requests until the engine has been dropped and they have ended. When the device fails, so do the requests on
/// it, and the next request has `restart` set everything up again.
pub fn serve(first: Scheduler, mut queue: Queue, mut restart: impl FnMut() -> Result<Scheduler>) {
    let mut sound = Some(first);
    while queue.wait() {
        let _awake = Awake::keep();
        // wgpu panics on some failures of a device: in using it, in closing it, and in opening it again.
        let scheduler = match sound.take() {
            Some(scheduler) => Ok(scheduler),
            None => catch_unwind(AssertUnwindSafe(&mut restart))
                .unwrap_or_else(|_| Err(Error::Device("the GPU cannot be opened again; restart".into()))),
        };
        match scheduler {
            Ok(scheduler) => sound = catch_unwind(AssertUnwindSafe(|| scheduler.work(&mut queue))).unwrap_or(None),
            Err(error) => queue.waiting.pop_front().iter_mut().for_each(|generation| generation.fail(&error)),
        }
    }
}

impl Scheduler {
    pub fn new(model: Arc<Model>, (pass, plan): (Pass, Plan), settings: &Settings, board: Arc<Board>) -> Result<Self> {
        let home = settings.state_home.clone().filter(|_| settings.keeps_state).map(moonwell_storage::store::Home::at);
        let saved = home.map(|home| Saved::open(&home, settings.state_size, &model, &pass)).transpose()?;
        let company = if settings.batch.is_some() { 0 } else { plan.work.sequences - 1 };
        Ok(Self {
            lanes: Lanes::new(plan.work.sweep_rows, company, model.config.num_hidden_layers),
            settings: settings.clone(),
            flights: [None, None],
            idle: Vec::new(),
            kept: Kept::default(),
            last_image: None,
            launched: 0,
            counted: pass.weights.traffic(),
            model,
            pass,
            plan,
            board,
            saved,
        })
    }

    /// Until there is nothing to do. Returns itself if the device still works.
    fn work(mut self, queue: &mut Queue) -> Option<Self> {
        loop {
            match self.tick(queue) {
                Ok(true) => {}
                Ok(false) => return Some(Self { last_image: None, ..self }),
                Err(error) => {
                    let riders = self.flights.iter_mut().flatten().flat_map(|flight| &mut flight.riders);
                    let idle = self.idle.iter_mut().map(|(generation, _)| generation);
                    idle.chain(riders.map(|rider| &mut rider.generation))
                        .for_each(|generation| generation.fail(&error));
                    return None;
                }
            }
        }
    }

    /// Runs at most one layer. Returns whether there is more to do, and fails only if the device has.
    fn tick(&mut self, queue: &mut Queue) -> Result<bool> {
        queue.refresh(self.plan.work.context);
        [Lane::Long, Lane::Quick].into_iter().for_each(|lane| self.let_riders_leave(lane));
        self.idle.retain_mut(|(generation, _)| !generation.finish_if_over(self.plan.work.context));
        self.make_way(queue);
        self.admit(queue);
        for lane in [Lane::Long, Lane::Quick] {
            if self.flights[lane as usize].is_none() && !self.idle.is_empty() {
                self.launch(lane, queue)?;
            }
        }
        self.post(queue);
        match self.lanes.next(self.flights.each_ref().map(Option::is_some)) {
            Some(lane) => self.step(lane).map(|()| true),
            None => Ok(!self.idle.is_empty() || !queue.waiting.is_empty()),
        }
    }

    fn riders(&self) -> impl Iterator<Item = &flight::Rider> {
        self.flights.iter().flatten().flat_map(|flight| &flight.riders)
    }

    fn live(&self) -> impl Iterator<Item = &Generation> {
        self.idle.iter().map(|(generation, _)| generation).chain(self.riders().map(|rider| &rider.generation))
    }

    /// Between sweeps.
    fn rest(&mut self, mut generation: Generation, sequence: Sequence) {
        if !generation.finish_if_over(self.plan.work.context) {
            let place = self.idle.partition_point(|(other, _)| other.number < generation.number);
            self.idle.insert(place, (generation, sequence));
        }
    }

    fn keep(&mut self, snapshot: Snapshot, is_private: bool) {
        if let Some(saved) = self.saved.as_mut().filter(|_| !is_private) {
            saved.save(&self.pass, &snapshot);
        }
        for (generation, sequence) in &mut self.idle {
            let is_going_on = generation.reason_to_finish(self.plan.work.context).is_none();
            if is_going_on && snapshot.sequence.len > sequence.len && generation.can_resume(&snapshot) {
                *sequence = generation.resume(&self.model, &snapshot);
            }
        }
        self.kept.add(snapshot);
    }

    fn post(&self, queue: &Queue) {
        let mut activity = self.board.activity();
        (activity.running, activity.waiting) = (self.live().count(), queue.waiting.len());
        activity.under_way = self.flights.iter().flatten().map(|flight| flight.under_way(&self.model)).collect();
    }
}
