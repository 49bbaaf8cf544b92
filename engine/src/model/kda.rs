//! Kimi Delta Attention: a recurrent state of fixed size in place of a cache.

use super::{LATENT_EPSILON, Pass, Segment, with_rows};
use crate::backend::{Convolution, DeltaRule, Pairwise, Rows};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Loader, Matrix, Vector};

pub struct Kda {
    layer: usize,
    qkv: [Matrix; 3],
    forget: [Matrix; 2],
    beta: Matrix,
    /// One matrix in K3, and two thin ones in Kimi-Linear.
    gate: Vec<Matrix>,
    output: Matrix,
    taps: Vector,
    forget_bias: Vector,
    log_rate: Vector,
    output_norm: Vector,
}

/// Never written in place, so a clone is a snapshot.
#[derive(Clone)]
pub struct KdaState {
    /// The last inputs of the convolution.
    history: Rows,
    memory: Rows,
}

impl KdaState {
    pub fn floats(config: &Config) -> usize {
        let kda = &config.kda;
        kda.num_heads * kda.head_dim * (3 * (kda.short_conv_kernel_size - 1) + kda.head_dim)
    }
}

impl Kda {
    pub fn load(mut from: Loader) -> Result<Self> {
        let (hidden, config) = (from.config.hidden_size, &from.config.kda);
        let (heads, dim, taps) = (config.num_heads, config.head_dim, config.short_conv_kernel_size);
        let inner = heads * dim;
        let convolutions = ["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"];
        Ok(Self {
            layer: from.layer,
            qkv: [
                from.matrix("q_proj", inner, hidden)?,
                from.matrix("k_proj", inner, hidden)?,
                from.matrix("v_proj", inner, hidden)?,
            ],
            forget: [from.matrix("f_a_proj", dim, hidden)?, from.matrix("f_b_proj", inner, dim)?],
            beta: from.matrix("b_proj", heads, hidden)?,
            gate: match config.use_full_rank_gate {
                true => vec![from.matrix("g_proj", inner, hidden)?],
                false => vec![from.matrix("g_a_proj", dim, hidden)?, from.matrix("g_b_proj", inner, dim)?],
            },
            output: from.matrix("o_proj", hidden, inner)?,
            taps: from.vector(&convolutions, &[&[inner, 1, taps]], taps)?,
            forget_bias: from.vector(&["dt_bias"], &[&[inner]], inner)?,
            // One value for each head. K3 pads them with zeros, which makes them look like one for each dimension.
            log_rate: from.vector(&["A_log"], &[&[heads], &[1, 1, heads, 1], &[dim.max(heads)]], heads)?,
            output_norm: from.norm("o_norm", dim)?,
        })
    }

    pub fn forward(&self, pass: &mut Pass, x: &Rows, segments: &mut [Segment]) -> Result<Rows> {
        let (inner, dim) = (self.qkv[0].outputs, pass.config.kda.head_dim);
        let recalled = self.recur(pass, x, segments)?;
        let recalled = pass.norm(&recalled.reshape(dim), self.output_norm).reshape(inner);
        let gate = pass.linears(x, &self.gate)?;
        pass.linear(&pass.pairwise(Pairwise::Gate, &recalled, &gate), self.output)
    }

    fn recur(&self, pass: &mut Pass, x: &Rows, segments: &mut [Segment]) -> Result<Rows> {
        let inner = self.qkv[0].outputs;
        let projected = pass.backend.rows(x.count, 3 * inner);
        for (part, matrix) in self.qkv.into_iter().enumerate() {
            pass.linear_into(x, matrix, &projected.columns(part * inner..(part + 1) * inner))?;
        }
        let forget = pass.linears(x, &self.forget)?;
        let beta = pass.linear(x, self.beta)?;

        let (backend, config) = (&pass.backend, &pass.config.kda);
        let (kept, dim) = (config.short_conv_kernel_size - 1, config.head_dim);
        let y = backend.rows(x.count, inner);
        for (rows, segment) in with_rows(segments) {
            let state = &mut segment.sequence.layers[self.layer].kda;
            let before = state.take().unwrap_or_else(|| KdaState {
                history: backend.zeros(kept, 3 * inner),
                memory: backend.zeros(inner, dim),
            });
            let after =
                state.insert(KdaState { history: backend.rows(kept, 3 * inner), memory: backend.rows(inner, dim) });
            let [x, forget, beta, y] = &[&projected, &forget, &beta, &y].map(|all| all.rows(rows.clone()));
            let (qkv, taps) = (&backend.rows(x.count, 3 * inner), pass.vector(self.taps));
            backend.convolve(Convolution { x, history: &before.history, taps, y: qkv, next_history: &after.history });
            backend.delta_rule(DeltaRule {
                qkv,
                forget,
                beta,
                bias: pass.vector(self.forget_bias),
                log_rate: pass.vector(self.log_rate),
                lower_bound: config.gate_lower_bound,
                epsilon: LATENT_EPSILON,
                state: &before.memory,
                y,
                next_state: &after.memory,
            });
        }
        Ok(y)
    }
}
