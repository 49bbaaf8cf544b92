//! What is kept in memory of work that is done, for requests that start the same way.
//!
//! KDA's state cannot be cut short, so it is of use only at the very positions where it was kept.

use std::collections::HashSet;
use std::ops::Range;

use super::Sequence;
use crate::runner::{BatchId, CacheId, Lookup, Score, Snapshot};
use crate::weights::Footprint;

const MOST_SNAPSHOTS: usize = 256;
const MOST_SUSPENDED: usize = 16;

/// A chunk whose client left, stopped between two layers.
pub struct Suspended {
    pub batch: BatchId,
    pub next_layer: usize,
    pub keys: Vec<u64>,
    pub positions: Range<usize>,
    pub drafts: Vec<u32>,
    /// Describes the cache that it began with.
    pub cache: CacheId,
    /// The lengths at which it is taking them.
    pub snapshots: Vec<usize>,
}

/// The longest unused come first.
#[derive(Default)]
pub struct PrefixCache {
    snapshots: Vec<Snapshot>,
    suspended: Vec<Suspended>,
}

impl PrefixCache {
    pub fn add(&mut self, snapshot: Snapshot) {
        let worth = |snapshot: &Snapshot| (snapshot.scores.is_some(), snapshot.logits.is_some());
        let same = self.snapshots.extract_if(.., |kept| kept.keys == snapshot.keys).next();
        self.snapshots.push(same.filter(|same| worth(same) > worth(&snapshot)).unwrap_or(snapshot));
        self.snapshots.drain(..self.snapshots.len().saturating_sub(MOST_SNAPSHOTS));
    }

    /// The deepest that a sequence can go on from.
    pub fn find(&mut self, lookup: &Lookup) -> Option<&Snapshot> {
        let fitting = self.snapshots.iter().enumerate().filter(|(_, snapshot)| lookup.accepts(snapshot));
        let (index, _) = fitting.max_by_key(|(_, snapshot)| snapshot.keys.len())?;
        self.snapshots[index..].rotate_left(1);
        self.snapshots.last()
    }

    pub fn suspend(&mut self, chunk: Suspended) {
        self.suspended.push(chunk);
        self.suspended.drain(..self.suspended.len().saturating_sub(MOST_SUSPENDED));
    }

    /// One that takes a sequence on from the length that it has reached, with less work than starting afresh.
    pub fn take_suspended(&mut self, lookup: &Lookup, reached: usize, layers: usize) -> Option<Suspended> {
        let index = self.suspended.iter().rposition(|Suspended { positions, keys, drafts, next_layer, .. }| {
            let is_quicker = positions.len() * (layers - next_layer) <= positions.end.saturating_sub(reached) * layers;
            let is_deeper = reached < positions.start && positions.start < lookup.next;
            // The head is given a chunk's last rows, so the scores of a prompt cannot be had from before drafts.
            let is_usable = lookup.keys.starts_with(keys) && (drafts.is_empty() || lookup.next >= positions.end);
            is_usable && (is_deeper || (positions.contains(&reached) && is_quicker))
        })?;
        Some(self.suspended.remove(index))
    }

    /// Drops what is suspended until its residuals take no more memory than so many tokens of a running batch.
    pub fn leave_tokens(&mut self, tokens: usize, footprint: &Footprint) {
        let room = tokens * footprint.token / footprint.suspended_token;
        while self.suspended.iter().map(|chunk| chunk.positions.len() + chunk.drafts.len()).sum::<usize>() > room {
            self.suspended.remove(0);
        }
    }

    /// Drops what is suspended, and then snapshots, until the rest fit. What one of the `reusers` will take up goes
    /// last. Its cache is already counted as that sequence's, as are the `live_pages`.
    pub fn shrink_to(
        &mut self,
        bytes: usize,
        reusers: &[&Sequence],
        live_pages: &HashSet<usize>,
        footprint: &Footprint,
    ) {
        let is_wanted = |chunk: &Suspended| reusers.iter().any(|reuser| reuser.keys.starts_with(&chunk.keys));
        let bytes_of = |chunk: &Suspended| {
            let own = if is_wanted(chunk) { 0 } else { footprint.state(1, chunk.positions.end) };
            own + footprint.state(chunk.snapshots.len(), 0) + chunk.drafts.len() * footprint.draft_token
        };
        while self.snapshot_bytes(live_pages, footprint) + self.suspended.iter().map(bytes_of).sum::<usize>() > bytes {
            match self.suspended.iter().position(|chunk| !is_wanted(chunk)) {
                None if !self.snapshots.is_empty() => drop(self.snapshots.remove(0)),
                unwanted => drop(self.suspended.remove(unwanted.unwrap_or(0))),
            }
        }
    }

    fn snapshot_bytes(&self, live_pages: &HashSet<usize>, footprint: &Footprint) -> usize {
        let mut pages: HashSet<_> = self.snapshots.iter().flat_map(|snapshot| &snapshot.cache.pages).copied().collect();
        self.suspended.iter().flat_map(|chunk| &chunk.cache.pages).for_each(|page| _ = pages.remove(page));
        let bytes =
            |scores: &Vec<Score>| scores.len() * (64 + scores.first().map_or(0, |(_, top)| size_of_val(&top[..])));
        let scores: usize = self.snapshots.iter().flat_map(|snapshot| &snapshot.scores).map(bytes).sum();
        footprint.state(self.snapshots.len(), pages.difference(live_pages).count() * footprint.page) + scores
    }
}
