//! A shard is cut into *stripes* of 64 blocks, and each drive has a *strip*: the same few blocks of every stripe. One
//! of K3's experts is about a stripe long, so it is read from all the drives at once. Pure logic.

use std::ops::Range;

use super::{Drive, hashed};
use crate::STORED_BLOCK;
use crate::ranges::len;

/// A read takes in whole blocks, which at this size adds at most 3% to an expert.
pub const CHECKED: u64 = 256 << 10;
const STRIPE: u64 = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Strip {
    /// Of the whole file.
    size: u64,
    /// Which blocks of each stripe.
    pub blocks: Range<u64>,
}

impl Strip {
    pub fn new(size: u64, blocks: Range<u64>) -> Option<Self> {
        let strip = Self { size, blocks };
        (strip.blocks.start < strip.blocks.end && strip.blocks.end <= STRIPE && strip.before(size) > 0).then_some(strip)
    }

    /// A file's strips, with their drives. Each file rounds the shares another way, and starts with another drive.
    pub fn all<'a>(file: &str, size: u64, drives: &'a [Drive]) -> Vec<(&'a Drive, Self)> {
        let chance = hashed(file) * drives.len() as f64;
        let edge = |share: f64| ((share * STRIPE as f64 + chance.fract()) as u64).min(STRIPE);
        let in_turn = drives.iter().cycle().skip(chance as usize).take(drives.len());
        let in_turn: Vec<_> = in_turn.filter(|drive| drive.share > 0.0).collect();
        let mut before = 0.0;
        let strips = in_turn.iter().zip(1..).filter_map(|(&drive, count)| {
            let start = edge(before);
            before += drive.share;
            Some((drive, Self::new(size, start..if count == in_turn.len() { STRIPE } else { edge(before) })?))
        });
        strips.collect()
    }

    /// A small file has smaller blocks, so that it still has many stripes.
    pub fn block(&self) -> u64 {
        (self.size / (32 * STRIPE)).next_power_of_two().clamp(STORED_BLOCK as u64, CHECKED)
    }

    /// How many of its bytes lie before an offset of the file.
    pub fn before(&self, offset: u64) -> u64 {
        let block = self.block();
        let own = self.blocks.start * block..self.blocks.end * block;
        offset / (STRIPE * block) * len(&own) + (offset % (STRIPE * block)).clamp(own.start, own.end) - own.start
    }

    /// What it has of a range.
    pub fn ranges(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let block = self.block();
        let stripes = within.start / (STRIPE * block)..within.end.div_ceil(STRIPE * block);
        let at = move |stripe: u64, index: u64| ((stripe * STRIPE + index) * block).clamp(within.start, within.end);
        let ranges = stripes.map(move |stripe| at(stripe, self.blocks.start)..at(stripe, self.blocks.end));
        ranges.filter(|range| !range.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn drives(weights: &[u32]) -> Vec<Drive> {
        let all = f64::from(weights.iter().sum::<u32>());
        weights.iter().map(|&weight| Drive { share: f64::from(weight) / all, ..Drive::default() }).collect()
    }

    #[test]
    fn each_drive_has_about_its_share_of_every_expert() {
        let (drives, expert) = (drives(&[66, 30, 30]), 17_547_264);
        for (drive, strip) in Strip::all("shard", 17_000_000_000, &drives) {
            for start in (800_000..16_000_000_000).step_by(expert as usize) {
                let share = (strip.before(start + expert) - strip.before(start)) as f64 / expert as f64;
                assert!((share - drive.share).abs() < 0.04, "{share}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_strips_have_each_byte_once_and_keep_its_place_in_a_disk_block(
            weights in prop::collection::vec(0..40u32, 0..5),
            file in "[a-z]{4}",
            size in prop_oneof![1..1u64 << 20, 1..1u64 << 31],
            ends in (0.0..1.0f64, 0.0..1.0f64),
        ) {
            let drives = drives(&[&weights[..], &[1]].concat());
            let strips = Strip::all(&file, size, &drives);
            let [start, end] = [ends.0.min(ends.1), ends.0.max(ends.1)].map(|end| (end * size as f64) as u64);
            let mut ranges = Vec::new();
            for (_, strip) in &strips {
                let mut at = strip.before(start);
                for range in strip.ranges(start..end) {
                    prop_assert!(strip.before(range.start) == at && at % STORED_BLOCK as u64 == range.start % STORED_BLOCK as u64);
                    at += len(&range);
                    ranges.push(range);
                }
            }
            ranges.sort_by_key(|range| range.start);
            prop_assert_eq!(ranges.iter().try_fold(start, |at, range| (range.start == at).then_some(range.end)), Some(end));
            prop_assert_eq!(strips.iter().map(|(_, strip)| strip.before(size)).sum::<u64>(), size);
        }
    }
}
