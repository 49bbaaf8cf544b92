//! Finding what a downloader set aside and never filled.

use crate::Result;
use crate::ranges::steps;

/// Zeros this long are worth a closer look.
const PROBE: u64 = 256;
/// How many places of a file are looked at before any of it is needed.
const SAMPLES: u64 = 32;

/// The shortest run of zeros that is taken for a hole in a file of this size. A large checkpoint may well have a few
/// dead rows, and its downloaders work in pieces of a mebibyte or more.
pub fn hole(size: u64) -> u64 {
    (size / 1024).clamp(4 * PROBE, 1 << 20)
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// Whether there is a hole near a byte.
fn is_near_hole(size: u64, offset: u64, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<bool> {
    let hole = hole(size);
    let start = offset.saturating_sub(hole);
    let mut bytes = vec![0; (size.min(offset + hole) - start) as usize];
    read(start, &mut bytes)?;
    Ok(bytes.split(|&byte| byte != 0).any(|zeros| zeros.len() as u64 >= hole))
}

/// Whether bytes that were read at `offset` reach into a hole, which may go on beyond them.
pub fn touches_hole(size: u64, offset: u64, bytes: &[u8], read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<bool> {
    let len = bytes.len() as u64;
    let starts = steps(0..len, hole(size) / 2).map(|step| step.start).chain([len]);
    for start in starts.map(|start| start.min(len.saturating_sub(PROBE))) {
        if is_zero(&bytes[start as usize..len.min(start + PROBE) as usize])
            && is_near_hole(size, offset + start, &read)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether samples of a file, its end among them, find a hole.
pub fn has_hole(size: u64, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<bool> {
    let mut probe = vec![0; size.min(PROBE) as usize];
    let last = size - probe.len() as u64;
    for offset in (1..=SAMPLES).map(|sample| (u128::from(last) * u128::from(sample) / u128::from(SAMPLES)) as u64) {
        read(offset, &mut probe)?;
        if touches_hole(size, offset, &probe, &read)? {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_is_found_by_any_read_that_reaches_into_it_and_a_few_dead_rows_are_none() {
        let size = 4 << 20;
        for (zeros, is_hole) in [(100_000..104_096, true), (100_000..104_095, false)] {
            let mut file = vec![1; size];
            file[zeros.clone()].fill(0);
            let read = |offset, into: &mut [u8]| {
                into.copy_from_slice(&file[offset as usize..][..into.len()]);
                Ok(())
            };
            for range in [0..size, 0..100_300, 103_800..200_000, 101_000..101_008] {
                assert_eq!(touches_hole(size as u64, range.start as u64, &file[range], read).unwrap(), is_hole);
            }
            assert!(!touches_hole(size as u64, 0, &file[..100_000], read).unwrap());
        }
        assert_eq!(hole(17_000_000_000), 1 << 20);
    }
}
