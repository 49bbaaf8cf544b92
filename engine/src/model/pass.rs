use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use crate::backend::{Backend, Format, Job, Pairwise, Place, Rows};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::weights::{Matrix, Traffic, Vector, Weights};

/// All that the forward pass runs on, with shorthands that allocate their results.
pub struct Pass {
    pub backend: Rc<dyn Backend>,
    pub weights: Weights,
    pub config: Config,
    /// Positions in a page of MLA's cache.
    pub page: usize,
    /// When profiling: the parts of the model, each with when it ended.
    pub laps: Option<Vec<Lap>>,
}

#[derive(Clone)]
pub struct Lap {
    pub part: &'static str,
    pub ended: Instant,
    pub traffic: Traffic,
}

/// Takes `x` through a tile to that tile's columns of `y`.
fn multiplier(backend: &dyn Backend, x: &Rows, y: &Rows) -> impl Fn(&Place, Format, Range<usize>) {
    move |tile, format, outputs| {
        let job = Job { weights: tile.offset, x_row: 0, y_row: 0, rows: x.count };
        backend.matmul(x, &tile.slab, format, &[job], &y.columns(outputs));
    }
}

impl Pass {
    pub fn vector(&self, vector: Vector) -> &Rows {
        self.weights.vector(vector)
    }

    pub fn linear(&mut self, x: &Rows, matrix: Matrix) -> Result<Rows> {
        let y = self.backend.rows(x.count, matrix.outputs);
        self.linear_into(x, matrix, &y)?;
        Ok(y)
    }

    pub fn linear_into(&mut self, x: &Rows, matrix: Matrix, y: &Rows) -> Result<()> {
        self.weights.spine.each_tile(matrix, multiplier(&*self.backend, x, y))
    }

    /// Gives the product in parts of at most so many values, each with its first row and its first output.
    pub fn linear_in_parts(
        &mut self,
        x: &Rows,
        matrix: Matrix,
        most: usize,
        mut take: impl FnMut(usize, usize, &Rows) -> Result<()>,
    ) -> Result<()> {
        let (backend, mut outcome) = (&*self.backend, Ok(()));
        self.weights.spine.each_tile(matrix, |tile, format, outputs| {
            let height = (most / outputs.len()).max(1);
            let take_part = |first: usize| {
                let x = x.rows(first..x.count.min(first + height));
                let y = backend.rows(x.count, outputs.len());
                multiplier(backend, &x, &y)(tile, format, 0..y.width);
                take(first, outputs.start, &y)
            };
            outcome = outcome.clone().and_then(|()| (0..x.count).step_by(height).try_for_each(take_part));
        })?;
        outcome
    }

    /// Out of turn, and so only if the matrix is resident.
    pub fn linear_if_resident(&self, x: &Rows, matrix: Matrix) -> Option<Rows> {
        let y = self.backend.rows(x.count, matrix.outputs);
        self.weights.spine.each_resident_tile(matrix, multiplier(&*self.backend, x, &y)).then_some(y)
    }

    /// Matrices applied one after another.
    pub fn linears(&mut self, x: &Rows, matrices: &[Matrix]) -> Result<Rows> {
        matrices.iter().try_fold(x.clone(), |x, matrix| self.linear(&x, *matrix))
    }

    pub fn norm(&self, x: &Rows, weight: Vector) -> Rows {
        self.norm_with(x, weight, self.config.rms_norm_eps)
    }

    pub fn norm_with(&self, x: &Rows, weight: Vector, epsilon: f32) -> Rows {
        let y = self.backend.rows(x.count, x.width);
        self.backend.norm(x, self.vector(weight), epsilon, &y);
        y
    }

    pub fn pairwise(&self, function: Pairwise, a: &Rows, b: &Rows) -> Rows {
        let y = self.backend.rows(a.count, a.width);
        self.backend.pairwise(function, a, b, &y);
        y
    }

    /// Marks the end of a part of the model.
    pub fn lap(&mut self, part: &'static str) -> Result<()> {
        if self.laps.is_some() {
            self.backend.finish()?;
            let lap = self.now(part);
            self.laps.get_or_insert_default().push(lap);
        }
        Ok(())
    }

    pub fn now(&self, part: &'static str) -> Lap {
        Lap { part, ended: Instant::now(), traffic: self.weights.traffic() }
    }
}
