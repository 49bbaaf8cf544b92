//! Checksummed files that are made on this machine: converted spines, and saved states.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::blocks::CHECKED;
use super::cache::Ranking;
use super::checksums::{self, SUM};
use super::disk::{self, FOR_ALL, FOR_OWNER, TempFile, Volume};
use super::home::{self, Home};
use crate::{Error, FileInfo, Result, Source, check_name, uncached};

pub(super) const FILES: &str = "files";
const LABEL: &str = "label.json";

/// A folder in the home. Each file in it is its bytes and then their checksums, and appears whole or not at all.
#[derive(Clone, Debug)]
pub struct BlobStore {
    home: Home,
    pub(super) folder: PathBuf,
    pub(super) method: Arc<uncached::Method>,
}

pub type Stamp = (u64, u64, Option<SystemTime>);

pub struct Blob {
    pub name: String,
    /// On disk.
    pub size: u64,
    pub used: SystemTime,
}

/// Each of our files ends in a place or a length, a hyphen, and another place or a hash.
pub(super) fn is_blob(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|name| disk::is_pair(name, 16))
}

impl BlobStore {
    pub(super) fn new(home: Home, folder: PathBuf) -> Self {
        Self { home, folder, method: Arc::default() }
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        check_name(name).map(|()| self.folder.join(FILES).join(name))
    }

    pub(super) fn create(&self) -> Result<&Path> {
        if !self.folder.join(FILES).is_dir() {
            self.home.create()?;
            disk::create_unindexed(&self.folder)?;
        }
        Ok(&self.folder)
    }

    /// `write` is given a function that appends to the file. `mode` is the file's permissions.
    pub fn put<E: From<Error>>(
        &self,
        name: &str,
        mode: u32,
        write: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        check_name(name)?;
        let root = self.roots_for(name)?.swap_remove(0);
        self.create()?;
        let mut temp = TempFile::new(&root, mode)?;
        if mode == FOR_OWNER {
            // Their names say something of them too. Some drives have no permissions.
            let _ = fs::set_permissions(&self.folder, fs::Permissions::from_mode(0o700));
        }
        let mut block = Vec::new();
        let mut sums = Vec::new();
        let mut end_block = |block: &mut Vec<u8>| {
            sums.extend(checksums::sums(name, sums.len() as u64 / SUM * CHECKED, block));
            temp.write(block).map(|()| block.clear())
        };
        write(&mut |mut bytes| {
            while let Some(more) = bytes.split_off(..CHECKED as usize - block.len()) {
                block.extend(more);
                end_block(&mut block)?;
            }
            block.extend(bytes);
            Ok(())
        })?;
        end_block(&mut block)?;
        temp.write(&sums)?;
        Ok(temp.publish(&root.join(FILES).join(name))?)
    }

    /// Each copy of each file.
    pub fn entries(&self) -> Vec<Blob> {
        let under = |root: PathBuf| {
            let names = disk::files_under(&root.join(FILES)).into_iter().filter(|name| is_blob(name));
            names.filter_map(move |name| {
                let metadata = root.join(FILES).join(&name).metadata().ok()?;
                Some(Blob { name, size: metadata.len(), used: metadata.modified().ok()? })
            })
        };
        self.roots().unwrap_or_default().into_iter().flat_map(under).collect()
    }

    pub fn names(&self) -> Vec<String> {
        let under = |root: PathBuf| disk::files_under(&root.join(FILES)).into_iter().filter(|name| is_blob(name));
        BTreeSet::from_iter(self.roots().unwrap_or_default().into_iter().flat_map(under)).into_iter().collect()
    }

    /// Marks a file as just used, if it is there. Returns whether it is.
    pub fn touch(&self, name: &str) -> bool {
        self.path(name).is_ok_and(|path| File::open(path).and_then(|file| file.set_modified(SystemTime::now())).is_ok())
    }

    /// Another process may have been quicker, which is as good.
    pub fn discard(&self, name: &str) {
        let _ = self.path(name).map(fs::remove_file);
    }

    pub fn empty(&self) -> Result<()> {
        self.check_drives()?;
        self.roots()?.iter().try_for_each(|root| disk::remove_files(&root.join(FILES), is_blob))
    }

    /// Also removes what killed writers have left, which may be part of any file.
    pub fn remove_some(&self, is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
        disk::sweep(&self.folder);
        disk::remove_files(&self.folder.join(FILES), is_unwanted)
    }

    pub fn remove(&self) -> Result<()> {
        self.check_drives()?;
        // The label first, so that none is left that lists files that are gone.
        disk::remove_files(&self.folder, |name| name == LABEL)?;
        self.empty()?;
        let roots = self.roots()?;
        disk::remove_files(&self.folder, |name| name == super::DRIVES)?;
        roots.iter().try_for_each(|root| disk::remove_own(root, |_| false))
    }

    pub fn label<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        disk::read_json(&self.folder.join(LABEL))
    }

    /// Changes whenever the label does.
    pub fn label_stamp(&self) -> Option<Stamp> {
        let metadata = self.folder.join(LABEL).metadata().ok()?;
        Some((metadata.ino(), metadata.len(), metadata.modified().ok()))
    }

    pub fn set_label(&self, label: &impl Serialize) -> Result<()> {
        disk::write_json(self.create()?, &self.folder.join(LABEL), FOR_ALL, label)
    }

    /// Keeps other writers away for as long as the file is open.
    pub fn take_turn(&self) -> Result<File> {
        let busy = || Error::Store(format!("another moonwell is writing to {self}; let it finish, or stop it"));
        disk::try_turn(&self.create()?.join(disk::LOCK))?.ok_or_else(busy)
    }

    /// What the drive has free, once what killed writers left is gone, and its size.
    pub fn space(&self) -> Result<(u64, u64)> {
        disk::sweep(&self.folder);
        Volume::of(&self.folder).map(|drive| (drive.free, drive.size))
    }

    /// Makes the caches of experts give way, so that the home's drive has so much free.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        let lacking = bytes.saturating_sub(self.space()?.0);
        if lacking > 0 {
            Ranking::of(self.home.folders(home::MODELS)).free(lacking);
        }
        Ok(())
    }
}

impl fmt::Display for BlobStore {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.folder.display().fmt(f)
    }
}

impl Source for BlobStore {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        Ok(FileInfo::new(self.copies(file)?[0].1.range.end))
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_any_copy(file, offset, into)
    }

    fn parallelism(&self) -> usize {
        uncached::READERS
    }

    /// Only if its reads are not direct.
    fn method(&self) -> Option<String> {
        self.method.has_fallen_back().then(|| self.method.name().into())
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance;

    #[test]
    fn it_conforms_and_notices_damage() {
        let home = tempfile::tempdir().unwrap();
        let blob_store = Home::at(home.path().into()).blob_store("things");
        let whole_blocks = ("blocks", vec![7; 2 * CHECKED as usize]);
        for (name, bytes) in conformance::files().into_iter().chain([whole_blocks]) {
            blob_store.put(name, 0o600, |append| bytes.chunks(100_003).try_for_each(append)).unwrap();
            assert!((&blob_store as &dyn Source).read_all(name, u64::MAX).unwrap() == bytes, "{name}");
        }
        conformance::check(&blob_store);

        let file = File::options().write(true).open(blob_store.path("blocks").unwrap()).unwrap();
        file.set_len(CHECKED + SUM).unwrap();
        assert!(matches!(blob_store.read("blocks", 0, &mut [0]), Err(Error::Damaged { .. })));
    }
}
