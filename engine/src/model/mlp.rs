use super::Pass;
use crate::backend::Rows;
use crate::error::Result;
use crate::weights::{Loader, Matrix};

/// A gated feed-forward block: the dense layer's, or the shared experts as one.
pub struct Mlp {
    gate: Matrix,
    up: Matrix,
    down: Matrix,
}

impl Mlp {
    pub fn load(mut from: Loader, inner: usize) -> Result<Self> {
        let hidden = from.config.hidden_size;
        Ok(Self {
            gate: from.matrix("gate_proj", inner, hidden)?,
            up: from.matrix("up_proj", inner, hidden)?,
            down: from.matrix("down_proj", hidden, inner)?,
        })
    }

    pub fn forward(&self, pass: &mut Pass, x: &Rows) -> Result<Rows> {
        let (gate, up) = (pass.linear(x, self.gate)?, pass.linear(x, self.up)?);
        pass.linear(&pass.pairwise(pass.config.activation(), &gate, &up), self.down)
    }
}
