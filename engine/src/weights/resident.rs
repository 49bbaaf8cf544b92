//! One token's experts, where a GPU has them all. It goes on by its own routes, and the host reads those afterwards.

use std::rc::Rc;

use super::{Executor, ExpertSet};
use crate::backend::{BatchedGemm, Chosen, Elementwise, Factor, Groups, Tensor, WeightBuffer};

/// All of a layer's experts.
pub struct Resident {
    buffer: Rc<WeightBuffer>,
    /// Rows for `w1`, `w3` and `w2`, with a column for each expert.
    places: Tensor,
}

impl Executor {
    /// If a batch of so many tokens need not wait for its routes: rows for them, one for each layer with experts. Until
    /// then, each that could be such a batch loads the rest of one layer's.
    pub fn room_for_routes(&mut self, tokens: usize) -> Option<Tensor> {
        if tokens > 1 || self.peers.is_some() || !self.experts.all_fit {
            return None;
        }
        if self.resident.len() < self.catalog.experts.len() {
            // An expert that cannot be read fails only the tokens that want it.
            let slices = self.experts.load_all(ExpertSet(self.resident.len()));
            let slices = slices.inspect_err(|_| self.experts.all_fit = false).ok()?;
            let matrix_bytes = self.catalog.expert_bytes / 3;
            let places = [0, 2, 1].map(|matrix| slices.iter().map(move |slice| slice.offset + matrix * matrix_bytes));
            let places: Vec<_> = places.into_iter().flatten().map(Chosen::place).collect();
            let places = self.backend.upload(&places, slices.len());
            self.resident.push(Resident { buffer: slices[0].buffer.clone(), places });
        }
        let sets = self.catalog.experts.len();
        (self.resident.len() == sets).then(|| self.backend.tensor(sets, 2 * self.catalog.top_k))
    }

    /// `route` is the token's row from [`Backend::route`](crate::backend::Backend::route).
    pub(super) fn run_resident(&self, x: &Tensor, set: ExpertSet, route: &Tensor) -> Tensor {
        let Resident { buffer, places } = &self.resident[set.0];
        let top_k = self.catalog.top_k;
        let multiply = |x: &Tensor, places: &Tensor, outputs| {
            let y = self.backend.tensor(places.count * top_k, outputs);
            let chosen = Chosen { ids: &route.columns(0..top_k), places, buffer, format: self.catalog.expert_format };
            self.backend.matmul_chosen(x, chosen, &y);
            y
        };
        let gate_and_up = multiply(x, &places.rows(0..2), self.config.moe_intermediate_size);
        let [gate, up] = &[0..top_k, top_k..2 * top_k].map(|rows| gate_and_up.rows(rows));
        let outputs = multiply(&self.elementwise(self.config.activation(), gate, up), &places.rows(2..3), x.width);

        // A product's rows must start at a multiple of four.
        let weights = route.columns(top_k..2 * top_k);
        let y = self.backend.tensor(1, x.width);
        self.backend.batched_gemm(BatchedGemm {
            x: &if top_k.is_multiple_of(4) {
                weights
            } else {
                self.elementwise(Elementwise::First, &weights, &weights)
            },
            w: Factor::F32(&outputs),
            y: &y,
            transposed: true,
            accumulate: false,
            attending: 0,
            groups: Groups::ONE,
        });
        y
    }
}
