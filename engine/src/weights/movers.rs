//! Threads that move weights, from storage to the host and from there to a card: what is needed now before the rest.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::backend::{Errand, Fence};
use crate::error::{Error, Result};

/// Enough to keep the next copy queued behind the one that runs.
const LINK_THREADS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Now,
    Ahead,
    /// Few of these run at once, as one that has begun cannot give way.
    Guess,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pipe {
    Storage,
    Link,
}

/// One part of a tile's journey. It begins once the work that used its destination has finished.
pub struct Leg {
    pub pipe: Pipe,
    pub bytes: usize,
    pub after: Fence,
    pub errand: Errand,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// From storage.
    pub bytes: u64,
    /// How long the engine has stood waiting for weights.
    pub waited: Duration,
    /// How long some read from storage has been under way.
    pub busy: Duration,
}

struct Journey {
    urgency: Urgency,
    legs: VecDeque<Leg>,
    running: Option<Pipe>,
    outcome: Result<()>,
}

impl Journey {
    fn is_over(&self) -> bool {
        self.running.is_none() && self.legs.is_empty()
    }

    fn waits_for(&self) -> Option<Pipe> {
        self.legs.front().filter(|_| self.running.is_none()).map(|leg| leg.pipe)
    }
}

struct State {
    journeys: BTreeMap<u64, Journey>,
    issued: u64,
    traffic: Traffic,
    /// Up to when the traffic has been counted as busy or not.
    counted: Instant,
    is_closed: bool,
}

impl State {
    fn running(&self, pipe: Pipe) -> impl Iterator<Item = &Journey> {
        self.journeys.values().filter(move |journey| journey.running == Some(pipe))
    }

    fn next(&self, pipe: Pipe, most_guesses: usize) -> Option<u64> {
        let waiting = self.journeys.iter().filter(|(_, journey)| journey.waits_for() == Some(pipe));
        let (urgency, id) = waiting.map(|(id, journey)| (journey.urgency, *id)).min()?;
        let guesses = || self.running(pipe).filter(|journey| journey.urgency == Urgency::Guess).count();
        (urgency < Urgency::Guess || guesses() < most_guesses).then_some(id)
    }

    fn set_running(&mut self, id: u64, pipe: Option<Pipe>) -> &mut Journey {
        let since = std::mem::replace(&mut self.counted, Instant::now());
        if self.running(Pipe::Storage).next().is_some() {
            self.traffic.busy += self.counted - since;
        }
        let journey = self.journey(id);
        journey.running = pipe;
        journey
    }

    fn journey(&mut self, id: u64) -> &mut Journey {
        self.journeys.get_mut(&id).expect("a journey lasts as long as its ticket")
    }
}

struct Shared {
    state: Mutex<State>,
    /// For each pipe.
    work: [Condvar; 2],
    done: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    fn wait_until(&self, signal: &Condvar, mut condition: impl FnMut(&State) -> bool) -> MutexGuard<'_, State> {
        signal.wait_while(self.lock(), |state| !condition(state)).expect("nothing panics under this lock")
    }

    /// After a change to a journey: wakes whoever it now waits for.
    fn pass_on(&self, mut state: MutexGuard<State>, id: u64) {
        let pipe = state.journey(id).waits_for();
        drop(state);
        pipe.map_or_else(|| self.done.notify_all(), |pipe| self.work[pipe as usize].notify_one());
    }

    fn serve(&self, pipe: Pipe, most_guesses: usize) {
        loop {
            let has_news = |state: &State| state.is_closed || state.next(pipe, most_guesses).is_some();
            let mut state = self.wait_until(&self.work[pipe as usize], has_news);
            let Some(id) = state.next(pipe, most_guesses) else { return };
            let leg = state.set_running(id, Some(pipe)).legs.pop_front().expect("it waits for this leg");
            drop(state);
            leg.after.iter().for_each(|wait| wait());
            // A source is other people's code, and the engine would wait for ever on a read that vanished.
            let outcome = catch_unwind(AssertUnwindSafe(leg.errand));
            let outcome = outcome.unwrap_or_else(|_| Err(Error::Device("reading the weights panicked".into())));
            let mut state = self.lock();
            state.traffic.bytes += if pipe == Pipe::Storage && outcome.is_ok() { leg.bytes as u64 } else { 0 };
            let journey = state.set_running(id, None);
            journey.legs.retain(|_| outcome.is_ok());
            journey.outcome = outcome;
            self.pass_on(state, id);
        }
    }
}

pub struct Movers(Arc<Shared>);

impl Movers {
    pub fn start(readers: usize, has_link: bool) -> Result<Self> {
        let (journeys, traffic) = Default::default();
        let state = Mutex::new(State { journeys, issued: 0, traffic, counted: Instant::now(), is_closed: false });
        let movers = Self(Arc::new(Shared { state, work: Default::default(), done: Condvar::new() }));
        let link = (Pipe::Link, "link", if has_link { LINK_THREADS } else { 0 }, LINK_THREADS - 1);
        for (pipe, name, threads, guesses) in [(Pipe::Storage, "reader", readers.max(1), readers.div_ceil(4)), link] {
            for index in 0..threads {
                let (shared, thread) = (movers.0.clone(), std::thread::Builder::new().name(format!("{name}-{index}")));
                let started = thread.spawn(move || shared.serve(pipe, guesses));
                started.map_err(|cause| Error::Device(format!("no thread: {cause}")))?;
            }
        }
        Ok(movers)
    }

    pub fn submit(&self, legs: VecDeque<Leg>, urgency: Urgency) -> Ticket {
        let mut state = self.0.lock();
        state.issued += 1;
        let id = state.issued;
        state.journeys.insert(id, Journey { urgency, legs, running: None, outcome: Ok(()) });
        self.0.pass_on(state, id);
        Ticket { shared: self.0.clone(), id }
    }

    /// Blocks until one of these journeys is over.
    pub fn wait_for_any<'a>(&self, tickets: impl Iterator<Item = &'a Ticket> + Clone) {
        let started = Instant::now();
        let has_ended = |state: &State| tickets.clone().any(|ticket| state.journeys[&ticket.id].is_over());
        self.0.wait_until(&self.0.done, has_ended).traffic.waited += started.elapsed();
    }

    pub fn traffic(&self) -> Traffic {
        self.0.lock().traffic
    }

    /// Counts a read that was made without these threads.
    pub fn count(&self, bytes: usize) {
        self.0.lock().traffic.bytes += bytes as u64;
    }
}

impl Drop for Movers {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.work.iter().for_each(Condvar::notify_all);
    }
}

/// A tile on its way. Once the ticket is dropped, nothing touches the tile's memory any more.
pub struct Ticket {
    shared: Arc<Shared>,
    id: u64,
}

impl Ticket {
    /// `None` until the journey is over.
    pub fn outcome(&self) -> Option<Result<()>> {
        let journey = &self.shared.lock().journeys[&self.id];
        journey.is_over().then(|| journey.outcome.clone())
    }

    /// Gives up the legs that have not begun. Returns whether one is running, for which dropping would wait.
    pub fn cancel(&self) -> bool {
        let mut state = self.shared.lock();
        let journey = state.journey(self.id);
        journey.legs.clear();
        journey.running.is_some()
    }

    pub fn hasten(&self) {
        let mut state = self.shared.lock();
        state.journey(self.id).urgency = Urgency::Now;
        self.shared.pass_on(state, self.id);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel();
        let is_over = |state: &State| state.journeys[&self.id].is_over();
        self.shared.wait_until(&self.shared.done, is_over).journeys.remove(&self.id);
    }
}
