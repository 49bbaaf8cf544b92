//! Downloads on disk. `docs/storage.md` has the format.
//!
//! Everything but a log is published by a rename and never changed afterwards, so any number of processes can share a store, and
//! any of them can be killed.

mod assembly;
mod blob_copies;
mod blob_store;
mod blocks;
mod cache;
mod checked;
mod checksums;
mod cost;
mod disk;
mod extents;
mod home;
mod identity;
mod ledger;
mod logs;
mod members;
mod pull;
mod read_only;
mod rebalance;
mod recorded;
mod records;
mod seen;
mod stored;
mod verify;
mod zeros;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use blob_store::{Blob, BlobStore, Stamp};
pub use blocks::{Blocks, CHECKED};
pub use cache::Limits;
pub use checked::Checked;
pub use checksums::sha256_of;
pub use cost::Cost;
pub use disk::{free_space, sync};
pub use home::{Choice, Home};
pub use ledger::Ledger;
pub use logs::{Lines, Log, Logs, Retention};
pub use members::{drive_of, include, is_same_volume, time_drives};
pub use pull::Want;
pub(crate) use read_only::open_folder;
pub use recorded::{Recorded, linked_sha256};
pub use seen::Seen;
use serde::{Deserialize, Serialize};
pub use stored::Stored;
pub use verify::{FolderFiles, Report};

use self::disk::FOR_ALL;
use self::extents::ExtentMap;
use self::records::{RECORDS, Record};
use crate::{Error, Result, lock};

const MODEL: &str = "model.json";
const DRIVES: &str = "drives.json";
const MODEL_LOCK: &str = "model.lock";
const PULL_LOCK: &str = "pull.lock";
const CACHE_LOCK: &str = "cache.lock";
/// The folders that hold data.
const CHECKPOINT: &str = "checkpoint";
const SUMS: &str = "sums";
const STRIPS: &str = "strips";
const PIECES: &str = "pieces";
const CACHE: &str = "cache";

/// One model's downloads.
pub struct Store {
    /// In the home. It holds the descriptions, and is the first of the places that hold data.
    folder: PathBuf,
    /// Somebody else's is only ever read.
    is_ours: bool,
    model: Mutex<Model>,
    records: Mutex<HashMap<String, Arc<Record>>>,
    extents: Mutex<HashMap<String, Arc<ExtentMap>>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Model {
    /// The pinned address, or else the plain one.
    identity: String,
    is_pinned: bool,
    has_opened: bool,
    /// The addresses that have led here.
    addresses: Vec<String>,
    /// This model's folders on other drives.
    drives: Vec<PathBuf>,
    /// The files that the source listed.
    listing: Option<Vec<String>>,
}

/// Bytes of a model's files.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub total: u64,
    pub pulled: u64,
    pub cached: u64,
}

impl Store {
    fn new(folder: PathBuf, model: Model) -> Self {
        Self { folder, is_ours: true, model: model.into(), records: Mutex::default(), extents: Mutex::default() }
    }

    fn open(folder: PathBuf) -> Result<Option<Self>> {
        Ok(disk::read_json(&folder.join(MODEL))?.map(|model| Self::new(folder, model)))
    }

    /// As it is on disk now, which another process may have changed.
    fn latest_model(&self) -> Result<Option<Model>> {
        disk::read_json(&self.folder.join(MODEL))
    }

    fn update(&self, change: impl FnOnce(&mut Model)) -> Result<()> {
        let mut model = lock(&self.model);
        let _turn = disk::take_turn(&self.folder.join(MODEL_LOCK))?;
        let mut changed = self.latest_model()?.unwrap_or_else(|| model.clone());
        change(&mut changed);
        disk::write_json(&self.folder, &self.folder.join(MODEL), FOR_ALL, &changed)?;
        *model = changed;
        Ok(())
    }

    pub fn identity(&self) -> String {
        lock(&self.model).identity.clone()
    }

