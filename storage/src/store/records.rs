//! What the store remembers of each file, so that it can describe it with no network.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Store;
use super::disk::{self, FOR_ALL};
use crate::{Error, FileInfo, Result, check_name, lock};

const RECORDS: &str = "files";
/// A petabyte, so that sums of sizes never overflow.
const LARGEST_FILE: u64 = 1 << 50;

/// What the sources said of a file. One that none had is recorded too, so that no later run need ask.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub size: Option<u64>,
    pub sha256: Option<String>,
    pub fingerprint: u64,
    /// The sources that have been matched with it, and their versions of it.
    pub versions: BTreeMap<String, Option<String>>,
}

impl Record {
    pub fn info(&self) -> Option<FileInfo> {
        Some(FileInfo { sha256: self.sha256.clone(), ..FileInfo::new(self.size?) })
    }
}

impl Store {
    fn record_path(&self, file: &str) -> PathBuf {
        self.folder.join(RECORDS).join(format!("{file}.json"))
    }

    pub(super) fn record(&self, file: &str) -> Result<Option<Arc<Record>>> {
        check_name(file)?;
        if let Some(record) = lock(&self.records).get(file) {
            return Ok(Some(record.clone()));
        }
        let path = self.record_path(file);
        let Some(record) = disk::read_json::<Record>(&path)?.map(Arc::new) else { return Ok(None) };
        if record.size > Some(LARGEST_FILE) {
            return Err(Error::Store(format!("{} is damaged; delete it", path.display())));
        }
        lock(&self.records).insert(file.into(), record.clone());
        Ok(Some(record))
    }

    pub(super) fn write_record(&self, file: &str, record: Record) -> Result<()> {
        disk::write_json(&self.folder, &self.record_path(file), FOR_ALL, &record)?;
        lock(&self.records).insert(file.into(), record.into());
        Ok(())
    }

    /// Of a file that has been described.
    pub(super) fn fingerprint(&self, file: &str) -> Result<u64> {
        Ok(self.record(file)?.map_or(0, |record| record.fingerprint))
    }

    fn all_records(&self) -> Result<Vec<(String, Arc<Record>)>> {
        let mut records = Vec::new();
        for name in disk::files_under(&self.folder.join(RECORDS)) {
            let Some(file) = name.strip_suffix(".json").filter(|file| check_name(file).is_ok()) else { continue };
            records.extend(self.record(file)?.map(|record| (file.to_owned(), record)));
        }
        Ok(records)
    }

    /// The files that some source has had.
    pub fn files(&self) -> Result<Vec<(String, FileInfo)>> {
        Ok(self.all_records()?.into_iter().filter_map(|(file, record)| Some((file, record.info()?))).collect())
    }

    /// Drops the records of the files that no source had.
    pub(super) fn drop_absent_records(&self) -> Result<()> {
        for (file, _) in self.all_records()?.iter().filter(|(_, record)| record.size.is_none()) {
            let _ = fs::remove_file(self.record_path(file));
            lock(&self.records).remove(file);
        }
        Ok(())
    }
}
