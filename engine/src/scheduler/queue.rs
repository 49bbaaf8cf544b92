//! The requests that have not started, oldest first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::Receiver;

use super::Generation;

/// Since the engine started.
#[derive(Default)]
pub struct Totals {
    pub sweeps: AtomicU64,
    pub bytes_read: AtomicU64,
}

pub struct Queue {
    arrivals: Receiver<Vec<Generation>>,
    waiting: VecDeque<Generation>,
    context: usize,
    pub(super) totals: Arc<Totals>,
}

impl Queue {
    pub fn new(arrivals: Receiver<Vec<Generation>>, context: usize, totals: Arc<Totals>) -> Self {
        Self { arrivals, waiting: VecDeque::new(), context, totals }
    }

    /// Blocks until there is a request. Returns `false` if there will be no more.
    pub(super) fn wait(&mut self) -> bool {
        !self.waiting.is_empty() || self.arrivals.recv().map(|first| self.waiting.extend(first)).is_ok()
    }

    pub(super) fn pop(&mut self) -> Option<Generation> {
        self.waiting.extend(self.arrivals.try_iter().flatten());
        self.waiting.pop_front()
    }

    /// Or requests that were cancelled would pile up behind one that takes hours.
    pub(super) fn drop_finished(&mut self) {
        self.waiting.extend(self.arrivals.try_iter().flatten());
        for _ in 0..self.waiting.len() {
            let generation = self.waiting.pop_front().expect("there are this many");
            match generation.reason_to_finish(self.context) {
                Some(reason) => generation.finish(reason),
                None => self.waiting.push_back(generation),
            }
        }
    }
}
