//! The threads that kernels run on. The caller is one of them, so small work starts at once and wakes nobody.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock;

/// In about a processor's cycles: what is worth waking a thread for, and what is worth a turn at the list.
const WORTH_A_THREAD: usize = 1 << 16;
const WORTH_A_TURN: usize = 1 << 14;
/// The others are about to finish, or more work is about to come, and waking from a sleep would take longer.
const SPIN: Duration = Duration::from_micros(200);

pub struct Threads {
    pool: rayon::ThreadPool,
    pub count: usize,
    /// How many are looking for work, where the pool would have let them sleep.
    spinning: Arc<AtomicUsize>,
    /// Called whenever some work has ended.
    on_done: fn(),
}

impl Threads {
    pub fn start(count: usize, on_done: fn()) -> Result<Self, rayon::ThreadPoolBuildError> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads((count - 1).max(1));
        let pool = pool.thread_name(|index| format!("kernel-{index}")).build()?;
        Ok(Self { pool, count, spinning: Arc::default(), on_done })
    }

    /// Calls `work` with each item, which takes about so many cycles, and with something of its thread's own.
    pub fn each<T: Send, O: Default>(&self, items: Vec<T>, cycles: usize, work: impl Fn(&mut O, T) + Sync) {
        let threads = self.count.min(items.len()).min(items.len() * cycles / WORTH_A_THREAD);
        let at_a_turn = if threads > 1 { WORTH_A_TURN.div_ceil(cycles) } else { items.len() };
        let items = Mutex::new(items.into_iter());
        self.together(threads, &|| {
            let (mut own, mut taken) = (O::default(), Vec::new());
            loop {
                taken.extend(lock(&items).by_ref().take(at_a_turn));
                if taken.is_empty() {
                    break;
                }
                taken.drain(..).for_each(|item| work(&mut own, item));
            }
        });
        (self.on_done)();
    }

    fn together(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        if threads <= 1 {
            return work();
        }
        let others = AtomicUsize::new(threads - 1);
        self.pool.in_place_scope(|scope| {
            for _ in 1..threads {
                scope.spawn(|_| {
                    work();
                    others.fetch_sub(1, Ordering::Relaxed);
                });
            }
            work();
            let began = Instant::now();
            while others.load(Ordering::Relaxed) > 0 && began.elapsed() < SPIN {
                std::thread::yield_now();
            }
        });
        self.stay_awake();
    }

    fn stay_awake(&self) {
        let spinning = self.spinning.clone();
        if spinning.compare_exchange(0, self.count - 1, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
            self.pool.spawn_broadcast(move |_| {
                let mut last_work = Instant::now();
                while last_work.elapsed() < SPIN {
                    match rayon::yield_now() {
                        Some(rayon::Yield::Executed) => last_work = Instant::now(),
                        _ => std::thread::yield_now(),
                    }
                }
                spinning.fetch_sub(1, Ordering::Relaxed);
            });
        }
    }
}
