//! The checksums of the blocks that one copy was the first to give. `docs/storage.md` has the format.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Mutex;

use twox_hash::XxHash3_64;

use super::checksums::SUM;
use super::disk::{self, FOR_OWNER};
use super::{Home, home};
use crate::{Result, lock};

const VERSION: u64 = 1;
const HEADER: u64 = 3 * SUM;

/// What a file's record is of.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub file: &'a str,
    /// A record of a file with other samples is void.
    pub fingerprint: u64,
}

pub struct Seen {
    home: Home,
    folder: PathBuf,
    /// What could not be written, as a folder needs no home.
    unsaved: Mutex<HashMap<String, Vec<u8>>>,
}

fn header_of(record: &File) -> Option<[u64; 3]> {
    let mut header = [[0; SUM as usize]; 3];
    record.read_exact_at(header.as_flattened_mut(), 0).ok()?;
    Some(header.map(u64::from_le_bytes))
}

fn is_of(record: &File, subject: Subject) -> bool {
    header_of(record).is_some_and(|[version, fingerprint, _]| (version, fingerprint) == (VERSION, subject.fingerprint))
}

fn hash(version: Option<&str>) -> u64 {
    XxHash3_64::oneshot(version.unwrap_or_default().as_bytes())
}

/// Puts sums over others, but for those that are zero, which stands for none.
fn merge(sums: &mut [u8], more: &[u8]) {
    let pairs = sums.as_chunks_mut::<{ SUM as usize }>().0.iter_mut().zip(more.as_chunks().0);
    pairs.filter(|(_, more)| **more != [0; SUM as usize]).for_each(|(sum, more)| *sum = *more);
}

impl Seen {
    pub fn of(home: &Home, copy: &str) -> Self {
        Self { home: home.clone(), folder: home.path().join("seen").join(home::key(copy)), unsaved: Mutex::default() }
    }

    /// So many bytes of sums, from a block on. One that has not been recorded is zero.
    pub(super) fn sums(&self, subject: Subject, block: u64, len: usize) -> Vec<u8> {
        let mut sums = vec![0; len];
        if let Some(record) = File::open(self.folder.join(subject.file)).ok().filter(|record| is_of(record, subject)) {
            // It ends with the last block that has a sum.
            let _ = record.read_at(&mut sums, HEADER + block * SUM);
        }
        if let Some(unsaved) = lock(&self.unsaved).get(subject.file) {
            merge(&mut sums, unsaved.get((block * SUM) as usize..).unwrap_or_default());
        }
        sums
    }

    /// Adds those of some sums that are not zero. `version` is the copy's version of the file.
    pub(super) fn add(&self, subject: Subject, version: Option<&str>, block: u64, more: &[u8]) {
        let mut sums = self.sums(subject, block, more.len());
        merge(&mut sums, more);
        if self.save(subject, version, block, &sums).is_none() {
            let mut unsaved = lock(&self.unsaved);
            let unsaved = unsaved.entry(subject.file.into()).or_default();
            let first = (block * SUM) as usize;
            unsaved.resize(unsaved.len().max(first + more.len()), 0);
            merge(&mut unsaved[first..], more);
        }
    }

    fn save(&self, subject: Subject, version: Option<&str>, block: u64, sums: &[u8]) -> Option<()> {
        let path = self.folder.join(subject.file);
        // It shows which experts have been used.
        let open =
            || File::options().read(true).write(true).create(true).truncate(false).mode(FOR_OWNER).open(&path).ok();
        let record = open().or_else(|| {
            self.home.create().ok()?;
            fs::create_dir_all(path.parent()?).ok()?;
            open()
        })?;
        if !is_of(&record, subject) {
            let header = [VERSION, subject.fingerprint, hash(version)].map(u64::to_le_bytes);
            record.set_len(0).and_then(|()| record.write_all_at(header.as_flattened(), 0)).ok()?;
        }
        record.write_all_at(sums, HEADER + block * SUM).ok()
    }

    /// Drops a file's record if it was begun for another version.
    pub(super) fn keep_only(&self, file: &str, version: Option<&str>) {
        let header = File::open(self.folder.join(file)).ok().and_then(|record| header_of(&record));
        if header.is_some_and(|[.., recorded]| recorded != hash(version)) {
            self.forget(file);
        }
    }

    pub(super) fn forget(&self, file: &str) {
        let _ = fs::remove_file(self.folder.join(file));
        lock(&self.unsaved).remove(file);
    }

    pub fn exists(&self) -> bool {
        self.folder.exists()
    }

    pub fn remove(&self) -> Result<()> {
        lock(&self.unsaved).clear();
        let is_record = |file: &str| File::open(self.folder.join(file)).ok().and_then(|record| header_of(&record));
        disk::remove_own(&self.folder, |file| is_record(file).is_some_and(|[version, ..]| version == VERSION))
    }
}
