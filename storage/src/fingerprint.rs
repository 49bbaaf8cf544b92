//! Telling whether two copies of a file are the same without reading them whole.
//!
//! Stores keep these hashes, so the places of the samples are part of the store's format.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

use crate::{FileInfo, Result};

const START: u64 = 64 << 10;
const SAMPLES: u64 = 8;
const SAMPLE: u64 = 4 << 10;

pub fn sample(file: &str, size: u64, mut read: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<u64> {
    // Denser near the start, where a shard has the tensors that fine-tuning changes, and elsewhere in each file.
    let jitter = XxHash3_64::oneshot(file.as_bytes()) % 1024;
    let place = |index: u64| {
        let cubed = u128::from(index * 1024 + jitter).pow(3);
        (u128::from(size - SAMPLE) * cubed / u128::from(SAMPLES * 1024).pow(3)) as u64
    };
    let mut samples = vec![(0, size.min(START))];
    if size > START {
        let offsets = (0..SAMPLES).map(place).filter(|offset| offset + SAMPLE > START);
        samples.extend(offsets.map(|offset| (offset, SAMPLE)));
    }
    let mut hasher = XxHash3_64::new();
    for (offset, len) in samples {
        let mut bytes = vec![0; len as usize];
        read(offset, &mut bytes)?;
        hasher.write(&bytes);
    }
    Ok(hasher.finish())
}

/// Whether two descriptions could be of one file.
pub fn agree(a: &FileInfo, b: &FileInfo) -> bool {
    a.size == b.size && b.sha256.as_ref().is_none_or(|sha256| a.admits(sha256))
}
