//! What an engine is doing, for people to watch.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use moonwell_storage::lock;
use serde::Serialize;

use crate::runner::ExpertUse;

/// Totals are since the engine started. The names are those of `/status`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Activity {
    pub sweeps: u64,
    pub bytes_read: u64,
    /// How long some read has been under way.
    pub reading_seconds: f64,
    pub running: usize,
    pub waiting: usize,
    pub under_way: Vec<UnderWay>,
    /// For each layer with experts, a letter for each: `u` was just used, `m` is in memory, `d` on disk, `r` remote.
    pub experts: Vec<String>,
}

/// A running batch.
#[derive(Clone, Debug, Serialize)]
pub struct UnderWay {
    /// The layer that it runs next, from 0.
    pub layer: usize,
    pub layers: usize,
    pub rows: usize,
    pub is_prefill: bool,
}

/// Where the scheduler posts it.
#[derive(Default)]
pub struct Monitor {
    activity: Mutex<Activity>,
    experts: Mutex<BTreeMap<usize, ExpertUse>>,
}

impl Monitor {
    /// All but its `experts`.
    pub fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.activity)
    }

    pub fn post_experts(&self, experts: ExpertUse) {
        lock(&self.experts).insert(experts.set, experts);
    }

    /// Given each expert's letter for where it is stored.
    pub fn experts(&self, mut layers: Vec<Vec<u8>>) -> Vec<String> {
        for &ExpertUse { set, ref used, ref cached } in lock(&self.experts).values() {
            cached.iter().for_each(|&expert| layers[set][expert] = b'm');
            used.iter().for_each(|&expert| layers[set][expert] = b'u');
        }
        layers.into_iter().map(|letters| letters.into_iter().map(char::from).collect()).collect()
    }
}
