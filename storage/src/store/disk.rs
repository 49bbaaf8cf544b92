//! Files that appear whole or not at all, locks, and free space. Nothing here needs links or permissions.

use std::fs::{self, DirEntry, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::error::is_absent;
use crate::remote::is_hexadecimal;
use crate::{Error, Result};

const VERSION: u32 = 1;
const TEMP: &str = "tmp";
const TEMP_PREFIX: &str = "moonwell-";
/// The first release left it in each folder.
const UNINDEXED: &str = ".metadata_never_index";
pub const LOCK: &str = "lock";
/// Permissions, where the drive has them.
pub const FOR_ALL: u32 = 0o666;
pub const FOR_OWNER: u32 = 0o600;

/// A file being written. Its lock tells other processes that its writer is alive.
pub struct TempFile(NamedTempFile);

impl TempFile {
    /// `root` is on the drive where it will be published, and must exist.
    pub fn new(root: &Path, mode: u32) -> Result<Self> {
        let folder = root.join(TEMP);
        let _ = fs::create_dir(&folder);
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(TEMP_PREFIX).permissions(Permissions::from_mode(mode)).tempfile_in(folder);
        let file = file.map_err(Error::writing(root))?;
        // Where there are no locks, there is no sweeping either.
        let _ = file.as_file().lock();
        crate::keep_out_of_cache(file.as_file());
        Ok(Self(file))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0
            .as_file()
            .write_all(bytes)
            .map_err(Error::writing(self.0.path().ancestors().nth(2).unwrap_or(self.0.path())))
    }

    /// For what could not be fetched again cheaply, were the power to fail.
    pub fn flush(self) -> Result<Self> {
        sync(self.0.as_file()).map_err(Error::writing(self.0.path()))?;
        Ok(self)
    }

    pub fn publish(self, path: &Path) -> Result<()> {
        move_file(self.0.path(), path).map_err(Error::writing(path))
    }
}

/// A small file, flushed.
pub fn write(root: &Path, path: &Path, mode: u32, bytes: &[u8]) -> Result<()> {
    let mut temp = TempFile::new(root, mode)?;
    temp.write(bytes)?;
    temp.flush()?.publish(path)
}

/// A rename must be on the disk before what it replaces leaves it. Not every file system can promise that.
pub fn sync_folders(path: &Path, root: &Path) {
    for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(root)) {
        let _ = File::open(folder).and_then(|folder| sync(&folder));
    }
}

/// Deletes a file if it can, and its folder if that is then empty.
pub fn remove_with_folder(path: &Path) {
    let _ = fs::remove_file(path).map(|()| path.parent().map(fs::remove_dir));
}

/// The files under a folder, with their sizes.
pub fn sizes_under(folder: &Path) -> impl Iterator<Item = (PathBuf, u64)> {
    let paths = files_under(folder).into_iter().map(|name| folder.join(name));
    paths.filter_map(|path| path.metadata().ok().map(|metadata| (path, metadata.len())))
}

/// On macOS the usual call also empties the drive's own cache, which a network's share refuses to do.
pub fn sync(file: &File) -> io::Result<()> {
    or_plainly(file.sync_all(), || Ok(rustix::fs::fsync(file)?))
}

fn or_plainly(fully: io::Result<()>, plainly: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    if fully.as_ref().is_err_and(crate::uncached::is_refusal) { plainly() } else { fully }
}

/// Where downloads will go. Time Machine would copy them all, and its snapshots would keep what has been evicted.
pub fn create_unindexed(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(Error::writing(folder))?;
    #[cfg(target_vendor = "apple")]
    {
        // What `tmutil addexclusion` sets: the string `com.apple.backupd`, as a binary property list.
        const NAME: &str = "com.apple.metadata:com_apple_backup_excludeItem";
        const VALUE: &[u8; 61] = b"bplist00_\x10\x11com.apple.backupd\x08\0\0\0\0\0\0\x01\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x1c";
        let _ = rustix::fs::setxattr(folder, NAME, VALUE, rustix::fs::XattrFlags::empty());
    }
    Ok(())
}

/// A model's folder as it is, or else as it is to be made. Spotlight leaves out a folder only for its name.
pub fn unindexed(folder: PathBuf, has_spotlight: bool) -> PathBuf {
    let marked = folder.with_added_extension("noindex");
    if !folder.exists() && (has_spotlight || marked.exists()) { marked } else { folder }
}

/// Whether a name is two numbers with a hyphen between them, the second in this radix.
pub fn is_pair(name: &str, radix: u32) -> bool {
    let is_number = |text: &str, radix| !text.is_empty() && text.chars().all(|digit| digit.is_digit(radix));
    name.split_once('-').is_some_and(|(first, second)| is_number(first, 10) && is_number(second, radix))
}

/// Version 1 of the store may also have some whose names are 16 hexadecimal digits.
fn is_temp_name(name: &str) -> bool {
    name.starts_with(TEMP_PREFIX) || is_hexadecimal(name, 16)
}

/// Deletes the files under a folder whose relative names pass a test, and the folders that this leaves empty. What
/// somebody else has put there stays, and no link is followed.
pub fn remove_files(folder: &Path, is_ours: impl Fn(&str) -> bool) -> Result<()> {
    for path in files_under(folder).into_iter().filter(|name| is_ours(name)).map(|name| folder.join(name)) {
        fs::remove_file(&path)
            .or_else(|cause| if is_absent(&cause) { Ok(()) } else { Err(Error::writing(&path)(cause)) })?;
    }
    remove_empty(folder);
    Ok(())
}

