//! Filling the store on request: what that costs, and doing it.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde::Serialize;

use super::cache::Ranking;
use super::checksums::Piece;
use super::disk::{self, Drive};
use super::{CHECKPOINT, Stored, home};
use crate::ranges::{len, steps};
use crate::{BLOCK, Error, FileInfo, Result, Source, lock, parallel};

/// The most that is lost with each connection when a pull is killed.
const LARGEST_PIECE: u64 = 32 << 20;

/// Ranges of a file, in order, each to be one piece or a few. If they cover it, the file is assembled.
pub struct Want {
    pub file: String,
    pub info: FileInfo,
    pub ranges: Vec<Range<u64>>,
}

impl Want {
    fn is_whole(&self) -> bool {
        self.ranges.iter().map(len).sum::<u64>() == self.info.size
    }
}

/// What one connection fetches at a time.
struct Job<'a> {
    want: &'a Want,
    range: Range<u64>,
    /// How many of the file's jobs are unfinished. The one that ends last assembles it.
    left: Arc<AtomicUsize>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Cost {
    pub wanted: u64,
    /// What the store lacks of that, and how much of it no local copy has either.
    pub missing: u64,
    pub download: u64,
    /// The most that the pull will take of its drive, and what the drive has once the caches give way.
    pub space: u64,
    pub free: u64,
}

impl Cost {
    pub fn shortfall(&self) -> u64 {
        self.space.saturating_sub(self.free)
    }
}

impl Stored {
    /// Where a pull writes: under `to`, or else where the last one did.
    pub fn target(&self, to: Option<&Path>) -> Result<PathBuf> {
        let folder = &self.store.folder;
        let model = lock(&self.store.model);
        let Some(to) = to else { return Ok(model.target.clone().unwrap_or(folder.clone())) };
        let to = std::path::absolute(to).map_err(Error::reading(to))?;
        let to = to.canonicalize().unwrap_or(to);
        if to.to_str().is_none() || to.parent().is_some_and(|parent| !parent.is_dir()) {
            return Err(Error::bad_address(to.display(), "check the path, and that its drive is connected"));
        }
        let target = to.join(home::MODELS).join(folder.file_name().unwrap_or_default());
        Ok(if folder.canonicalize().is_ok_and(|folder| folder == target) { folder.clone() } else { target })
    }

    /// The folders of all the models in the home, whose caches give way to a pull onto the same drive.
    fn neighbours(&self, target: &Path) -> Result<Vec<PathBuf>> {
        let is_same_drive = Drive::of(&self.store.folder)?.id == Drive::of(target)?.id;
        let models = self.store.folder.parent().filter(|_| is_same_drive);
        Ok(models.into_iter().flat_map(disk::entries).map(|entry| entry.path()).collect())
    }

    /// `from` is the model with all its copies.
    pub fn cost(&self, wants: &[Want], from: &dyn Source, target: &Path) -> Result<Cost> {
        let drive = Drive::of(target)?;
        let mut cost = Cost::default();
        let mut largest_assembly = 0;
        let mut near = self.store.roots();
        near.retain(|root| Drive::of(root).is_ok_and(|other| other.id == drive.id));
        let is_near = |piece: &Piece| near.iter().any(|root| piece.path.starts_with(root));
        let mut evictable = Ranking::of(self.neighbours(target)?).bytes;
        for want in wants {
            let extents = self.store.rescan(&want.file)?;
            let will_assemble = want.is_whole() && extents.whole().is_none();
            let mut rounding = 0;
            for range in &want.ranges {
                let gaps = extents.gaps(range.clone());
                let missing: u64 = gaps.iter().map(len).sum();
                rounding += gaps.iter().cloned().flat_map(cut).count() as u64 * (drive.cluster + BLOCK as u64);
                cost.wanted += len(range);
                cost.missing += missing;
                cost.download +=
                    gaps.iter().filter(|gap| !from.holds(&want.file, (*gap).clone())).map(len).sum::<u64>();
                cost.space += if will_assemble { len(range) - extents.bytes(range.clone(), is_near) } else { missing };
                evictable =
                    evictable.saturating_sub(extents.bytes(range.clone(), |piece| piece.is_cached && is_near(piece)));
            }
            if will_assemble {
                largest_assembly = largest_assembly.max(want.info.size + rounding);
            } else {
                cost.space += rounding;
            }
        }
        // A file lies beside its pieces while it is assembled. Sums and the file system take under a thousandth.
        cost.space += largest_assembly + cost.space / 1000;
        cost.free = drive.free + evictable;
        Ok(cost)
    }

