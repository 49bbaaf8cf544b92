//! A DSpark drafter. It keeps a cache of its own, made from the target's running sums, and from that guesses a block of
//! tokens in one pass. It borrows the target's embedding and head.

use super::mla::{MlaInput, MlaKeys, MlaOutput, with_values};
use super::mlp::Mlp;
use super::{Chunk, KvCache, Network, with_rows};
use crate::backend::{Elementwise, Mask, Tensor, attend};
use crate::checkpoint::{DrafterConfig, Span};
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix, Role, Vector};

pub struct DSpark {
    pub config: DrafterConfig,
    context_proj: Matrix,
    context_norm: Vector,
    /// Each layer's, listed twice so that they are read ahead for both of their uses.
    context_keys: Vec<MlaKeys>,
    layers: Vec<Layer>,
    final_norm: Vector,
    pub markov_w1: Span,
    markov_w2: Matrix,
    confidence_proj: Matrix,
    confidence_bias: Vector,
}

struct Layer {
    input_layernorm: Vector,
    attention_input: MlaInput,
    attention_output: MlaOutput,
    post_attention_layernorm: Vector,
    mlp: Mlp,
}

/// Where a block starts: the token that the target has chosen after a cache, and has not yet run.
pub struct Anchor {
    pub cache: KvCache,
    pub token: u32,
}

/// A token, and the probability that it is kept if those before it are.
pub type Draft = (u32, f32);

impl Layer {
    fn load(mut from: Loader, config: &DrafterConfig) -> Result<Self> {
        let hidden = from.config.hidden_size;
        Ok(Self {
            input_layernorm: from.norm("input_layernorm", hidden)?,
            attention_input: MlaInput::load(&mut from.under("self_attn"), config.mla, config.rms_norm_eps)?,
            attention_output: MlaOutput::load(&mut from.under("self_attn"), config.mla)?,
            post_attention_layernorm: from.norm("post_attention_layernorm", hidden)?,
            mlp: Mlp::load(from.under("mlp"), config.intermediate_size, Elementwise::Silu)?,
        })
    }
}

impl DSpark {
    pub fn load(mut from: Loader, config: DrafterConfig) -> Result<Self> {
        let [hidden, vocabulary, rank] = [from.config.hidden_size, from.config.vocab_size, config.markov_rank];
        let names: Vec<_> = (0..config.num_hidden_layers).map(|layer| format!("layers.{layer}")).collect();
        let keys = |from: &mut Loader, name| {
            MlaKeys::load(&mut from.under(&format!("{name}.self_attn")), config.mla, config.rms_norm_eps)
        };
        Ok(Self {
            context_proj: from.matrix("context_proj", hidden, config.target_layer_ids.len() * hidden)?,
            context_norm: from.norm("context_norm", hidden)?,
            context_keys: names.iter().map(|name| keys(&mut from, name)).collect::<Result<_>>()?,
            layers: names.iter().map(|name| Layer::load(from.under(name), &config)).collect::<Result<_>>()?,
            final_norm: from.norm("final_norm", hidden)?,
            markov_w1: from.tensor("markov_head.markov_w1", &[vocabulary, rank])?,
            markov_w2: from.matrix("markov_head.markov_w2", vocabulary, rank)?,
            confidence_proj: from.matrix_as(Role::Router, "confidence_head.proj", 1, hidden + rank)?,
            confidence_bias: from.vector(&["confidence_head.proj.bias"], &[&[1]], 1)?,
            config,
        })
    }

    /// Adds a batch's tokens to their chunks' caches. `taps` are side by side in each row.
    pub fn extend(&self, ex: &mut Executor, taps: &Tensor, chunks: &mut [Chunk]) -> Result<()> {
        let context = ex.linear(taps, self.context_proj)?; // [tokens, hidden]
        let context = ex.norm_with(&context, self.context_norm, self.config.rms_norm_eps);
        let positions = chunks.iter().flat_map(|chunk| chunk.cache.len..chunk.cache.len + chunk.tokens.len());
        let turns = self.turns(ex, positions);
        for (layer, keys) in self.context_keys.iter().enumerate() {
            let keys = self.keys(ex, keys, &context, &turns)?;
            for (rows, Chunk { cache: KvCache { len, drafter, .. }, .. }) in with_rows(chunks) {
                if drafter.layers.is_empty() {
                    drafter.first = *len;
                    drafter.layers.resize_with(self.layers.len(), Default::default);
                }
                drafter.layers[layer].append(&*ex.backend, &keys.rows(rows), *len - drafter.first, ex.page);
            }
        }
        Ok(())
    }