/// Like [`remove_files`], with the files that any folder of ours may have.
pub fn remove_own(folder: &Path, is_ours: impl Fn(&str) -> bool) -> Result<()> {
    remove_files(folder, |name| {
        is_ours(name)
            || name.split_once('/').is_some_and(|(folder, name)| folder == TEMP && is_temp_name(name))
            || [UNINDEXED, LOCK].contains(&name)
    })
}

fn remove_empty(folder: &Path) {
    let inner = entries(folder).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    inner.for_each(|entry| remove_empty(&entry.path()));
    let _ = fs::remove_dir(folder);
}

/// A folder that cannot be read has none.
pub fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub fn move_file(from: &Path, to: &Path) -> io::Result<()> {
    let once = || to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(from, to));
    // Its folder may just have been emptied and removed.
    once().or_else(|_| once())
}

/// Removes the temporary files of writers that were killed. An empty one may be just about to be locked.
pub fn sweep(root: &Path) {
    let temp_files = entries(&root.join(TEMP)).filter(|entry| is_temp_name(&entry.file_name().to_string_lossy()));
    for path in temp_files.map(|entry| entry.path()) {
        let Ok((metadata, file)) = File::open(&path).and_then(|file| Ok((file.metadata()?, file))) else { continue };
        let is_old = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() > 60));
        if (metadata.len() > 0 || is_old) && file.try_lock().is_ok() {
            let _ = fs::remove_file(path);
        }
    }
}

fn lock_file(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).map_err(Error::writing(path))
}

/// The turn lasts as long as the file is open.
pub fn take_turn(path: &Path) -> Result<File> {
    let file = lock_file(path)?;
    file.lock().map_err(Error::writing(path))?;
    Ok(file)
}

pub fn try_turn(path: &Path) -> Result<Option<File>> {
    let file = lock_file(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(Error::writing(path)(cause)),
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match fs::read(path) {
        Err(cause) if is_absent(&cause) => return Ok(None),
        text => text.map_err(Error::reading(path))?,
    };
    let name = path.display();
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::Store(format!("{name} is damaged ({cause}); delete it, and it will be made again"))
    };
    let text = crate::decode_file(&text).map_err(|cause| damaged(&cause))?;
    match serde_json::from_str::<Versioned<serde_json::Value>>(&text).map_err(|cause| damaged(&cause))? {
        Versioned { version: VERSION, contents } => {
            serde_json::from_value(contents).map(Some).map_err(|cause| damaged(&cause))
        }
        Versioned { version, .. } => Err(Error::Store(format!("{name} has format {version}; upgrade moonwell"))),
    }
}

pub fn write_json(root: &Path, path: &Path, mode: u32, contents: &impl Serialize) -> Result<()> {
    let text = serde_json::to_vec_pretty(&Versioned { version: VERSION, contents });
    write(root, path, mode, &text.map_err(|cause| Error::writing(path)(cause.into()))?)
}

/// Relative names, sorted, without what macOS leaves beside files on exFAT.
pub fn files_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in entries(folder) {
        let Some(name) = entry.file_name().into_string().ok().filter(|name| !name.starts_with("._")) else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(files_under(&entry.path()).into_iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.push(name);
        }
    }
    names.sort();
    names
}

/// On the drive that a folder is on, or would be on.
pub fn free_space(folder: &Path) -> Result<u64> {
    Volume::of(folder).map(|drive| drive.free)
}

pub struct Volume {
    pub id: u64,
    pub size: u64,
    pub free: u64,
    /// What files are rounded up to: on exFAT, as much as a megabyte.
    pub cluster: u64,
}

impl Volume {
    /// What is left free, unless a pull needs it.
    pub fn floor(&self, keep_free: Option<u64>) -> u64 {
        keep_free.unwrap_or(self.size / 10)
    }

    /// Whether a file of so many bytes would not fit.
    pub fn lacks(&self, bytes: u64) -> bool {
        self.free < bytes + 4 * self.cluster
    }

    /// The drive that a folder is on, or would be on.
    pub fn of(folder: &Path) -> Result<Self> {
        let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
        let measure = || {
            // On macOS, `statvfs` counts blocks in 32 bits, which a large drive overflows.
            #[cfg(target_vendor = "apple")]
            let (cluster, space) = rustix::fs::statfs(existing).map(|space| (u64::from(space.f_bsize), space))?;
            #[cfg(not(target_vendor = "apple"))]
            let (cluster, space) = rustix::fs::statvfs(existing).map(|space| (space.f_frsize, space))?;
            let size = space.f_blocks * cluster;
            let free = space.f_bavail * cluster;
            Ok(Self { id: existing.metadata()?.dev(), size, free, cluster })
        };
        measure().map_err(Error::reading(existing))
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_full_sync_that_is_refused_is_made_plainly_and_one_that_fails_is_not() {
        let after = |errno: Errno| or_plainly(Err(errno.into()), || Ok(())).is_ok();
        assert_eq!([Errno::NOTSUP, Errno::INVAL, Errno::IO, Errno::NOSPC].map(after), [true, true, false, false]);
    }

    #[test]
    fn only_a_new_folder_is_named_for_spotlight() {
        let home = tempfile::tempdir().unwrap();
        let [old, marked, new] = ["old", "marked.noindex", "new"].map(|name| home.path().join(name));
        [&old, &marked].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
        let found =
            |has_spotlight| ["old", "marked", "new"].map(|name| unindexed(home.path().join(name), has_spotlight));
        assert_eq!(found(false), [old.clone(), marked.clone(), new]);
        assert_eq!(found(true), [old, marked, home.path().join("new.noindex")]);
    }
}
