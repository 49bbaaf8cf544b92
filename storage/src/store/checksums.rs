//! Stored bytes are checked block by block as they are read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use twox_hash::XxHash3_64;

use crate::{BLOCK, Error, Result, hexadecimal, uncached};

/// A read takes in whole blocks, which at this size adds 1.5% to an expert.
pub const CHECKED: u64 = 256 << 10;
pub const SUM: u64 = 8;

/// The sums of bytes that lie at `offset` in a file. Name and place are the seed, so a misplaced block fails too.
pub fn sums(file: &str, offset: u64, bytes: &[u8]) -> Vec<u8> {
    let name = XxHash3_64::oneshot(file.as_bytes());
    let blocks = bytes.chunks(CHECKED as usize).zip((offset..).step_by(CHECKED as usize));
    blocks.flat_map(|(block, at)| XxHash3_64::oneshot_with_seed(name ^ at, block).to_le_bytes()).collect()
}

/// Before a piece's bytes, so that they lie in a disk block as they do in their file, and a direct read needs no copy.
pub fn padding(range: &Range<u64>) -> u64 {
    range.start % BLOCK as u64
}

/// The size of a piece's file: its padding, its bytes, and their sums.
pub fn piece_size(range: &Range<u64>) -> u64 {
    let len = range.end - range.start;
    padding(range) + len + len.div_ceil(CHECKED) * SUM
}

/// A range of a file, on disk with its sums.
#[derive(Clone, Debug)]
pub struct Piece {
    pub range: Range<u64>,
    pub path: PathBuf,
    /// A whole file's sums lie apart from it. Any other piece's follow its bytes.
    pub side_file: Option<PathBuf>,
    pub is_cached: bool,
}

impl Piece {
    /// `offset` counts from the start of `file`. Returns whether the page cache was bypassed.
    pub fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<bool> {
        let (Range { start, end }, stop) = (self.range.clone(), offset + into.len() as u64);
        let down = |at: u64| if at == end { end } else { at - (at - start) % CHECKED };
        let up = |at: u64| (start + (at - start).next_multiple_of(CHECKED)).min(end);
        let (mut is_direct, mut at) = (true, offset);
        while at < stop {
            let (first, rest) = (down(at), &mut into[(at - offset) as usize..]);
            if first == at && down(stop) > at {
                is_direct &= self.read_blocks(file, at, &mut rest[..(down(stop) - at) as usize])?;
                at = down(stop);
            } else {
                let mut block = vec![0; (up(at + 1) - first) as usize];
                is_direct &= self.read_blocks(file, first, &mut block)?;
                let wanted = &block[(at - first) as usize..(up(at + 1).min(stop) - first) as usize];
                rest[..wanted.len()].copy_from_slice(wanted);
                at += wanted.len() as u64;
            }
        }
        Ok(is_direct)
    }

    fn read_blocks(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<bool> {
        let (skipped, first) = (offset - self.range.start, padding(&self.range));
        let (sums_path, sums_at) = match &self.side_file {
            Some(path) => (path, 0),
            None => (&self.path, first + self.range.end - self.range.start),
        };
        let is_direct = uncached::read_path(&self.path, first + skipped, into).map_err(|e| self.explain(file, e))?;
        let found = sums(file, offset, into);
        let mut expected = vec![0; found.len()];
        match File::open(sums_path)
            .and_then(|sums| sums.read_exact_at(&mut expected, sums_at + skipped / CHECKED * SUM))
        {
            Ok(()) if found == expected => Ok(is_direct),
            Err(cause) if self.side_file.is_none() => Err(self.explain(file, cause)),
            _ => Err(self.damaged()),
        }
    }

    pub fn damaged(&self) -> Error {
        Error::Damaged { path: self.path.clone() }
    }

    fn explain(&self, file: &str, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::NotFound => Error::not_found(file, self.path.parent().unwrap_or(Path::new("")).display()),
            io::ErrorKind::UnexpectedEof => self.damaged(),
            _ => Error::reading(&self.path)(cause),
        }
    }
}

/// Consecutive ranges of whole blocks, of a size that is quick to read.
pub fn strides(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    const STRIDE: u64 = 32 * CHECKED;
    range.clone().step_by(STRIDE as usize).map(move |start| start..range.end.min(start + STRIDE))
}

/// A whole file's sums and its sha256. `fill` is given each stride in turn.
pub fn digest(file: &str, size: u64, mut fill: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<(Vec<u8>, String)> {
    let (mut all, mut sha256, mut bytes) = (Vec::new(), Sha256::new(), Vec::new());
    for stride in strides(0..size) {
        bytes.resize((stride.end - stride.start) as usize, 0);
        fill(stride.start, &mut bytes)?;
        all.extend(sums(file, stride.start, &bytes));
        sha256.update(&bytes);
    }
    Ok((all, hexadecimal(&sha256.finalize())))
}
