//! A folder that is copied into the store as a remote model would be, and may then be unplugged.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::store::open_folder;
use crate::{Error, FileInfo, Result, Source, uncached};

pub const SCHEME: &str = "copy";

/// The address of the store's copy of a folder.
pub fn address_of_copy(folder: &Path) -> String {
    format!("{SCHEME}:{}", folder.display())
}

pub struct Copied {
    path: PathBuf,
    opened: OnceLock<Arc<dyn Source>>,
}

impl Copied {
    pub fn new(path: PathBuf) -> Self {
        Self { path, opened: OnceLock::new() }
    }

    /// A file must not be taken for one that the model lacks, when it is the folder that has gone.
    fn with_folder<T>(&self, action: impl FnOnce(&dyn Source) -> Result<T>) -> Result<T> {
        let folder = self.opened.get().cloned().map_or_else(|| open_folder(&self.path), Ok)?;
        match action(&**self.opened.get_or_init(|| folder)) {
            Err(Error::NotFound { .. }) if !self.path.is_dir() => {
                Err(Error::bad_address(self.path.display(), "it has gone; connect its drive"))
            }
            outcome => outcome,
        }
    }
}

impl fmt::Display for Copied {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        address_of_copy(&self.path).fmt(f)
    }
}

impl Source for Copied {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        let info = self.with_folder(|folder| folder.describe(file))?;
        let sha256 = info.sha256.or_else(|| crate::store::linked_sha256(&self.path.join(file)));
        Ok(FileInfo { sha256, status: None, ..info })
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.with_folder(|folder| folder.read(file, offset, into))
    }

    fn list(&self) -> Result<Vec<String>> {
        self.with_folder(|folder| folder.list())
    }

    fn parallelism(&self) -> usize {
        uncached::READERS
    }
}
