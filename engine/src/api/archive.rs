//! Where an engine's journals and stored responses are kept: on disk beside its saved states, or else in memory.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use moonwell_storage::lock;
use moonwell_storage::store::{Blob, Lines, Log, Logs, Retention};

const DISK_BYTES: u64 = 1_000_000_000;
const MOST_LOGS: usize = 4096;
/// Pruning a folder looks at every file in it.
const PRUNE_EVERY: Duration = Duration::from_secs(10);

/// The logs of one kind, for one model.
pub struct Archive {
    disk: Option<Logs>,
    memory: Logs,
    retention: Retention,
    pruned: Mutex<Option<Instant>>,
    has_warned: AtomicBool,
}

impl Archive {
    pub(super) fn new(disk: Option<Logs>, days: u64, memory_bytes: usize) -> Self {
        let age = Duration::from_hours(24 * days);
        let retention = Retention { age, bytes: memory_bytes as u64, count: MOST_LOGS };
        let archive =
            Self { disk, memory: Logs::in_memory(), retention, pruned: None.into(), has_warned: false.into() };
        archive.prune();
        archive
    }

    pub fn prune(&self) {
        self.memory.prune(self.retention);
        let mut pruned = lock(&self.pruned);
        if let Some(disk) = self.disk.as_ref().filter(|_| pruned.is_none_or(|time| time.elapsed() > PRUNE_EVERY)) {
            *pruned = Some(Instant::now());
            disk.prune(Retention { bytes: DISK_BYTES, ..self.retention });
        }
    }

    /// Those that have not expired, each with where it is. What is private is looked for only in memory.
    pub fn starting_with(&self, start: &str, is_private: bool) -> Vec<(&Logs, Blob)> {
        let places = self.disk.iter().filter(|_| !is_private).chain([&self.memory]);
        let found = places.flat_map(|logs| logs.starting_with(start).into_iter().map(move |entry| (logs, entry)));
        found.filter(|(_, entry)| !self.retention.has_expired(entry)).collect()
    }

    /// `None` if another has it. Where the disk cannot be written, it is in memory.
    pub fn claim(&self, name: &str, is_private: bool) -> Option<(Log, Lines)> {
        let on_disk = self.disk.as_ref().filter(|_| !is_private).map(|disk| disk.claim(name));
        let on_disk = on_disk.and_then(|claimed| claimed.inspect_err(|error| self.warn_of(error)).ok());
        on_disk.unwrap_or_else(|| self.memory.claim(name).ok()?)
    }

    pub fn warn_of(&self, error: &moonwell_storage::Error) {
        if !self.has_warned.swap(true, Relaxed) {
            log::warn!("replies will not outlast this process: {error}");
        }
    }
}
