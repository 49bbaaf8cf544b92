//! The maths of Kimi K3, K3.1 and Kimi-Linear, in the checkpoint's names. An [`Executor`] fetches the weights and runs the
//! operations. Start at `Layer::forward`.
//!
//! Each `load` asks for its matrices in the order in which `forward` uses them.

mod cache;
mod dspark;
mod indexer;
mod kda;
mod mla;
mod mlp;
mod moe;
mod residuals;
mod vision;

pub use cache::{Chunk, DrafterCache, KdaState, KvCache, LayerCache, with_rows};
pub use dspark::{Anchor, DSpark, Draft};
pub use indexer::CHOSEN_BLOCK;
pub use mla::QUERY_BLOCK;
pub use residuals::Residuals;
pub use vision::Tower;

use self::kda::Kda;
use self::mla::Mla;
use self::mlp::Mlp;
use self::moe::Moe;
use self::residuals::PreNorm;
use crate::checkpoint::Span;
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix};

/// For KDA's unit lengths and, except in K3.1, MLA's two latent norms, whatever `rms_norm_eps` is.
const LATENT_EPSILON: f32 = 1e-6;

pub struct Network {
    pub embed_tokens: Span,
    pub layers: Vec<Layer>,
    pub norm: PreNorm,
    pub lm_head: Matrix,
}

impl Network {
    pub fn load(mut from: Loader) -> Result<Self> {
        let config = from.config;
        let mut layers = Vec::new();
        while from.layer < config.num_hidden_layers {
            layers.push(Layer::load(from.under(&format!("model.layers.{}", from.layer)))?);
            from.layer += 1;
        }
        Ok(Self {
            embed_tokens: from.tensor("model.embed_tokens", &[config.vocab_size, config.hidden_size])?,
            layers,
            norm: PreNorm::load(&mut from, "model.output_attn_res", "model.norm")?,
            lm_head: from.matrix("lm_head", config.vocab_size, config.hidden_size)?,
        })
    }

    /// After a chunk's last layer: its cache with so many of the drafts, and its snapshots. No weight is read.
    pub fn commit(&self, ex: &Executor, mut chunk: Chunk, accepted: usize) -> (KvCache, Vec<KvCache>) {
        let kdas = self.layers[ex.layers()].iter().filter_map(|layer| match &layer.self_attn {
            Attention::Kda(kda) => Some(kda),
            Attention::Mla(_) => None,
        });
        for (kda, inputs) in kdas.zip(chunk.drafted).filter(|_| accepted > 0) {
            kda.replay(ex, &inputs.rows(0..accepted), &mut chunk.cache);
        }
        chunk.cache.len += chunk.tokens.len() - chunk.drafts + accepted;
        chunk.cache.number_pages(ex.page);
        chunk.snapshots.iter_mut().for_each(|snapshot| snapshot.share_pages(&chunk.cache, ex.page));
        chunk.cache.share_pages(&chunk.cache.clone(), ex.page);
        (chunk.cache, chunk.snapshots)
    }
}

pub struct Layer {
    starts_block: bool,
    input_layernorm: PreNorm,
    self_attn: Attention,
    post_attention_layernorm: PreNorm,
    mlp: FeedForward,
}

enum Attention {
    Kda(Kda),
    Mla(Mla),
}

enum FeedForward {
    Dense(Mlp),
    Sparse(Moe),
}

impl Layer {
    fn load(mut from: Loader) -> Result<Self> {
        let Loader { config, layer, .. } = from;
        Ok(Self {
            starts_block: config.attn_res_block_size.is_some_and(|size| layer.is_multiple_of(size)),
            input_layernorm: PreNorm::load(&mut from, "self_attention_res", "input_layernorm")?,
            self_attn: match config.is_kda(layer) {
                true => Attention::Kda(Kda::load(from.under("self_attn"))?),
                false => Attention::Mla(Mla::load(from.under("self_attn"))?),
            },
            post_attention_layernorm: PreNorm::load(&mut from, "mlp_res", "post_attention_layernorm")?,
            mlp: match layer < config.first_k_dense_replace {
                true => {
                    FeedForward::Dense(Mlp::load(from.under("mlp"), config.intermediate_size, config.activation())?)
                }
                false => FeedForward::Sparse(Moe::load(from.under("block_sparse_moe"))?),
            },
        })
    }

    pub fn forward(&self, ex: &mut Executor, residuals: &mut Residuals, chunks: &mut [Chunk]) -> Result<()> {
        let mut x = self.input_layernorm.forward(ex, residuals); // [tokens, hidden]
        let (y, part) = match &self.self_attn {
            Attention::Kda(kda) => (kda.forward(ex, &x, chunks)?, "KDA"),
            Attention::Mla(mla) => (mla.forward(ex, &x, chunks)?, "MLA"),
        };
        match self.starts_block {
            true => residuals.start_block(ex, y),
            false => residuals.add(ex, &y),
        }
        ex.end_span(part)?;

        x = self.post_attention_layernorm.forward(ex, residuals);
        let (y, part) = match &self.mlp {
            FeedForward::Dense(mlp) => (mlp.forward(ex, &x)?, "dense MLP"),
            FeedForward::Sparse(moe) => (moe.forward(ex, &x)?, "router, shared experts"),
        };
        residuals.add(ex, &y);
        ex.end_span(part)
    }
}
