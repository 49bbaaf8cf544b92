use crate::backend::{Elementwise, Tensor};
use crate::error::Result;
use crate::weights::{Executor, Loader, Matrix};

/// A gated feed-forward block: the dense layer's, a drafter's, or the shared experts as one.
pub struct Mlp {
    gate_proj: Matrix,
    up_proj: Matrix,
    down_proj: Matrix,
    activation: Elementwise,
}

impl Mlp {
    pub fn load(mut from: Loader, inner: usize, activation: Elementwise) -> Result<Self> {
        let hidden = from.config.hidden_size;
        Ok(Self {
            gate_proj: from.matrix("gate_proj", inner, hidden)?,
            up_proj: from.matrix("up_proj", inner, hidden)?,
            down_proj: from.matrix("down_proj", hidden, inner)?,
            activation,
        })
    }

    pub fn forward(&self, ex: &mut Executor, x: &Tensor) -> Result<Tensor> {
        let gate = ex.linear(x, self.gate_proj)?; // [tokens, inner]
        let up = ex.linear(x, self.up_proj)?;
        ex.linear(&ex.elementwise(self.activation, &gate, &up), self.down_proj)
    }
}
