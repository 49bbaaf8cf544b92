//! Keeping weights wired on macOS, which otherwise lets go of a buffer that the GPU has not used for a second. A
//! streamed spine uses each one once in ten. Pure logic: the calls to Metal are in `metal.rs`.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use moonwell_storage::lock;

/// macOS keeps or drops a set as a whole, so none is given more than a part in so many of what the GPU may use.
const SETS: u64 = 20;
const HEARTBEAT: Duration = Duration::from_millis(20);
/// After this long with no work, other programs may have the memory.
pub const KEEP_ALIVE: Duration = Duration::from_secs(180);

/// A residency set. One thread at a time calls it.
pub trait Set: Send + 'static {
    type Buffer: Send + Sync + 'static;

    fn add(&self, buffer: &Self::Buffer);
    fn remove(&self, buffer: &Self::Buffer);
    fn request(&self);
}

struct State<S> {
    /// Each with its bytes.
    sets: Vec<(S, u64)>,
    last_work: Option<Instant>,
    is_closed: bool,
}

type Shared<S> = Arc<(Mutex<State<S>>, Condvar)>;

pub struct Residency<S> {
    shared: Shared<S>,
    largest_set: u64,
    /// `None` where the system has no such sets.
    new_set: Box<dyn Fn() -> Option<S> + Send + Sync>,
}

/// A set holds on to its buffers, so this takes one out again when it is dropped.
pub struct Resident<S: Set> {
    shared: Shared<S>,
    set: usize,
    buffer: S::Buffer,
    bytes: u64,
}

impl<S: Set> Residency<S> {
    pub fn new(
        working_set: u64,
        keep_alive: Duration,
        new_set: impl Fn() -> Option<S> + Send + Sync + 'static,
    ) -> Self {
        let shared: Shared<S> =
            Arc::new((State { sets: Vec::new(), last_work: None, is_closed: false }.into(), Condvar::new()));
        let own = shared.clone();
        // Without the thread, the weights are only slower to come back.
        let _ = std::thread::Builder::new().name("residency".into()).spawn(move || beat(&own, keep_alive));
        Self { shared, largest_set: working_set / SETS, new_set: Box::new(new_set) }
    }

    pub fn add(&self, buffer: Option<S::Buffer>, bytes: u64) -> Option<Resident<S>> {
        let buffer = buffer?;
        let sets = &mut lock(&self.shared.0).sets;
        let with_room = sets.iter().position(|(_, held)| *held == 0 || held + bytes <= self.largest_set);
        if with_room.is_none() {
            sets.push(((self.new_set)()?, 0));
        }
        let set = with_room.unwrap_or(sets.len() - 1);
        sets[set].0.add(&buffer);
        sets[set].0.request();
        sets[set].1 += bytes;
        Some(Resident { shared: self.shared.clone(), set, buffer, bytes })
    }

    pub fn note_work(&self) {
        if lock(&self.shared.0).last_work.replace(Instant::now()).is_none() {
            self.shared.1.notify_one();
        }
    }
}

fn beat<S: Set>((state, changed): &(Mutex<State<S>>, Condvar), keep_alive: Duration) {
    let mut state = lock(state);
    while !state.is_closed {
        state.last_work.take_if(|last| last.elapsed() > keep_alive);
        state = if state.last_work.is_some() {
            state.sets.iter().for_each(|(set, _)| set.request());
            changed.wait_timeout(state, HEARTBEAT).unwrap_or_else(PoisonError::into_inner).0
        } else {
            changed.wait(state).unwrap_or_else(PoisonError::into_inner)
        };
    }
}

impl<S> Drop for Residency<S> {
    fn drop(&mut self) {
        lock(&self.shared.0).is_closed = true;
        self.shared.1.notify_one();
    }
}

impl<S: Set> Drop for Resident<S> {
    fn drop(&mut self) {
        let (set, held) = &mut lock(&self.shared.0).sets[self.set];
        set.remove(&self.buffer);
        *held -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;
    use crate::support::deadline::wait_until;

    struct Fake {
        buffers: Mutex<Vec<char>>,
        requests: Arc<AtomicUsize>,
    }

    impl Set for Fake {
        type Buffer = char;

        fn add(&self, buffer: &char) {
            lock(&self.buffers).push(*buffer);
        }

        fn remove(&self, buffer: &char) {
            lock(&self.buffers).retain(|other| other != buffer);
        }

        fn request(&self) {
            self.requests.fetch_add(1, SeqCst);
        }
    }

    fn faked(keep_alive: Duration) -> (Residency<Fake>, Arc<AtomicUsize>) {
        let requests = Arc::new(AtomicUsize::new(0));
        let own = requests.clone();
        let new_set = move || Some(Fake { buffers: Mutex::default(), requests: own.clone() });
        (Residency::new(100 * SETS, keep_alive, new_set), requests)
    }

    #[test]
    fn sets_stay_small_and_let_go_of_what_is_dropped() {
        let (residency, _) = faked(KEEP_ALIVE);
        let sets = || {
            lock(&residency.shared.0)
                .sets
                .iter()
                .map(|(set, _)| String::from_iter(&*lock(&set.buffers)))
                .collect::<Vec<_>>()
        };
        let [a, _b, c, _d] =
            [('a', 60), ('b', 60), ('c', 500), ('d', 40)].map(|(name, bytes)| residency.add(Some(name), bytes));
        assert_eq!(sets(), ["ad", "b", "c"]);
        drop((a, c));
        let _e = residency.add(Some('e'), 300);
        assert_eq!(sets(), ["d", "b", "e"]);
        assert!(Residency::<Fake>::new(1, KEEP_ALIVE, || None).add(Some('a'), 1).is_none());
    }

    #[test]
    fn residency_is_requested_again_and_again_but_only_after_work() {
        let (residency, requests) = faked(KEEP_ALIVE);
        let _buffer = residency.add(Some('a'), 1);
        assert_eq!(requests.load(SeqCst), 1);
        residency.note_work();
        wait_until("it beats", || requests.load(SeqCst) > 3);
        let (brief, _) = faked(Duration::ZERO);
        brief.note_work();
        wait_until("it rests", || lock(&brief.shared.0).last_work.is_none());
    }
}