    /// A block for each anchor. `choose` is given an anchor's index, its drafts so far, and the next one's logits.
    pub fn draft(
        &self,
        ex: &mut Executor,
        target: &Network,
        anchors: &[Anchor],
        mut choose: impl FnMut(usize, &[u32], &[f32]) -> Result<u32>,
    ) -> Result<Vec<Vec<Draft>>> {
        let block = self.config.block_size;
        let backend = ex.backend.clone();
        let hidden = self.hidden(ex, target, anchors)?; // [anchors * block, hidden]
        let logits = ex.linear(&hidden, target.lm_head)?;
        let joined = backend.tensor(hidden.count, hidden.width + self.config.markov_rank);
        backend.copy(&hidden, &joined.columns(0..hidden.width));

        let mut chains: Vec<_> = anchors.iter().map(|anchor| vec![anchor.token]).collect();
        for row in 0..block {
            let of_row = |all: &Tensor| all.reshape(block * all.width).columns(row * all.width..(row + 1) * all.width);
            let previous: Vec<_> = chains.iter().map(|chain| chain[row]).collect();
            let markov = ex.embed(&self.markov_w1, &previous)?; // [anchors, markov_rank]
            backend.copy(&markov, &of_row(&joined).columns(hidden.width..joined.width));
            let bias = ex.linear(&markov, self.markov_w2)?;
            let biased = backend.read(&ex.elementwise(Elementwise::Add, &of_row(&logits), &bias))?;
            for (index, (chain, logits)) in chains.iter_mut().zip(biased.chunks(logits.width)).enumerate() {
                chain.push(choose(index, &chain[1..], logits)?);
            }
        }

        let odds = backend.read(&ex.linear(&joined, self.confidence_proj)?)?;
        let bias = backend.read(ex.vector(self.confidence_bias))?[0];
        let mut confidences = odds.into_iter().map(|odds| 1.0 / (1.0 + (-odds - bias).exp()));
        Ok(chains.iter().map(|chain| chain[1..].iter().copied().zip(&mut confidences).collect()).collect())
    }

    /// Each block is its anchor and then masks, through the layers.
    fn hidden(&self, ex: &mut Executor, target: &Network, anchors: &[Anchor]) -> Result<Tensor> {
        let DrafterConfig { block_size: block, mask_token_id: mask, rms_norm_eps: epsilon, mla, .. } = self.config;
        let heads = mla.num_attention_heads;
        let page = ex.page;
        let tokens = anchors.iter().flat_map(|anchor| (0..block).map(|row| if row == 0 { anchor.token } else { mask }));
        let mut x = ex.embed(&target.embed_tokens, &tokens.collect::<Vec<_>>())?;
        let positions = anchors.iter().flat_map(|anchor| anchor.cache.len..anchor.cache.len + block);
        let key_turns = self.turns(ex, positions.clone());
        let query_turns = self.turns(ex, positions.flat_map(|position| std::iter::repeat_n(position, heads)));
        let scale = (self.config.rope_parameters.score_factor() / (mla.query_width() as f64).sqrt()) as f32;
        let sees = if self.config.is_causal { Mask::Causal { heads } } else { Mask::All };

        for (index, layer) in self.layers.iter().enumerate() {
            let normed = ex.norm_with(&x, layer.input_layernorm, epsilon);
            let [_, q] = layer.attention_input.queries(ex, &normed)?;
            rotate(ex, &q.reshape(mla.query_width()), &query_turns);
            let keys = self.keys(ex, &layer.attention_input.keys, &normed, &key_turns)?;
            let y = layer.attention_output.forward(ex, &normed, &q, |backend, by_head| {
                for (Anchor { cache, .. }, first) in anchors.iter().zip((0..).step_by(block)) {
                    let context =
                        cache.drafter.layers.get(index).map(|own| own.up_to(cache.len - cache.drafter.first, page));
                    let mut pages = context.unwrap_or_default();
                    pages.push(keys.rows(first..first + block));
                    by_head.attend(first..first + block, |queries, context| {
                        attend(backend, queries, &with_values(&pages, context), sees, scale, context);
                    });
                }
            })?;
            x = ex.elementwise(Elementwise::Add, &x, &y);
            let y = layer.mlp.forward(ex, &ex.norm_with(&x, layer.post_attention_layernorm, epsilon))?;
            x = ex.elementwise(Elementwise::Add, &x, &y);
        }
        Ok(ex.norm_with(&x, self.final_norm, epsilon))
    }

    fn keys(&self, ex: &mut Executor, weights: &MlaKeys, x: &Tensor, turns: &Tensor) -> Result<Tensor> {
        let keys = ex.backend.tensor(x.count, self.config.mla.key_width());
        weights.forward(ex, x, &keys)?;
        rotate(ex, &keys, turns);
        Ok(keys)
    }

    fn turns(&self, ex: &Executor, positions: impl Iterator<Item = usize>) -> Tensor {
        let dim = self.config.mla.qk_rope_head_dim;
        ex.backend.upload(&self.config.rope_parameters.turns(dim, positions), dim)
    }
}

/// Turns the last columns of `x`.
fn rotate(ex: &Executor, x: &Tensor, turns: &Tensor) {
    let rope = x.columns(x.width - turns.width..x.width);
    ex.backend.copy(&ex.elementwise(Elementwise::Rotate, &rope, turns), &rope);
}
