//! A blob store over several drives. Each file is whole on one of them, or on more.

use std::fs;
use std::path::{Path, PathBuf};

use super::blob_store::FILES;
use super::blocks::CHECKED;
use super::checksums::{Kind, Piece, SUM};
use super::disk::{self, FOR_ALL, Volume};
use super::members::{self, drive_of, root_on};
use super::{BlobStore, check_roots};
use crate::drives::{Drive, position, queue};
use crate::error::is_absent;
use crate::{Error, FileInfo, Result, check_name, ranges};

impl BlobStore {
    /// Those that it has been laid over. With none, all of it is in the home.
    pub fn listed_drives(&self) -> Result<Vec<Drive>> {
        members::listed(&self.folder)
    }

    fn drives_or_home(&self) -> Result<Vec<Drive>> {
        let listed = self.listed_drives()?;
        Ok(if listed.is_empty() {
            vec![Drive { spine: 0.0..1.0, ..Drive::at(drive_of(&self.folder).into()) }]
        } else {
            listed
        })
    }

    /// Every folder that may hold its files.
    pub fn roots(&self) -> Result<Vec<PathBuf>> {
        let others = self.listed_drives()?.into_iter().map(|drive| root_on(&drive.folder, &self.folder));
        Ok([self.folder.clone()].into_iter().chain(others.filter(|root| *root != self.folder)).collect())
    }

    pub fn check_drives(&self) -> Result<()> {
        check_roots(self.roots()?.into_iter().skip(1))
    }

    /// Of all that it has there.
    pub fn bytes_on(&self, drive: &Path) -> u64 {
        disk::sizes_under(&root_on(drive, &self.folder).join(FILES)).map(|(_, size)| size).sum()
    }

    /// Where a file belongs.
    pub(super) fn roots_for(&self, name: &str) -> Result<Vec<PathBuf>> {
        let place = name.rsplit_once('/').and_then(|(folder, range)| Some(position(folder, &ranges::parse(range)?)));
        let drives = self.drives_or_home()?;
        let mut holders: Vec<_> = drives.iter().filter(|drive| drive.has_row_block(place.unwrap_or(0.0))).collect();
        // The drive that had it may have been given up.
        holders.extend(drives.first().filter(|_| holders.is_empty()));
        Ok(holders.iter().map(|drive| root_on(&drive.folder, &self.folder)).collect())
    }

    /// Where it is: at least one place.
    pub(super) fn copies(&self, name: &str) -> Result<Vec<(Drive, Piece)>> {
        check_name(name)?;
        let mut copies = Vec::new();
        // A file that another process is moving can be missed by one look.
        for _ in 0..2 {
            for drive in self.drives_or_home()? {
                let root = root_on(&drive.folder, &self.folder);
                let path = root.join(FILES).join(name);
                match path.metadata().map(|metadata| metadata.len()) {
                    Ok(len) => {
                        let range = 0..len.saturating_sub(len.div_ceil(CHECKED + SUM) * SUM);
                        copies.push((drive, Piece { range, kind: Kind::Range, root: root.into(), path }));
                    }
                    Err(cause) if is_absent(&cause) => {}
                    Err(cause) => return Err(Error::reading(&path)(cause)),
                }
            }
            if !copies.is_empty() {
                // One that has been cut short comes last.
                copies.sort_by_key(|(_, piece)| std::cmp::Reverse(piece.range.end));
                return Ok(copies);
            }
        }
        self.check_drives()?;
        Err(Error::not_found(name, self))
    }

    pub(super) fn read_any_copy(&self, name: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let read = |piece: &Piece, offset, into: &mut [u8]| {
            FileInfo::new(piece.range.end).range(name, offset, into.len())?;
            piece.read(name, offset, into).map(|is_direct| self.method.note(is_direct))
        };
        let copies = self.copies(name)?;
        let drives: Vec<_> = copies.iter().map(|(drive, _)| drive).collect();
        let on = |drive: &Drive| &copies.iter().find(|(own, _)| own.folder == drive.folder).expect("it has one").1;
        let outcome = queue::read_copies(&drives, offset, into, |drive, offset, into| read(on(drive), offset, into));
        let Err(error) = outcome else { return Ok(()) };
        if !self.copies(name)?.iter().any(|(_, piece)| read(piece, offset, into).is_ok()) {
            return Err(error);
        }
        if let Error::Damaged { path } = &error {
            log::warn!("deleting a damaged copy, {}; `moonwell pull` makes it again", path.display());
            let _ = fs::remove_file(path);
        }
        Ok(())
    }

    /// Says where files belong from now on. Any other drive keeps its place until it is released.
    pub fn lay_over(&self, drives: &[Drive]) -> Result<()> {
        self.create()?;
        let mut all = drives.to_vec();
        members::include(&mut all, self.drives_or_home()?.into_iter().map(|old| Drive { spine: 0.0..0.0, ..old }));
        for root in drives.iter().map(|drive| root_on(&drive.folder, &self.folder)) {
            disk::create_unindexed(&root)?;
            disk::sweep(&root);
        }
        members::list(&self.folder, all)
    }

    /// Gives a file the copies that it is to have, if `may_add`, and deletes its others once it has one of those.
    pub fn place(&self, name: &str, may_add: bool) -> Result<()> {
        let wanted = self.roots_for(name)?;
        let is_wanted = |piece: &Piece| wanted.iter().any(|root| *piece.root == *root);
        let copies: Vec<_> = self.copies(name)?.into_iter().map(|(_, piece)| piece).collect();
        let lacking = wanted.iter().filter(|root| may_add && copies.iter().all(|piece| *piece.root != **root));
        let lacking: Vec<_> = lacking.collect();
        if lacking.is_empty() && copies.iter().all(is_wanted) {
            return Ok(());
        }
        let mut bytes = vec![0; copies[0].range.end as usize];
        let mut is_sound = |piece: &&Piece| piece.range == copies[0].range && piece.read(name, 0, &mut bytes).is_ok();
        let kept = copies.iter().filter(|piece| is_wanted(piece)).find(&mut is_sound);
        // With no sound copy, converting builds it anew.
        let Some(sound) = kept.or_else(|| copies.iter().find(&mut is_sound)) else { return Ok(()) };
        let mut is_safe = kept.is_some();
        for root in lacking {
            // A second copy is only ever a gain.
            if !is_safe || !Volume::of(root)?.lacks(2 * sound.range.end) {
                copy(&sound.path, root, name)?;
                is_safe = true;
            }
        }
        for piece in copies.iter().filter(|piece| is_safe && !is_wanted(piece)) {
            disk::remove_with_folder(&piece.path);
        }
        Ok(())
    }

    /// Forgets a drive, with whatever is left there.
    pub fn release(&self, drive: &Path) -> Result<()> {
        let mut drives = self.listed_drives()?;
        let root = root_on(drive, &self.folder);
        if drives.extract_if(.., |other| other.folder == drive).count() > 0 {
            members::list(&self.folder, drives)?;
            disk::remove_files(&root.join(FILES), super::blob_store::is_blob)?;
            if root != self.folder {
                disk::remove_own(&root, |_| false)?;
            }
        }
        Ok(())
    }
}

fn copy(from: &Path, root: &Path, name: &str) -> Result<()> {
    let bytes = fs::read(from).map_err(Error::reading(from))?;
    let path = root.join(FILES).join(name);
    disk::write(root, &path, FOR_ALL, &bytes)?;
    disk::sync_folders(&path, root);
    Ok(())
}
