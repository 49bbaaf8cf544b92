//! A batch takes tokens from any number of sequences through the model, a layer at a step.

use crate::backend::Tensor;
use crate::error::Result;
use crate::model::{Chunk, Network, Residuals, with_rows};
use crate::weights::{Executor, Routes};

pub struct Batch {
    pub chunks: Vec<Chunk>,
    pub residuals: Residuals,
    pub next_layer: usize,
    /// In the trace.
    pub number: u64,
}

impl Batch {
    /// Each image stands in for the embeddings from some row on.
    pub fn start(
        ex: &mut Executor,
        network: &Network,
        mut chunks: Vec<Chunk>,
        images: Vec<(usize, Tensor)>,
    ) -> Result<Self> {
        let tokens: Vec<_> = chunks.iter().flat_map(|chunk| chunk.tokens.iter().copied()).collect();
        let embedded = ex.embed(&network.embed_tokens, &tokens)?;
        for (first, image) in images {
            ex.backend.copy(&image, &embedded.rows(first..first + image.count));
        }
        for cache in chunks.iter_mut().flat_map(|chunk| chunk.snapshots.iter_mut().chain([&mut chunk.cache])) {
            cache.layers.resize_with(network.layers.len(), Default::default);
        }
        ex.end_span("embedding")?;
        Ok(Self { chunks, residuals: Residuals::new(ex, embedded), next_layer: 0, number: 0 })
    }

    /// Runs the next layer, and returns its routes if it has experts.
    pub fn step(&mut self, ex: &mut Executor, network: &Network) -> Result<Option<Routes>> {
        let outcome = network.layers[self.next_layer].forward(ex, &mut self.residuals, &mut self.chunks);
        self.next_layer += 1;
        outcome.and(Ok(ex.routes.take()))
    }

    pub fn split(&mut self, ex: &Executor, chunk: usize) -> Self {
        let (rows, _) = with_rows(&mut self.chunks).nth(chunk).expect("there is such a chunk");
        let others = (0..rows.start).chain(rows.end..self.residuals.running.count);
        let residuals = self.residuals.select(&*ex.backend, rows);
        self.residuals = self.residuals.select(&*ex.backend, others);
        Self { chunks: vec![self.chunks.remove(chunk)], residuals, ..*self }
    }

    /// After the last layer: what the head is given for so many last tokens of each chunk. `None` if there is none.
    pub fn head_input(&mut self, ex: &Executor, network: &Network, counts: &[usize]) -> Option<Tensor> {
        assert_eq!(self.next_layer, network.layers.len());
        let last = with_rows(&mut self.chunks).zip(counts).flat_map(|((rows, _), count)| rows.end - count..rows.end);
        let last: Vec<_> = last.collect();
        (!last.is_empty()).then(|| network.norm.forward(ex, &self.residuals.select(&*ex.backend, last.into_iter())))
    }
}
