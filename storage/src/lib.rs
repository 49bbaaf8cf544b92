//! Byte ranges of named files, from wherever they are kept. This crate knows nothing of models.

mod error;
mod folder;
mod mapped;
mod uncached;

pub use error::{Error, Result};
pub use folder::Folder;

/// A read needs no copying when its buffer's address and its file offset are equal modulo this.
pub const BLOCK: usize = 4096;

/// What a [`Source`] knows of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    pub size: u64,
}

impl FileInfo {
    pub fn new(size: u64) -> Self {
        Self { size }
    }
}

/// A set of files that can be read by range. Calls block, and come from many threads at once.
///
/// `Display` gives the address, for messages, and must hold no secret.
pub trait Source: std::fmt::Display + Send + Sync {
    /// Fails with [`Error::NotFound`] when there is no such file.
    fn describe(&self, file: &str) -> Result<FileInfo>;

    /// Fills all of `into` with the bytes from `offset` on, or fails.
    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()>;

    /// Like [`read`](Self::read), for a few kilobytes that are likely to be wanted again.
    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read(file, offset, into)
    }

    /// The files' names, where listing them is cheap. Nothing may depend on it being complete.
    fn list(&self) -> Vec<String> {
        Vec::new()
    }

    /// How many large reads at once keep this source busy.
    fn parallelism(&self) -> usize {
        16
    }

    /// A few words on how reads have been served so far, such as `direct reads`.
    fn method(&self) -> Option<String> {
        None
    }
}

impl dyn Source + '_ {
    /// The whole of a file that should be at most `limit` bytes long.
    pub fn read_all(&self, file: &str, limit: u64) -> Result<Vec<u8>> {
        let size = self.describe(file)?.size;
        if size > limit {
            return Err(Error::TooLarge { file: file.into(), size, limit });
        }
        let mut bytes = vec![0; size as usize];
        self.read(file, 0, &mut bytes)?;
        Ok(bytes)
    }
}

/// Refuses names that could reach outside a source: they may come from a stranger's index.
fn check_name(file: &str) -> Result<()> {
    let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']);
    if file.split('/').all(is_plain) { Ok(()) } else { Err(Error::BadName { file: file.into() }) }
}
