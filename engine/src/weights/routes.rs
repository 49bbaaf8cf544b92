use std::ops::Range;

use crate::backend::{Backend, Pick, Tensor};
use crate::error::{Error, Result};

/// Each token's chosen experts, in rising order, and their weights. Both are flattened.
#[derive(Debug)]
pub struct Routes {
    pub ids: Vec<usize>,
    pub weights: Vec<f32>,
    pub top_k: usize,
}

/// One row for each token and chosen expert, sorted by expert, so that an expert's rows lie together.
pub struct Permutation {
    /// The rows of each expert.
    pub by_expert: Vec<Range<usize>>,
    /// Fills the permuted rows from the tokens.
    pub scatter: Vec<Pick>,
    /// Adds each token's permuted rows up again, in the order of the experts' ids.
    pub gather: Vec<Pick>,
}

impl Permutation {
    pub fn apply(&self, backend: &dyn Backend, x: &Tensor) -> Tensor {
        let permuted = backend.tensor(self.scatter.len(), x.width);
        backend.gather(x, &self.scatter, &permuted);
        permuted
    }
}

impl Routes {
    /// From what [`Backend::route`](crate::backend::Backend::route) wrote.
    pub fn parse(table: &[f32], top_k: usize, experts: usize) -> Result<Self> {
        let mut routes = Self { ids: Vec::new(), weights: Vec::new(), top_k };
        for (ids, weights) in table.chunks(2 * top_k).map(|row| row.split_at(top_k)) {
            let are_ids = ids.is_sorted_by(|a, b| a < b) && ids.iter().all(|id| (0.0..experts as f32).contains(id));
            if !are_ids || !weights.iter().all(|weight| weight.is_finite()) {
                return Err(not_finite());
            }
            routes.ids.extend(ids.iter().map(|&id| id as usize));
            routes.weights.extend(weights);
        }
        Ok(routes)
    }

    /// The experts by their weights over all the tokens, the heaviest first, each with how many tokens chose it.
    pub fn ranked(&self, experts: usize) -> Vec<(usize, usize)> {
        let mut totals = vec![(0.0, 0); experts];
        for (&id, weight) in self.ids.iter().zip(&self.weights) {
            totals[id] = (totals[id].0 + weight, totals[id].1 + 1);
        }
        let mut used: Vec<_> = totals.into_iter().enumerate().filter(|(_, (_, rows))| *rows > 0).collect();
        used.sort_by(|(_, (a, _)), (_, (b, _))| f32::total_cmp(b, a));
        used.into_iter().map(|(id, (_, rows))| (id, rows)).collect()
    }

    /// For a member that only runs experts, and so needs no weights.
    pub fn unweighted(ids: Vec<usize>, top_k: usize) -> Self {
        Self { weights: vec![0.0; ids.len()], ids, top_k }
    }

    pub fn permutation(&self, experts: usize) -> Permutation {
        let mut order: Vec<_> = (0..self.ids.len()).collect();
        order.sort_by_key(|&choice| self.ids[choice]);
        let mut gather: Vec<_> = self.weights.iter().map(|&weight| Pick { row: 0, weight }).collect();
        for (row, &choice) in order.iter().enumerate() {
            gather[choice].row = row as u32;
        }
        let first_row = |expert| order.partition_point(|&choice| self.ids[choice] < expert);
        Permutation {
            by_expert: (0..experts).map(|expert| first_row(expert)..first_row(expert + 1)).collect(),
            scatter: order.iter().map(|choice| Pick { row: (choice / self.top_k) as u32, weight: 1.0 }).collect(),
            gather,
        }
    }
}

pub fn not_finite() -> Error {
    Error::Checkpoint(
        "the model produced numbers that are not finite, so a shard is damaged; check their sha256".into(),
    )
}
