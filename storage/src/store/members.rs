//! Which drives a model is laid over: naming them, sizing them up, timing them and letting one go.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cache::Ranking;
use super::disk::{self, FOR_ALL, Volume};
use super::{CACHE, CHECKPOINT, DRIVES, Home, Store, home};
pub use crate::drives::drive_of;
use crate::drives::{self, Drive};
use crate::{Error, Result};

/// The folder on a drive that stands for one in the home.
pub(super) fn root_on(drive: &Path, folder: &Path) -> PathBuf {
    drive.join(folder.strip_prefix(drive_of(folder)).expect("it lies under its ancestor"))
}

/// The home has an empty name in it, so that it can be moved.
#[derive(Serialize, Deserialize)]
struct Listing {
    drives: Vec<Drive>,
}

/// The drives that are listed in a folder of the home.
pub(super) fn listed(folder: &Path) -> Result<Vec<Drive>> {
    let path = folder.join(DRIVES);
    let mut drives = disk::read_json(&path)?.map_or_else(Vec::new, |Listing { drives }| drives);
    for drive in &mut drives {
        if ![drive.share, drive.spine.start, drive.spine_share()].iter().all(|part| (0.0..1.001).contains(part)) {
            return Err(Error::Store(format!("{} is damaged; delete it, and pull again", path.display())));
        } else if drive.folder.as_os_str().is_empty() {
            drive.folder = drive_of(folder).into();
        }
    }
    Ok(drives)
}

pub(super) fn list(folder: &Path, mut drives: Vec<Drive>) -> Result<()> {
    drives.iter_mut().filter(|drive| drive.folder == drive_of(folder)).for_each(|home| home.folder.clear());
    disk::write_json(folder, &folder.join(DRIVES), FOR_ALL, &Listing { drives })
}

/// Adds those of some folders that are not there yet.
pub fn include(drives: &mut Vec<Drive>, more: impl IntoIterator<Item = Drive>) {
    for drive in more {
        if drives.iter().all(|known| known.folder != drive.folder) {
            drives.push(drive);
        }
    }
    // Their order decides which strip each has.
    drives.sort_by(|a, b| a.folder.cmp(&b.folder));
}

impl Home {
    /// The one name of a folder that the user has given.
    pub fn drive_named(&self, folder: &Path) -> Result<PathBuf> {
        let folder = std::path::absolute(folder).map_err(Error::reading(folder))?;
        let resolved = |folder: &Path| {
            let existing = folder.ancestors().find_map(|above| Some((above, above.canonicalize().ok()?)));
            let joined = existing.and_then(|(above, real)| Some(real.join(folder.strip_prefix(above).ok()?)));
            joined.unwrap_or(folder.into()).components().collect::<PathBuf>()
        };
        Ok(if resolved(&folder) == resolved(self.path()) { self.path().into() } else { resolved(&folder) })
    }

    /// The drives that there are, with some added and some left out. With none, it is the home.
    pub fn drives_after(&self, mut drives: Vec<Drive>, added: &[PathBuf], dropped: &[PathBuf]) -> Result<Vec<Drive>> {
        for folder in added {
            // Its parent must exist, or an unplugged drive's data would land on the system's.
            let is_folder = folder.is_dir() || (!folder.exists() && folder.parent().is_some_and(Path::is_dir));
            if folder.to_str().is_none() || !is_folder {
                return Err(Error::bad_address(
                    folder.display(),
                    "name a folder, and check that its drive is connected",
                ));
            } else if dropped.contains(folder) {
                return Err(Error::bad_address(folder.display(), "a drive cannot be both added and dropped"));
            }
        }
        include(&mut drives, added.iter().cloned().map(Drive::at));
        drives.retain(|drive| !dropped.contains(&drive.folder));
        if drives.is_empty() && dropped.iter().any(|folder| folder == self.path()) {
            return Err(Error::bad_address(self.path().display(), "it is the only drive; name another with --to DIR"));
        } else if drives.is_empty() {
            drives.push(Drive::at(self.path().into()));
        }
        Ok(drives)
    }

