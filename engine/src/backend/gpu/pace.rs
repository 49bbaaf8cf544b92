//! How much one dispatch may do: macOS kills work that holds up the screen. Pure logic.
//!
//! *Work* is counted in the operations that the GPU could do, at its peak, in the same time.

use std::ops::Range;

/// A submission takes one more dispatch once it is nearly this long, so it may last twice that.
const LONGEST_SECONDS: f64 = 0.05;

/// Our kernels make about half of the peak, and a GPU that they were not tuned for is allowed less.
pub fn arithmetic(operations: usize) -> usize {
    3 * operations
}

/// An M1 has 38 operations for each byte that its memory gives.
pub fn traffic(bytes: usize) -> usize {
    50 * bytes
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// Operations a second.
    pub peak: f64,
}

impl Pace {
    /// Until it has been measured.
    pub const ASSUMED: Self = Self { peak: 2.6e12 };

    /// No faster than lets a dispatch have so much work.
    pub fn within(self, work: usize) -> Self {
        Self { peak: self.peak.min(work as f64 / LONGEST_SECONDS) }
    }

    pub fn longest(self) -> usize {
        (self.peak * LONGEST_SECONDS) as usize
    }

    /// How many things fit a dispatch, if each is so much work. It is at least one.
    pub fn most(self, each: usize) -> usize {
        (self.longest() / each.max(1)).max(1)
    }

    /// Cuts a list into about equal parts that each fit, with the work of each.
    pub fn parts(self, count: usize, each: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
        let step = count.div_ceil(count.div_ceil(self.most(each)).max(1)).max(1);
        let parts = (0..count).step_by(step).map(move |first| first..count.min(first + step));
        parts.map(move |part| (part.clone(), part.len() * each))
    }
}
