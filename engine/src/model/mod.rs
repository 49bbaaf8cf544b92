//! The forward pass of Kimi K3 and Kimi-Linear. It knows neither where weights come from nor which chip runs it.
//!
//! Each `load` asks for its matrices in the order in which `forward` uses them: that is the order of reading ahead.

mod footprint;
mod kda;
mod mla;
mod mlp;
mod moe;
mod pass;
mod residuals;
mod routes;
mod sequence;
mod shapes;
mod sweep;
#[cfg(test)]
pub mod tests;
mod vision;

pub use footprint::footprint;
pub use moe::run_experts;
pub use pass::{Lap, Pass};
pub use routes::Routes;
pub use sequence::Sequence;
pub use shapes::shapes;
pub use sweep::{Segment, Sweep};
pub use vision::Tower;

use self::kda::Kda;
use self::mla::Mla;
use self::mlp::Mlp;
use self::moe::Moe;
use self::residuals::{Intake, Residuals};
use self::sweep::with_rows;
use crate::checkpoint::Span;
use crate::error::Result;
use crate::weights::{Loader, Matrix};

/// For MLA's two latent norms and KDA's unit lengths, whatever `rms_norm_eps` is.
const LATENT_EPSILON: f32 = 1e-6;

pub struct Network {
    pub embedding: Span,
    layers: Vec<Layer>,
    head_intake: Intake,
    head: Matrix,
}

impl Network {
    pub fn load(mut from: Loader) -> Result<Self> {
        let (vocabulary, hidden) = (from.config.vocab_size, from.config.hidden_size);
        let mut layers = Vec::new();
        while from.layer < from.config.num_hidden_layers {
            layers.push(Layer::load(from.under(&format!("model.layers.{}", from.layer)))?);
            from.layer += 1;
        }
        Ok(Self {
            embedding: from.tensor("model.embed_tokens", &[vocabulary, hidden])?,
            layers,
            head_intake: Intake::load(&mut from, "model.output_attn_res", "model.norm")?,
            head: from.matrix("lm_head", vocabulary, hidden)?,
        })
    }
}

struct Layer {
    starts_block: bool,
    attention_intake: Intake,
    attention: Attention,
    feed_forward_intake: Intake,
    feed_forward: FeedForward,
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
        let (config, index) = (from.config, from.layer);
        Ok(Self {
            starts_block: config.attn_res_block_size.is_some_and(|size| index.is_multiple_of(size)),
            attention_intake: Intake::load(&mut from, "self_attention_res", "input_layernorm")?,
            attention: match config.is_kda(index) {
                true => Attention::Kda(Kda::load(from.under("self_attn"))?),
                false => Attention::Mla(Mla::load(from.under("self_attn"))?),
            },
            feed_forward_intake: Intake::load(&mut from, "mlp_res", "post_attention_layernorm")?,
            feed_forward: match index < config.first_k_dense_replace {
                true => FeedForward::Dense(Mlp::load(from.under("mlp"), config.intermediate_size)?),
                false => FeedForward::Sparse(Moe::load(from.under("block_sparse_moe"))?),
            },
        })
    }

    fn moe(&self) -> Option<&Moe> {
        if let FeedForward::Sparse(moe) = &self.feed_forward { Some(moe) } else { None }
    }

    fn forward(
        &self,
        pass: &mut Pass,
        residuals: &mut Residuals,
        segments: &mut [Segment],
        next: Option<&Self>,
    ) -> Result<Option<Routes>> {
        let mut x = residuals.input(pass, &self.attention_intake);
        let (y, part) = match &self.attention {
            Attention::Kda(kda) => (kda.forward(pass, &x, segments)?, "KDA"),
            Attention::Mla(mla) => (mla.forward(pass, &x, segments)?, "MLA"),
        };
        if self.starts_block {
            residuals.restart(pass, y)
        } else {
            residuals.add(pass, &y)
        }
        pass.lap(part)?;

        x = residuals.input(pass, &self.feed_forward_intake);
        let (y, routes) = match &self.feed_forward {
            FeedForward::Dense(mlp) => (mlp.forward(pass, &x)?, None),
            FeedForward::Sparse(moe) => {
                moe.forward(pass, &x, next.and_then(Self::moe)).map(|(y, routes)| (y, Some(routes)))?
            }
        };
        residuals.add(pass, &y);
        if routes.is_none() {
            pass.lap("dense MLP")?;
        }
        Ok(routes)
    }
}
