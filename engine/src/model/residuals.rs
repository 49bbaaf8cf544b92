//! Attention residuals: each sublayer reads its own mixture of the finished blocks of layers and the running sum.
//! A model without them is the case with no blocks.

use crate::backend::{Backend, Elementwise, Mixture, Pick, Tensor};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Executor, Loader, Vector};

/// How a sublayer, or the head, takes its input from the residuals.
pub struct PreNorm {
    /// The `_norm` and `_proj` that score each block.
    scorer: Option<Vector>,
    norm: Vector,
}

impl PreNorm {
    pub fn load(from: &mut Loader, scorer: &str, norm: &str) -> Result<Self> {
        let hidden = from.config.hidden_size;
        let names = [&format!("{scorer}_norm.weight")[..], &format!("{scorer}_proj.weight")];
        let scorer = from.config.attn_res_block_size.map(|_| from.vector(&names, &[&[hidden], &[1, hidden]], hidden));
        Ok(Self { scorer: scorer.transpose()?, norm: from.norm(norm, hidden)? })
    }

    pub fn forward(&self, ex: &Executor, residuals: &Residuals) -> Tensor {
        let running = &residuals.running;
        let Some((blocks, scorer)) = &residuals.finished_blocks().zip(self.scorer) else {
            return ex.norm(running, self.norm);
        };
        let [scorer, weight] = [*scorer, self.norm].map(|vector| ex.vector(vector));
        let y = ex.backend.tensor(running.count, running.width);
        ex.backend.mix_residuals(Mixture { blocks, running, scorer, weight, epsilon: ex.config.rms_norm_eps }, &y);
        y
    }
}

pub struct Residuals {
    /// Side by side in each row, with room for them all.
    blocks: Option<Tensor>, // [tokens, blocks * hidden]
    finished: usize,
    pub running: Tensor, // [tokens, hidden]
}

impl Residuals {
    pub fn new(ex: &Executor, embedded: Tensor) -> Self {
        let width = ex.config.residual_blocks() * embedded.width;
        Self { blocks: (width > 0).then(|| ex.backend.tensor(embedded.count, width)), finished: 0, running: embedded }
    }

    pub fn add(&mut self, ex: &Executor, y: &Tensor) {
        self.running = ex.elementwise(Elementwise::Add, &self.running, y);
    }

    /// Makes the running sum a finished block, and starts a new one from `y`.
    pub fn start_block(&mut self, ex: &Executor, y: Tensor) {
        let blocks = self.blocks.as_ref().expect("the model has blocks");
        ex.backend.copy(&self.running, &blocks.columns(self.finished * y.width..(self.finished + 1) * y.width));
        self.finished += 1;
        self.running = y;
    }

    /// A copy of some rows.
    pub fn select(&self, backend: &dyn Backend, picks: &[Pick]) -> Self {
        let running = backend.tensor(picks.len(), self.running.width);
        let blocks = self.blocks.as_ref().map(|blocks| backend.tensor(picks.len(), blocks.width));
        let selected = Self { blocks, finished: self.finished, running };
        backend.gather(&self.running, picks, &selected.running);
        if let Some((from, to)) = self.finished_blocks().zip(selected.finished_blocks()) {
            backend.gather(&from, picks, &to);
        }
        selected
    }

    /// All that they hold before a layer, which another stage may have brought them to.
    pub fn before(&mut self, layer: usize, config: &Config) -> impl Iterator<Item = Tensor> + use<> {
        self.finished = config.attn_res_block_size.map_or(0, |size| layer.div_ceil(size));
        self.finished_blocks().into_iter().chain([self.running.clone()])
    }

    fn finished_blocks(&self) -> Option<Tensor> {
        let blocks = self.blocks.as_ref().filter(|_| self.finished > 0)?;
        Some(blocks.columns(0..self.finished * self.running.width))
    }
}