    /// `on_progress` hears of each number of missing bytes that has arrived.
    pub fn pull(
        &self,
        wants: &[Want],
        from: &dyn Source,
        target: &Path,
        on_progress: impl Fn(u64) + Sync,
    ) -> Result<()> {
        let _turn = self.store.lock_for_pull()?;
        self.is_pulling.store(true, SeqCst);
        let outcome = self.extend_to(target).and_then(|()| self.work(&self.jobs(wants)?, from, target, on_progress));
        self.is_pulling.store(false, SeqCst);
        outcome
    }

    fn extend_to(&self, target: &Path) -> Result<()> {
        disk::create_unindexed(target)?;
        fs::create_dir_all(target.join(CHECKPOINT)).map_err(Error::writing(target))?;
        disk::sweep(target);
        let drive = (target != self.store.folder).then(|| target.to_owned());
        self.store.update(|model| {
            model.drives.extend(drive.clone().filter(|drive| !model.drives.contains(drive)));
            model.target = drive;
        })
    }

    fn jobs<'a>(&self, wants: &'a [Want]) -> Result<Vec<Job<'a>>> {
        let mut jobs = Vec::new();
        for want in wants {
            let extents = self.store.promote(&want.file, &want.ranges)?;
            if extents.whole().is_some() {
                // A pull may have been killed between assembling a file and dropping its pieces.
                self.store.drop_pieces(&want.file);
                continue;
            }
            let gaps = want.ranges.iter().flat_map(|range| extents.gaps(range.clone()));
            let mut pieces: Vec<_> = gaps.flat_map(cut).collect();
            // So that a file that only needs assembling has a job too.
            pieces.push(0..0);
            let left = Arc::new(AtomicUsize::new(pieces.len()));
            jobs.extend(pieces.into_iter().map(|range| Job { want, range, left: left.clone() }));
        }
        Ok(jobs)
    }

    fn work(&self, jobs: &[Job], from: &dyn Source, target: &Path, on_progress: impl Fn(u64) + Sync) -> Result<()> {
        // Room for a file to be assembled beside its pieces, and for the pieces that are on their way.
        let assembled = jobs.iter().filter(|job| job.range.is_empty() && job.want.is_whole());
        let largest_file = assembled.map(|job| job.want.info.size).max().unwrap_or(0);
        let largest_piece = jobs.iter().map(|job| len(&job.range)).max().unwrap_or(0);
        let reserve = largest_file + largest_piece * from.parallelism() as u64;

        let caches = Mutex::new(Ranking::default());
        let assembling = Mutex::new(());
        let outcome = parallel::map(from.parallelism(), jobs, |Job { want, range, left }| {
            self.make_room(target, reserve, &mut lock(&caches))?;
            // A run may have fetched some of it meanwhile.
            for gap in self.store.promote(&want.file, std::slice::from_ref(range))?.gaps(range.clone()) {
                self.store.fetch(target, &want.file, &gap, from)?;
            }
            on_progress(len(range));
            if left.fetch_sub(1, SeqCst) == 1 && want.is_whole() {
                let _one_at_a_time = lock(&assembling);
                self.make_room(target, reserve, &mut lock(&caches))?;
                self.finish(want, target)?;
            }
            Ok(())
        });
        outcome.map(drop)
    }

    fn make_room(&self, target: &Path, bytes: u64, caches: &mut Ranking) -> Result<()> {
        let lacking = bytes.saturating_sub(Drive::of(target)?.free);
        if lacking > 0 && caches.bytes == 0 {
            *caches = Ranking::of(self.neighbours(target)?);
        }
        caches.free(lacking);
        Ok(())
    }

    fn finish(&self, Want { file, info, .. }: &Want, target: &Path) -> Result<()> {
        let afresh = |offset, into: &mut [u8]| self.patient.read(file, offset, into);
        let pieced = |offset, into: &mut [u8]| self.fill(file, offset, into, afresh);
        if self.store.assemble(target, file, info, pieced)? {
            return Ok(());
        }
        log::warn!("{file} does not have its published sha256; fetching it whole, leaving out local copies");
        self.ledger.forget(file);
        if self.store.assemble(target, file, info, afresh)? {
            return Ok(());
        }
        // There is no telling which piece is wrong.
        self.store.drop_pieces(file);
        let remedy = "pull again, without any mirror that may be damaged";
        Err(Error::Store(format!(
            "what arrived of {file} does not have its published sha256, and was dropped; {remedy}"
        )))
    }
}

/// Into equal parts that are small enough.
fn cut(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let parts = len(&range).div_ceil(LARGEST_PIECE);
    steps(range.clone(), len(&range).div_ceil(parts))
}
