//! Multi-head latent attention, with no rotary embedding. Only latents are cached: `kv_b_proj` is absorbed into the
//! queries and the results, for prompts as well as replies, so that both give the same bits.

use super::{Chunk, LATENT_EPSILON, with_rows};
use crate::backend::{Backend, BatchedGemm, Elementwise, Factor, Groups, Mask, Tensor, WeightSlice, attend};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix, Role, Vector};

/// Queries are taken this many at a time, which bounds their scores.
pub const QUERY_BLOCK: usize = 128;

pub struct Mla {
    layer: usize,
    /// With `q_a_layernorm`. Without them, `q_b_proj` is the checkpoint's `q_proj`.
    q_a_proj: Option<(Matrix, Vector)>,
    q_b_proj: Matrix,
    kv_a_proj_with_mqa: Matrix,
    kv_a_layernorm: Vector,
    /// For each head, the rows that make its keys and then those that make its values.
    kv_b_proj: Matrix,
    g_proj: Option<Matrix>,
    o_proj: Matrix,
}

impl Mla {
    pub fn load(mut from: Loader) -> Result<Self> {
        let config = from.config;
        let Config { hidden_size: hidden, num_attention_heads: heads, kv_lora_rank: rank, .. } = *config;
        let Config { qk_nope_head_dim: nope, qk_rope_head_dim: rope, v_head_dim: value, .. } = *config;
        let (q_a_proj, q_b_proj) = match config.q_lora_rank {
            Some(rank) => {
                let q_a_proj = (from.matrix("q_a_proj", rank, hidden)?, from.norm("q_a_layernorm", rank)?);
                (Some(q_a_proj), from.matrix("q_b_proj", heads * (nope + rope), rank)?)
            }
            None => (None, from.matrix("q_proj", heads * (nope + rope), hidden)?),
        };
        Ok(Self {
            layer: from.layer,
            q_a_proj,
            q_b_proj,
            kv_a_proj_with_mqa: from.matrix("kv_a_proj_with_mqa", rank + rope, hidden)?,
            kv_a_layernorm: from.norm("kv_a_layernorm", rank)?,
            kv_b_proj: from.matrix_as(Role::Whole, "kv_b_proj", heads * (nope + value), rank)?,
            g_proj: config.mla_use_output_gate.then(|| from.matrix("g_proj", heads * value, hidden)).transpose()?,
            o_proj: from.matrix("o_proj", hidden, heads * value)?,
        })
    }

    pub fn forward(&self, ex: &mut Executor, x: &Tensor, chunks: &mut [Chunk]) -> Result<Tensor> {
        let mut q_latent = x.clone();
        if let Some((q_a_proj, q_a_layernorm)) = self.q_a_proj {
            q_latent = ex.linear(x, q_a_proj)?; // [tokens, q_lora_rank]
            q_latent = ex.norm_with(&q_latent, q_a_layernorm, LATENT_EPSILON);
        }
        let q = ex.linear(&q_latent, self.q_b_proj)?; // [tokens, heads * (nope + rope)]
        let kv = ex.linear(x, self.kv_a_proj_with_mqa)?; // [tokens, kv_lora_rank + rope]

        let norm = ex.vector(self.kv_a_layernorm).clone();
        let page = ex.page;
        let mut out = ex.backend.tensor(x.count, ex.config.num_attention_heads * ex.config.v_head_dim);
        ex.with_whole(self.kv_b_proj, |backend, config, kv_b_proj| {
            for (mut rows, chunk) in with_rows(chunks) {
                let mut position = chunk.cache.len;
                while !rows.is_empty() {
                    let filled = position % page;
                    let block = rows.start..rows.end.min(rows.start + QUERY_BLOCK.min(page - filled));
                    let [q, kv, out] = [&q, &kv, &out].map(|all| all.rows(block.clone()));
                    let pages = &mut chunk.cache.layers[self.layer].pages;
                    let visible = append(backend, pages, [filled, page], &kv, &norm);
                    attend_by_head(backend, config, kv_b_proj, &q, &visible, &out);
                    rows.start = block.end;
                    position += block.len();
                }
            }
        })?;

        if let Some(g_proj) = self.g_proj {
            let gate = ex.linear(x, g_proj)?; // [tokens, heads * v_head_dim]
            out = ex.elementwise(Elementwise::Gate, &out, &gate);
        }
        ex.linear(&out, self.o_proj)
    }
}

/// Adds tokens to the pages, of which the last has `filled` rows, and returns all the rows that they then have. Full
/// pages stay shared with snapshots.
fn append(
    backend: &dyn Backend,
    pages: &mut Vec<Tensor>,
    [filled, page]: [usize; 2],
    kv: &Tensor,
    norm: &Tensor,
) -> Vec<Tensor> {
    if filled == 0 {
        pages.push(backend.tensor(page, kv.width));
    } else if let Some(last) = pages.last_mut().filter(|last| last.is_shared()) {
        let own = backend.tensor(page, kv.width);
        backend.copy(&last.rows(0..filled), &own.rows(0..filled));
        *last = own;
    }
    let mut visible = pages.clone();
    let last = visible.last_mut().expect("there is a page for these tokens");
    *last = last.rows(0..filled + kv.count);
    let keys = last.rows(filled..last.count);
    let rank = norm.width;
    backend.norm(&kv.columns(0..rank), norm, LATENT_EPSILON, &keys.columns(0..rank));
    backend.copy(&kv.columns(rank..kv.width), &keys.columns(rank..kv.width));
    visible
}

fn attend_by_head(
    backend: &dyn Backend,
    config: &Config,
    kv_b_proj: &WeightSlice,
    q: &Tensor,
    pages: &[Tensor],
    out: &Tensor,
) {
    let Config { num_attention_heads: heads, kv_lora_rank: rank, .. } = *config;
    let Config { qk_nope_head_dim: nope, qk_rope_head_dim: rope, v_head_dim: value, .. } = *config;
    let by_head = |x: &Tensor, depth, slice, transposed, y: &Tensor, outputs| {
        let w_step = (nope + value) * rank;
        let groups = Groups { count: heads, x_step: x.width / heads, w_step, y_step: y.width / heads };
        let [x, y] = [&x.columns(0..depth), &y.columns(0..outputs)];
        let w = Factor::Bf16 { slice, width: rank };
        backend.batched_gemm(BatchedGemm { x, w, y, transposed, accumulate: false, groups });
    };
    let key = rank + rope;
    let absorbed = backend.tensor(q.count, heads * key); // [tokens, heads * (kv_lora_rank + rope)]
    let context = backend.tensor(q.count, heads * rank); // [tokens, heads * kv_lora_rank]
    let value_rows = kv_b_proj.after(2 * nope * rank);

    by_head(q, nope, kv_b_proj, true, &absorbed, rank);
    backend.copy(&q.reshape(nope + rope).columns(nope..nope + rope), &absorbed.reshape(key).columns(rank..key));
    let scale = ((nope + rope) as f32).sqrt().recip();
    let pages: Vec<_> = pages.iter().map(|page| [page.clone(), page.columns(0..rank)]).collect();
    attend(backend, &absorbed.reshape(key), &pages, Mask::Causal { heads }, scale, &context.reshape(rank));
    by_head(&context, rank, &value_rows, false, out, value);
}
