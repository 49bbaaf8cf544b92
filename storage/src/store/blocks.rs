//! How a file is cut into the blocks that have checksums.

use std::ops::Range;

use twox_hash::XxHash3_64;

use crate::Result;
use crate::ranges::{len, part};

pub use crate::drives::CHECKED;

/// Consecutive runs of equal blocks. The last block of a run may be shorter.
#[derive(Debug)]
pub struct Blocks(Vec<Run>);

#[derive(Debug)]
struct Run {
    range: Range<u64>,
    step: u64,
    first_index: u64,
}

impl Blocks {
    pub fn even(range: Range<u64>) -> Self {
        Self::of_runs([(range, None)])
    }

    /// Each run is a range, and the size of its blocks if that is not the usual one. Reads of whole runs, or of whole
    /// blocks, take in nothing beside them.
    pub fn of_runs(runs: impl IntoIterator<Item = (Range<u64>, Option<u64>)>) -> Self {
        let runs = runs.into_iter().filter(|(range, _)| !range.is_empty()).scan(0, |count, (range, step)| {
            let step = step.unwrap_or(CHECKED);
            let first_index = *count;
            *count += len(&range).div_ceil(step);
            Some(Run { range, step, first_index })
        });
        Self(runs.collect())
    }

    /// The index and the range of the block that has a byte.
    pub(super) fn at(&self, offset: u64) -> (u64, Range<u64>) {
        let run = &self.0[self.0.partition_point(|run| run.range.end <= offset)];
        let index = (offset - run.range.start) / run.step;
        let start = run.range.start + index * run.step;
        (run.first_index + index, start..run.range.end.min(start + run.step))
    }

    /// The sums of whole blocks. The file's name and the place are the seed, so a misplaced block fails too.
    pub(super) fn sums(&self, file: &str, mut offset: u64, mut bytes: &[u8]) -> Vec<u8> {
        let name = XxHash3_64::oneshot(file.as_bytes());
        let mut sums = Vec::new();
        while !bytes.is_empty() {
            let (_, range) = self.at(offset);
            let block = bytes.split_off(..len(&range) as usize).expect("the blocks are whole");
            sums.extend(XxHash3_64::oneshot_with_seed(name ^ offset, block).to_le_bytes());
            offset = range.end;
        }
        sums
    }

    /// Fills `into` through a function that can only read whole blocks.
    pub(super) fn read(
        &self,
        offset: u64,
        into: &mut [u8],
        mut read_blocks: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let stop = offset + into.len() as u64;
        let mut at = offset;
        while at < stop {
            let (_, block) = self.at(at);
            if at == block.start && block.end <= stop {
                let (_, last) = self.at(stop - 1);
                let end = if last.end == stop { stop } else { last.start };
                read_blocks(at, part(into, offset, &(at..end)))?;
                at = end;
            } else {
                let mut bytes = vec![0; len(&block) as usize];
                read_blocks(block.start, &mut bytes)?;
                let wanted = at..block.end.min(stop);
                part(into, offset, &wanted).copy_from_slice(part(&mut bytes, block.start, &wanted));
                at = wanted.end;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_range_is_read_as_whole_blocks_with_the_sums_of_the_whole_file(
            runs in prop::collection::vec((0..20u64, 1..8u64), 1..5),
            ends in (0..100u64, 0..100u64),
        ) {
            let mut size = 0;
            let blocks = Blocks::of_runs(runs.into_iter().map(|(len, step)| {
                size += len;
                (size - len..size, Some(step))
            }));
            let file: Vec<_> = (0..size as u8).collect();
            let all = blocks.sums("file", 0, &file);
            let range = ends.0.min(ends.1).min(size) as usize..ends.0.max(ends.1).min(size) as usize;
            let mut read = vec![0; range.len()];
            let outcome = blocks.read(range.start as u64, &mut read, |offset, into| {
                into.copy_from_slice(&file[offset as usize..][..into.len()]);
                assert!(all[8 * blocks.at(offset).0 as usize..].starts_with(&blocks.sums("file", offset, into)));
                Ok(())
            });
            prop_assert!(outcome.is_ok() && read == file[range]);
        }
    }
}
