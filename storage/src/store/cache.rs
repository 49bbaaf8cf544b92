//! Keeping pieces that were fetched on demand, within limits.
//!
//! A cached piece's worth is its file's modification time: the moment at which its count of uses, halving as time
//! passes, will have fallen to one. So frequency and age make one order, which outlives a process and needs no index.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use super::disk::{self, Volume};
use super::{CACHE, CACHE_LOCK};
use crate::{Result, lock};

const HALF_LIFE: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// A cap on the cache of experts.
    pub cache_size: Option<u64>,
    /// What fetching on demand leaves free. By default, a tenth of the drive.
    pub keep_free: Option<u64>,
}

fn after_use(worth: SystemTime, now: SystemTime) -> SystemTime {
    let gap = worth.duration_since(now).unwrap_or_else(|past| past.duration());
    worth.max(now) + HALF_LIFE.mul_f64((1.0 + (-gap.div_duration_f64(HALF_LIFE)).exp2()).log2())
}

/// Whether a name is `FILE/START-END`.
pub fn is_piece(name: &str) -> bool {
    name.rsplit_once('/').is_some_and(|(_, range)| disk::is_pair(range, 10))
}

/// If it cannot be counted, the piece is only evicted sooner.
pub fn count_use(path: &Path) {
    let _ =
        File::open(path).and_then(|file| file.set_modified(after_use(file.metadata()?.modified()?, SystemTime::now())));
}

/// Cached pieces, the least worth first, with their sizes.
#[derive(Default)]
pub struct Ranking {
    pieces: BTreeSet<(SystemTime, PathBuf, u64)>,
    pub bytes: u64,
}

impl Ranking {
    pub fn of(stores: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut ranking = Self::default();
        for cache in stores.into_iter().map(|store| store.join(CACHE)) {
            let pieces = disk::files_under(&cache).into_iter().filter(|name| is_piece(name));
            pieces.for_each(|name| ranking.add(cache.join(name)));
        }
        ranking
    }

    fn add(&mut self, path: PathBuf) {
        if let Ok((worth, size)) = fs::metadata(&path).and_then(|metadata| Ok((metadata.modified()?, metadata.len()))) {
            self.bytes += if self.pieces.insert((worth, path, size)) { size } else { 0 };
        }
    }

    /// Evicts pieces until so many bytes have been freed. Returns whether they were.
    pub fn free(&mut self, mut bytes: u64) -> bool {
        while bytes > 0 {
            let Some(freed) = self.evict() else { return false };
            bytes = bytes.saturating_sub(freed);
        }
        true
    }

    /// Evicts one piece. Returns the bytes that this freed, or `None` if it cannot.
    fn evict(&mut self) -> Option<u64> {
        loop {
            let (worth, path, size) = self.pieces.pop_first()?;
            match fs::metadata(&path).and_then(|metadata| metadata.modified()) {
                Ok(latest) if latest > worth => drop(self.pieces.insert((latest, path, size))),
                Ok(_) if fs::remove_file(&path).is_err() && path.exists() => return None,
                found => {
                    self.bytes -= size;
                    return Some(found.map_or(0, |_| size));
                }
            }
        }
    }
}

/// One process at a time adds to a store's cache, so that its count of the bytes there is never too low.
pub struct Cache {
    store: PathBuf,
    limits: Limits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    turn: Option<(File, Ranking)>,
    /// The bytes being written.
    promised: u64,
}

impl Cache {
    pub(super) fn new(store: PathBuf, limits: Limits) -> Self {
        Self { store, limits, state: Mutex::default() }
    }

    /// Calls `write` if there is room or room can be made, and returns whether it did. Only an expert counts towards
    /// the cap.
    pub(super) fn admit(&self, size: u64, is_expert: bool, write: impl FnOnce() -> Result<PathBuf>) -> Result<bool> {
        let mut state = lock(&self.state);
        if !self.make_room(&mut state, size, is_expert)? {
            return Ok(false);
        }
        state.promised += size;
        drop(state);
        let written = write();
        let mut state = lock(&self.state);
        state.promised -= size;
        let path = written?;
        if is_expert && let Some((_, ranking)) = &mut state.turn {
            ranking.add(path);
        }
        Ok(true)
    }

    /// How much more the drive can take on demand.
    pub fn room(&self) -> Result<u64> {
        let drive = Volume::of(&self.store)?;
        Ok(drive.free.saturating_sub(drive.floor(self.limits.keep_free)))
    }

    /// Applies a cap that may be lower than the last run's.
    pub fn trim(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if self.limits.cache_size.is_some() {
            self.make_room(&mut state, 0, true)?;
            state.turn = None;
        }
        Ok(())
    }

    fn make_room(&self, state: &mut State, size: u64, is_expert: bool) -> Result<bool> {
        let drive = Volume::of(&self.store)?;
        let cap = self.limits.cache_size.filter(|_| is_expert).unwrap_or(u64::MAX);
        let needed = state.promised + size;
        let lacking = drive.floor(self.limits.keep_free).saturating_add(needed).saturating_sub(drive.free);
        if needed > cap {
            return Ok(false);
        } else if !is_expert && lacking == 0 {
            return Ok(true);
        }
        if state.turn.is_none() {
            let turn = disk::try_turn(&self.store.join(CACHE_LOCK))?;
            state.turn = turn.map(|turn| (turn, Ranking::of([self.store.clone()])));
        }
        let Some((_, ranking)) = &mut state.turn else { return Ok(false) };
        let mut has_room = ranking.free(lacking);
        while has_room && ranking.bytes + needed > cap {
            has_room = ranking.evict().is_some();
        }
        Ok(has_room)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn worth_grows_with_uses_and_fades_with_age() {
        let at = |half_lives: u32| SystemTime::UNIX_EPOCH + HALF_LIFE * half_lives;
        let used = |times: usize, when| (1..times).fold(when, |worth, _| after_use(worth, when));
        assert!(
            used(7, at(0)) < at(3) && at(3) < used(9, at(0)),
            "eight uses are worth one use three half-lives later"
        );
        assert!(after_use(at(0), at(50)) < used(2, at(50)));
    }

    #[test]
    fn the_piece_of_least_worth_goes_first_and_the_cap_holds() {
        let store = tempfile::tempdir().unwrap();
        let folder = store.path().join(CACHE);
        fs::create_dir(&folder).unwrap();
        let limits = Limits { cache_size: Some(300), keep_free: Some(0) };
        let (cache, rival) = (Cache::new(store.path().into(), limits), Cache::new(store.path().into(), limits));
        let add = |cache: &Cache, name: &str, size: usize| {
            let piece = folder.join(name).join("0-1");
            let write = || fs::create_dir(folder.join(name)).and_then(|()| fs::write(&piece, vec![0; size]));
            cache.admit(size as u64, true, || Ok(write().map(|()| piece.clone()).unwrap())).unwrap();
            disk::files_under(&folder).concat().replace("/0-1", "")
        };
        assert_eq!(["a", "b", "c"].map(|name| add(&cache, name, 100)), ["a", "ab", "abc"]);
        count_use(&folder.join("a/0-1"));
        assert_eq!(add(&cache, "d", 100), "acd");
        assert_eq!(add(&cache, "e", 301), "acd");
        assert_eq!(add(&rival, "f", 1), "acd");
        assert_eq!(add(&cache, "g", 200), "ag");
    }
}
