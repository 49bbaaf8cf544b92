//! A batch takes tokens from any number of sequences through the model, a layer at a step.

use crate::backend::{Pick, Tensor};
use crate::cluster::Peers;
use crate::error::Result;
use crate::model::{Chunk, Network, Residuals, with_rows};
use crate::weights::{Executor, Routes};

pub struct Batch {
    pub chunks: Vec<Chunk>,
    pub residuals: Residuals,
    /// The layers after which a drafter reads the running sums, and those sums side by side.
    pub taps: Option<(Vec<usize>, Tensor)>,
    pub next_layer: usize,
    /// If it has [room for them](Executor::room_for_routes), its steps return no routes.
    pub unread_routes: Option<Tensor>,
    /// In the trace: its own number, and that of each chunk's request.
    pub number: u64,
    pub requests: Vec<u64>,
}

impl Batch {
    /// Each image stands in for the embeddings from some row on.
    pub fn start(
        ex: &mut Executor,
        network: &Network,
        chunks: Vec<Chunk>,
        images: Vec<(usize, Tensor)>,
    ) -> Result<Self> {
        let tokens: Vec<_> = chunks.iter().flat_map(|chunk| chunk.tokens.iter().copied()).collect();
        let embedded = ex.embed(&network.embed_tokens, &tokens)?;
        for (first, image) in images {
            ex.backend.copy(&image, &embedded.rows(first..first + image.count));
        }
        ex.end_span("embedding").map(|()| Self::new(ex, chunks, embedded))
    }

    pub fn new(ex: &Executor, mut chunks: Vec<Chunk>, running: Tensor) -> Self {
        for cache in chunks.iter_mut().flat_map(|chunk| chunk.snapshots.iter_mut().chain([&mut chunk.cache])) {
            cache.layers.resize_with(ex.config.num_hidden_layers, Default::default);
        }
        let requests = vec![0; chunks.len()];
        let residuals = Residuals::new(ex, running);
        Self { chunks, residuals, taps: None, next_layer: 0, unread_routes: None, number: 0, requests }
    }

    /// Takes its part in handing the residuals before a layer from one stage to another.
    pub fn pass(&mut self, ex: &Executor, peers: &Peers, layer: usize, [from, to]: [usize; 2]) -> Result<()> {
        self.next_layer = layer;
        let width = self.residuals.running.width;
        let taps = self.taps.iter().flat_map(|(layers, taps)| {
            let filled = (0..layers.len()).filter(move |&tap| layers[tap] < layer);
            filled.map(move |tap| taps.columns(tap * width..(tap + 1) * width))
        });
        self.residuals.before(layer, &ex.config).chain(taps).try_for_each(|rows| match peers.me == from {
            true => peers.send_rows(&*ex.backend, &[to], &rows),
            false => peers.receive_rows(&*ex.backend, from, &rows),
        })
    }

    pub fn tap(&mut self, ex: &Executor, layers: &[usize]) {
        let Tensor { count, width, .. } = self.residuals.running;
        self.taps = (!layers.is_empty()).then(|| (layers.into(), ex.backend.tensor(count, layers.len() * width)));
    }

    /// Each row's request, position and token.
    pub fn rows(&self) -> [Vec<u64>; 3] {
        let rows = self.chunks.iter().zip(&self.requests).flat_map(|(chunk, &request)| {
            chunk
                .tokens
                .iter()
                .zip(chunk.cache.len as u64..)
                .map(move |(&token, position)| [request, position, token.into()])
        });
        [0, 1, 2].map(|column| rows.clone().map(|row| row[column]).collect())
    }

    /// Runs the next layer, and returns its routes if it has experts.
    pub fn step(&mut self, ex: &mut Executor, network: &Network) -> Result<Option<Routes>> {
        ex.unread_routes = self.unread_routes.clone();
        let outcome = network.layers[self.next_layer].forward(ex, &mut self.residuals, &mut self.chunks);
        if let Some((layers, taps)) = &self.taps {
            let running = &self.residuals.running;
            for (_, first) in
                layers.iter().zip((0..).step_by(running.width)).filter(|(layer, _)| **layer == self.next_layer)
            {
                ex.backend.copy(running, &taps.columns(first..first + running.width));
            }
        }
        self.next_layer += 1;
        outcome.and(Ok(ex.routes.take()))
    }

    pub fn split(&mut self, ex: &Executor, chunk: usize) -> Self {
        let (rows, _) = with_rows(&mut self.chunks).nth(chunk).expect("there is such a chunk");
        let others = (0..rows.start).chain(rows.end..self.residuals.running.count);
        let [(residuals, taps), rest] = [Pick::all(rows), Pick::all(others)].map(|picks| {
            let taps = self.taps.as_ref().map(|(layers, taps)| {
                let selected = ex.backend.tensor(picks.len(), taps.width);
                ex.backend.gather(taps, &picks, &selected);
                (layers.clone(), selected)
            });
            (self.residuals.select(&*ex.backend, &picks), taps)
        });
        (self.residuals, self.taps) = rest;
        Self {
            chunks: vec![self.chunks.remove(chunk)],
            requests: vec![self.requests.remove(chunk)],
            residuals,
            taps,
            unread_routes: None,
            ..*self
        }
    }

    /// After the last layer: what the head is given for so many last tokens of each chunk. `None` if there is none.
    pub fn head_input(&mut self, ex: &Executor, network: &Network, counts: &[usize]) -> Option<Tensor> {
        assert_eq!(self.next_layer, network.layers.len());
        let last = with_rows(&mut self.chunks).zip(counts).flat_map(|((rows, _), count)| rows.end - count..rows.end);
        let last = Pick::all(last);
        (!last.is_empty()).then(|| network.norm.forward(ex, &self.residuals.select(&*ex.backend, &last)))
    }
}