    /// Sets each drive's room: what is free, and what caches and the files under these folders take of it. Folders on
    /// one volume share that equally.
    pub fn size_up(&self, drives: &mut [Drive], own: &[PathBuf], keep_free: Option<u64>) -> Result<()> {
        let mut taken = HashMap::from([(Volume::of(self.path())?.id, Ranking::of(self.folders(home::MODELS)).bytes)]);
        for root in own {
            let cache = root.join(CACHE);
            let sizes = disk::sizes_under(root).filter(|(path, _)| !path.starts_with(&cache));
            *taken.entry(Volume::of(root)?.id).or_default() += sizes.map(|(_, size)| size).sum::<u64>();
        }
        let volumes = drives.iter().map(|drive| Volume::of(&drive.folder)).collect::<Result<Vec<_>>>()?;
        for (drive, volume) in drives.iter_mut().zip(&volumes) {
            let sharers = volumes.iter().filter(|other| other.id == volume.id).count() as u64;
            drive.room = (volume.free + taken.get(&volume.id).unwrap_or(&0)) / sharers;
            drive.floor = volume.floor(keep_free) / sharers;
        }
        Ok(())
    }
}

/// Gives a rate to each drive that has none, by writing up to so many bytes there for a moment.
pub fn time_drives(drives: &mut [Drive], most: u64) -> Result<()> {
    for index in 0..drives.len() {
        let folder = &drives[index].folder;
        if drives[index].rate == 0 {
            let twin = drives.iter().find(|other| other.rate > 0 && is_same_volume(&other.folder, folder));
            let most_written = most.min(Volume::of(folder)?.free / 2);
            // A full drive is timed on what it holds.
            let held = (most_written < most)
                .then(|| disk::sizes_under(&folder.join(home::MODELS)).max_by_key(|(_, size)| *size));
            let held = held.flatten().filter(|(_, size)| *size > most_written).map(|(path, _)| path);
            drives[index].rate =
                twin.map_or_else(|| drives::time(folder, held.as_deref(), most_written), |twin| Ok(twin.rate))?;
        }
    }
    Ok(())
}

pub fn is_same_volume(a: &Path, b: &Path) -> bool {
    Volume::of(a).is_ok_and(|a| Volume::of(b).is_ok_and(|b| a.id == b.id))
}

/// The volumes that some drives are on.
pub(super) fn volumes(drives: &[Drive]) -> Result<Vec<Volume>> {
    let mut volumes = drives.iter().map(|drive| Volume::of(&drive.folder)).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    volumes.retain(|volume| seen.insert(volume.id));
    Ok(volumes)
}

impl Store {
    pub(super) fn root_on(&self, drive: &Path) -> PathBuf {
        root_on(drive, &self.folder)
    }

    /// Those that have been pulled to. The first release listed only their folders, and not the home's.
    pub fn drives(&self) -> Result<Vec<Drive>> {
        let mut drives = listed(&self.folder)?;
        let has_home = drives.is_empty() && self.folder.join(CHECKPOINT).is_dir();
        let roots = self.roots().into_iter().skip(usize::from(!has_home));
        include(&mut drives, roots.map(|root| Drive::at(drive_of(&root).into())));
        Ok(drives)
    }

    /// Before anything is written to them. Any other drive keeps its place until it has been emptied.
    pub(super) fn extend_to(&self, drives: &[Drive]) -> Result<()> {
        let mut all = drives.to_vec();
        include(
            &mut all,
            self.drives()?.into_iter().map(|other| Drive { rate: other.rate, ..Drive::at(other.folder) }),
        );
        let roots: Vec<_> = drives.iter().map(|drive| self.root_on(&drive.folder)).collect();
        for root in &roots {
            disk::create_unindexed(root)?;
            disk::sweep(root);
        }
        list(&self.folder, all)?;
        self.update(|model| {
            let added: Vec<_> =
                roots.into_iter().filter(|root| *root != self.folder && !model.drives.contains(root)).collect();
            model.drives.extend(added);
        })
    }

    /// Takes what a drive has of the model to be its own.
    pub fn adopt(&self, drive: &Path) -> Result<()> {
        let _turn = self.lock_for_pull()?;
        let root = self.root_on(drive);
        self.update(|model| model.drives.extend((root.is_dir() && !model.drives.contains(&root)).then_some(root)))
    }

    /// Forgets a drive that has been emptied, or is missing.
    pub fn release(&self, drive: &Path) -> Result<()> {
        let _turn = self.lock_for_pull()?;
        let root = self.root_on(drive);
        let others = self.drives()?.into_iter().filter(|other| other.folder != drive).collect();
        self.update(|model| model.drives.retain(|other| *other != root))?;
        list(&self.folder, others)?;
        if root == self.folder {
            disk::remove_files(&root.join(CHECKPOINT), |_| false)
        } else {
            disk::remove_own(&root, |_| false)
        }
    }

    /// Of all that the model has there.
    pub fn bytes_on(&self, drive: &Path) -> u64 {
        disk::sizes_under(&self.root_on(drive)).map(|(_, size)| size).sum()
    }
}
