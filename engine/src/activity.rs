//! What an engine is doing, for people to watch.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::open::Model;

/// Asking the store about every expert takes a while, and the answers change slowly.
const SURVEY_LASTS: Duration = Duration::from_secs(10);

/// Totals are since the engine started.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Activity {
    pub sweeps: u64,
    pub bytes_read: u64,
    /// How long some read has been under way.
    pub reading_seconds: f64,
    pub running: usize,
    pub waiting: usize,
    pub under_way: Vec<SweepUnderWay>,
    /// For each layer with experts, a letter for each: `u` was just used, `m` is in memory, `d` on disk, `r` remote.
    pub experts: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SweepUnderWay {
    /// The layer that it runs next, from 0.
    pub layer: usize,
    pub layers: usize,
    pub rows: usize,
    pub is_prefill: bool,
}

type Letters = Vec<Vec<u8>>;

#[derive(Default)]
struct LayerExperts {
    in_memory: Vec<usize>,
    /// By the last sweep.
    used: Vec<usize>,
}

/// Where the scheduler posts it.
#[derive(Default)]
pub struct Board {
    activity: Mutex<Activity>,
    experts: Mutex<Vec<LayerExperts>>,
    survey: Mutex<Option<(Instant, Letters)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Board {
    /// All but its `experts`.
    pub fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.activity)
    }

    pub fn post_experts(&self, set: usize, in_memory: Vec<usize>, used: Vec<usize>) {
        let mut sets = lock(&self.experts);
        let len = sets.len().max(set + 1);
        sets.resize_with(len, Default::default);
        sets[set] = LayerExperts { in_memory, used };
    }

    pub fn experts(&self, model: &Model) -> Vec<String> {
        let mut layers = self.survey(model);
        for (letters, LayerExperts { in_memory, used }) in layers.iter_mut().zip(&*lock(&self.experts)) {
            in_memory.iter().for_each(|&expert| letters[expert] = b'm');
            used.iter().for_each(|&expert| letters[expert] = b'u');
        }
        layers.into_iter().map(|letters| letters.into_iter().map(char::from).collect()).collect()
    }

    fn survey(&self, model: &Model) -> Letters {
        let mut survey = lock(&self.survey);
        survey.take_if(|(taken, _)| taken.elapsed() > SURVEY_LASTS);
        let layers = model.catalog.experts.iter().map(|experts| {
            experts
                .iter()
                .map(|spans| if model.source.is_local() || spans[0].is_held_by(&*model.source) { b'd' } else { b'r' })
                .collect()
        });
        survey.get_or_insert_with(|| (Instant::now(), layers.collect())).1.clone()
    }
}
