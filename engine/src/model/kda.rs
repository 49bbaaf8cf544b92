//! Kimi Delta Attention: a recurrent state of fixed size in place of a cache.

use std::ops::Range;

use super::{Chunk, KdaState, KvCache, LATENT_EPSILON, with_rows};
use crate::backend::{Convolution, DeltaRule, Elementwise, Tensor};
use crate::checkpoint::KdaConfig;
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix, Vector};

pub struct Kda {
    layer: usize,
    qkv_proj: Matrix,
    f_proj: [Matrix; 2],
    b_proj: Matrix,
    /// One matrix in K3, and two thin ones in Kimi-Linear.
    g_proj: Vec<Matrix>,
    o_proj: Matrix,
    qkv_conv1d: Vector,
    dt_bias: Vector,
    a_log: Vector,
    o_norm: Vector,
}

/// All that the recurrence needs of some tokens: q, k and v side by side, the forget gate, and beta.
pub struct KdaInputs([Tensor; 3]);

impl KdaInputs {
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self(self.0.each_ref().map(|all| all.rows(rows.clone())))
    }
}

impl Kda {
    pub fn load(mut from: Loader) -> Result<Self> {
        let hidden = from.config.hidden_size;
        let KdaConfig { num_heads: heads, head_dim: dim, short_conv_kernel_size: taps, .. } = from.config.kda;
        let inner = heads * dim;
        let convolutions = ["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"];
        Ok(Self {
            layer: from.layer,
            qkv_proj: from.stacked(&["q_proj", "k_proj", "v_proj"], inner, hidden)?,
            f_proj: [from.matrix("f_a_proj", dim, hidden)?, from.matrix("f_b_proj", inner, dim)?],
            b_proj: from.matrix("b_proj", heads, hidden)?,
            g_proj: match from.config.kda.use_full_rank_gate {
                true => vec![from.matrix("g_proj", inner, hidden)?],
                false => vec![from.matrix("g_a_proj", dim, hidden)?, from.matrix("g_b_proj", inner, dim)?],
            },
            o_proj: from.matrix("o_proj", hidden, inner)?,
            qkv_conv1d: from.vector(&convolutions, &[&[inner, 1, taps]], taps)?,
            dt_bias: from.vector(&["dt_bias"], &[&[inner]], inner)?,
            // One value for each head. K3 pads them with zeros, which makes them look like one for each dimension.
            a_log: from.vector(&["A_log"], &[&[heads], &[1, 1, heads, 1], &[dim.max(heads)]], heads)?,
            o_norm: from.norm("o_norm", dim)?,
        })
    }

    pub fn forward(&self, ex: &mut Executor, x: &Tensor, chunks: &mut [Chunk]) -> Result<Tensor> {
        let inputs = self.project(ex, x)?;
        let out = ex.backend.tensor(x.count, self.qkv_proj.outputs / 3); // [tokens, heads * dim]
        for (rows, chunk) in with_rows(chunks) {
            self.recur(ex, chunk, &inputs.rows(rows.clone()), &out.rows(rows));
        }
        drop(inputs);
        // Next to the recurrence, so that a GPU can run both at once.
        let gate = ex.linears(x, &self.g_proj)?; // [tokens, heads * dim]
        let out = ex.norm(&out.reshape(ex.config.kda.head_dim), self.o_norm).reshape(out.width);
        ex.linear(&ex.elementwise(Elementwise::Gate, &out, &gate), self.o_proj)
    }

    fn project(&self, ex: &mut Executor, x: &Tensor) -> Result<KdaInputs> {
        let qkv = ex.linear(x, self.qkv_proj)?; // [tokens, 3 * heads * dim]
        let forget = ex.linears(x, &self.f_proj)?; // [tokens, heads * dim]
        let beta = ex.linear(x, self.b_proj)?; // [tokens, heads]
        Ok(KdaInputs([qkv, forget, beta]))
    }

    /// Takes a chunk's state through its tokens, stopping wherever a snapshot is wanted.
    fn recur(&self, ex: &Executor, chunk: &mut Chunk, inputs: &KdaInputs, out: &Tensor) {
        let advance =
            |state: &KdaState, rows: Range<usize>| self.advance(ex, state, &inputs.rows(rows.clone()), &out.rows(rows));
        let mut state = chunk.cache.layers[self.layer].kda.take().unwrap_or_else(|| {
            let [conv, recurrent] = KdaState::shapes(&ex.config).map(|[count, width]| ex.backend.zeros(count, width));
            KdaState { conv, recurrent }
        });
        let mut done = 0;
        for snapshot in &mut chunk.snapshots {
            let end = snapshot.len - chunk.cache.len;
            state = advance(&state, done..end);
            snapshot.layers[self.layer].kda = Some(state.clone());
            done = end;
        }
        let drafts = out.count - chunk.drafts..out.count;
        state = advance(&state, done..drafts.start);
        // A state cannot be cut short. So the drafts' is dropped, and made again for those that are accepted.
        if !drafts.is_empty() {
            advance(&state, drafts.clone());
            let copies = inputs.rows(drafts).0.map(|part| ex.elementwise(Elementwise::First, &part, &part));
            chunk.drafted.push(KdaInputs(copies));
        }
        chunk.cache.layers[self.layer].kda = Some(state);
    }

    pub fn replay(&self, ex: &Executor, inputs: &KdaInputs, cache: &mut KvCache) {
        let unused = ex.backend.tensor(inputs.0[0].count, self.qkv_proj.outputs / 3);
        let state = &mut cache.layers[self.layer].kda;
        *state = state.take().map(|state| self.advance(ex, &state, inputs, &unused));
    }

    fn advance(&self, ex: &Executor, before: &KdaState, inputs: &KdaInputs, y: &Tensor) -> KdaState {
        let KdaInputs([x, forget, beta]) = inputs;
        let [conv, recurrent] = KdaState::shapes(&ex.config).map(|[count, width]| ex.backend.tensor(count, width));
        let qkv = &ex.backend.tensor(x.count, x.width);
        let taps = ex.vector(self.qkv_conv1d); // [3 * heads * dim, taps]
        ex.backend.convolve(Convolution { x, history: &before.conv, taps, y: qkv, next_history: &conv });
        ex.backend.delta_rule(DeltaRule {
            qkv,
            forget,
            beta,
            bias: ex.vector(self.dt_bias),
            log_rate: ex.vector(self.a_log),
            lower_bound: ex.config.kda.gate_lower_bound,
            epsilon: LATENT_EPSILON,
            state: &before.recurrent,
            y,
            next_state: &recurrent,
        });
        KdaState { conv, recurrent }
    }
}
