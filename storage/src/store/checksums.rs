//! Stored bytes are checked block by block as they are read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::blocks::{Blocks, CHECKED};
use super::{CACHE, CHECKPOINT, PIECES, STRIPS, SUMS};
use crate::drives::Strip;
use crate::ranges::{self, len, steps};
use crate::{Error, Result, STORED_BLOCK, Source, hexadecimal, uncached};

pub const SUM: u64 = 8;
/// Whole blocks, of a size that is quick to read.
const STRIDE: u64 = 32 * CHECKED;

/// The sums of bytes that lie at `offset` in a file, in blocks from there on.
pub fn sums(file: &str, offset: u64, bytes: &[u8]) -> Vec<u8> {
    Blocks::even(ranges::of(offset, bytes)).sums(file, offset, bytes)
}

/// Before a piece's bytes, so that they lie in a disk block as they do in their file, and a direct read needs no copy.
/// With Apple's larger blocks it may need one, in memory.
pub fn padding(range: &Range<u64>) -> u64 {
    range.start % STORED_BLOCK as u64
}

/// The size of a piece's file: its padding, its bytes, and their sums.
pub fn piece_size(range: &Range<u64>) -> u64 {
    padding(range) + len(range) + len(range).div_ceil(CHECKED) * SUM
}

/// Some of a file, on disk with its sums.
#[derive(Clone, Debug)]
pub struct Piece {
    /// All of the file, for a strip.
    pub range: Range<u64>,
    pub kind: Kind,
    /// The model's folder on its drive.
    pub root: Arc<Path>,
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Its sums lie apart from it. Those of any other kind follow its bytes.
    Whole,
    Strip(Strip),
    Range,
    Cached,
}

impl Piece {
    pub fn new(root: &Arc<Path>, file: &str, range: Range<u64>, kind: Kind) -> Self {
        let under =
            |folder, Range { start, end }: &Range<u64>| root.join(folder).join(file).join(format!("{start}-{end}"));
        let path = match &kind {
            Kind::Whole => root.join(CHECKPOINT).join(file),
            Kind::Strip(strip) => under(STRIPS, &strip.blocks),
            Kind::Range => under(PIECES, &range),
            Kind::Cached => under(CACHE, &range),
        };
        Self { range, kind, root: root.clone(), path }
    }

    /// Whether it was written from all of its file, which was then held to any published sha256.
    pub fn is_assembled(&self) -> bool {
        matches!(self.kind, Kind::Whole | Kind::Strip(_))
    }

    pub fn is_cached(&self) -> bool {
        self.kind == Kind::Cached
    }

    /// What it has of a range.
    pub fn ranges(&self, within: Range<u64>) -> Vec<Range<u64>> {
        let common = within.start.max(self.range.start)..within.end.min(self.range.end);
        match &self.kind {
            _ if common.is_empty() => Vec::new(),
            Kind::Strip(strip) => strip.ranges(common).collect(),
            _ => vec![common],
        }
    }

    /// How many of its bytes lie before an offset of its file.
    fn before(&self, offset: u64) -> u64 {
        if let Kind::Strip(strip) = &self.kind { strip.before(offset) } else { offset - self.range.start }
    }

    pub fn bytes(&self) -> u64 {
        self.before(self.range.end)
    }

    fn block(&self) -> u64 {
        if let Kind::Strip(strip) = &self.kind { strip.block() } else { CHECKED }
    }

    pub fn blocks(&self) -> Blocks {
        Blocks::of_runs([(self.range.clone(), Some(self.block()))])
    }

    /// Where its drive has the sums of all of its file, if it is assembled.
    pub fn side_file(&self, file: &str) -> PathBuf {
        self.root.join(SUMS).join(file)
    }

    /// Reads from within one of its ranges. Returns whether the page cache was bypassed.
    pub fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<bool> {
        let mut is_direct = true;
        self.blocks().read(offset, into, |offset, blocks| {
            self.read_blocks(file, offset, blocks).map(|was_direct| is_direct &= was_direct)
        })?;
        Ok(is_direct)
    }

    fn read_blocks(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<bool> {
        let skipped = self.before(offset);
        let bytes_at = padding(&self.range) + skipped;
        let is_direct = uncached::read_path(&self.path, bytes_at, into).map_err(|cause| self.explain(file, cause))?;
        let found = self.blocks().sums(file, offset, into);

        let (sums, first_sum) = match self.kind {
            Kind::Whole => (File::open(self.side_file(file)), 0),
            _ => (File::open(&self.path), padding(&self.range) + self.bytes()),
        };
        let mut expected = vec![0; found.len()];
        match sums.and_then(|sums| sums.read_exact_at(&mut expected, first_sum + skipped / self.block() * SUM)) {
            Ok(()) if found == expected => Ok(is_direct),
            // A whole file that has just been moved has taken its sums along.
            Err(cause) if self.kind != Kind::Whole || !self.path.exists() => Err(self.explain(file, cause)),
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

/// `on_progress` hears of each number of bytes read.
pub fn sha256_of(source: &dyn Source, file: &str, size: u64, on_progress: impl Fn(u64)) -> Result<String> {
    let read = |offset, into: &mut [u8]| source.read(file, offset, into).map(|()| on_progress(into.len() as u64));
    digest(file, size, read).map(|(_, sha256)| sha256)
}
