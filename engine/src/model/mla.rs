//! Multi-head latent attention, with no rotary embedding. Only latents are cached: `kv_b_proj` is absorbed into the
//! queries and the results, for prompts as well as replies, so that both give the same bits.

use super::{LATENT_EPSILON, Pass, Segment, with_rows};
use crate::backend::{Backend, Factor, Groups, Pairwise, Place, Product, Rows, Sight, attend};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Loader, Matrix, Role, Vector};

/// Queries are taken this many at a time, which bounds their scores.
pub const CHUNK: usize = 128;

pub struct Mla {
    layer: usize,
    query_down: Option<(Matrix, Vector)>,
    query: Matrix,
    compress: Matrix,
    latent_norm: Vector,
    /// For each head, the rows that make its keys and then those that make its values.
    expand: Matrix,
    gate: Option<Matrix>,
    output: Matrix,
}

impl Mla {
    pub fn load(mut from: Loader) -> Result<Self> {
        let config = from.config;
        let (hidden, heads, rank) = (config.hidden_size, config.num_attention_heads, config.kv_lora_rank);
        let (own, shared, value) = (config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim);
        let (query_down, query) = match config.q_lora_rank {
            Some(rank) => {
                let down = (from.matrix("q_a_proj", rank, hidden)?, from.norm("q_a_layernorm", rank)?);
                (Some(down), from.matrix("q_b_proj", heads * (own + shared), rank)?)
            }
            None => (None, from.matrix("q_proj", heads * (own + shared), hidden)?),
        };
        Ok(Self {
            layer: from.layer,
            query_down,
            query,
            compress: from.matrix("kv_a_proj_with_mqa", rank + shared, hidden)?,
            latent_norm: from.norm("kv_a_layernorm", rank)?,
            expand: from.matrix_as(Role::Whole, "kv_b_proj", heads * (own + value), rank)?,
            gate: config.mla_use_output_gate.then(|| from.matrix("g_proj", heads * value, hidden)).transpose()?,
            output: from.matrix("o_proj", hidden, heads * value)?,
        })
    }

    pub fn forward(&self, pass: &mut Pass, x: &Rows, segments: &mut [Segment]) -> Result<Rows> {
        let mut queries = x.clone();
        if let Some((down, norm)) = self.query_down {
            let narrow = pass.linear(x, down)?;
            queries = pass.norm_with(&narrow, norm, LATENT_EPSILON);
        }
        let queries = pass.linear(&queries, self.query)?;
        let compressed = pass.linear(x, self.compress)?;

        let (backend, config, page) = (&*pass.backend, &pass.config, pass.page);
        let (rank, norm) = (config.kv_lora_rank, pass.vector(self.latent_norm).clone());
        let mut y = backend.rows(x.count, config.num_attention_heads * config.v_head_dim);
        pass.weights.spine.each_tile(self.expand, |expand, _, _| {
            for (rows, segment) in with_rows(segments) {
                let (mut first, mut position) = (rows.start, segment.sequence.len);
                let pages = &mut segment.sequence.layers[self.layer].pages;
                while first < rows.end {
                    let filled = position % page;
                    let chunk = first..rows.end.min(first + CHUNK.min(page - filled));
                    let [queries, compressed, y] = [&queries, &compressed, &y].map(|all| all.rows(chunk.clone()));

                    let mut seen = writable_pages(backend, pages, filled, page, compressed.width);
                    let last = seen.last_mut().expect("there is a page for these rows");
                    *last = last.rows(0..filled + chunk.len());
                    let keys = last.rows(filled..last.count);
                    backend.norm(&compressed.columns(0..rank), &norm, LATENT_EPSILON, &keys.columns(0..rank));
                    backend.copy(&compressed.columns(rank..keys.width), &keys.columns(rank..keys.width));

                    attend_by_head(backend, config, expand, &queries, &seen, &y);
                    (first, position) = (chunk.end, position + chunk.len());
                }
            }
        })?;

        if let Some(gate) = self.gate {
            let gate = pass.linear(x, gate)?;
            y = pass.pairwise(Pairwise::Gate, &y, &gate);
        }
        pass.linear(&y, self.output)
    }
}

/// The pages, of which the last has `filled` rows and is this sequence's alone. Full pages stay shared with snapshots.
fn writable_pages(backend: &dyn Backend, pages: &mut Vec<Rows>, filled: usize, page: usize, width: usize) -> Vec<Rows> {
    if filled == 0 {
        pages.push(backend.rows(page, width));
    } else if let Some(last) = pages.last_mut().filter(|last| last.is_shared()) {
        let own = backend.rows(page, width);
        backend.copy(&last.rows(0..filled), &own.rows(0..filled));
        *last = own;
    }
    pages.clone()
}

fn attend_by_head(backend: &dyn Backend, config: &Config, expand: &Place, queries: &Rows, pages: &[Rows], y: &Rows) {
    let (heads, rank, key) = (config.num_attention_heads, config.kv_lora_rank, pages[0].width);
    let (own, shared, value) = (config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim);
    let by_head = |x: &Rows, depth, place, transposed, y: &Rows, outputs| {
        let groups =
            Groups { count: heads, x_step: x.width / heads, w_step: (own + value) * rank, y_step: y.width / heads };
        let (x, w, y) = (&x.columns(0..depth), Factor::Bf16 { place, width: rank }, &y.columns(0..outputs));
        backend.product(Product { x, w, y, transposed, accumulate: false, groups });
    };
    let (absorbed, context) = (backend.rows(queries.count, heads * key), backend.rows(queries.count, heads * rank));
    let value_rows = expand.after(2 * own * rank);

    by_head(queries, own, expand, true, &absorbed, rank);
    backend.copy(&queries.reshape(own + shared).columns(own..own + shared), &absorbed.reshape(key).columns(rank..key));
    let scale = ((own + shared) as f32).sqrt().recip();
    let pages: Vec<_> = pages.iter().map(|page| [page.clone(), page.columns(0..rank)]).collect();
    attend(backend, &absorbed.reshape(key), &pages, Sight::Causal { heads }, scale, &context.reshape(rank));
    by_head(&context, rank, &value_rows, false, y, value);
}
