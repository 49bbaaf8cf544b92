//! Moving what is stored to where the drives' shares put it. Nothing is deleted until its new copy has been flushed.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use super::assembly::emptiest;
use super::cache::Ranking;
use super::checksums::{self, Kind, Piece};
use super::disk::{self, Volume};
use super::{Stored, Want};
use crate::drives::{Drive, pick, position};
use crate::{Error, FileInfo, Result, Source};

/// About so many pieces may be on their way to one drive.
const AT_ONCE: u64 = 16;

enum Move {
    /// An assembled file, to other places.
    File(String, FileInfo),
    Piece(String, Piece),
    /// A pull was killed after it had moved or assembled a file, and left what that had been.
    Leftovers(String, Vec<Piece>),
}

impl Stored {
    /// The model's folders on the drives that it has been pulled to, but for these.
    pub(super) fn leaving(&self, drives: &[Drive]) -> Result<Vec<PathBuf>> {
        let others = self.store.drives()?.into_iter().filter(|old| drives.iter().all(|new| new.folder != old.folder));
        Ok(others.map(|drive| self.store.root_on(&drive.folder)).collect())
    }

    fn root_for(&self, file: &str, range: &Range<u64>, drives: &[Drive]) -> PathBuf {
        self.store.root_on(&drives[pick(drives.iter().map(|drive| drive.share), position(file, range))].folder)
    }

    /// Where a piece belongs, or while that drive is too full, the emptiest.
    pub(super) fn root_for_now(&self, file: &str, range: &Range<u64>, drives: &[Drive]) -> Result<PathBuf> {
        let root = self.root_for(file, range, drives);
        let is_full = Volume::of(&root)?.lacks(AT_ONCE * checksums::piece_size(range));
        Ok(if is_full { self.store.root_on(&emptiest(drives).folder) } else { root })
    }

    fn moves(&self, wants: &[Want], drives: &[Drive]) -> Result<Vec<Move>> {
        let leaving = self.leaving(drives)?;
        let roots: Vec<_> = drives.iter().map(|drive| self.store.root_on(&drive.folder)).collect();
        let mut moves = Vec::new();
        for (file, info) in self.store.files()? {
            let extents = self.store.rescan(&file)?;
            let places = self.store.places(&file, info.size, drives);
            let is_there = |place: &Piece| extents.pieces.iter().any(|piece| piece.path == place.path);
            if extents.is_assembled && !places.iter().all(is_there) {
                moves.push(Move::File(file, info));
            } else if extents.is_assembled {
                moves.extend((extents.pieces.len() > places.len()).then_some(Move::Leftovers(file, places)));
            } else if !wants.iter().any(|want| want.file == file && want.is_whole()) {
                let is_under = |piece: &Piece, roots: &[PathBuf]| roots.iter().any(|root| *piece.root == *root);
                let is_astray = |piece: &&Piece| match piece.kind {
                    Kind::Cached => false,
                    Kind::Range if is_under(piece, &roots) => *piece.root != self.root_for(&file, &piece.range, drives),
                    _ => is_under(piece, &leaving),
                };
                moves.extend(extents.pieces.iter().filter(is_astray).map(|own| Move::Piece(file.clone(), own.clone())));
            }
        }
        Ok(moves)
    }

    /// The bytes that a pull would move from drive to drive.
    pub fn to_move(&self, wants: &[Want], drives: &[Drive]) -> Result<u64> {
        let bytes = |each: &Move| match each {
            Move::File(_, info) => info.size,
            Move::Piece(_, piece) => piece.bytes(),
            Move::Leftovers(..) => 0,
        };
        Ok(self.moves(wants, drives)?.iter().map(bytes).sum())
    }

    pub(super) fn rebalance(&self, wants: &[Want], drives: &[Drive], on_progress: impl Fn(u64)) -> Result<()> {
        let mut caches = Ranking::default();
        for each in self.moves(wants, drives)? {
            match each {
                Move::File(file, info) => {
                    self.make_room(drives, info.size + info.size / 256, &mut caches)?;
                    self.move_file(&file, &info, drives, &on_progress)?;
                }
                Move::Piece(file, piece) => {
                    self.make_room(drives, 2 * piece.bytes(), &mut caches)?;
                    self.move_piece(&file, &piece, drives)?;
                    on_progress(piece.bytes());
                }
                Move::Leftovers(file, places) => {
                    places.iter().for_each(|place| disk::sync_folders(&place.path, &place.root));
                    self.store.drop_all_but(&file, &places)?;
                }
            }
        }
        Ok(())
    }

    fn move_file(&self, file: &str, info: &FileInfo, drives: &[Drive], on_progress: impl Fn(u64)) -> Result<()> {
        let read = |offset, into: &mut [u8]| {
            on_progress(into.len() as u64);
            self.read(file, offset, into)
        };
        if self.store.assemble(&self.store.places_for_now(file, info.size, drives)?, file, info, read)? {
            return Ok(());
        }
        Err(Error::Store(format!("{file} does not have its published sha256; run `moonwell verify`, and pull again")))
    }

    fn move_piece(&self, file: &str, piece: &Piece, drives: &[Drive]) -> Result<()> {
        let mut is_replaced = true;
        for range in piece.ranges(piece.range.clone()) {
            let copy = self.store.fetch(&self.root_for_now(file, &range, drives)?, file, &range, self)?;
            File::open(&copy.path).and_then(|copy| disk::sync(&copy)).map_err(Error::writing(&copy.path))?;
            disk::sync_folders(&copy.path, &copy.root);
            is_replaced &= copy.path != piece.path;
        }
        if is_replaced {
            disk::remove_with_folder(&piece.path);
            self.store.forget(file);
        }
        Ok(())
    }
}
