//! Reading all that is stored, and mending what is damaged.

use std::collections::HashMap;
use std::fs;
use std::sync::Mutex;

use serde::Serialize;

use super::checksums::{self, Kind, Piece};
use super::extents::ExtentMap;
use super::{Checked, Ledger, Stored};
use crate::ranges::{self, len, part};
use crate::{Error, FileInfo, Result, Source, lock, parallel, uncached};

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
    /// Those that were recorded although they look like an unfinished download.
    pub zeroed: Vec<String>,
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
        self.zeroed.extend(other.zeroed);
        self.faults.extend(other.faults);
    }

    fn add_sound(&mut self, file: &str, is_proved: bool) {
        let list = if is_proved { &mut self.proved } else { &mut self.unproved };
        list.push(file.into());
    }

    /// Checks several files at once. A failure to write is no fault of theirs, and ends the work.
    fn of(files: &[(String, FileInfo)], check: impl Fn(&str, &FileInfo) -> Result<Self> + Sync) -> Result<Self> {
        let reports = parallel::map(uncached::READERS, files, |(file, info)| match check(file, info) {
            Err(error @ Error::Unsound { .. }) => Ok(Self { faults: vec![error.to_string()], ..Self::default() }),
            Err(error) if !matches!(error, Error::Write { .. }) => {
                Ok(Self { faults: vec![format!("{file}: {error}")], ..Self::default() })
            }
            outcome => outcome,
        })?;
        let mut all = Self::default();
        reports.into_iter().for_each(|report| all.add(report));
        Ok(all)
    }
}

/// A user's folder, and its files, each with its sha256 if any copy publishes that.
pub type FolderFiles<'a> = (&'a Checked, Vec<(String, FileInfo)>);

impl Ledger {
    /// Holds folders to the sums of whole files and to published hashes.
    pub fn verify(&self, folders: &[FolderFiles], on_progress: impl Fn(u64) + Sync) -> Result<Report> {
        let mut all = Report::default();
        for (folder, files) in folders {
            all.add(Report::of(files, |file, info| {
                if self.whole(file).is_none() && info.sha256.is_none() {
                    on_progress(info.size);
                    return Ok(Report { unchecked: vec![file.into()], ..Report::default() });
                }
                let sha256 = checksums::sha256_of(*folder, file, info.size, &on_progress)?;
                sound(folder, file, info, info.admits(&sha256))
            })?);
        }
        Ok(all)
    }

    /// Takes folders' files as they now are, unless a published hash or an earlier folder says otherwise.
    pub fn record(&self, folders: &[FolderFiles], on_progress: impl Fn(u64) + Sync) -> Result<Report> {
        self.forget_all()?;
        let mut all = Report::default();
        let firsts = Mutex::new(HashMap::<String, (String, String)>::new());
        for (folder, files) in folders {
            let Some(records) = &folder.folder else { continue };
            all.add(Report::of(files, |file, info| {
                let first = lock(&firsts).get(file).cloned();
                let sha256 = info.sha256.clone().or(first.clone().map(|(sha256, _)| sha256));
                match (records.record(file, &FileInfo { sha256, ..info.clone() }, &on_progress)?, first) {
                    (Some(sha256), _) => _ = lock(&firsts).insert(file.into(), (sha256, folder.to_string())),
                    (None, Some((_, other))) => {
                        return Err(Error::CopiesDiffer { file: file.into(), place: folder.to_string(), other });
                    }
                    (None, None) => return sound(folder, file, info, false),
                }
                let mut report = sound(folder, file, info, true)?;
                if info.sha256.is_none() && folder.has_hole(file)? {
                    report.zeroed.push(file.into());
                }
                Ok(report)
            })?);
        }
        Ok(all)
    }
}

fn sound(folder: &Checked, file: &str, info: &FileInfo, is_admitted: bool) -> Result<Report> {
    if !is_admitted {
        return Err(Error::unsound(file, folder, "does not have its published sha256; copy or download it again"));
    }
    let mut report = Report { checked: info.size, ..Report::default() };
    report.add_sound(file, info.sha256.is_some());
    Ok(report)
}

