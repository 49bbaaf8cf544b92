//! A model's checksums, whichever copy they were taken from.
//!
//! A file that has been read whole, by `pull` or `verify --record`, has a sum for every block. Any other gets its sums
//! as its blocks are first read.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::blocks::Blocks;
use super::checksums::SUM;
use super::seen::{Seen, Subject};
use super::{Home, Recorded, SUMS, Store};
use crate::{Error, FileInfo, Result, Source, lock};

pub struct Ledger {
    pub(super) home: Home,
    /// Folders of whole files' sums, the most trusted first, each with the copy that they were taken from.
    whole: Mutex<Vec<(String, PathBuf)>>,
    /// The same for other folders, which count for shards alone: a copy may well have a config of its own.
    elsewhere: Mutex<Vec<(String, PathBuf)>>,
    /// Sums are added under the write lock, so that no reader sees half of one.
    copies: RwLock<Vec<Arc<Member>>>,
    blocks: Mutex<HashMap<String, Arc<Blocks>>>,
    /// The sha256 that any copy has published for each file.
    published: Mutex<HashMap<String, String>>,
}

/// One copy of the model.
pub(super) struct Member {
    pub place: String,
    pub seen: Seen,
}

/// The sums of a whole file.
pub(super) struct Whole {
    pub taken_from: String,
    sums: File,
}

impl Whole {
    pub fn has(&self, block: u64, sums: &[u8]) -> bool {
        let mut expected = vec![0; sums.len()];
        self.sums.read_exact_at(&mut expected, block * SUM).is_ok() && expected == sums
    }
}

impl Ledger {
    pub fn new(home: &Home) -> Arc<Self> {
        let (whole, elsewhere, copies, blocks, published) = Default::default();
        Arc::new(Self { home: home.clone(), whole, elsewhere, copies, blocks, published })
    }

    pub(super) fn add_folder(&self, folder: &Recorded) {
        lock(&self.whole).push((folder.to_string(), folder.sums()));
    }

    pub(super) fn add_store(&self, store: &Store) {
        lock(&self.whole).splice(..0, store.roots().into_iter().map(|root| (store.identity(), root.join(SUMS))));
    }

    /// Adds what has been recorded of any folder whose shards have the same samples, such as one that has moved.
    pub fn add_same_folders(&self, model: &dyn Source, shards: &[&str]) -> Result<()> {
        for folder in Recorded::all(&self.home) {
            if folder.is_copy_of(model, shards)? {
                lock(&self.elsewhere).push((folder.to_string(), folder.sums()));
            }
        }
        Ok(())
    }

    pub(super) fn add_copy(&self, place: String, key: &str) -> Arc<Member> {
        let member = Arc::new(Member { place, seen: Seen::of(&self.home, key) });
        self.copies_alone().push(member.clone());
        member
    }

    /// Until this is called for a shard, it is held only to the sums of a whole one.
    pub fn set_blocks(&self, file: &str, blocks: Blocks) {
        lock(&self.blocks).insert(file.into(), blocks.into());
    }

    pub(super) fn blocks(&self, file: &str) -> Option<Arc<Blocks>> {
        lock(&self.blocks).get(file).cloned()
    }

    pub(super) fn note_published(&self, file: &str, info: &FileInfo) {
        lock(&self.published).extend(info.sha256.clone().map(|sha256| (file.into(), sha256)));
    }

    pub(super) fn published(&self, file: &str) -> Option<String> {
        lock(&self.published).get(file).cloned()
    }

    pub(super) fn whole(&self, file: &str) -> Option<Whole> {
        let mut folders = lock(&self.whole).clone();
        folders.extend(lock(&self.elsewhere).iter().filter(|_| is_shard(file)).cloned());
        folders
            .into_iter()
            .find_map(|(taken_from, folder)| Some(Whole { taken_from, sums: File::open(folder.join(file)).ok()? }))
    }

    /// Whether every block of a range has a sum.
    pub fn covers(&self, file: &str, fingerprint: u64, range: Range<u64>) -> bool {
        let Some(blocks) = self.blocks(file).filter(|_| self.whole(file).is_none()) else { return true };
        let [first, last] = [range.start, range.end - 1].map(|offset| blocks.at(offset).0);
        let len = ((last + 1 - first) * SUM) as usize;
        let copies = self.copies();
        let known: Vec<_> =
            copies.iter().map(|copy| copy.seen.sums(Subject { file, fingerprint }, first, len)).collect();
        (0..len).step_by(SUM as usize).all(|at| known.iter().any(|sums| sums[at..][..SUM as usize] != NONE))
    }

    /// Holds the sums that a copy has just given to those that any copy gave first, and records the rest as its own.
    pub(super) fn compare(
        &self,
        copy: &Arc<Member>,
        subject: Subject,
        version: Option<&str>,
        block: u64,
        given: &[u8],
    ) -> Result<()> {
        let new_sums = |copies: &[Arc<Member>]| {
            let mut new = given.to_vec();
            for other in copies {
                let known = other.seen.sums(subject, block, given.len());
                for (at, known) in (0..).step_by(SUM as usize).zip(known.as_chunks().0).filter(|(_, sum)| **sum != NONE)
                {
                    if given[at..][..known.len()] != *known {
                        return Err(mismatch(subject.file, copy, other));
                    }
                    new[at..][..known.len()].fill(0);
                }
            }
            Ok(new.iter().any(|&byte| byte != 0).then_some(new))
        };
        // A block is new only once, and a prompt's rows of the embedding come by here together.
        if new_sums(&self.copies())?.is_none() {
            return Ok(());
        }
        // Held throughout, or two copies could both be the first.
        let copies = self.copies_alone();
        if let Some(new) = new_sums(&copies)? {
            copy.seen.add(subject, version, block, &new);
        }
        Ok(())
    }

    fn copies(&self) -> RwLockReadGuard<'_, Vec<Arc<Member>>> {
        self.copies.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn copies_alone(&self) -> RwLockWriteGuard<'_, Vec<Arc<Member>>> {
        self.copies.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops what was recorded of a file as it was read.
    pub(super) fn forget(&self, file: &str) {
        self.copies_alone().iter().for_each(|copy| copy.seen.forget(file));
    }

    /// Drops all that was recorded as it was read.
    pub fn forget_all(&self) -> Result<()> {
        self.copies_alone().iter().try_for_each(|copy| copy.seen.remove())
    }
}

pub(super) fn is_shard(file: &str) -> bool {
    file.ends_with(".safetensors")
}

const NONE: [u8; SUM as usize] = [0; SUM as usize];

fn mismatch(file: &str, copy: &Arc<Member>, first: &Arc<Member>) -> Error {
    if Arc::ptr_eq(copy, first) {
        let reason = "does not match the checksums taken when it was first read (a failing drive?); copy or download it \
                      again, or if it is right now, run `moonwell verify --record`";
        return Error::unsound(file, &copy.place, reason);
    }
    Error::CopiesDiffer { file: file.into(), place: copy.place.clone(), other: first.place.clone() }
}
