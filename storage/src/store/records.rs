//! What the store remembers of each file, so that it can describe it with no network.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Store;
use super::disk::{self, FOR_ALL};
use crate::{Error, FileInfo, Result, Source, check_name, lock, parallel};

pub const RECORDS: &str = "files";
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

fn could_be_equal<T: PartialEq>([a, b]: [Option<T>; 2]) -> bool {
    a.is_none() || b.is_none() || a == b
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

    pub(super) fn recorded_names(&self) -> Vec<String> {
        let names = disk::files_under(&self.folder.join(RECORDS));
        let files = names.iter().filter_map(|name| name.strip_suffix(".json"));
        files.filter(|file| check_name(file).is_ok()).map(String::from).collect()
    }

    fn all_records(&self) -> Result<Vec<(String, Arc<Record>)>> {
        let mut records = Vec::new();
        for file in self.recorded_names() {
            records.extend(self.record(&file)?.map(|record| (file, record)));
        }
        Ok(records)
    }

    /// Fails if the model has been removed, and perhaps pulled again, since this process first saw the file.
    pub(super) fn check_unchanged(&self, file: &str) -> Result<()> {
        let Some(known) = self.record(file)? else { return Ok(()) };
        let identity = self.identity();
        let is_same = |now: &Record| {
            let versions = [now, &known].map(|record| record.versions.get(&identity));
            let hashes = [now, &known].map(|record| record.sha256.as_ref());
            (now.size, now.fingerprint) == (known.size, known.fingerprint)
                && could_be_equal(versions)
                && could_be_equal(hashes)
        };
        match disk::read_json::<Record>(&self.record_path(file))? {
            Some(now) if is_same(&now) => Ok(()),
            _ => Err(Error::changed_in_use(file, identity)),
        }
    }

    /// Whether a source has the very files that were recorded: the same samples, in the same versions.
    pub(super) fn is_served_by(&self, source: &dyn Source) -> Result<bool> {
        let identity = self.identity();
        let mut records = self.all_records()?;
        records.retain(|(_, record)| record.size.is_some());
        let verdicts = parallel::map(source.parallelism(), &records, |(file, record)| match source.describe(file) {
            Err(Error::NotFound { .. }) => Ok(!record.versions.contains_key(&identity)),
            Err(error) => Err(error),
            Ok(info) => Ok(Some(info.size) == record.size
                && could_be_equal([record.versions.get(&identity), Some(&info.version)])
                && source.fingerprint(file)? == record.fingerprint),
        })?;
        Ok(!verdicts.is_empty() && !verdicts.contains(&false))
    }

    /// What has been recorded of a file, if some source has had it.
    pub fn known(&self, file: &str) -> Option<FileInfo> {
        self.record(file).ok()??.info()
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
