//! Reading all that is stored, and mending what is damaged.

use std::fs;

use serde::Serialize;

use super::Stored;
use super::checksums::{self, Piece};
use crate::ranges::len;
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

    pub(super) fn add_sound(&mut self, file: &str, is_proved: bool) {
        let list = if is_proved { &mut self.proved } else { &mut self.unproved };
        list.push(file.into());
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
            let holding = self.store.rescan(file)?;
            let mut report = Report::default();
            for piece in &holding.pieces {
                match is_sound(file, info, piece, &on_progress) {
                    Ok(true) => {}
                    // It has been evicted or assembled meanwhile.
                    Err(Error::NotFound { .. }) => continue,
                    _ => {
                        self.repair(file, info, piece, from)?;
                        report.repaired = vec![file.into()];
                    }
                }
                report.checked += len(&piece.range);
            }
            if !holding.pieces.is_empty() {
                report.add_sound(file, holding.whole().is_some() && info.sha256.is_some());
            }
            Ok(report)
        }))
    }

    fn repair(&self, file: &str, info: &FileInfo, piece: &Piece, from: &dyn Source) -> Result<()> {
        let path = &piece.path;
        let root = self.store.roots().into_iter().find(|root| path.starts_with(root)).unwrap_or_default();
        if piece.side_file.is_none() {
            fs::remove_file(path).map_err(Error::writing(path))?;
            self.store.forget(file);
            return if piece.is_cached { Ok(()) } else { self.store.fetch(&root, file, &piece.range, from) };
        }
        // From the cheapest cure to the dearest: only the sums are damaged, some blocks are, or it was wrong all along.
        let as_it_is =
            |offset, into: &mut [u8]| uncached::read_path(path, offset, into).map(drop).map_err(Error::reading(path));
        let mended = |offset, into: &mut [u8]| from.read(file, offset, into);
        let afresh = |offset, into: &mut [u8]| self.patient.read(file, offset, into);
        if (info.sha256.is_some() && self.store.assemble(&root, file, info, as_it_is).unwrap_or(false))
            || self.store.assemble(&root, file, info, mended)?
            || self.store.assemble(&root, file, info, afresh)?
        {
            return Ok(());
        }
        Err(Error::Store("no source gives bytes with its published sha256; try another mirror".into()))
    }
}

/// Reading a piece holds it to its sums. A whole file must also have its size, and any published sha256.
fn is_sound(file: &str, info: &FileInfo, piece: &Piece, on_progress: impl Fn(u64)) -> Result<bool> {
    let (_, sha256) = checksums::digest(file, len(&piece.range), |offset, into| {
        on_progress(into.len() as u64);
        piece.read(file, piece.range.start + offset, into).map(drop)
    })?;
    if piece.side_file.is_none() {
        return Ok(true);
    }
    Ok(fs::metadata(&piece.path).is_ok_and(|metadata| metadata.len() == info.size) && info.admits(&sha256))
}