    /// The address to read from, if the source has given one that cannot change.
    pub fn pinned(&self) -> Option<String> {
        let model = lock(&self.model);
        model.is_pinned.then(|| model.identity.clone())
    }

    /// Its addresses, as [`Source::key`](crate::Source::key) gives them.
    pub fn addresses(&self) -> Vec<String> {
        let model = lock(&self.model);
        model.addresses.iter().cloned().chain([model.identity.clone()]).collect()
    }

    fn add_address(&self, address: String) -> Result<()> {
        self.update(|model| {
            if !model.addresses.contains(&address) {
                model.addresses.push(address);
            }
        })
    }

    fn answers_to(&self, address: &str) -> bool {
        self.addresses().iter().any(|known| known == address)
    }

    /// Every folder that may hold data.
    pub fn roots(&self) -> Vec<PathBuf> {
        [self.folder.clone()].into_iter().chain(lock(&self.model).drives.clone()).collect()
    }

    /// What was on a drive that is unplugged must not be taken for missing, and downloaded again.
    pub fn check_drives(&self) -> Result<()> {
        // Another process's pull may have added a drive, or dropped one.
        let mut known = lock(&self.model);
        if let Ok(Some(model)) = self.latest_model() {
            known.drives = model.drives;
        }
        drop(known);
        check_roots(self.roots())
    }

    pub fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::default();
        for (file, info) in self.files()? {
            let extents = self.rescan(&file)?;
            let pulled = extents.bytes(0..info.size, |piece| !piece.is_cached());
            usage.total += info.size;
            usage.pulled += pulled;
            usage.cached += extents.bytes(0..info.size, |_| true) - pulled;
        }
        Ok(usage)
    }

    /// Keeps away any process that would add to the store. Fails if there is one.
    pub fn lock(&self) -> Result<Locked<'_>> {
        let turns = [self.lock_for_pull()?, self.turn(CACHE_LOCK, "adding to the cache of")?];
        Ok(Locked { store: self, _turns: turns })
    }

    fn lock_for_pull(&self) -> Result<fs::File> {
        self.turn(PULL_LOCK, "pulling")
    }

    fn turn(&self, lock: &str, work: &str) -> Result<fs::File> {
        let busy =
            || Error::Store(format!("another moonwell is {work} {}; let it finish, or stop it", self.identity()));
        disk::try_turn(&self.folder.join(lock))?.ok_or_else(busy)
    }
}

fn check_roots(roots: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    roots.into_iter().find(|root| !root.is_dir()).map_or(Ok(()), |root| Err(Error::MissingDrive { root }))
}

pub struct Locked<'a> {
    store: &'a Store,
    _turns: [fs::File; 2],
}

impl Locked<'_> {
    pub fn clear_cache(&self) -> Result<()> {
        disk::remove_files(&self.store.folder.join(CACHE), cache::is_piece)
    }

    /// The descriptions go last, so that a removal that is cut short can be run again.
    pub fn remove(self) -> Result<()> {
        let store = self.store;
        store.check_drives()?;
        // A record that is damaged still names its file.
        let files = store.recorded_names();
        let is_data = |name: &str| match name.split_once('/') {
            Some((CHECKPOINT | SUMS, file)) => files.iter().any(|known| known == file),
            Some((STRIPS | PIECES | CACHE, piece)) => cache::is_piece(piece),
            _ => false,
        };
        let drives = lock(&store.model).drives.clone();
        for drive in drives {
            disk::remove_own(&drive, is_data)?;
            store.update(|model| model.drives.retain(|other| *other != drive))?;
        }
        disk::remove_files(&store.folder, is_data)?;
        disk::remove_files(&store.folder.join(RECORDS), |name| name.ends_with(".json"))?;
        disk::remove_own(&store.folder, |name| [MODEL, DRIVES, MODEL_LOCK, PULL_LOCK, CACHE_LOCK].contains(&name))
    }
}
