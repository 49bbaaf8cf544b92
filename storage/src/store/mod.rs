//! Downloads on disk. `docs/storage.md` has the format.
//!
//! Everything is published by a rename and never changed afterwards, so any number of processes can share a store, and
//! any of them can be killed.

mod cache;
mod checksums;
mod disk;
mod holdings;
mod home;
mod pull;
mod recorded;
mod records;
mod shelf;
mod stored;
mod verify;
mod witness;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use cache::Limits;
pub use home::{Choice, Home};
pub use pull::{Cost, Want};
pub use recorded::Recorded;
use serde::{Deserialize, Serialize};
pub use shelf::Shelf;
pub use stored::Stored;
pub use verify::Report;

use self::disk::{FOR_ALL, remove_folder};
use self::holdings::Holding;
use self::records::Record;
use crate::{Error, Result, lock};

const MODEL: &str = "model.json";
/// The folders that hold data.
const CHECKPOINT: &str = "checkpoint";
const SUMS: &str = "sums";
const PIECES: &str = "pieces";
const CACHE: &str = "cache";

/// One model's downloads.
pub struct Store {
    /// In the home. It holds the descriptions, and is the first of the places that hold data.
    folder: PathBuf,
    model: Mutex<Model>,
    records: Mutex<HashMap<String, Arc<Record>>>,
    holdings: Mutex<HashMap<String, Arc<Holding>>>,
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
    /// Where the last `pull` wrote.
    target: Option<PathBuf>,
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
        Self { folder, model: model.into(), records: Mutex::default(), holdings: Mutex::default() }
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
        let _turn = disk::take_turn(&self.folder.join("model.lock"))?;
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

    fn answers_to(&self, address: &str) -> bool {
        let model = lock(&self.model);
        model.identity == address || model.addresses.iter().any(|known| known == address)
    }

    /// Every folder that may hold data.
    pub fn roots(&self) -> Vec<PathBuf> {
        [self.folder.clone()].into_iter().chain(lock(&self.model).drives.clone()).collect()
    }

    /// Another process's pull may have moved data to a new drive.
    fn notice_drives(&self) {
        let mut known = lock(&self.model);
        if let Ok(Some(model)) = self.latest_model() {
            known.drives = model.drives;
        }
    }

    /// What was on a drive that is unplugged must not be taken for missing, and downloaded again.
    pub fn check_drives(&self) -> Result<()> {
        match self.roots().into_iter().find(|root| !root.is_dir()) {
            None => Ok(()),
            Some(root) => Err(Error::Store(format!(
                "part of the store is missing: {}; connect its drive, or create that folder to give up what it held",
                root.display()
            ))),
        }
    }

    pub fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::default();
        for (file, info) in self.files()? {
            let holding = self.rescan(&file)?;
            let pulled = holding.bytes(0..info.size, |piece| !piece.is_cached);
            usage.total += info.size;
            usage.pulled += pulled;
            usage.cached += holding.bytes(0..info.size, |_| true) - pulled;
        }
        Ok(usage)
    }

    pub fn clear_cache(&self) -> Result<()> {
        remove_folder(&self.folder.join(CACHE))
    }

    /// The description goes last, so that a removal that is cut short can be run again.
    pub fn remove(&self) -> Result<()> {
        self.check_drives()?;
        let _pulling = self.lock_for_pull()?;
        for root in self.roots() {
            [CHECKPOINT, SUMS, PIECES, CACHE].iter().try_for_each(|data| remove_folder(&root.join(data)))?;
        }
        let drives = lock(&self.model).drives.clone();
        self.update(|model| (model.drives, model.target) = (Vec::new(), None))?;
        drives.iter().chain([&self.folder]).try_for_each(|root| remove_folder(root))
    }

    fn lock_for_pull(&self) -> Result<fs::File> {
        let busy =
            || Error::Store(format!("another moonwell is pulling {}; let it finish, or stop it", self.identity()));
        disk::try_turn(&self.folder.join("pull.lock"))?.ok_or_else(busy)
    }
}
