//! Reading from several drives at once. What only one drive has is asked for at once, and what several have goes, a
//! step at a time, to whichever has little to do. So they all finish together, whatever their speeds are just now.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::Drive;
use crate::ranges::len;
use crate::{Error, Result, lock, parallel};

const STEP: usize = 4 << 20;
/// A smaller read is not worth a thread for each drive.
const SMALL: usize = 1 << 20;
/// With this many reads under way, a drive is busy.
const DEPTH: usize = 3;

/// For the whole process, as a model's shards, spine and drafter share its drives.
static QUEUES: Mutex<BTreeMap<PathBuf, Queue>> = Mutex::new(BTreeMap::new());
static CHANGED: Condvar = Condvar::new();
static READS: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Queue {
    under_way: usize,
    /// The reads that wait for it to have little to do, by their age.
    waiting: BTreeSet<u64>,
    bytes: u64,
}

type Queues = MutexGuard<'static, BTreeMap<PathBuf, Queue>>;

fn queue<'a>(queues: &'a mut Queues, drive: &Path) -> &'a mut Queue {
    queues.entry(drive.into()).or_default()
}

/// A read that is under way.
struct Request<'a>(&'a Path);

impl<'a> Request<'a> {
    fn begin(mut queues: Queues, drive: &'a Path, bytes: usize) -> Self {
        let queue = queue(&mut queues, drive);
        queue.under_way += 1;
        queue.bytes += bytes as u64;
        Self(drive)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        queue(&mut lock(&QUEUES), self.0).under_way -= 1;
        CHANGED.notify_all();
    }
}

/// What this process has asked of each drive, in bytes.
pub fn bytes_read() -> Vec<(PathBuf, u64)> {
    lock(&QUEUES).iter().map(|(drive, queue)| (drive.clone(), queue.bytes)).collect()
}

/// A range, the drive that has it, and what is needed to read it.
pub type Part<'a, T> = (Range<u64>, &'a Path, T);

/// Reads parts, which come in order, into a buffer for `offset` onwards. Returns those that failed.
pub fn read_parts<'a, T: Send>(
    parts: Vec<Part<'a, T>>,
    offset: u64,
    mut into: &mut [u8],
    read: impl Fn(&T, u64, &mut [u8]) -> Result<()> + Sync,
) -> Vec<(Range<u64>, T, Error)> {
    let threads = if into.len() < SMALL { 1 } else { usize::MAX };
    let mut by_drive = BTreeMap::<_, Vec<_>>::new();
    let mut at = offset;
    for (range, drive, holder) in parts {
        let (bytes, rest) = into[(range.start - at) as usize..].split_at_mut(len(&range) as usize);
        (at, into) = (range.end, rest);
        by_drive.entry(drive).or_default().push((range, holder, bytes));
    }
    let by_drive: Vec<_> = by_drive.into_iter().map(|(drive, parts)| (drive, Mutex::new(parts))).collect();
    let Ok(failures) = parallel::map(threads, &by_drive, |(drive, parts)| {
        let parts = std::mem::take(&mut *lock(parts));
        let _request = Request::begin(lock(&QUEUES), drive, parts.iter().map(|(.., bytes)| bytes.len()).sum());
        let failures = parts.into_iter().filter_map(|(range, holder, bytes)| {
            read(&holder, range.start, bytes).err().map(|error| (range, holder, error))
        });
        Ok::<_, std::convert::Infallible>(failures.collect::<Vec<_>>())
    });
    failures.into_iter().flatten().collect()
}

/// Reads what each of some drives has a copy of. A drive that fails takes no more of it.
pub fn read_copies(
    drives: &[&Drive],
    offset: u64,
    into: &mut [u8],
    read: impl Fn(&Drive, u64, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    if drives.len() == 1 || into.len() < SMALL {
        let queues = lock(&QUEUES);
        let seconds =
            |drive: &Drive| queues.get(&drive.folder).map_or(0, |own| own.bytes) as f64 / drive.rate.max(1) as f64;
        let drive = drives.iter().min_by(|a, b| seconds(a).total_cmp(&seconds(b))).expect("there is a copy");
        let _request = Request::begin(queues, &drive.folder, into.len());
        return read(drive, offset, into);
    }
    let age = READS.fetch_add(1, Relaxed);
    let steps = Mutex::new(into.chunks_mut(STEP).enumerate());
    let outcome = parallel::map(drives.len(), drives, |drive| {
        loop {
            let mut queues = lock(&QUEUES);
            queue(&mut queues, &drive.folder).waiting.insert(age);
            let must_wait = |queue: &Queue| queue.under_way >= DEPTH || queue.waiting.first() != Some(&age);
            let waited = CHANGED.wait_while(queues, |all| must_wait(&all[&drive.folder]) && lock(&steps).len() > 0);
            let mut queues = waited.unwrap_or_else(PoisonError::into_inner);
            queue(&mut queues, &drive.folder).waiting.remove(&age);
            CHANGED.notify_all();
            let Some((index, bytes)) = lock(&steps).next() else { return Ok(()) };
            let _request = Request::begin(queues, &drive.folder, bytes.len());
            read(drive, offset + (index * STEP) as u64, bytes)?;
        }
    });
    outcome.map(drop)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_read_of_copies_goes_around_a_drive_that_is_busy_and_uses_one_that_is_not() {
        let [busy, idle] = ["busy", "idle"].map(|name| Drive::at(name.into()));
        let mut bytes = vec![0; 3 * STEP + 5];
        let requests: Vec<_> = (0..DEPTH).map(|_| Request::begin(lock(&QUEUES), &busy.folder, 0)).collect();
        let around = |drive: &Drive, offset, into: &mut [u8]| {
            assert_eq!(drive.folder, idle.folder);
            into.fill(1 + ((offset - 7) / STEP as u64) as u8);
            Ok(())
        };
        read_copies(&[&busy, &idle], 7, &mut bytes, around).unwrap();
        assert!(bytes.iter().enumerate().all(|(at, &byte)| usize::from(byte) == 1 + at / STEP));

        drop(requests);
        // Neither step can end until the other drive has begun its own.
        let both = Barrier::new(2);
        read_copies(&[&busy, &idle], 0, &mut bytes[..2 * STEP], |_, _, _| {
            both.wait();
            Ok(())
        })
        .unwrap();
    }
}
