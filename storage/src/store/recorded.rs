//! Checksums for a user's own folder, kept in the home so that the folder is only ever read.

use std::fmt;
use std::fs;
use std::path::PathBuf;

use super::checksums::{self, Piece};
use super::disk::{self, FOR_ALL};
use super::{Home, Report, SUMS, home};
use crate::{Error, FileInfo, Folder, Result, Source, uncached};

const FOLDER: &str = "folder.json";

/// A folder whose files are checked as they are read, if their checksums have been recorded.
pub struct Recorded {
    folder: Folder,
    path: PathBuf,
    home: Home,
    /// In the home.
    records: PathBuf,
    has_records: bool,
    method: uncached::Method,
}

impl Recorded {
    pub fn open(home: &Home, path: PathBuf) -> Result<Self> {
        let folder = Folder::open(&path)?;
        let path = path.canonicalize().map_err(Error::reading(&path))?;
        let records = home.path().join("folders").join(home::key(&path.to_string_lossy()));
        let has_records = match disk::read_json::<serde_json::Value>(&records.join(FOLDER)) {
            // A folder needs no home.
            Err(Error::Io { .. }) => false,
            description => description?.is_some(),
        };
        Ok(Self { folder, path, home: home.clone(), records, has_records, method: Default::default() })
    }

    fn piece(&self, file: &str) -> Result<Option<Piece>> {
        let (size, sums) = (self.describe(file)?.size, self.records.join(SUMS).join(file));
        Ok(sums.is_file().then(|| Piece {
            range: 0..size,
            path: self.path.join(file),
            side_file: Some(sums),
            is_cached: false,
        }))
    }

    /// Checks files against their recorded checksums, or with `records` takes new ones. Either way they are held to
    /// any sha256 that is given.
    pub fn verify(
        &self,
        files: &[(String, FileInfo)],
        records: bool,
        on_progress: impl Fn(u64) + Sync,
    ) -> Result<Report> {
        if records {
            self.home.create()?;
            fs::create_dir_all(&self.records).map_err(Error::writing(&self.records))?;
            let description = serde_json::json!({"path": self.path.to_string_lossy()});
            disk::write_json(&self.records, &self.records.join(FOLDER), FOR_ALL, &description)?;
        }
        Ok(Report::of(files, |file, info| {
            let piece = self.piece(file)?.filter(|_| !records);
            if piece.is_none() && !records && info.sha256.is_none() {
                on_progress(info.size);
                return Ok(Report { unchecked: vec![file.into()], ..Report::default() });
            }
            let digest = checksums::digest(file, info.size, |offset, into| {
                on_progress(into.len() as u64);
                match &piece {
                    Some(piece) => piece.read(file, offset, into).map(drop),
                    None => self.folder.read(file, offset, into),
                }
            });
            let fault = |what| Err(Error::Store(format!("{what}; copy or download it into {self} again")));
            let (sums, sha256) = match digest {
                Err(Error::Damaged { .. }) => return fault("it has changed since `verify --record`"),
                digest => digest?,
            };
            if !info.admits(&sha256) {
                return fault("it does not have its published sha256");
            } else if records {
                disk::write(&self.records, &self.records.join(SUMS).join(file), FOR_ALL, &sums)?;
            }
            let mut report = Report { checked: info.size, ..Report::default() };
            report.add_sound(file, info.sha256.is_some());
            Ok(report)
        }))
    }

    /// Drops the checksums. Returns whether there were any.
    pub fn forget(&self) -> Result<bool> {
        disk::remove_folder(&self.records).map(|()| self.has_records)
    }
}

impl fmt::Display for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.folder.fmt(f)
    }
}

impl Source for Recorded {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.folder.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let piece = if self.has_records { self.piece(file)? } else { None };
        let Some(piece) = piece else { return self.folder.read(file, offset, into) };
        FileInfo::new(piece.range.end).range(file, offset, into.len())?;
        piece.read(file, offset, into).map(|is_direct| self.method.note(is_direct))
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        if self.has_records { self.read(file, offset, into) } else { self.folder.read_hot(file, offset, into) }
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&self.folder)
    }

    fn method(&self) -> Option<String> {
        if self.has_records { Some(format!("checked {}", self.method.name())) } else { self.folder.method() }
    }
}
