//! Threads that move weights, from storage to the host and from there to a device: what is needed now before the rest.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use moonwell_storage::Source;

use crate::backend::{Fence, Task};
use crate::error::{Error, Result, no_thread};
use crate::progress::{self, Duty};

/// Enough to keep the next copy queued behind the one that runs.
const COPY_THREADS: usize = 3;
/// With several drives, these read the spine ahead from any drive that the experts leave idle.
const AHEAD_THREADS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Now,
    Ahead,
    /// Few of these run at once, as one that has begun cannot give way.
    Prefetch,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Queue {
    Storage,
    Copy,
}

/// One part of a tile's transfer. It begins once the work that used its destination has finished.
pub struct Step {
    pub queue: Queue,
    pub bytes: usize,
    pub after: Fence,
    pub task: Task,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct IoCounters {
    /// From storage.
    pub bytes: u64,
    /// How long the engine has stood waiting for weights.
    pub waited: Duration,
    /// How long some read from storage has been under way.
    pub busy: Duration,
    /// The weights that the CPU has multiplied for a GPU.
    pub helped: u64,
}

struct Transfer {
    priority: Priority,
    steps: VecDeque<Step>,
    running: Option<Queue>,
    /// Of its latest step.
    bytes: usize,
    outcome: Result<()>,
}

impl Transfer {
    fn is_over(&self) -> bool {
        self.running.is_none() && self.steps.is_empty()
    }

    fn waits_for(&self) -> Option<Queue> {
        self.steps.front().filter(|_| self.running.is_none()).map(|step| step.queue)
    }
}

struct State {
    transfers: BTreeMap<u64, Transfer>,
    issued: u64,
    counters: IoCounters,
    /// Up to when time has been counted as busy or not.
    counted: Instant,
    /// The bytes that have been copied to the device, and the seconds for which some copy has been under way.
    sent: [f64; 2],
    is_closed: bool,
}

impl State {
    fn running(&self, queue: Queue) -> impl Iterator<Item = &Transfer> {
        self.transfers.values().filter(move |transfer| transfer.running == Some(queue))
    }

    /// `most` is how many of each priority may run at once.
    fn next(&self, queue: Queue, most: [usize; 3]) -> Option<u64> {
        let waiting = self.transfers.iter().filter(|(_, transfer)| transfer.waits_for() == Some(queue));
        let first = |priority| waiting.clone().find(|(_, transfer)| transfer.priority == priority).map(|(id, _)| *id);
        let has_room = |priority| {
            self.running(queue).filter(|transfer| transfer.priority == priority).count() < most[priority as usize]
        };
        let is_idle = waiting.clone().all(|(_, transfer)| transfer.priority == Priority::Prefetch);
        let priorities = [Priority::Now, Priority::Ahead].into_iter().chain(is_idle.then_some(Priority::Prefetch));
        priorities.filter(|&priority| has_room(priority)).find_map(first)
    }

    fn set_running(&mut self, id: u64, queue: Option<Queue>) -> &mut Transfer {
        let since = std::mem::replace(&mut self.counted, Instant::now());
        if self.running(Queue::Storage).next().is_some() {
            self.counters.busy += self.counted - since;
        }
        if self.running(Queue::Copy).next().is_some() {
            self.sent[1] += (self.counted - since).as_secs_f64();
        }
        let transfer = self.transfer(id);
        transfer.running = queue;
        transfer
    }

    fn transfer(&mut self, id: u64) -> &mut Transfer {
        self.transfers.get_mut(&id).expect("a transfer lasts as long as its handle")
    }
}

struct Shared {
    state: Mutex<State>,
    /// For each queue.
    work: [Condvar; 2],
    done: Condvar,
    may_download: bool,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    fn wait_until(&self, signal: &Condvar, mut condition: impl FnMut(&State) -> bool) -> MutexGuard<'_, State> {
        signal.wait_while(self.lock(), |state| !condition(state)).expect("nothing panics under this lock")
    }

    /// After a change to a transfer: wakes whoever it now waits for.
    fn pass_on(&self, mut state: MutexGuard<State>, id: u64) {
        let queue = state.transfer(id).waits_for();
        drop(state);
        queue.map_or_else(|| self.done.notify_all(), |queue| self.work[queue as usize].notify_one());
    }

    fn serve(&self, queue: Queue, most: [usize; 3]) {
        loop {
            let has_news = |state: &State| state.is_closed || state.next(queue, most).is_some();
            let mut state = self.wait_until(&self.work[queue as usize], has_news);
            let Some(id) = state.next(queue, most) else { return };
            let step = state.set_running(id, Some(queue)).steps.pop_front().expect("it waits for this step");
            state.transfer(id).bytes = step.bytes;
            drop(state);
            step.after.iter().for_each(|wait| wait());
            // A source is other people's code, and the engine would wait for ever on a read that vanished.
            let outcome = catch_unwind(AssertUnwindSafe(step.task));
            let outcome = outcome.unwrap_or_else(|_| Err(Error::Device("reading the weights panicked".into())));
            let mut state = self.lock();
            state.counters.bytes += if queue == Queue::Storage && outcome.is_ok() { step.bytes as u64 } else { 0 };
            state.sent[0] += if queue == Queue::Copy { step.bytes as f64 } else { 0.0 };
            let transfer = state.set_running(id, None);
            transfer.steps.retain(|_| outcome.is_ok());
            transfer.outcome = outcome;
            self.pass_on(state, id);
            progress::note();
        }
    }
}

