//! The part of the memory plan that requests take from as they come and grow.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, Result, size};

#[derive(Clone, Debug)]
pub struct Allowance {
    most: usize,
    used: Arc<AtomicUsize>,
}

/// Given back when it is dropped.
#[derive(Debug)]
pub struct Lease {
    allowance: Allowance,
    bytes: usize,
}

impl Allowance {
    pub fn new(most: usize) -> Self {
        Self { most, used: Arc::default() }
    }

    /// An empty one.
    pub fn lease(&self) -> Lease {
        Lease { allowance: self.clone(), bytes: 0 }
    }

    /// The most that requests get before they start. The rest is for replies under way to grow into.
    pub fn for_newcomers(&self) -> usize {
        self.most / 4 * 3
    }

    pub fn is_short(&self) -> bool {
        self.used.load(Relaxed) > self.most / 2
    }

    /// Refuses a request that would not fit even if there were no other.
    pub fn check(&self, bytes: usize) -> Result<()> {
        if bytes <= self.for_newcomers() {
            return Ok(());
        }
        let needed = size(bytes as u64);
        let room = size(self.for_newcomers() as u64);
        Err(Error::Request(format!(
            "this request needs {needed} of memory or more, and there is room for {room}; shorten it, ask for fewer \
             choices or log-probabilities, or raise --memory"
        )))
    }
}

impl Lease {
    /// For a request that has not started.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.allowance.check(bytes)?;
        if self.resize_within(bytes, self.allowance.for_newcomers()) { Ok(()) } else { Err(Error::Busy) }
    }

    /// For a reply under way. Returns whether there was room.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        bytes <= self.bytes || self.resize_within(bytes, self.allowance.most)
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        self.resize_within(bytes.min(self.bytes), 0);
    }

    fn resize_within(&mut self, bytes: usize, most: usize) -> bool {
        let resized = |used: usize| Some(used - self.bytes + bytes).filter(|&total| total <= most.max(used));
        let has_room = self.allowance.used.fetch_update(Relaxed, Relaxed, resized).is_ok();
        if has_room {
            self.bytes = bytes;
        }
        has_room
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.allowance.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn newcomers_leave_room_for_replies_to_grow() {
        let allowance = Allowance::new(100);
        let [mut running, mut newcomer] = [(); 2].map(|()| allowance.lease());
        assert!(matches!(running.resize(76), Err(Error::Request(_))));
        running.resize(70).unwrap();
        assert!(matches!(newcomer.resize(6), Err(Error::Busy)) && newcomer.resize(5).is_ok());
        assert!(running.grow_to(95) && !running.grow_to(96) && allowance.is_short());
        newcomer.resize(1).unwrap();
        drop(running);
        newcomer.resize(75).unwrap();
    }
}
