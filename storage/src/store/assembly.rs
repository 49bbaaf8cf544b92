//! Writing all of a file where it belongs: whole on one drive, or as a strip on each of several.

use std::fs;

use super::Store;
use super::checksums::{self, Kind, Piece};
use super::disk::{self, FOR_ALL, TempFile, Volume};
use super::ledger::is_shard;
use crate::drives::{Drive, Strip};
use crate::ranges::{self, part};
use crate::{FileInfo, Result};

impl Store {
    /// The pieces that a file is to be.
    pub(super) fn places(&self, file: &str, size: u64, drives: &[Drive]) -> Vec<Piece> {
        let on = |drive: &Drive, kind| Piece::new(&self.root_on(&drive.folder).into(), file, 0..size, kind);
        let strips = if is_shard(file) { Strip::all(file, size, drives) } else { Vec::new() };
        let largest = drives.iter().max_by(|a, b| a.share.total_cmp(&b.share)).expect("a pull has a drive");
        match strips.len() {
            0 => vec![on(largest, Kind::Whole)],
            1 => vec![on(strips[0].0, Kind::Whole)],
            _ => strips.into_iter().map(|(drive, strip)| on(drive, Kind::Strip(strip))).collect(),
        }
    }

    /// Like [`places`](Self::places), but while a drive is too full for its strip, the emptiest stands in for it.
    pub(super) fn places_for_now(&self, file: &str, size: u64, drives: &[Drive]) -> Result<Vec<Piece>> {
        let mut places = self.places(file, size, drives);
        for place in &mut places {
            // With its sums, and the file's.
            if Volume::of(&place.root)?.lacks(place.bytes() + place.bytes() / 256) {
                let root = self.root_on(&emptiest(drives).folder);
                *place = Piece::new(&root.into(), file, 0..size, place.kind.clone());
            }
        }
        Ok(places)
    }

    /// Writes a file to its places, checks it against its published sha256, and only then drops its other pieces.
    /// Returns whether it matched.
    pub(super) fn assemble(
        &self,
        places: &[Piece],
        file: &str,
        info: &FileInfo,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        let begun = places.iter().map(|place| Ok((place, TempFile::new(&place.root, FOR_ALL)?, Vec::new())));
        let mut begun = begun.collect::<Result<Vec<_>>>()?;
        let (sums, sha256) = checksums::digest(file, info.size, |offset, bytes| {
            read(offset, bytes)?;
            for (place, temp, own_sums) in &mut begun {
                for range in place.ranges(ranges::of(offset, bytes)) {
                    let own = part(bytes, offset, &range);
                    temp.write(own)?;
                    if place.kind != Kind::Whole {
                        own_sums.extend(place.blocks().sums(file, range.start, own));
                    }
                }
            }
            Ok(())
        })?;
        if !info.admits(&sha256) {
            return Ok(false);
        }
        for (place, mut temp, own_sums) in begun {
            temp.write(&own_sums)?;
            disk::write(&place.root, &place.side_file(file), FOR_ALL, &sums)?;
            temp.flush()?.publish(&place.path)?;
            disk::sync_folders(&place.path, &place.root);
        }
        self.drop_all_but(file, places).map(|()| true)
    }

    /// Deletes a file's pieces, but for these.
    pub(super) fn drop_all_but(&self, file: &str, kept: &[Piece]) -> Result<()> {
        let extents = self.rescan(file)?;
        for piece in extents.pieces.iter().filter(|piece| kept.iter().all(|kept| kept.path != piece.path)) {
            disk::remove_with_folder(&piece.path);
            if piece.is_assembled() && kept.iter().all(|kept| kept.root != piece.root) {
                let _ = fs::remove_file(piece.side_file(file));
            }
        }
        self.forget(file);
        Ok(())
    }
}

/// Of those that are given anything.
pub fn emptiest(drives: &[Drive]) -> &Drive {
    let free = |drive: &&Drive| (drive.share > 0.0, Volume::of(&drive.folder).map_or(0, |volume| volume.free));
    drives.iter().max_by_key(free).expect("a pull has a drive")
}
