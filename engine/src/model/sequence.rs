//! What the model remembers of the tokens so far.

use std::collections::HashMap;

use super::Pass;
use super::kda::KdaState;
use crate::backend::Rows;
use crate::error::Result;

/// A clone is a snapshot, and costs nothing until one of the two goes on.
#[derive(Clone, Default)]
pub struct Sequence {
    pub len: usize,
    pub(super) layers: Vec<LayerState>,
}

/// A layer uses the field of its kind of attention.
#[derive(Clone, Default)]
pub(super) struct LayerState {
    pub kda: Option<KdaState>,
    pub pages: Vec<Rows>,
}

impl Sequence {
    /// For a sweep to fill in.
    pub fn cut_at(len: usize) -> Self {
        Self { len, layers: Vec::new() }
    }

    /// Takes as many pages as its length needs from a sequence that is at least as long.
    pub(super) fn share_pages(&mut self, longer: &Self, page: usize) {
        for (own, other) in self.layers.iter_mut().zip(&longer.layers) {
            own.pages = other.pages.iter().take(self.len.div_ceil(page)).cloned().collect();
        }
    }

    /// How many full pages some sequences hold that no other does. Pages count once, however many layers have them.
    pub fn own_pages<'a>(sequences: impl Iterator<Item = &'a Self>, page: usize) -> usize {
        let mut holders = HashMap::new();
        for sequence in sequences {
            let pages = sequence.layers.iter().map(|layer| &layer.pages).find(|pages| !pages.is_empty());
            for (rows, index) in pages.into_iter().flatten().zip(0..) {
                let (others, is_full) = holders.entry(rows.address()).or_insert((rows.holders(), false));
                (*others, *is_full) = (*others - 1, *is_full || index < sequence.len / page);
            }
        }
        holders.into_values().filter(|(others, is_full)| *others == 0 && *is_full).count()
    }

    /// All that it holds, in the order in which [`restore`](Self::restore) asks for it.
    pub fn parts(&self, page: usize) -> impl Iterator<Item = Rows> {
        self.layers.iter().flat_map(move |layer| {
            let pages = layer
                .pages
                .iter()
                .zip((0..).step_by(page))
                .map(move |(rows, first)| rows.rows(0..page.min(self.len - first)));
            layer.kda.iter().flat_map(|kda| [kda.history.clone(), kda.memory.clone()]).chain(pages)
        })
    }

    /// `next` gives the next so many values.
    pub fn restore(pass: &Pass, len: usize, mut next: impl FnMut(usize) -> Result<Vec<f32>>) -> Result<Self> {
        let (config, backend) = (&pass.config, &pass.backend);
        let mut rows = |[count, width]: [usize; 2]| next(count * width).map(|values| backend.upload(&values, width));
        let mut layers = vec![LayerState::default(); config.num_hidden_layers];
        for (index, layer) in layers.iter_mut().enumerate() {
            if config.is_kda(index) {
                let [history, memory] = KdaState::shapes(config);
                layer.kda = Some(KdaState { history: rows(history)?, memory: rows(memory)? });
                continue;
            }
            for first in (0..len).step_by(pass.page) {
                let filled = rows([pass.page.min(len - first), config.kv_lora_rank + config.qk_rope_head_dim])?;
                let page = backend.rows(pass.page, filled.width);
                backend.copy(&filled, &page.rows(0..filled.count));
                layer.pages.push(page);
            }
        }
        Ok(Self { len, layers })
    }
}
