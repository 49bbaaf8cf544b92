//! Multi-head latent attention. Only latents are cached: `kv_b_proj` is absorbed into the queries and the results, for
//! prompts as well as replies, so that both give the same bits.

use std::ops::Range;

use super::indexer::{CHOSEN_BLOCK, Indexer};
use super::{Chunk, LATENT_EPSILON, with_rows};
use crate::backend::{Backend, BatchedGemm, Elementwise, Factor, Groups, Mask, Tensor, WeightSlice};
use crate::backend::{attend, attend_to_chosen};
use crate::checkpoint::MlaConfig;
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix, Role, Vector};

/// Queries are taken this many at a time, which bounds their scores.
pub const QUERY_BLOCK: usize = 128;

/// A layer of the model's, with no rotary embedding.
pub struct Mla {
    layer: usize,
    input: MlaInput,
    indexer: Option<Indexer>,
    output: MlaOutput,
}

impl Mla {
    pub fn load(mut from: Loader) -> Result<Self> {
        let config = from.config;
        let epsilon = if config.indexer.is_some() { config.rms_norm_eps } else { LATENT_EPSILON };
        Ok(Self {
            layer: from.layer,
            input: MlaInput::load(&mut from, config.mla, epsilon)?,
            indexer: config.indexer.map(|sizes| Indexer::load(from.under("indexer"), sizes)).transpose()?,
            output: MlaOutput::load(&mut from, config.mla)?,
        })
    }

    pub fn forward(&self, ex: &mut Executor, x: &Tensor, chunks: &mut [Chunk]) -> Result<Tensor> {
        let sizes = ex.config.mla;
        let page = ex.page;
        let [q_latent, q] = self.input.queries(ex, x)?;
        let keys = ex.backend.tensor(x.count, ex.config.cached_width());
        self.input.keys.forward(ex, x, &keys.columns(0..sizes.key_width()))?;
        let index_keys = keys.columns(sizes.key_width()..keys.width);
        let index = self.indexer.as_ref().map(|own| own.forward(ex, x, &q_latent, &index_keys)).transpose()?;
        let dense = ex.config.indexer.map_or(usize::MAX, |indexer| indexer.index_topk);
        let scale = (sizes.query_width() as f32).sqrt().recip();

        self.output.forward(ex, x, &q, |backend, heads| {
            for (rows, chunk) in with_rows(chunks) {
                let start = chunk.cache.len;
                let cache = &mut chunk.cache.layers[self.layer];
                cache.append(backend, &keys.rows(rows.clone()), start, page);
                for positions in blocks(start..start + rows.len(), page, dense) {
                    let block = rows.start + positions.start - start..rows.start + positions.end - start;
                    let pages = cache.up_to(positions.end, page);
                    let index = index.as_ref().filter(|_| positions.start >= dense);
                    let chosen = index.map(|index| index.choose(backend, block.clone(), &pages));
                    let pages: Vec<_> = pages.iter().map(|page| page.columns(0..sizes.key_width())).collect();
                    heads.attend(block, |queries, context| match &chosen {
                        Some(chosen) => attend_to_chosen(backend, queries, &pages, chosen, scale, context),
                        None => {
                            let mask = Mask::Causal { heads: sizes.num_attention_heads };
                            attend(backend, queries, &with_values(&pages, context), mask, scale, context);
                        }
                    });
                }
            }
        })
    }
}

/// No block straddles a page, or the last of the `dense` positions, which attend to all before them.
fn blocks(mut positions: Range<usize>, page: usize, dense: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = positions.start;
        let most = if start < dense { QUERY_BLOCK.min(dense - start) } else { CHOSEN_BLOCK };
        positions.start = positions.end.min(start + most.min(page - start % page));
        (start < positions.end).then_some(start..positions.start)
    })
}

/// A key's latent is its value too.
pub fn with_values(pages: &[Tensor], context: &Tensor) -> Vec<[Tensor; 2]> {
    pages.iter().map(|page| [page.clone(), page.columns(0..context.width)]).collect()
}

pub struct MlaKeys {
    kv_a_proj_with_mqa: Matrix,
    kv_a_layernorm: Vector,
    epsilon: f32,
}

impl MlaKeys {
    pub fn load(from: &mut Loader, sizes: MlaConfig, epsilon: f32) -> Result<Self> {
        Ok(Self {
            kv_a_proj_with_mqa: from.matrix("kv_a_proj_with_mqa", sizes.key_width(), from.config.hidden_size)?,
            kv_a_layernorm: from.norm("kv_a_layernorm", sizes.kv_lora_rank)?,
            epsilon,
        })
    }

    /// `keys` is `[tokens, kv_lora_rank + rope]`.
    pub fn forward(&self, ex: &mut Executor, x: &Tensor, keys: &Tensor) -> Result<()> {
        let kv = ex.linear(x, self.kv_a_proj_with_mqa)?;
        let norm = ex.vector(self.kv_a_layernorm);
        let rank = norm.width;
        ex.backend.norm(&kv.columns(0..rank), norm, self.epsilon, &keys.columns(0..rank));
        ex.backend.copy(&kv.columns(rank..kv.width), &keys.columns(rank..kv.width));
        Ok(())
    }
}

/// What comes before attention itself.
pub struct MlaInput {
    /// With `q_a_layernorm`. Without them, `q_b_proj` is the checkpoint's `q_proj`.
    q_a_proj: Option<(Matrix, Vector)>,
    q_b_proj: Matrix,
    pub keys: MlaKeys,
}