impl Stored {
    /// `from` is the model with all its copies. `on_progress` hears of each number of bytes checked.
    pub fn verify(&self, from: &dyn Source, on_progress: impl Fn(u64) + Sync) -> Result<Report> {
        Report::of(&self.store.files()?, |file, info| {
            let extents = self.store.rescan(file)?;
            // A file's strips are checked together, as only all of them have a sha256.
            let (strips, others): (Vec<_>, Vec<_>) =
                extents.pieces.iter().cloned().partition(|piece| matches!(piece.kind, Kind::Strip(_)));
            let mut report = Report::default();
            for copy in others.chunks(1).chain([&strips[..]]).filter(|copy| !copy.is_empty()) {
                match is_sound(file, info, copy, &on_progress) {
                    Ok(true) => {}
                    // It has been evicted or assembled meanwhile.
                    Err(Error::NotFound { .. }) => {
                        self.store.check_drives()?;
                        continue;
                    }
                    _ => {
                        self.repair(file, info, copy, from)?;
                        report.repaired = vec![file.into()];
                    }
                }
                report.checked += copy.iter().map(Piece::bytes).sum::<u64>();
            }
            if !extents.pieces.is_empty() {
                report.add_sound(file, extents.is_assembled && info.sha256.is_some());
            }
            Ok(report)
        })
    }

    fn repair(&self, file: &str, info: &FileInfo, copy: &[Piece], from: &dyn Source) -> Result<()> {
        let piece @ Piece { path, root, range, .. } = &copy[0];
        if !piece.is_assembled() {
            fs::remove_file(path).map_err(Error::writing(path))?;
            self.store.forget(file);
            return if piece.is_cached() { Ok(()) } else { self.store.fetch(root, file, range, from).map(drop) };
        }
        // What is left of a file after a drive was given up cannot be mended by itself.
        let is_all = ExtentMap::new(copy.to_vec()).is_assembled;
        let places = if is_all { copy.to_vec() } else { vec![Piece::new(root, file, range.clone(), Kind::Whole)] };
        // From the cheapest cure to the dearest: only the sums are damaged, some blocks are, or it was wrong all along.
        let as_it_is =
            |offset, into: &mut [u8]| uncached::read_path(path, offset, into).map(drop).map_err(Error::reading(path));
        let mended = |offset, into: &mut [u8]| from.read(file, offset, into);
        let afresh = |offset, into: &mut [u8]| self.patient.read(file, offset, into);
        let is_provable = info.sha256.is_some() && piece.kind == Kind::Whole;
        if (is_provable && self.store.assemble(&places, file, info, as_it_is).unwrap_or(false))
            || self.store.assemble(&places, file, info, mended).unwrap_or(false)
            || self.store.assemble(&places, file, info, afresh)?
        {
            return Ok(());
        }
        Err(Error::Store("no source gives bytes with its published sha256; try another mirror".into()))
    }
}

/// Reading a piece holds it to its sums. All of a file must also have its size, its sums and any published sha256.
fn is_sound(file: &str, info: &FileInfo, copy: &[Piece], on_progress: impl Fn(u64)) -> Result<bool> {
    let extents = ExtentMap::new(copy.to_vec());
    let range = &copy[0].range;
    let (sums, sha256) = checksums::digest(file, len(range), |offset, into| {
        let offset = range.start + offset;
        for (stretch, piece) in extents.cover(ranges::of(offset, into), |_| true) {
            let Some(piece) = piece else { continue };
            on_progress(len(&stretch));
            piece.read(file, stretch.start, part(into, offset, &stretch))?;
        }
        Ok(())
    })?;
    let is_intact = |piece: &Piece| match piece.kind {
        Kind::Whole => fs::metadata(&piece.path).is_ok_and(|metadata| metadata.len() == info.size),
        _ => fs::read(piece.side_file(file)).is_ok_and(|own| own == sums),
    };
    Ok(!extents.is_assembled || (copy.iter().all(is_intact) && info.admits(&sha256)))
}
