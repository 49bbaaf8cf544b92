//! The requests that have not started, oldest first.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

use super::Generation;

pub struct Queue {
    arrivals: Receiver<Vec<Generation>>,
    pub(super) waiting: VecDeque<Generation>,
    arrived: u64,
}

impl Queue {
    pub fn new(arrivals: Receiver<Vec<Generation>>) -> Self {
        Self { arrivals, waiting: VecDeque::new(), arrived: 0 }
    }

    fn add(&mut self, generations: Vec<Generation>) {
        for mut generation in generations {
            self.arrived += 1;
            generation.number = self.arrived;
            self.waiting.push_back(generation);
        }
    }

    /// Blocks until there is a request. Returns `false` if there will be no more.
    pub(super) fn wait(&mut self) -> bool {
        !self.waiting.is_empty() || self.arrivals.recv().map(|first| self.add(first)).is_ok()
    }

    /// Takes what has arrived, and ends what is cancelled, which would pile up behind a request that takes hours.
    pub(super) fn refresh(&mut self, context: usize) {
        while let Ok(generations) = self.arrivals.try_recv() {
            self.add(generations);
        }
        self.waiting.retain_mut(|generation| !generation.finish_if_over(context));
    }

    /// For a request that has had to give up its memory.
    pub(super) fn put_back(&mut self, generation: Generation) {
        self.waiting.insert(self.waiting.partition_point(|other| other.number < generation.number), generation);
    }
}
