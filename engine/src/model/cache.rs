//! What the model remembers of a sequence's tokens, and the tokens that come next.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::kda::KdaInputs;
use crate::backend::{Backend, Tensor};
use crate::checkpoint::Config;

/// A clone is a snapshot, and costs nothing until one of the two goes on.
#[derive(Clone, Default)]
pub struct KvCache {
    pub len: usize,
    pub layers: Vec<LayerCache>,
    pub drafter: DrafterCache,
    /// A number for each full page of positions, which is the same in all the caches that share that page.
    pub page_numbers: Vec<usize>,
}

/// It has no layers until a drafter has seen a token.
#[derive(Clone, Default)]
pub struct DrafterCache {
    /// The position of its first row. It lacks those that were saved by a run with no drafter, or another.
    pub first: usize,
    pub layers: Vec<LayerCache>,
}

/// A layer uses the field of its kind of attention.
#[derive(Clone, Default)]
pub struct LayerCache {
    pub kda: Option<KdaState>,
    pub pages: Vec<Tensor>, // [page, cached_width]
}

impl LayerCache {
    /// Adds rows after the first `len`. Full pages stay shared with snapshots.
    pub fn append(&mut self, backend: &dyn Backend, rows: &Tensor, len: usize, page: usize) {
        let mut done = 0;
        while done < rows.count {
            let filled = (len + done) % page;
            let count = (rows.count - done).min(page - filled);
            if filled == 0 {
                self.pages.push(backend.tensor(page, rows.width));
            }
            let last = self.pages.last_mut().expect("there is a page for these rows");
            if last.is_shared() {
                let own = backend.tensor(page, rows.width);
                backend.copy(&last.rows(0..filled), &own.rows(0..filled));
                *last = own;
            }
            backend.copy(&rows.rows(done..done + count), &last.rows(filled..filled + count));
            done += count;
        }
    }

    /// The first `len` rows, by page.
    pub fn up_to(&self, len: usize, page: usize) -> Vec<Tensor> {
        self.pages.iter().zip((0..len).step_by(page)).map(|(rows, first)| rows.rows(0..page.min(len - first))).collect()
    }
}

/// Never written in place.
#[derive(Clone)]
pub struct KdaState {
    pub conv: Tensor,      // [taps - 1, 3 * heads * dim]
    pub recurrent: Tensor, // [heads * dim, dim]
}

impl KdaState {
    pub fn shapes(Config { kda, .. }: &Config) -> [[usize; 2]; 2] {
        let inner = kda.num_heads * kda.head_dim;
        [[kda.short_conv_kernel_size - 1, 3 * inner], [inner, kda.head_dim]]
    }
}

impl KvCache {
    /// Of so many tokens, with its layers still to be filled in.
    pub fn empty(config: &Config, len: usize, page: usize) -> Self {
        let mut cache = Self { len, layers: vec![LayerCache::default(); config.num_hidden_layers], ..Self::default() };
        cache.number_pages(page);
        cache
    }

    /// Those that have filled since the last call.
    pub fn number_pages(&mut self, page: usize) {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        self.page_numbers.resize_with(self.len / page, || NEXT.fetch_add(1, Relaxed));
    }

    /// Takes as many pages as its length needs from a cache that is at least as long.
    pub(super) fn share_pages(&mut self, longer: &Self, page: usize) {
        let DrafterCache { first, layers } = &longer.drafter;
        self.page_numbers = longer.page_numbers[..self.len / page].into();
        self.drafter.first = *first;
        self.drafter.layers.resize_with(layers.len(), Default::default);
        let both = [(&mut self.layers, &longer.layers, self.len), (&mut self.drafter.layers, layers, self.len - first)];
        for (own, other, len) in both {
            for (own, other) in own.iter_mut().zip(other) {
                own.pages = other.pages.iter().take(len.div_ceil(page)).cloned().collect();
            }
        }
    }
}

/// The next tokens of a sequence.
#[derive(Default)]
pub struct Chunk {
    pub cache: KvCache,
    pub tokens: Vec<u32>,
    /// How many of the last tokens may yet be rejected.
    pub drafts: usize,
    /// To be filled in. Each has a length inside the tokens that are certain, and they rise.
    pub snapshots: Vec<KvCache>,
    /// For each KDA layer so far, what it was given for the drafts.
    pub drafted: Vec<KdaInputs>,
}

impl Chunk {
    /// With the lengths of its snapshots.
    pub fn new(cache: KvCache, tokens: Vec<u32>, drafts: usize, snapshots: &[usize]) -> Self {
        let snapshots = snapshots.iter().map(|&len| KvCache { len, ..KvCache::default() }).collect();
        Self { cache, tokens, drafts, snapshots, drafted: Vec::new() }
    }
}

/// Each chunk with the rows that its tokens have in their batch.
pub fn with_rows(chunks: &mut [Chunk]) -> impl Iterator<Item = (Range<usize>, &mut Chunk)> {
    chunks.iter_mut().scan(0, |first, chunk| {
        let rows = *first..*first + chunk.tokens.len();
        *first = rows.end;
        Some((rows, chunk))
    })
}
