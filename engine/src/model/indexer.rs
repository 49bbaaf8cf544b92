//! K3.1's indexer, which chooses the positions that a token attends to.

use std::ops::Range;

use crate::backend::{Backend, Tensor};
use crate::checkpoint::IndexerConfig;
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix, Role, Vector};

/// Tokens that attend to chosen positions are taken this many at a time, as each has its own copy of their keys.
pub const CHOSEN_BLOCK: usize = 16;

pub struct Indexer {
    sizes: IndexerConfig,
    wq_b: Matrix,
    wk: Matrix,
    /// Its weight and its bias.
    k_norm: Vector,
    weights_proj: Matrix,
}

/// What a batch's tokens score positions by.
pub struct Index {
    sizes: IndexerConfig,
    queries: Tensor, // [tokens, heads * dim]
    weights: Tensor, // [tokens, heads]
}

impl Indexer {
    pub fn load(mut from: Loader, sizes: IndexerConfig) -> Result<Self> {
        let IndexerConfig { index_num_heads: heads, index_head_dim: dim, .. } = sizes;
        let hidden = from.config.hidden_size;
        Ok(Self {
            sizes,
            wq_b: from.matrix_as(Role::Router, "wq_b", heads * dim, from.config.mla.q_lora_rank.unwrap_or(0))?,
            wk: from.matrix_as(Role::Router, "wk", dim, hidden)?,
            k_norm: from.vector(&["k_norm.weight", "k_norm.bias"], &[&[dim]], dim)?,
            weights_proj: from.matrix_as(Role::Router, "weights_proj", heads, hidden)?,
        })
    }

    /// Also fills in the tokens' `keys`.
    pub fn forward(&self, ex: &mut Executor, x: &Tensor, q_latent: &Tensor, keys: &Tensor) -> Result<Index> {
        let queries = ex.linear(q_latent, self.wq_b)?;
        let k = ex.linear(x, self.wk)?; // [tokens, dim]
        ex.backend.layer_norm(&k, ex.vector(self.k_norm), ex.config.rms_norm_eps, keys);
        Ok(Index { sizes: self.sizes, queries, weights: ex.linear(x, self.weights_proj)? })
    }
}

impl Index {
    /// The positions for some rows, which are the last of the pages. Each position's last columns are its key here.
    pub fn choose(&self, backend: &dyn Backend, rows: Range<usize>, pages: &[Tensor]) -> Tensor {
        let [queries, weights] = &[&self.queries, &self.weights].map(|all| all.rows(rows.clone()));
        let scores = backend.tensor(rows.len(), pages.iter().map(|page| page.count).sum());
        pages.iter().fold(0, |first, page| {
            let keys = page.columns(page.width - self.sizes.index_head_dim..page.width);
            backend.index_scores(queries, weights, &keys, &scores.columns(first..first + page.count));
            first + page.count
        });
        let chosen = backend.tensor(rows.len(), self.sizes.index_topk);
        backend.top_k(&scores, &chosen);
        chosen
    }
}
