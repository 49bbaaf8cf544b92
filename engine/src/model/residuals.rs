//! Attention residuals: each sublayer reads its own mixture of the finished blocks of layers and the running sum.
//! A model without them is the case with no blocks.

use super::Pass;
use crate::backend::{Backend, Pairwise, Pick, Rows};
use crate::error::Result;
use crate::weights::{Loader, Vector};

/// How a sublayer, or the head, takes its input from the residuals.
pub struct Intake {
    scorer: Option<Vector>,
    norm: Vector,
}

impl Intake {
    pub fn load(from: &mut Loader, scorer: &str, norm: &str) -> Result<Self> {
        let hidden = from.config.hidden_size;
        let names = [&format!("{scorer}_norm.weight")[..], &format!("{scorer}_proj.weight")];
        let scorer = from.config.attn_res_block_size.map(|_| from.vector(&names, &[&[hidden], &[1, hidden]], hidden));
        Ok(Self { scorer: scorer.transpose()?, norm: from.norm(norm, hidden)? })
    }
}

pub struct Residuals {
    /// Side by side in each row, with room for them all.
    blocks: Option<Rows>,
    finished: usize,
    pub running: Rows,
}

impl Residuals {
    pub fn new(pass: &Pass, embedded: Rows) -> Self {
        let width = pass.config.residual_blocks() * embedded.width;
        Self { blocks: (width > 0).then(|| pass.backend.rows(embedded.count, width)), finished: 0, running: embedded }
    }

    pub fn input(&self, pass: &Pass, intake: &Intake) -> Rows {
        let mut mixed = self.running.clone();
        if let Some((blocks, scorer)) = self.finished_blocks().zip(intake.scorer) {
            mixed = pass.backend.rows(mixed.count, mixed.width);
            pass.backend.mix_residuals(&blocks, &self.running, pass.vector(scorer), pass.config.rms_norm_eps, &mixed);
        }
        pass.norm(&mixed, intake.norm)
    }

    pub fn add(&mut self, pass: &Pass, y: &Rows) {
        self.running = pass.pairwise(Pairwise::Add, &self.running, y);
    }

    /// Makes the running sum a finished block, and starts a new one from `y`.
    pub fn restart(&mut self, pass: &Pass, y: Rows) {
        let (blocks, width) = (self.blocks.as_ref().expect("the model has blocks"), y.width);
        pass.backend.copy(&self.running, &blocks.columns(self.finished * width..(self.finished + 1) * width));
        (self.finished, self.running) = (self.finished + 1, y);
    }

    /// A copy of some rows.
    pub fn select(&self, backend: &dyn Backend, rows: impl Iterator<Item = usize>) -> Self {
        let picks: Vec<_> = rows.map(|row| Pick { row: row as u32, weight: 1.0 }).collect();
        let running = backend.rows(picks.len(), self.running.width);
        let blocks = self.blocks.as_ref().map(|blocks| backend.rows(picks.len(), blocks.width));
        let selected = Self { blocks, finished: self.finished, running };
        backend.gather(&self.running, &picks, &selected.running);
        if let Some((from, to)) = self.finished_blocks().zip(selected.finished_blocks()) {
            backend.gather(&from, &picks, &to);
        }
        selected
    }

    fn finished_blocks(&self) -> Option<Rows> {
        let blocks = self.blocks.as_ref().filter(|_| self.finished > 0)?;
        Some(blocks.columns(0..self.finished * self.running.width))
    }
}
