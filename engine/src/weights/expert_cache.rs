//! The experts of one layer that stay in memory.

use super::eviction::Eviction;
use super::streamer::{Streamer, TileCopies};
use crate::backend::{Tier, WeightSlice};

/// An expert may be on each level. The one that is nearest to the kernels comes first.
pub struct ExpertCache(Vec<Level>);

struct Level {
    eviction: Eviction,
    slots: Vec<WeightSlice>,
    /// Where in each slot its expert lies, once it has arrived.
    contents: Vec<Option<WeightSlice>>,
}

impl ExpertCache {
    pub fn new(slots: Vec<Vec<WeightSlice>>, experts: usize) -> Self {
        let level = |slots: Vec<_>| Level {
            eviction: Eviction::new(slots.len(), experts),
            contents: vec![None; slots.len()],
            slots,
        };
        Self(slots.into_iter().map(level).collect())
    }

    /// See [`Eviction::admit`].
    pub fn admit(&mut self, wanted: &[(usize, f32)]) {
        for level in &mut self.0 {
            level.eviction.admit(wanted).into_iter().for_each(|slot| level.contents[slot] = None);
        }
    }

    pub fn cached(&self) -> Vec<usize> {
        self.0.last().into_iter().flat_map(|level| level.eviction.cached()).collect()
    }

    pub fn content(&self, expert: usize) -> Option<&WeightSlice> {
        self.0.iter().find_map(|level| level.contents[level.eviction.slot_of(expert)?].as_ref())
    }

    pub fn slot_on_the_host(&self, expert: usize) -> Option<&WeightSlice> {
        self.slots_of(expert).find(|slot| slot.tier() == Tier::Host)
    }

    pub fn has_slot_on_the_device(&self, expert: usize) -> bool {
        self.slots_of(expert).any(|slot| slot.tier() == Tier::Device)
    }

    fn slots_of(&self, expert: usize) -> impl Iterator<Item = &WeightSlice> {
        self.0.iter().filter_map(move |level| Some(&level.slots[level.eviction.slot_of(expert)?]))
    }

    /// Fills the slots that an expert has been given.
    pub fn keep(&mut self, expert: usize, copies: &mut TileCopies, streamer: &Streamer) {
        for level in &mut self.0 {
            if let Some(slot) = level.eviction.slot_of(expert).filter(|&slot| level.contents[slot].is_none()) {
                level.contents[slot] = streamer.keep(copies, &mut level.slots[slot]);
            }
        }
    }
}
