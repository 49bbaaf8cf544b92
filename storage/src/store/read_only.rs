//! A folder as a source, whether it has the checkpoint's files or is somebody's store.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::home::MODELS;
use super::{CHECKPOINT, Home, MODEL, Store, disk};
use crate::{Error, FileInfo, Folder, Result, Source, uncached};

const CONFIG: &str = "config.json";

/// A store may be named by its home, by a drive that has all of it, or by its model's folder in either.
pub fn open_folder(path: &Path) -> Result<Arc<dyn Source>> {
    let folder = Arc::new(Folder::open(path)?);
    if path.join(CONFIG).exists() {
        return Ok(folder);
    }
    let Some(root) = model_in(path)? else { return Ok(folder) };
    Ok(match Store::open(root.clone())? {
        Some(store) => {
            let store = Store { is_ours: false, ..store };
            store.check_drives().map_err(|error| elsewhere(path, error))?;
            Arc::new(ReadOnly { path: path.into(), store, method: Default::default() })
        }
        None if !disk::files_under(&root.join(super::STRIPS)).is_empty() => {
            let reason =
                "it is one of several drives of a store; name that store's home, or use `moonwell share` there";
            return Err(Error::bad_address(path.display(), reason));
        }
        None => Arc::new(Folder::open(root.join(CHECKPOINT))?),
    })
}

/// The remedy for a drive of our own store would be wrong.
fn elsewhere(path: &Path, error: Error) -> Error {
    let Error::MissingDrive { root } = error else { return error };
    let reason =
        format!("part of that store is in {}; connect that drive, or use `moonwell share` there", root.display());
    Error::bad_address(path.display(), reason)
}

fn is_root(folder: &Path) -> bool {
    [MODEL, CHECKPOINT, super::STRIPS].iter().any(|name| folder.join(name).exists())
}

/// A home's default model, or else its only one that is no drafter.
fn model_in(path: &Path) -> Result<Option<PathBuf>> {
    if is_root(path) {
        return Ok(Some(path.into()));
    }
    let home = Home::at(path.into());
    let default = home.default_choice().ok().flatten();
    let is_default = |store: &Store| default.as_ref().is_some_and(|default| store.answers_to(&default.model));
    if let Some(store) = home.stores()?.into_iter().find(is_default) {
        return Ok(Some(store.folder));
    }
    let has_tokenizer = |root: &PathBuf| {
        ["files/tiktoken.model.json", "checkpoint/tiktoken.model", super::STRIPS]
            .iter()
            .any(|name| root.join(name).exists())
    };
    let mut roots: Vec<_> =
        home.folders(MODELS).into_iter().filter(|root| is_root(root) && has_tokenizer(root)).collect();
    if roots.len() > 1 {
        let names: Vec<_> = roots.iter().map(|root| root.display().to_string()).collect();
        return Err(Error::bad_address(
            path.display(),
            format!("it has several models; name one: {}", names.join(", ")),
        ));
    }
    Ok(roots.pop())
}

/// It has the files that the store has all of.
struct ReadOnly {
    path: PathBuf,
    store: Store,
    method: uncached::Method,
}

impl fmt::Display for ReadOnly {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl Source for ReadOnly {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        let absent = || Error::not_found(file, self);
        let info = self.store.record(file)?.and_then(|record| record.info()).ok_or_else(absent)?;
        let extents = self.store.extents(file).map_err(|error| elsewhere(&self.path, error))?;
        if extents.is_assembled || extents.gaps(0..info.size).is_empty() { Ok(info) } else { Err(absent()) }
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.describe(file)?.range(file, offset, into.len())?;
        let gaps = self.store.read(file, offset, into, &self.method).map_err(|error| elsewhere(&self.path, error))?;
        if gaps.is_empty() { Ok(()) } else { Err(Error::changed_in_use(file, self)) }
    }

    fn list(&self) -> Result<Vec<String>> {
        Ok(self.store.recorded_names().into_iter().filter(|file| self.describe(file).is_ok()).collect())
    }

    fn parallelism(&self) -> usize {
        crate::drives::readers(self.store.roots().len())
    }

    fn method(&self) -> Option<String> {
        Some(self.method.name().into())
    }

    fn is_local(&self) -> bool {
        true
    }
}
