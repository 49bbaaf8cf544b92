//! The requests that have not started, oldest first.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

use super::Sequence;

pub struct Queue {
    arrivals: Receiver<Vec<Sequence>>,
    pub waiting: VecDeque<Sequence>,
    arrived: u64,
}

impl Queue {
    pub fn new(arrivals: Receiver<Vec<Sequence>>) -> Self {
        Self { arrivals, waiting: VecDeque::new(), arrived: 0 }
    }

    fn add(&mut self, sequences: Vec<Sequence>) {
        for mut sequence in sequences {
            self.arrived += 1;
            sequence.number = self.arrived;
            self.waiting.push_back(sequence);
        }
    }

    /// Blocks until there is a request. Returns `false` if there will be no more.
    pub fn wait(&mut self) -> bool {
        !self.waiting.is_empty() || self.arrivals.recv().map(|first| self.add(first)).is_ok()
    }

    /// Takes what has arrived, and ends what is cancelled, which would pile up behind a request that takes hours.
    pub(super) fn refresh(&mut self, context: usize) {
        while let Ok(sequences) = self.arrivals.try_recv() {
            self.add(sequences);
        }
        self.waiting.retain_mut(|sequence| !sequence.finish_if_over(context));
    }

    /// For a request that has had to give up its memory.
    pub(super) fn put_back(&mut self, sequence: Sequence) {
        self.waiting.insert(self.waiting.partition_point(|other| other.number < sequence.number), sequence);
    }
}
