//! Whether this process is getting anywhere. A worker's connection outlives a GPU or a drive that is stuck.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicU64};

static STEPS: AtomicU64 = AtomicU64::new(0);
static AT_WORK: AtomicIsize = AtomicIsize::new(0);

/// A kernel, a read or a copy has ended.
pub fn note() {
    STEPS.fetch_add(1, Relaxed);
}

/// While it lasts, a thread is held to making progress, or excused from that.
pub struct Duty(isize);

impl Duty {
    pub fn begin() -> Self {
        Self::change(1)
    }

    /// For a wait that has a time limit of its own.
    pub fn pause() -> Self {
        Self::change(-1)
    }

    fn change(by: isize) -> Self {
        AT_WORK.fetch_add(by, Relaxed);
        Self(by)
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        AT_WORK.fetch_sub(self.0, Relaxed);
        note();
    }
}

/// Whether there has been progress since `seen` was last given, or none was due.
#[cfg(feature = "cluster")]
pub fn is_made(seen: &mut u64) -> bool {
    let steps = STEPS.load(Relaxed);
    std::mem::replace(seen, steps) != steps || AT_WORK.load(Relaxed) <= 0
}
