//! Kimi Delta Attention: a recurrent state of fixed size in place of a cache.

use std::ops::Range;

use super::{LATENT_EPSILON, Pass, Segment, Sequence, with_rows};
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
    pub history: Rows,
    pub memory: Rows,
}

impl KdaState {
    pub fn shapes(Config { kda, .. }: &Config) -> [[usize; 2]; 2] {
        let inner = kda.num_heads * kda.head_dim;
        [[kda.short_conv_kernel_size - 1, 3 * inner], [inner, kda.head_dim]]
    }
}

/// All that the recurrence needs of some rows: q, k and v side by side, the forget gate, and beta.
pub struct KdaInputs([Rows; 3]);

impl KdaInputs {
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self(self.0.each_ref().map(|all| all.rows(rows.clone())))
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
        let inputs = KdaInputs([projected, pass.linears(x, &self.forget)?, pass.linear(x, self.beta)?]);

        let y = pass.backend.rows(x.count, inner);
        for (rows, segment) in with_rows(segments) {
            let advance = |state: &KdaState, rows: Range<usize>| {
                self.advance(pass, state, &inputs.rows(rows.clone()), &y.rows(rows))
            };
            let (sequence, certain) = (&mut segment.sequence, rows.end - segment.drafts);
            let mut state = sequence.layers[self.layer].kda.take().unwrap_or_else(|| {
                let [history, memory] =
                    KdaState::shapes(&pass.config).map(|[count, width]| pass.backend.zeros(count, width));
                KdaState { history, memory }
            });
            let mut done = rows.start;
            for cut in &mut segment.cuts {
                let end = rows.start + cut.len - sequence.len;
                (state, done) = (advance(&state, done..end), end);
                cut.layers[self.layer].kda = Some(state.clone());
            }
            state = advance(&state, done..certain);
            // A state cannot be cut short. So the drafts' is dropped, and made again for those that are accepted.
            if segment.drafts > 0 {
                advance(&state, certain..rows.end);
                let copies = inputs.rows(certain..rows.end).0.map(|part| pass.pairwise(Pairwise::First, &part, &part));
                segment.drafted.push(KdaInputs(copies));
            }
            sequence.layers[self.layer].kda = Some(state);
        }
        Ok(y)
    }

    pub fn replay(&self, pass: &Pass, inputs: &KdaInputs, sequence: &mut Sequence) {
        let (state, unused) =
            (&mut sequence.layers[self.layer].kda, pass.backend.rows(inputs.0[0].count, self.qkv[0].outputs));
        *state = state.take().map(|state| self.advance(pass, &state, inputs, &unused));
    }

    fn advance(&self, pass: &Pass, before: &KdaState, KdaInputs([x, forget, beta]): &KdaInputs, y: &Rows) -> KdaState {
        let backend = &pass.backend;
        let [history, memory] = KdaState::shapes(&pass.config).map(|[count, width]| backend.rows(count, width));
        let (qkv, taps) = (&backend.rows(x.count, x.width), pass.vector(self.taps));
        backend.convolve(Convolution { x, history: &before.history, taps, y: qkv, next_history: &history });
        backend.delta_rule(DeltaRule {
            qkv,
            forget,
            beta,
            bias: pass.vector(self.forget_bias),
            log_rate: pass.vector(self.log_rate),
            lower_bound: pass.config.kda.gate_lower_bound,
            epsilon: LATENT_EPSILON,
            state: &before.memory,
            y,
            next_state: &memory,
        });
        KdaState { history, memory }
    }
}
