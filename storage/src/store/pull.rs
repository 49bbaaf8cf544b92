//! Filling the store on request.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::cache::Ranking;
use super::disk::{self, Volume};
use super::{Stored, drive_of, is_same_volume};
use crate::drives::Drive;
use crate::ranges::{len, steps};
use crate::{Error, FileInfo, Result, Source, lock, parallel};

/// The most that is lost with each connection when a pull is killed.
const LARGEST_PIECE: u64 = 32 << 20;

/// Ranges of a file, in order, each to be one piece or a few. If they cover it, the file is assembled.
pub struct Want {
    pub file: String,
    pub info: FileInfo,
    pub ranges: Vec<Range<u64>>,
}

impl Want {
    pub(super) fn is_whole(&self) -> bool {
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

impl Stored {
    /// The folders of all the models in the home, whose caches give way to a pull onto the same drive.
    pub(super) fn neighbours(&self) -> Vec<PathBuf> {
        self.store.folder.parent().into_iter().flat_map(disk::entries).map(|entry| entry.path()).collect()
    }

    /// Fetches what is wanted, and lays all that is stored over these drives, by their shares. `on_progress` hears of
    /// each number of bytes that has arrived or been moved.
    pub fn pull(
        &self,
        wants: &[Want],
        from: &dyn Source,
        drives: &[Drive],
        on_progress: impl Fn(u64) + Sync,
    ) -> Result<()> {
        let _turn = self.store.lock_for_pull()?;
        let pull = || {
            self.store.extend_to(drives)?;
            // First, as it frees the drives that are full; and again, for what had to wait for that.
            self.rebalance(wants, drives, &on_progress)?;
            self.work(&self.jobs(wants)?, from, drives, &on_progress)?;
            self.rebalance(wants, drives, |_| ())
        };
        self.is_pulling.store(true, SeqCst);
        let outcome = pull();
        self.is_pulling.store(false, SeqCst);
        outcome
    }

    fn jobs<'a>(&self, wants: &'a [Want]) -> Result<Vec<Job<'a>>> {
        let mut jobs = Vec::new();
        for want in wants {
            let extents = self.store.promote(&want.file, &want.ranges)?;
            if extents.is_assembled {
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

    fn work(&self, jobs: &[Job], from: &dyn Source, drives: &[Drive], on_progress: impl Fn(u64) + Sync) -> Result<()> {
        // Room for a file to be assembled beside its pieces, and for the pieces that are on their way.
        let assembled = jobs.iter().filter(|job| job.range.is_empty() && job.want.is_whole());
        let largest_file = assembled.map(|job| job.want.info.size).max().unwrap_or(0);
        let largest_piece = jobs.iter().map(|job| len(&job.range)).max().unwrap_or(0);
        let reserve = largest_file + largest_piece * from.parallelism() as u64;

        let caches = Mutex::new(Ranking::default());
        let assembling = Mutex::new(());
        let outcome = parallel::map(from.parallelism(), jobs, |Job { want, range, left }| {
            self.make_room(drives, reserve, &mut lock(&caches))?;
            // A run may have fetched some of it meanwhile.
            for gap in self.store.promote(&want.file, std::slice::from_ref(range))?.gaps(range.clone()) {
                self.store.fetch(&self.root_for_now(&want.file, &gap, drives)?, &want.file, &gap, from)?;
            }
            on_progress(len(range));
            if left.fetch_sub(1, SeqCst) == 1 && want.is_whole() {
                let _one_at_a_time = lock(&assembling);
                self.make_room(drives, reserve, &mut lock(&caches))?;
                self.finish(want, drives)?;
            }
            Ok(())
        });
        outcome.map(drop)
    }

    /// Has the caches give way to the home's share of so many bytes.
    pub(super) fn make_room(&self, drives: &[Drive], bytes: u64, caches: &mut Ranking) -> Result<()> {
        let home = drive_of(&self.store.folder);
        let share: f64 =
            drives.iter().filter(|drive| is_same_volume(&drive.folder, home)).map(|drive| drive.share).sum();
        let lacking = ((share * bytes as f64) as u64).saturating_sub(Volume::of(home)?.free);
        if lacking > 0 && caches.bytes == 0 {
            *caches = Ranking::of(self.neighbours());
        }
        caches.free(lacking);
        Ok(())
    }

    fn finish(&self, Want { file, info, .. }: &Want, drives: &[Drive]) -> Result<()> {
        let places = self.store.places_for_now(file, info.size, drives)?;
        let afresh = |offset, into: &mut [u8]| self.patient.read(file, offset, into);
        let pieced = |offset, into: &mut [u8]| self.fill(file, offset, into, afresh);
        if self.store.assemble(&places, file, info, pieced)? {
            return Ok(());
        }
        log::warn!("{file} does not have its published sha256; fetching it whole, leaving out local copies");
        self.ledger.forget(file);
        if self.store.assemble(&places, file, info, afresh)? {
            return Ok(());
        }
        // There is no telling which piece is wrong.
        self.store.drop_all_but(file, &[])?;
        let remedy = "pull again, without any mirror that may be damaged";
        Err(Error::Store(format!(
            "what arrived of {file} does not have its published sha256, and was dropped; {remedy}"
        )))
    }
}

/// Into equal parts that are small enough.
pub(super) fn cut(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let parts = len(&range).div_ceil(LARGEST_PIECE);
    steps(range.clone(), len(&range).div_ceil(parts))
}
