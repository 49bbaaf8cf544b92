//! Checksummed files that are made on this machine: converted spines, and saved states.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::blocks::CHECKED;
use super::cache::Ranking;
use super::checksums::{self, Piece, SUM};
use super::disk::{self, Drive, FOR_ALL, FOR_OWNER, TempFile};
use super::home::{self, Home};
use crate::error::is_absent;
use crate::{Error, FileInfo, Result, Source, check_name, size, uncached};

const FILES: &str = "files";
const LABEL: &str = "label.json";

/// A folder in the home. Each file in it is its bytes and then their checksums, and appears whole or not at all.
#[derive(Clone, Debug)]
pub struct BlobStore {
    home: Home,
    folder: PathBuf,
}

pub type Stamp = (u64, u64, Option<SystemTime>);

pub struct Blob {
    pub name: String,
    /// On disk.
    pub size: u64,
    pub used: SystemTime,
}

/// Each of our files ends in a place or a length, a hyphen, and another place or a hash.
fn is_blob(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|name| disk::is_pair(name, 16))
}

impl BlobStore {
    pub(super) fn new(home: Home, folder: PathBuf) -> Self {
        Self { home, folder }
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        check_name(name).map(|()| self.folder.join(FILES).join(name))
    }

    fn create(&self) -> Result<&Path> {
        if !self.folder.is_dir() {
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
        let path = self.path(name)?;
        let mut temp = TempFile::new(self.create()?, mode)?;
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
        Ok(temp.publish(&path)?)
    }

    pub fn entries(&self) -> Vec<Blob> {
        let entry = |name: String| {
            let metadata = self.path(&name).ok()?.metadata().ok()?;
            Some(Blob { name, size: metadata.len(), used: metadata.modified().ok()? })
        };
        self.names().into_iter().filter_map(entry).collect()
    }

    pub fn names(&self) -> Vec<String> {
        disk::files_under(&self.folder.join(FILES)).into_iter().filter(|name| is_blob(name)).collect()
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
        disk::remove_files(&self.folder.join(FILES), is_blob)
    }

    /// Also removes what killed writers have left, which may be part of any file.
    pub fn remove_some(&self, is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
        disk::sweep(&self.folder);
        disk::remove_files(&self.folder.join(FILES), is_unwanted)
    }

    pub fn remove(&self) -> Result<()> {
        // The label first, so that none is left that lists files that are gone.
        disk::remove_files(&self.folder, |name| name == LABEL)?;
        self.empty()?;
        disk::remove_own(&self.folder, |_| false)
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
        Drive::of(&self.folder).map(|drive| (drive.free, drive.size))
    }

    /// Makes the caches of experts give way. Nothing is evicted if that would not be enough.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        let lacking = bytes.saturating_sub(self.space()?.0);
        if lacking == 0 {
            return Ok(());
        }
        let mut caches = Ranking::of(self.home.folders(home::MODELS));
        if lacking > caches.bytes {
            let needed = size(bytes);
            let lacking = size(lacking - caches.bytes);
            return Err(Error::Store(format!("{self} needs {needed}; free {lacking} on its drive")));
        }
        caches.free(lacking);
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
        let path = self.path(file)?;
        match path.metadata().map(|metadata| metadata.len()) {
            Ok(len) => Ok(FileInfo::new(len.saturating_sub(len.div_ceil(CHECKED + SUM) * SUM))),
            Err(cause) if is_absent(&cause) => Err(Error::not_found(file, self)),
            Err(cause) => Err(Error::reading(&path)(cause)),
        }
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let info = self.describe(file)?;
        info.range(file, offset, into.len())?;
        let piece = Piece { range: 0..info.size, path: self.path(file)?, side_file: None, is_cached: false };
        piece.read(file, offset, into).map(drop)
    }

    fn parallelism(&self) -> usize {
        uncached::READERS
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
