//! Byte ranges of named files, from wherever they are kept. This crate knows nothing of models.
//!
//! To add a source, implement [`Source`], hold it to [`conformance`], and put it in a [`Registry`]. Warnings, such as a
//! copy being set aside, go to the `log` crate.

pub mod conformance;
mod copied;
#[doc(hidden)]
pub mod drives;
mod error;
mod fingerprint;
mod folder;
mod health;
mod mirrors;
#[doc(hidden)]
pub mod parallel;
#[doc(hidden)]
pub mod ranges;
mod registry;
mod remote;
mod secrets;
/// For the engine. It is not a stable interface.
#[doc(hidden)]
pub mod store;
mod text;
mod uncached;
mod variables;
mod wrappers;

use std::ops::Range;

pub use error::{Error, Result};
pub use folder::Folder;
pub use registry::Registry;
#[doc(hidden)]
pub use {
    copied::address_of_copy,
    mirrors::Mirrors,
    secrets::without_secrets,
    store::sync,
    text::decode_file,
    uncached::keep_out_of_cache,
    variables::expand_home,
    wrappers::{Throttle, retrying, throttled},
};

/// A read needs no copying when its buffer's address and its file offset are equal modulo this. This crate's own
/// tests take Apple's, wherever they run.
#[doc(hidden)]
pub const BLOCK: usize = if cfg!(any(target_vendor = "apple", test)) { 16 << 10 } else { STORED_BLOCK };
/// What the store's format aligns to, on any system.
const STORED_BLOCK: usize = 4096;

/// What a [`Source`] knows of one file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    pub size: u64,
    /// In lower-case hexadecimal, if the source publishes it.
    pub sha256: Option<String>,
    /// Anything that changes when the file does, such as an ETag. It means nothing to another source.
    pub version: Option<String>,
    /// A local file's inode, and when anything about it last changed.
    status: Option<(u64, i64, i64)>,
}

impl FileInfo {
    pub fn new(size: u64) -> Self {
        Self { size, sha256: None, version: None, status: None }
    }

    /// The range that a read asks for, or [`Error::Short`] if it goes past the end.
    pub fn range(&self, file: &str, offset: u64, len: usize) -> Result<Range<u64>> {
        match offset.saturating_add(len as u64) {
            end if end <= self.size => Ok(offset..end),
            end => Err(Error::Short { file: file.into(), end }),
        }
    }

    /// Whether the file could have this sha256: it is the published one, or none is published.
    fn admits(&self, sha256: &str) -> bool {
        self.sha256.as_ref().is_none_or(|published| published == sha256)
    }
}

/// A set of files that can be read by range. Calls block, and come from many threads at once.
///
/// `Display` gives the address, for messages, and must hold no secret. A source should fail quickly, with
/// [`Error::Unavailable`] if the fault may pass: retries, mirrors and caching are wrapped around it.
pub trait Source: std::fmt::Display + Send + Sync {
    /// Fails with [`Error::NotFound`] when there is no such file.
    fn describe(&self, file: &str) -> Result<FileInfo>;

    /// Fills all of `into` with the bytes from `offset` on, or fails.
    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()>;

    /// Like [`read`](Self::read), for a few kilobytes that are likely to be wanted again.
    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read(file, offset, into)
    }

    /// The files' names, or none if the source cannot list them.
    fn list(&self) -> Result<Vec<String>> {
        self.inner().map_or(Ok(Vec::new()), Source::list)
    }

    /// How many large reads at once keep this source busy.
    fn parallelism(&self) -> usize {
        self.inner().map_or(16, Source::parallelism)
    }

    /// A few words on how reads have been served so far, such as `direct reads`.
    fn method(&self) -> Option<String> {
        self.inner()?.method()
    }

    /// Whether it never uses the network. What a local source gives is not cached.
    fn is_local(&self) -> bool {
        self.inner().is_some_and(Source::is_local)
    }

    /// Whether this part of a file that the source has can be read with no network.
    fn holds(&self, file: &str, range: Range<u64>) -> bool {
        self.inner().map_or_else(|| self.is_local(), |inner| inner.holds(file, range))
    }

    /// An address that will always name the bytes that this one names now, if the source has such addresses.
    fn pinned(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// What a wrapper wraps. By default that answers `list`, `parallelism`, `method`, `is_local` and `holds` for it.
    #[doc(hidden)]
    fn inner(&self) -> Option<&dyn Source> {
        None
    }

    /// The drives that it is laid over, if it knows them.
    #[doc(hidden)]
    fn drives(&self) -> Vec<drives::Drive> {
        self.inner().map_or_else(Vec::new, Source::drives)
    }

    /// What is stored of it goes by this: its address, with a hash of any part that `Display` leaves out.
    #[doc(hidden)]
    fn key(&self) -> String {
        self.inner().map_or_else(|| self.to_string(), Source::key)
    }

    /// A hash of some samples of a file, by which copies are matched. Only a wrapper that remembers it overrides it.
    #[doc(hidden)]
    fn fingerprint(&self, file: &str) -> Result<u64> {
        fingerprint::sample(file, self.describe(file)?.size, |offset, into| self.read(file, offset, into))
    }
}

/// [`Source::read`] or [`Source::read_hot`].
#[doc(hidden)]
pub type Read = fn(&(dyn Source + 'static), &str, u64, &mut [u8]) -> Result<()>;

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
    let is_plain = |part: &str| {
        !matches!(part, "" | "." | "..") && !part.contains(|c: char| c == '\\' || c == ':' || c.is_control())
    };
    if file.split('/').all(is_plain) { Ok(()) } else { Err(Error::BadName { file: file.into() }) }
}

/// Nothing under our locks is left half done by a panic.
#[doc(hidden)]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A number of bytes as people read it, in powers of 1000.
#[doc(hidden)]
pub fn size(bytes: u64) -> String {
    let decimals = if bytes >= bytesize::TB { 2 } else { 1 };
    format!("{:.decimals$}", bytesize::ByteSize(bytes).display().si())
}

/// In lower case.
#[doc(hidden)]
pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// As a word of a command that is to be pasted into a shell.
#[doc(hidden)]
pub fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::try_quote(&word).map_or_else(|_| word.to_string(), String::from)
}