pub struct IoThreads(Arc<Shared>);

impl IoThreads {
    pub fn start(source: &dyn Source, is_discrete: bool) -> Result<Self> {
        let (transfers, counters, sent) = Default::default();
        let counted = Instant::now();
        let state = Mutex::new(State { transfers, issued: 0, counters, counted, sent, is_closed: false });
        let io = Self(Arc::new(Shared {
            state,
            work: Default::default(),
            done: Condvar::new(),
            may_download: !source.is_local(),
        }));
        let readers = source.parallelism().max(1);
        let (more, ahead) = if source.drives().len() > 1 { (AHEAD_THREADS, AHEAD_THREADS) } else { (0, readers) };
        let most_reads = [readers, ahead, readers.div_ceil(4)];
        let copiers = if is_discrete { COPY_THREADS } else { 0 };
        for (queue, name, threads, most) in [
            (Queue::Storage, "reader", readers + more, most_reads),
            (Queue::Copy, "link", copiers, [COPY_THREADS, COPY_THREADS, COPY_THREADS - 1]),
        ] {
            for index in 0..threads {
                let shared = io.0.clone();
                let thread = std::thread::Builder::new().name(format!("{name}-{index}"));
                thread.spawn(move || shared.serve(queue, most)).map_err(no_thread)?;
            }
        }
        Ok(io)
    }

    pub fn submit(&self, steps: VecDeque<Step>, priority: Priority) -> TransferHandle {
        let mut state = self.0.lock();
        state.issued += 1;
        let id = state.issued;
        state.transfers.insert(id, Transfer { priority, steps, running: None, bytes: 0, outcome: Ok(()) });
        self.0.pass_on(state, id);
        TransferHandle { shared: self.0.clone(), id }
    }

    /// Blocks until one of these transfers is over.
    pub fn wait_for_any<'a>(&self, handles: impl Iterator<Item = &'a TransferHandle> + Clone) {
        let _waiting = self.0.may_download.then(Duty::pause);
        let started = Instant::now();
        let has_ended = |state: &State| handles.clone().any(|handle| state.transfers[&handle.id].is_over());
        self.0.wait_until(&self.0.done, has_ended).counters.waited += started.elapsed();
    }

    /// How long the link would take to deliver so many bytes after those that it has now. None, until it is timed.
    pub fn seconds_to_send(&self, bytes: usize) -> f64 {
        let state = self.0.lock();
        let waiting = state.transfers.values().filter(|transfer| transfer.waits_for() == Some(Queue::Copy));
        let waiting = waiting.map(|transfer| transfer.steps[0].bytes);
        let backlog: usize = waiting.chain(state.running(Queue::Copy).map(|transfer| transfer.bytes)).sum();
        (backlog + bytes) as f64 * state.sent[1] / state.sent[0].max(1.0)
    }

    pub fn counters(&self) -> IoCounters {
        self.0.lock().counters
    }

    /// Counts a read that was made without these threads.
    pub fn count(&self, bytes: usize) {
        self.0.lock().counters.bytes += bytes as u64;
    }
}

impl Drop for IoThreads {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.work.iter().for_each(Condvar::notify_all);
    }
}

/// A tile on its way. Once the handle is dropped, nothing touches the tile's memory any more.
pub struct TransferHandle {
    shared: Arc<Shared>,
    id: u64,
}

impl TransferHandle {
    /// `None` until the transfer is over.
    pub fn outcome(&self) -> Option<Result<()>> {
        let transfer = &self.shared.lock().transfers[&self.id];
        transfer.is_over().then(|| transfer.outcome.clone())
    }

    /// Gives up the steps that have not begun. Returns whether one is running, for which dropping would wait.
    pub fn cancel(&self) -> bool {
        let mut state = self.shared.lock();
        let transfer = state.transfer(self.id);
        transfer.steps.clear();
        transfer.running.is_some()
    }

    pub fn promote(&self) {
        let mut state = self.shared.lock();
        state.transfer(self.id).priority = Priority::Now;
        self.shared.pass_on(state, self.id);
    }
}

impl Drop for TransferHandle {
    fn drop(&mut self) {
        self.cancel();
        let is_over = |state: &State| state.transfers[&self.id].is_over();
        self.shared.wait_until(&self.shared.done, is_over).transfers.remove(&self.id);
    }
}
