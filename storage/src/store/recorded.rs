//! Checksums of the whole files in a user's own folder, kept in the home so that the folder is only ever read.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::disk::{self, FOR_ALL};
use super::{Home, SUMS, checksums, home};
use crate::remote::is_hexadecimal;
use crate::{Error, FileInfo, Result, Source};

const FOLDERS: &str = "folders";
const LABEL: &str = "folder.json";

/// What has been recorded of a folder, which may be nothing.
pub struct Recorded {
    /// With no links in it.
    path: PathBuf,
    home: Home,
    records: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
struct Label {
    path: String,
    /// Each file's sample hash, by which the folder's copies are known.
    #[serde(default)]
    fingerprints: BTreeMap<String, u64>,
}

/// In Hugging Face's cache, a large file is a link to a blob that is named by its published sha256.
pub fn linked_sha256(file: &Path) -> Option<String> {
    let blob = fs::read_link(file).ok()?;
    blob.file_name()?.to_str().filter(|name| is_hexadecimal(name, 64)).map(String::from)
}

impl Recorded {
    pub fn of(home: &Home, path: &Path) -> Result<Self> {
        // A folder that has gone can still be forgotten.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(Error::reading(path))?;
        let records = home.path().join(FOLDERS).join(home::key(&path.to_string_lossy()));
        let recorded = Self { path, home: home.clone(), records };
        match recorded.label() {
            // A folder needs no home.
            Ok(_) | Err(Error::Io { .. }) => Ok(recorded),
            Err(error) => Err(error),
        }
    }

    pub(super) fn all(home: &Home) -> impl Iterator<Item = Self> {
        home.folders(FOLDERS).into_iter().filter_map(|records| {
            let label: Label = disk::read_json(&records.join(LABEL)).ok()??;
            Some(Self { path: label.path.into(), home: home.clone(), records })
        })
    }

    fn label(&self) -> Result<Option<Label>> {
        disk::read_json(&self.records.join(LABEL))
    }

    pub fn exists(&self) -> bool {
        self.records.join(LABEL).exists()
    }

    pub(super) fn sums(&self) -> PathBuf {
        self.records.join(SUMS)
    }

    pub(super) fn is_copy_of(&self, model: &dyn Source, files: &[&str]) -> Result<bool> {
        let label = self.label()?.unwrap_or_default();
        for file in files {
            if label.fingerprints.get(*file) != Some(&model.fingerprint(file)?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes a file's checksums, and returns its sha256. If that is not the published one, nothing is recorded.
    pub(super) fn record(&self, file: &str, info: &FileInfo, on_progress: impl Fn(u64)) -> Result<Option<String>> {
        let folder = super::open_folder(&self.path)?;
        let (sums, sha256) = checksums::digest(file, info.size, |offset, into| {
            on_progress(into.len() as u64);
            folder.read(file, offset, into)
        })?;
        if !info.admits(&sha256) {
            return Ok(None);
        }
        self.home.create()?;
        fs::create_dir_all(&self.records).map_err(Error::writing(&self.records))?;
        let _turn = disk::take_turn(&self.records.join(disk::LOCK))?;
        let mut label = Label { path: self.to_string(), ..self.label()?.unwrap_or_default() };
        label.fingerprints.insert(file.into(), folder.fingerprint(file)?);
        disk::write_json(&self.records, &self.records.join(LABEL), FOR_ALL, &label)?;
        disk::write(&self.records, &self.sums().join(file), FOR_ALL, &sums)?;
        Ok(Some(sha256))
    }

    pub fn remove(&self) -> Result<()> {
        disk::remove_own(&self.records, |name| name == LABEL || name.starts_with(&format!("{SUMS}/")))
    }
}

impl fmt::Display for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
