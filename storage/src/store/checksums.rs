//! Stored bytes are checked block by block as they are read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::blocks::{Blocks, CHECKED};
use crate::ranges::{self, len, steps};
use crate::{BLOCK, Error, Result, hexadecimal, uncached};

pub const SUM: u64 = 8;
/// Whole blocks, of a size that is quick to read.
const STRIDE: u64 = 32 * CHECKED;

/// The sums of bytes that lie at `offset` in a file, in blocks from there on.
pub fn sums(file: &str, offset: u64, bytes: &[u8]) -> Vec<u8> {
    Blocks::even(ranges::of(offset, bytes)).sums(file, offset, bytes)
}

/// Before a piece's bytes, so that they lie in a disk block as they do in their file, and a direct read needs no copy.
pub fn padding(range: &Range<u64>) -> u64 {
    range.start % BLOCK as u64
}

/// The size of a piece's file: its padding, its bytes, and their sums.
pub fn piece_size(range: &Range<u64>) -> u64 {
    padding(range) + len(range) + len(range).div_ceil(CHECKED) * SUM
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
        let mut is_direct = true;
        Blocks::even(self.range.clone()).read(offset, into, |offset, blocks| {
            self.read_blocks(file, offset, blocks).map(|was_direct| is_direct &= was_direct)
        })?;
        Ok(is_direct)
    }

    fn read_blocks(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<bool> {
        let skipped = offset - self.range.start;
        let bytes_at = padding(&self.range) + skipped;
        let is_direct = uncached::read_path(&self.path, bytes_at, into).map_err(|cause| self.explain(file, cause))?;
        let found = sums(file, offset, into);

        let (sums_path, first_sum) = match &self.side_file {
            Some(path) => (path, 0),
            None => (&self.path, padding(&self.range) + len(&self.range)),
        };
        let sums_at = first_sum + skipped / CHECKED * SUM;
        let mut expected = vec![0; found.len()];
        match File::open(sums_path).and_then(|sums| sums.read_exact_at(&mut expected, sums_at)) {
            Ok(()) if found == expected => Ok(is_direct),
            Err(cause) if self.side_file.is_none() => Err(self.explain(file, cause)),
            _ => Err(self.damaged()),
        }
    }

    fn damaged(&self) -> Error {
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

/// A whole file's sums and its sha256. `fill` is given each stride in turn.
pub fn digest(file: &str, size: u64, mut fill: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<(Vec<u8>, String)> {
    let mut all = Vec::new();
    let mut sha256 = Sha256::new();
    let mut bytes = Vec::new();
    for stride in steps(0..size, STRIDE) {
        bytes.resize(len(&stride) as usize, 0);
        fill(stride.start, &mut bytes)?;
        all.extend(sums(file, stride.start, &bytes));
        sha256.update(&bytes);
    }
    Ok((all, hexadecimal(&sha256.finalize())))
}
