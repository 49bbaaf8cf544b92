//! Threads that read from the source into host memory, what is needed now before what is read ahead.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use moonwell_storage::Source;

use crate::backend::{Fence, HostMemory};
use crate::checkpoint::Span;
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub enum Urgency {
    Now,
    Ahead,
    /// Few of these run at once, as one that has begun cannot give way.
    Guess,
}

/// Spans to be laid end to end in memory, once the work that used that memory has finished.
pub struct Read {
    pub spans: Box<[Span]>,
    pub memory: Arc<HostMemory>,
    pub offset: usize,
    pub after: Fence,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub bytes: u64,
    /// How long the engine has stood waiting for reads.
    pub waited: Duration,
    /// How long some read has been under way.
    pub busy: Duration,
}

#[derive(Default)]
struct State {
    queues: [VecDeque<(u64, Read)>; 3],
    /// How many more guesses may begin.
    room_for_guesses: usize,
    /// How many reads are under way, and up to when they have been counted as busy.
    under_way: Option<(usize, Instant)>,
    finished: HashMap<u64, Result<()>>,
    issued: u64,
    traffic: Traffic,
    is_closed: bool,
}

impl State {
    fn next_queue(&self) -> Option<usize> {
        let open = self.queues.len() - usize::from(self.room_for_guesses == 0);
        self.queues[..open].iter().position(|queue| !queue.is_empty())
    }

    fn count_under_way(&mut self, change: isize) {
        let now = Instant::now();
        let (count, since) = self.under_way.unwrap_or((0, now));
        self.traffic.busy += now - since;
        self.under_way = Some((count.saturating_add_signed(change), now)).filter(|(count, _)| *count > 0);
    }

    fn unqueue(&mut self, id: u64) -> Option<(u64, Read)> {
        self.queues.iter_mut().find_map(|queue| queue.remove(queue.iter().position(|(queued, _)| *queued == id)?))
    }
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work: Condvar,
    done: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    fn wait_until(&self, signal: &Condvar, mut condition: impl FnMut(&State) -> bool) -> MutexGuard<'_, State> {
        signal.wait_while(self.lock(), |state| !condition(state)).expect("nothing panics under this lock")
    }

    fn serve(&self, source: &dyn Source) {
        loop {
            let mut state = self.wait_until(&self.work, |state| state.is_closed || state.next_queue().is_some());
            let Some(queue) = state.next_queue() else { return };
            let (id, read) = state.queues[queue].pop_front().expect("it is not empty");
            let guesses = usize::from(queue == Urgency::Guess as usize);
            state.room_for_guesses -= guesses;
            state.count_under_way(1);
            drop(state);
            // A source is other people's code, and the engine would wait for ever on a read that vanished.
            let outcome = catch_unwind(AssertUnwindSafe(|| perform(source, &read)));
            let outcome = outcome.unwrap_or_else(|_| Err(Error::Device(format!("reading from {source} panicked"))));
            let mut state = self.lock();
            state.traffic.bytes += outcome.as_ref().map_or(0, |bytes| *bytes as u64);
            state.finished.insert(id, outcome.map(drop));
            state.room_for_guesses += guesses;
            state.count_under_way(-1);
            drop(state);
            self.done.notify_all();
        }
    }
}

fn perform(source: &dyn Source, read: &Read) -> Result<usize> {
    if let Some(wait) = &read.after {
        wait();
    }
    let mut at = read.offset;
    for span in &read.spans {
        read.memory.write(at..at + span.len, |bytes| source.read(&span.file, span.offset, bytes))?;
        at += span.len;
    }
    Ok(at - read.offset)
}

pub struct Readers(Arc<Shared>);

impl Readers {
    pub fn start(source: &Arc<dyn Source>) -> Result<Self> {
        let readers = Self(Arc::default());
        readers.0.lock().room_for_guesses = source.parallelism().div_ceil(4);
        for index in 0..source.parallelism().max(1) {
            let (shared, source) = (readers.0.clone(), source.clone());
            let thread = std::thread::Builder::new().name(format!("reader-{index}"));
            thread
                .spawn(move || shared.serve(&*source))
                .map_err(|cause| Error::Device(format!("no thread: {cause}")))?;
        }
        Ok(readers)
    }

    pub fn submit(&self, read: Read, urgency: Urgency) -> Ticket {
        let mut state = self.0.lock();
        state.issued += 1;
        let id = state.issued;
        state.queues[urgency as usize].push_back((id, read));
        drop(state);
        self.0.work.notify_one();
        Ticket { shared: self.0.clone(), id }
    }

    /// Blocks until one of these reads has ended.
    pub fn wait_for_any<'a>(&self, tickets: impl Iterator<Item = &'a Ticket> + Clone) {
        let started = Instant::now();
        let has_ended = |state: &State| tickets.clone().any(|ticket| state.finished.contains_key(&ticket.id));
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

impl Drop for Readers {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.work.notify_all();
    }
}

/// A read on its way. Once the ticket is dropped, nothing writes to the read's memory any more.
pub struct Ticket {
    shared: Arc<Shared>,
    id: u64,
}

impl Ticket {
    /// `None` until the read has ended.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.shared.lock().finished.get(&self.id).cloned()
    }

    /// Whether dropping it would wait.
    pub fn is_under_way(&self) -> bool {
        let state = self.shared.lock();
        !state.finished.contains_key(&self.id) && state.queues.iter().flatten().all(|(id, _)| *id != self.id)
    }

    pub fn hasten(&self) {
        let mut state = self.shared.lock();
        let queued = state.unqueue(self.id);
        state.queues[Urgency::Now as usize].extend(queued);
        self.shared.work.notify_one();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let was_queued = self.shared.lock().unqueue(self.id).is_some();
        if !was_queued {
            let has_ended = |state: &State| state.finished.contains_key(&self.id);
            self.shared.wait_until(&self.shared.done, has_ended).finished.remove(&self.id);
        }
    }
}