impl MlaInput {
    pub fn load(from: &mut Loader, sizes: MlaConfig, epsilon: f32) -> Result<Self> {
        let hidden = from.config.hidden_size;
        let queries = sizes.num_attention_heads * sizes.query_width();
        let (q_a_proj, q_b_proj) = match sizes.q_lora_rank {
            Some(rank) => {
                let q_a_proj = (from.matrix("q_a_proj", rank, hidden)?, from.norm("q_a_layernorm", rank)?);
                (Some(q_a_proj), from.matrix("q_b_proj", queries, rank)?)
            }
            None => (None, from.matrix("q_proj", queries, hidden)?),
        };
        Ok(Self { q_a_proj, q_b_proj, keys: MlaKeys::load(from, sizes, epsilon)? })
    }

    /// Their latents, and the queries.
    pub fn queries(&self, ex: &mut Executor, x: &Tensor) -> Result<[Tensor; 2]> {
        let mut q_latent = x.clone();
        if let Some((q_a_proj, q_a_layernorm)) = self.q_a_proj {
            q_latent = ex.linear(x, q_a_proj)?; // [tokens, q_lora_rank]
            q_latent = ex.norm_with(&q_latent, q_a_layernorm, self.keys.epsilon);
        }
        let q = ex.linear(&q_latent, self.q_b_proj)?; // [tokens, heads * (nope + rope)]
        Ok([q_latent, q])
    }
}

/// Attention, and what comes after it.
pub struct MlaOutput {
    sizes: MlaConfig,
    /// For each head, the rows that make its keys and then those that make its values.
    kv_b_proj: Matrix,
    g_proj: Option<Matrix>,
    o_proj: Matrix,
}

impl MlaOutput {
    pub fn load(from: &mut Loader, sizes: MlaConfig) -> Result<Self> {
        let MlaConfig { num_attention_heads: heads, qk_nope_head_dim: nope, v_head_dim: value, .. } = sizes;
        let hidden = from.config.hidden_size;
        Ok(Self {
            sizes,
            kv_b_proj: from.matrix_as(Role::Whole, "kv_b_proj", heads * (nope + value), sizes.kv_lora_rank)?,
            g_proj: sizes.mla_use_output_gate.then(|| from.matrix("g_proj", heads * value, hidden)).transpose()?,
            o_proj: from.matrix("o_proj", hidden, heads * value)?,
        })
    }

    /// `each_block` must have the heads attend for every row.
    pub fn forward(
        &self,
        ex: &mut Executor,
        x: &Tensor,
        q: &Tensor,
        mut each_block: impl FnMut(&dyn Backend, &Heads),
    ) -> Result<Tensor> {
        let sizes = self.sizes;
        let mut out = ex.backend.tensor(x.count, sizes.num_attention_heads * sizes.v_head_dim);
        ex.with_whole(self.kv_b_proj, |backend, kv_b_proj| {
            each_block(backend, &Heads { backend, sizes, kv_b_proj, q, out: &out });
        })?;
        if let Some(g_proj) = self.g_proj {
            let gate = ex.linear(x, g_proj)?; // [tokens, heads * v_head_dim]
            out = ex.elementwise(Elementwise::Gate, &out, &gate);
        }
        ex.linear(&out, self.o_proj)
    }
}

/// Takes each head's queries into the latents' space, and its results out of it.
pub struct Heads<'a> {
    backend: &'a dyn Backend,
    sizes: MlaConfig,
    kv_b_proj: &'a WeightSlice,
    q: &'a Tensor,
    out: &'a Tensor,
}

impl Heads<'_> {
    /// `attention` is given the queries and the context to fill, with a row for each token and head.
    pub fn attend(&self, rows: Range<usize>, attention: impl FnOnce(&Tensor, &Tensor)) {
        let Self { backend, sizes, kv_b_proj, .. } = *self;
        let MlaConfig { num_attention_heads: heads, kv_lora_rank: rank, .. } = sizes;
        let MlaConfig { qk_nope_head_dim: nope, qk_rope_head_dim: rope, v_head_dim: value, .. } = sizes;
        let by_head = |x: &Tensor, depth, slice, transposed, y: &Tensor, outputs| {
            let w_step = (nope + value) * rank;
            let groups = Groups { count: heads, x_step: x.width / heads, w_step, y_step: y.width / heads };
            let [x, y] = [&x.columns(0..depth), &y.columns(0..outputs)];
            let w = Factor::Bf16 { slice, width: rank };
            backend.batched_gemm(BatchedGemm { x, w, y, transposed, accumulate: false, attending: 0, groups });
        };
        let key = rank + rope;
        let [q, out] = &[self.q, self.out].map(|all| all.rows(rows.clone()));
        let absorbed = backend.tensor(q.count, heads * key); // [tokens, heads * (kv_lora_rank + rope)]
        let context = backend.tensor(q.count, heads * rank); // [tokens, heads * kv_lora_rank]
        let value_rows = kv_b_proj.after(2 * nope * rank);

        by_head(q, nope, kv_b_proj, true, &absorbed, rank);
        backend.copy(&q.reshape(nope + rope).columns(nope..nope + rope), &absorbed.reshape(key).columns(rank..key));
        attention(&absorbed.reshape(key), &context.reshape(rank));
        by_head(&context, rank, &value_rows, false, out, value);
    }
}
