//! Caches as the scheduler knows them, and what a sequence can go on from.

use std::sync::Arc;

use super::ids::Id;
use super::saved::Holders;
use super::{ModelRunner, Score};
use crate::cluster::Key;
use crate::model::KvCache;

/// A cache never changes, so a clone is a snapshot. The default has no tokens.
#[derive(Clone, Default)]
pub struct CacheId {
    pub(super) id: Option<Id>,
    pub len: usize,
    /// A number for each of its full pages, which is the same in all the caches that share that page.
    pub pages: Vec<usize>,
}

impl CacheId {
    /// For one that has tokens.
    pub(super) fn key(&self) -> Key {
        self.id.as_ref().map_or(0, Id::key)
    }

    /// For a chunk. What is left behind only describes the cache.
    pub fn take(&mut self) -> Self {
        Self { id: self.id.take(), len: self.len, pages: Vec::new() }
    }
}

#[derive(Clone)]
pub struct Snapshot {
    /// Each token, or in a pad's place a hash of its image.
    pub keys: Vec<u64>,
    pub cache: CacheId,
    /// The last token's, if they were worked out. With them, the very same tokens need no batch.
    pub logits: Option<Arc<[f32]>>,
    /// Of every token but the first, if they were asked for.
    pub scores: Option<Vec<Score>>,
}

/// What a sequence needs of a snapshot.
pub struct Lookup<'a> {
    pub keys: &'a [u64],
    /// The first position whose token has not been scored or chosen.
    pub next: usize,
    pub top_logprobs: usize,
    /// Whether it must leave no sign on disk.
    pub is_private: bool,
}

impl Lookup<'_> {
    pub fn accepts(&self, Snapshot { keys, logits, scores, .. }: &Snapshot) -> bool {
        let is_scored = |scores: &Vec<Score>| scores.iter().all(|(_, top)| top.len() >= self.top_logprobs);
        let has_the_rest = || logits.is_some() && (keys.len() == self.next || scores.as_ref().is_some_and(is_scored));
        self.keys.starts_with(keys) && (keys.len() < self.next || has_the_rest())
    }
}

impl ModelRunner {
    pub(super) fn cache(&mut self, cache: &CacheId) -> KvCache {
        cache.id.as_ref().map(|id| self.caches.get(id).clone()).unwrap_or_default()
    }

    pub(super) fn keep(&mut self, cache: KvCache) -> CacheId {
        CacheId { pages: cache.page_numbers.clone(), len: cache.len, id: Some(self.caches.insert(cache)) }
    }

    /// Writes a snapshot to the disk tier, if there is one.
    pub fn save(&mut self, snapshot: &Snapshot) {
        if let Some((saved, id)) = self.saved.as_mut().zip(snapshot.cache.id.as_ref()) {
            let holders =
                Holders { ex: &self.ex, partition: self.partition.as_deref(), drafter: self.drafter.as_ref() };
            saved.save(holders, snapshot, self.caches.get(id));
        }
    }

    /// The deepest snapshot on disk that a sequence can go on from, if that is deeper than it has reached.
    pub fn load(&mut self, lookup: &Lookup, reached: usize) -> Option<Snapshot> {
        self.free_unused();
        let holders = Holders { ex: &self.ex, partition: self.partition.as_deref(), drafter: self.drafter.as_ref() };
        self.saved.as_ref()?.find(holders, &mut self.caches, lookup, reached)
    }
}
