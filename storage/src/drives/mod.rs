//! One model over several drives: how much each is given, which bytes those are, and reading from all at once.

pub mod queue;
mod shares;
mod strips;
mod timing;

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
pub use shares::{are_unequal, seconds, share_out, share_spine};
pub use strips::CHECKED;
pub use strips::Strip;
pub use timing::{reads_directly, time};
use twox_hash::XxHash3_64;

use crate::ranges::len;

/// Its multiples, less their whole parts, are spread as evenly as can be.
const GOLDEN: f64 = 0.618_033_988_749_895;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Drive {
    /// As `--to` names it, or the home.
    pub folder: PathBuf,
    /// Bytes a second, or 0 if it has not been timed.
    pub rate: u64,
    /// Its part of every shard.
    pub share: f64,
    /// It has the converted row blocks whose [`position`], or that plus 1, lies here. Drives overlap where they have
    /// second copies.
    pub spine: Range<f64>,
    /// The bytes that it could hold of the model, with those that it has, and how many of them are better left free.
    #[serde(skip)]
    pub room: u64,
    #[serde(skip)]
    pub floor: u64,
}

impl Drive {
    /// The room of a drive whose room is not known.
    pub const AMPLE: u64 = bytesize::PB;

    pub fn with_rate(rate: u64) -> Self {
        Self { rate, room: Self::AMPLE, ..Self::default() }
    }

    pub fn at(folder: PathBuf) -> Self {
        Self { folder, ..Self::default() }
    }

    /// One that is not here, from a rate and any free space: `3GB/s:1TB`.
    pub fn described(text: &str) -> Option<Self> {
        let bytes = |text: &str| text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
        let (rate, free) = text.split_once(':').map_or((text, None), |(rate, free)| (rate, Some(free)));
        let rate = bytes(rate.trim().trim_end_matches("/s")).filter(|&rate| rate >= 1000)?;
        let room = free.map_or(Some(Self::AMPLE), bytes)?.min(Self::AMPLE);
        Some(Self { rate, room, floor: room / 10, ..Self::default() })
    }

    /// The part of a converted spine that it has.
    pub fn spine_share(&self) -> f64 {
        self.spine.end - self.spine.start
    }

    pub fn has_row_block(&self, position: f64) -> bool {
        self.spine.contains(&position) || self.spine.contains(&(position + 1.0))
    }
}

/// From 0 up to 1.
fn hashed(name: &str) -> f64 {
    (XxHash3_64::oneshot(name.as_bytes()) >> 11) as f64 / (1u64 << 53) as f64
}

/// From 0 up to 1, for a range of a file that is kept in one piece. Neighbours are far apart.
pub fn position(file: &str, range: &Range<u64>) -> f64 {
    (hashed(file) + GOLDEN * range.start as f64 / len(range).max(1) as f64).fract()
}

/// Which of some weights a position falls on, if they are laid end to end from 0 to 1.
pub(crate) fn pick(weights: impl Iterator<Item = f64> + Clone, position: f64) -> usize {
    let mut left = position * weights.clone().sum::<f64>();
    let is_reached = |weight| {
        left -= weight;
        left < 0.0
    };
    weights.clone().position(is_reached).unwrap_or(0)
}

/// From a model's folder on a drive, `DRIVE/KIND/KEY`.
pub fn drive_of(root: &Path) -> &Path {
    root.ancestors().nth(2).unwrap_or(root)
}

/// How many reads at once keep so many drives busy. Each read takes them all, but ends only with its slowest part.
pub fn readers(drives: usize) -> usize {
    crate::uncached::READERS + if drives > 1 { 2 } else { 0 }
}

/// See [`Source::method`](crate::Source::method).
pub fn method(reads: &str, drives: usize) -> String {
    if drives > 1 { format!("{drives} drives, {reads}") } else { reads.into() }
}
