use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::error::is_absent;
use crate::{Error, FileInfo, Result, Source, check_name, uncached};

/// Files in a local folder, which is only ever read. Links are followed.
///
/// Each read opens its file anew. That costs microseconds, holds no descriptors between reads, and finds a drive
/// again once it is plugged back in.
#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
    method: uncached::Method,
}

impl Folder {
    pub fn open(root: impl Into<PathBuf>) -> Result<Self> {
        let root = root.into();
        let reason = match fs::metadata(&root) {
            Ok(metadata) if metadata.is_dir() => return Ok(Self { root, method: Default::default() }),
            Ok(_) => "it is a file; name the folder that holds the checkpoint's files".into(),
            Err(cause) => format!("{cause}; check the path, and that its drive is connected"),
        };
        Err(Error::bad_address(root.display(), reason))
    }

    /// Runs `action` on a file's path, and puts its failure in the caller's terms.
    fn with_path<T>(&self, file: &str, end: u64, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        check_name(file)?;
        let path = self.root.join(file);
        action(&path).map_err(|cause| match cause.kind() {
            _ if is_absent(&cause) => Error::not_found(file, self),
            io::ErrorKind::UnexpectedEof => Error::Short { file: path.display().to_string(), end },
            _ => Error::reading(&path)(cause),
        })
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.root.display().fmt(f)
    }
}

impl Source for Folder {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.with_path(file, 0, |path| match fs::metadata(path)? {
            metadata if metadata.is_file() => {
                let version = Some(format!("modified {}.{:09}", metadata.mtime(), metadata.mtime_nsec()));
                let status = Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
                Ok(FileInfo { version, status, ..FileInfo::new(metadata.len()) })
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        })
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.with_path(file, offset.saturating_add(into.len() as u64), |path| {
            uncached::read_path(path, offset, into).map(|is_direct| self.method.note(is_direct))
        })
    }

    /// Through the page cache, but not through a map, which is a SIGBUS if another program shortens the file.
    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.with_path(file, offset.saturating_add(into.len() as u64), |path| {
            File::open(path)?.read_exact_at(into, offset)
        })
    }

    fn list(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }

    fn parallelism(&self) -> usize {
        uncached::READERS
    }

    fn method(&self) -> Option<String> {
        Some(self.method.name().into())
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::BLOCK;

    const SIZE: usize = 6 * BLOCK + 1234;

    fn folder() -> (tempfile::TempDir, Folder, Vec<u8>) {
        let dir = tempfile::tempdir().unwrap();
        let bytes: Vec<u8> = (0..SIZE).map(|i| (i * 7 + i / 251) as u8).collect();
        fs::write(dir.path().join("data"), &bytes).unwrap();
        let folder = Folder::open(dir.path()).unwrap();
        (dir, folder, bytes)
    }

    /// Places at and around block boundaries as often as anywhere else.
    fn place() -> impl Strategy<Value = usize> {
        let near_boundary = (0..7usize, 0..3usize).prop_map(|(block, near)| (block * BLOCK + near).saturating_sub(1));
        prop_oneof![0..=SIZE, near_boundary, Just(SIZE)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_range_lands_at_any_address(a in place(), b in place(), address in place(), hot: bool) {
            let (_dir, folder, bytes) = folder();
            let range = a.min(b)..a.max(b);
            let mut memory = vec![0xAA; 3 * SIZE];
            let at = memory.as_ptr().align_offset(BLOCK) + address;
            let mut expected = memory.clone();
            expected[at..][..range.len()].copy_from_slice(&bytes[range.clone()]);

            folder.read("data", 0, &mut [0; 1]).unwrap();
            let method = folder.method();
            let read = if hot { Folder::read_hot } else { Folder::read };
            read(&folder, "data", range.start as u64, &mut memory[at..][..range.len()]).unwrap();
            prop_assert!(memory == expected);
            prop_assert_eq!(folder.method(), method, "alignment must never cause the fallback");
        }
    }

    /// procfs refuses O_DIRECT.
    #[test]
    #[cfg(target_os = "linux")]
    fn a_file_system_that_refuses_direct_reads_is_reported() {
        let folder = Folder::open("/proc").unwrap();
        let mut start = [0; 5];
        folder.read("version", 0, &mut start).unwrap();
        assert_eq!(&start, b"Linux");
        assert!(folder.method().unwrap().starts_with("buffered"));
    }
}
