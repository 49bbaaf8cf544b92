//! Reading all that is stored, and mending what is damaged.

use std::fs;
use std::path::PathBuf;

use serde::Serialize;

use super::checksums::{self, Piece};
use super::holdings::whole;
use super::{PIECES, Stored};
use crate::{Error, FileInfo, Result, Source, parallel, uncached};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// In bytes.
    pub checked: u64,
    /// The files that match their published sha256.
    pub proved: Vec<String>,
    /// Those that are only known to be as they were when stored: they are partial, or no source publishes a hash.
    pub unproved: Vec<String>,
    /// Those of which there is nothing to check against.
    pub unchecked: Vec<String>,
    pub repaired: Vec<String>,
    /// Why each of the others is damaged still.
    pub faults: Vec<String>,
}

impl Report {
    pub fn add(&mut self, other: Self) {
        self.checked += other.checked;
        self.proved.extend(other.proved);
        self.unproved.extend(other.unproved);
        self.unchecked.extend(other.unchecked);
        self.repaired.extend(other.repaired);
        self.faults.extend(other.faults);
    }

    /// Checks several files at once.
    pub(super) fn of(files: &[(String, FileInfo)], check: impl Fn(&str, &FileInfo) -> Result<Self> + Sync) -> Self {
        let Ok(reports) = parallel::map(uncached::READERS, files, |(file, info)| {
            let fault = |error| Self { faults: vec![format!("{file}: {error}")], ..Self::default() };
            Ok::<_, std::convert::Infallible>(check(file, info).unwrap_or_else(fault))
        });
        let mut all = Self::default();
        reports.into_iter().for_each(|report| all.add(report));
        all
    }
}

impl Stored {
    /// `from` is the model with all its copies. `on_progress` hears of each number of bytes checked.
    pub fn verify(&self, from: &dyn Source, on_progress: impl Fn(u64) + Sync) -> Result<Report> {
        Ok(Report::of(&self.store.files()?, |file, info| {
            let (holding, mut report) = (self.store.rescan(file)?, Report::default());
            for piece in &holding.pieces {
                let published = info.sha256.as_ref().filter(|_| piece.side_file.is_some());
                let (start, len) = (piece.range.start, piece.range.end - piece.range.start);
                let digest = checksums::digest(file, len, |offset, into| {
                    on_progress(into.len() as u64);
                    piece.read(file, start + offset, into).map(drop)
                });
                let has_its_size =
                    piece.side_file.is_none() || fs::metadata(&piece.path).is_ok_and(|file| file.len() == len);
                match digest {
                    Ok((_, sha256)) if has_its_size && published.is_none_or(|published| *published == sha256) => {}
                    // It has been evicted or assembled meanwhile.
                    Err(Error::NotFound { .. }) => continue,
                    _ => {
                        self.repair(file, info, piece, from)?;
                        report.repaired = vec![file.into()];
                    }
                }
                report.checked += len;
            }
            let is_proved = holding.whole().is_some() && info.sha256.is_some();
            if !holding.pieces.is_empty() {
                if is_proved { &mut report.proved } else { &mut report.unproved }.push(file.into());
            }
            Ok(report)
        }))
    }

    fn repair(&self, file: &str, info: &FileInfo, piece: &Piece, from: &dyn Source) -> Result<()> {
        let root: PathBuf =
            self.store.roots().into_iter().find(|root| piece.path.starts_with(root)).unwrap_or_default();
        if piece.side_file.is_none() {
            fs::remove_file(&piece.path).map_err(Error::writing(&piece.path))?;
            self.store.forget(file);
            if !piece.is_cached {
                let mut bytes = vec![0; (piece.range.end - piece.range.start) as usize];
                from.read(file, piece.range.start, &mut bytes)?;
                self.store.put(&root, PIECES, file, piece.range.start, &bytes)?;
            }
            return Ok(());
        }
        // From the cheapest cure to the dearest: only the sums are damaged, some blocks are, or it was wrong all along.
        let (path, assemble) =
            (whole(&root, file, info.size).path, |read| self.store.assemble(&root, (file, info), read));
        type Read<'a> = &'a dyn Fn(u64, &mut [u8]) -> Result<()>;
        let as_it_is: Read =
            &|offset, into| uncached::read_path(&path, offset, into).map(drop).map_err(Error::reading(&path));
        let mended: Read = &|offset, into| from.read(file, offset, into);
        let afresh: Read = &|offset, into| self.patient.read(file, offset, into);
        if (info.sha256.is_some() && assemble(as_it_is).unwrap_or(false)) || assemble(mended)? || assemble(afresh)? {
            return Ok(());
        }
        Err(Error::Store("no source gives bytes with its published sha256; try another mirror".into()))
    }
}
