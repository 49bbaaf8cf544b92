//! What the forward pass runs on. It hides where weights lie, and that they come in tiles.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use moonwell_storage::{Source, lock, parallel};

use super::experts::Experts;
use super::resident::Resident;
use super::spine::Spine;
use super::streamer::Streamer;
use super::{Catalog, IoCounters, Matrix, Partition, Plan, Routes, Vector};
use crate::backend::{Backend, Elementwise, Tensor, WeightSlice};
use crate::checkpoint::{Config, Dtype, Span};
use crate::cluster::Peers;
use crate::error::Result;

/// Starting one takes as long as reading so many rows of a local embedding, which the system has usually cached.
const ROWS_FOR_A_THREAD: usize = 8;

pub struct Executor {
    pub backend: Rc<dyn Backend>,
    pub config: Config,
    /// Positions in a page of MLA's cache.
    pub page: usize,
    /// The most for arithmetic on the CPU.
    pub threads: usize,
    /// When profiling: the parts of the model that have ended.
    pub spans: Option<Vec<SpanEnd>>,
    /// Of the last layer with experts.
    pub routes: Option<Routes>,
    /// Lent by a batch that has [room for its routes](Self::room_for_routes), which then go there instead.
    pub unread_routes: Option<Tensor>,
    /// If there are other members.
    pub peers: Option<Rc<Peers>>,
    /// The member that has each expert, if so.
    pub(super) owners: Vec<usize>,
    pub(super) spine: Spine,
    pub(super) experts: Experts,
    pub(super) resident: Vec<Resident>,
    pub(super) catalog: Arc<Catalog>,
    /// But for other members'.
    vectors: Vec<Option<Tensor>>,
    pub(super) streamer: Rc<Streamer>,
    /// The last input that the CPU was given, and its copy there.
    fetched: Option<(Tensor, Option<Tensor>)>,
}

#[derive(Clone)]
pub struct SpanEnd {
    pub part: &'static str,
    pub ended: Instant,
    pub counters: IoCounters,
}

impl Executor {
    /// Allocates all that the plan has for weights, and reads only the vectors.
    pub fn new(
        backend: Rc<dyn Backend>,
        source: Arc<dyn Source>,
        catalog: Arc<Catalog>,
        config: Config,
        plan: &Plan,
    ) -> Result<Self> {
        backend.keep_spare(plan.workspace.spare_bytes);
        let streamer = Rc::new(Streamer::new(backend.clone(), source.clone(), plan)?);
        let mut vectors = vec![None; catalog.vectors.len()];
        let held = catalog.vectors.iter().enumerate().filter(|(_, entry)| catalog.holds(entry.owner, entry.layer));
        for entries in held.collect::<Vec<_>>().chunks(256) {
            let values = parallel::map(source.parallelism(), entries, |(_, entry)| {
                let parts = entry.parts.iter().map(|(span, dtype)| floats(span, *dtype, &*source));
                parts.collect::<Result<Vec<_>>>().map(|parts| parts.concat())
            })?;
            for ((index, entry), values) in entries.iter().zip(values) {
                vectors[*index] = Some(backend.upload(&values, entry.width));
                streamer.io.count(entry.parts.iter().map(|(span, _)| span.len).sum());
            }
        }
        let spine = Spine::new(streamer.clone(), plan)?;
        let experts = Experts::new(streamer.clone(), catalog.clone(), plan)?;
        let page = plan.footprint.page;
        let (spans, routes, unread_routes, peers, owners, resident, fetched) = Default::default();
        Ok(Self {
            backend,
            config,
            page,
            threads: plan.threads,
            spans,
            routes,
            unread_routes,
            peers,
            owners,
            spine,
            experts,
            resident,
            catalog,
            vectors,
            streamer,
            fetched,
        })
    }

    pub fn join(&mut self, peers: Peers, partition: &Partition) {
        self.peers = Some(peers.into());
        self.owners = partition.owners();
    }

    /// This member's.
    pub fn layers(&self) -> Range<usize> {
        self.catalog.layers()
    }

    pub fn vector(&self, vector: Vector) -> &Tensor {
        self.vectors[vector.0].as_ref().expect("a member runs only its own layers")
    }

    /// Some tokens' rows of an embedding, which stays in storage.
    pub fn embed(&self, table: &Span, tokens: &[u32]) -> Result<Tensor> {
        let source = &*self.streamer.source;
        let row_bytes = table.len / self.config.vocab_size;
        let mut bytes = vec![0; tokens.len() * row_bytes];
        let rows: Vec<_> = tokens.iter().zip(bytes.chunks_mut(row_bytes).map(Mutex::new)).collect();
        let threads = if source.is_local() { tokens.len().div_ceil(ROWS_FOR_A_THREAD).isqrt() } else { tokens.len() };
        parallel::map(source.parallelism().min(threads), &rows, |&(&token, ref row)| {
            source.read_hot(&table.file, table.offset + (token as usize * row_bytes) as u64, &mut lock(row))
        })?;
        self.streamer.io.count(bytes.len());
        let embedded = self.backend.tensor(tokens.len(), row_bytes / 2);
        self.backend.write_bf16(&bytes, &embedded);
        Ok(embedded)
    }

    /// All of a BF16 tensor that stays in storage.
    pub fn load(&self, tensor: &Span, width: usize) -> Result<Tensor> {
        self.streamer.io.count(tensor.len);
        Ok(self.backend.upload(&floats(tensor, Dtype::BF16, &*self.streamer.source)?, width))
    }

    pub fn linear(&mut self, x: &Tensor, matrix: Matrix) -> Result<Tensor> {
        let y = self.backend.tensor(x.count, matrix.outputs);
        let Self { backend, streamer, fetched, .. } = self;
        self.spine.each_tile(matrix, x.count, |blocks| {
            if streamer.is_usable(&blocks[0].weights) {
                backend.linear(x, blocks, &y);
                return Ok(true);
            }
            let Some(helper) = streamer.helper_for(x.count) else { return Ok(false) };
            if fetched.as_ref().is_none_or(|(known, _)| !known.is_same_view(x)) {
                *fetched = Some((x.clone(), helper.fetch(&**backend, x)?));
            }
            let Some((_, Some(x))) = fetched else { return Ok(false) };
            backend.write(&helper.linear(x, &blocks[0])?, &y.columns(blocks[0].outputs.clone()));
            Ok(true)
        })?;
        Ok(y)
    }

    /// Matrices applied one after another.
    pub fn linears(&mut self, x: &Tensor, matrices: &[Matrix]) -> Result<Tensor> {
        matrices.iter().try_fold(x.clone(), |x, matrix| self.linear(&x, *matrix))
    }

    /// Gives the product in parts of at most so many values, each with its first row and its first output.
    pub fn linear_in_parts(
        &mut self,
        x: &Tensor,
        matrix: Matrix,
        most: usize,
        mut take: impl FnMut(usize, usize, &Tensor) -> Result<()>,
    ) -> Result<()> {
        self.spine.each_tile(matrix, x.count, |blocks| {
            let is_usable = self.streamer.is_usable(&blocks[0].weights);
            for block in blocks.iter().filter(|_| is_usable) {
                let height = (most / block.outputs.len()).max(1);
                for first in (0..x.count).step_by(height) {
                    let x = x.rows(first..x.count.min(first + height));
                    take(first, block.outputs.start, &block.product(&*self.backend, &x))?;
                }
            }
            Ok(is_usable)
        })
    }

    /// Out of turn, and so only if the matrix is resident.
    pub(super) fn linear_if_resident(&self, x: &Tensor, matrix: Matrix) -> Option<Tensor> {
        let blocks = self.spine.resident_tiles(matrix)?;
        let y = self.backend.tensor(x.count, matrix.outputs);
        self.backend.linear(x, &blocks, &y);
        Some(y)
    }

    /// Lends the BF16 weights of a matrix that was loaded as [whole](super::Role::Whole).
    pub fn with_whole(&mut self, matrix: Matrix, mut f: impl FnMut(&dyn Backend, &WeightSlice)) -> Result<()> {
        self.spine.each_tile(matrix, self.spine.tokens, |blocks| {
            f(&*self.backend, &blocks[0].weights);
            Ok(true)
        })
    }

    pub fn norm(&self, x: &Tensor, weight: Vector) -> Tensor {
        self.norm_with(x, weight, self.config.rms_norm_eps)
    }

    pub fn norm_with(&self, x: &Tensor, weight: Vector, epsilon: f32) -> Tensor {
        let y = self.backend.tensor(x.count, x.width);
        self.backend.norm(x, self.vector(weight), epsilon, &y);
        y
    }

    pub fn elementwise(&self, function: Elementwise, a: &Tensor, b: &Tensor) -> Tensor {
        let y = self.backend.tensor(a.count, a.width);
        self.backend.elementwise(function, a, b, &y);
        y
    }

    /// Marks the end of a part of the model, for the profile.
    pub fn end_span(&mut self, part: &'static str) -> Result<()> {
        if self.spans.is_some() {
            self.backend.finish()?;
            let end = SpanEnd { part, ..self.now() };
            self.spans.iter_mut().for_each(|spans| spans.push(end.clone()));
        }
        Ok(())
    }

    pub fn now(&self) -> SpanEnd {
        let helped = self.streamer.helper.as_ref().map_or(0, |helper| helper.bytes.get());
        let own = self.streamer.io.counters();
        let bytes = own.bytes + self.peers.as_ref().map_or(0, |peers| peers.read_by_others());
        SpanEnd { part: "", ended: Instant::now(), counters: IoCounters { bytes, helped, ..own } }
    }

    /// From storage, by this member alone.
    pub fn bytes_read(&self) -> u64 {
        self.streamer.io.counters().bytes
    }

    /// The experts that are cached for the layer with so many sets of experts before it.
    pub fn cached_experts(&self, set: usize) -> Vec<usize> {
        self.experts.in_memory(set)
    }
}

fn floats(span: &Span, dtype: Dtype, source: &dyn Source) -> Result<Vec<f32>> {
    let mut bytes = vec![0; span.len];
    source.read(&span.file, span.offset, &mut bytes)?;
    Ok(match dtype {
        Dtype::F32 => bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
        _ => bytes.as_chunks().0.iter().map(|bytes| half::bf16::from_le_bytes(*bytes).to_f32()).collect(),
    })
}
