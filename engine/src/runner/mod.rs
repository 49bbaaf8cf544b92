//! Runs batches through the model, and owns their tensors and files. Only ids and plain data cross into it.

mod batch;
mod drafting;
mod footprint;
mod head;
mod ids;
mod logprobs;
mod saved;
mod shapes;
mod snapshot;
mod stage;
mod stages;
mod states;
#[cfg(test)]
pub mod tests;

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use drafting::TrainedDrafter;
#[cfg(test)]
pub use drafting::tests::with_drafter;
pub use footprint::footprint;
pub use head::{HeadOutput, Wanted};
pub use logprobs::{Logits, Score, ScoreBits, first_highest, from_bits, to_bits};
pub use saved::{ARITHMETIC, LEAST_SAVED, Saved};
pub use shapes::shapes;
pub use snapshot::{CacheId, Lookup, Snapshot};
pub use stage::Stage;
pub use states::States;

pub use crate::model::Draft;

use self::batch::Batch;
use self::ids::{Id, Table};
use crate::backend::Tensor;
use crate::checkpoint::Config;
use crate::cluster::{ChunkOutline, Message};
use crate::error::{Error, Result};
use crate::image::Image;
use crate::model::{self, KvCache, Network, Tower};
use crate::weights::{Executor, Partition, Plan, Routes, SpanEnd, Workspace};

pub struct BatchId(Id);

#[derive(Clone)]
pub struct ImageId(Id);

/// The next tokens of a sequence.
pub struct Chunk {
    /// Its number, for the trace.
    pub request: u64,
    pub cache: CacheId,
    pub tokens: Vec<u32>,
    /// How many of the last tokens may yet be rejected.
    pub drafts: usize,
    /// The lengths at which to take snapshots: inside the tokens that are certain, and rising.
    pub snapshots: Vec<usize>,
    pub images: Vec<ImagePart>,
}

/// Some of an image's tokens, which stand in for a chunk's from `first` on.
pub struct ImagePart {
    pub image: ImageId,
    pub tokens: Range<usize>,
    pub first: usize,
}

/// Of one layer: each token's experts, and those that are now cached.
pub struct ExpertUse {
    /// How many layers before it have experts.
    pub set: usize,
    pub used: Vec<usize>,
    pub cached: Vec<usize>,
}

pub struct ModelRunner {
    ex: Executor,
    network: Arc<Network>,
    tower: Result<Arc<Tower>>,
    workspace: Workspace,
    image_token_bytes: usize,
    caches: Table<KvCache>,
    batches: Table<Batch>,
    images: Table<Tensor>,
    started: u64,
    /// If there are other members.
    pub partition: Option<Arc<Partition>>,
    pub drafter: Option<TrainedDrafter>,
    /// The prefix cache's disk tier.
    pub saved: Option<Saved>,
    /// Receives each layer's routes.
    pub trace: Option<Arc<File>>,
}

impl ModelRunner {
    pub fn new(ex: Executor, plan: &Plan, network: Arc<Network>, tower: Result<Arc<Tower>>) -> Self {
        Self {
            ex,
            network,
            tower,
            workspace: plan.workspace.clone(),
            image_token_bytes: plan.footprint.image_token,
            caches: Table::new(),
            batches: Table::new(),
            images: Table::new(),
            started: 0,
            partition: None,
            drafter: None,
            saved: None,
            trace: None,
        }
    }

    /// Takes an image through the vision tower, in the memory that a batch would have. `None` if it was cancelled.
    pub fn encode(&mut self, image: &Image, is_cancelled: &AtomicBool) -> Result<Option<ImageId>> {
        self.free_unused();
        let tower = self.tower.clone()?;
        let pixels = image.pixels(tower.config.patch_size)?;
        let Workspace { image_bytes, spare_bytes, .. } = self.workspace;
        let left_over = image_bytes.saturating_sub(image.tokens(tower.config.patch_size) * self.image_token_bytes);
        self.ex.backend.keep_spare(spare_bytes.min(left_over));
        let tokens = tower.encode(&mut self.ex, &pixels, || !is_cancelled.load(Relaxed));
        self.ex.backend.keep_spare(spare_bytes);
        Ok(tokens?.map(|tokens| ImageId(self.images.insert(tokens))))
    }

    /// There must be a chunk, and each must have a certain token, and none outside the vocabulary.
    pub fn start(&mut self, chunks: Vec<Chunk>) -> Result<BatchId> {
        let requests = chunks.iter().map(|chunk| chunk.request).collect();
        let mut images = Vec::new();
        let mut first_row = 0;
        let mut outlines = Vec::new();
        let own = chunks.iter().map(|Chunk { cache, tokens, drafts, snapshots, images: parts, .. }| {
            for ImagePart { image, tokens, first } in parts {
                images.push((first_row + first, self.images.get(&image.0).rows(tokens.clone())));
            }
            first_row += tokens.len();
            let key = cache.id.as_ref().map(Id::key);
            outlines.push(ChunkOutline {
                cache: key,
                tokens: tokens.len(),
                drafts: *drafts,
                snapshots: snapshots.clone(),
            });
            model::Chunk::new(self.cache(cache), tokens.clone(), *drafts, snapshots)
        });
        let own = own.collect();
        self.free_unused();
        let mut batch =
            Batch { number: self.started, requests, ..Batch::start(&mut self.ex, &self.network, own, images)? };
        let taps = self.drafter.as_ref().map_or(Vec::new(), |drafter| drafter.network.config.target_layer_ids.clone());
        batch.tap(&self.ex, &taps);
        if self.trace.is_none() {
            batch.unread_routes = self.ex.room_for_routes(batch.residuals.running.count);
        }
        self.started += 1;
        let id = self.batches.insert(batch);
        self.tell_the_others(|| Message::Start { batch: id.key(), chunks: outlines, taps });
        // A cache that nobody else has can now be added to in place.
        drop(chunks);
        self.free_unused();
        Ok(BatchId(id))
    }

    /// Runs a batch's next layer. A batch that has failed must be dropped.
    pub fn step(&mut self, id: &BatchId) -> Result<Option<ExpertUse>> {
        self.free_unused();
        let Some(Routes { ids, weights, .. }) = self.step_in_its_stage(id)? else { return Ok(None) };
        let batch = self.batches.get(&id.0);
        let (number, layer) = (batch.number, batch.next_layer - 1);
        if let Some(mut file) = self.trace.as_deref() {
            // Rust prints lists of finite numbers as JSON has them, and each f32 in its shortest form.
            let routes = format!(r#""step": {number}, "layer": {layer}, "ids": {ids:?}, "w": {weights:?}"#);
            let [request, position, token] = batch.rows();
            let line =
                format!(r#"{{{routes}, "request": {request:?}, "position": {position:?}, "token": {token:?}}}"#) + "\n";
            file.write_all(line.as_bytes())
                .map_err(|cause| Error::Device(format!("cannot write the trace: {cause}")))?;
        }
        let set = layer - self.ex.config.first_k_dense_replace;
        Ok(Some(ExpertUse { set, used: ids, cached: self.ex.cached_experts(set) }))
    }

    /// After a batch's last layer: a function that waits for the uses that its steps have not returned.
    pub fn late_experts(&mut self, id: &BatchId) -> impl FnOnce() -> Result<Vec<ExpertUse>> + use<> {
        let pending = self.batches.get(&id.0).unread_routes.as_ref().map(|routes| self.ex.backend.read_later(routes));
        let Config { num_experts_per_token: top_k, num_experts: count, .. } = self.ex.config;
        move || {
            let routes = Routes::parse(&pending.map_or(Ok(Vec::new()), |wait| wait())?, top_k, count)?;
            let each =
                |(set, ids): (usize, &[usize])| ExpertUse { set, used: ids.into(), cached: (0..count).collect() };
            Ok(routes.ids.chunks(top_k).enumerate().map(each).collect())
        }
    }

    /// Takes a chunk out, as a batch of its own. Another must be left.
    pub fn split(&mut self, batch: &BatchId, chunk: usize) -> BatchId {
        let alone = self.batches.get(&batch.0).split(&self.ex, chunk);
        let alone = self.batches.insert(alone);
        self.tell_the_others(|| Message::Split { batch: batch.0.key(), chunk, alone: alone.key() });
        BatchId(alone)
    }

    /// Ends a batch after its last layer. Gives each chunk's cache with so many of its drafts, and its snapshots.
    pub fn commit(&mut self, batch: BatchId, accepted: &[usize]) -> Vec<(CacheId, Vec<CacheId>)> {
        let key = batch.0.key();
        let chunks = self.batches.remove(batch.0).chunks.into_iter().zip(accepted).map(|(chunk, &accepted)| {
            let (cache, snapshots) = self.network.commit(&self.ex, chunk, accepted);
            (self.keep(cache), snapshots.into_iter().map(|snapshot| self.keep(snapshot)).collect::<Vec<_>>())
        });
        let chunks: Vec<_> = chunks.collect();
        self.tell_the_others(|| {
            let ends = chunks.iter().zip(accepted);
            let ends = ends
                .map(|((cache, others), &accepted)| (accepted, cache.key(), others.iter().map(CacheId::key).collect()));
            Message::Commit { batch: key, chunks: ends.collect() }
        });
        chunks
    }

    /// Frees what no id names any more.
    pub fn free_unused(&mut self) {
        let keys = [self.caches.free_unused(), self.batches.free_unused()].concat();
        if !keys.is_empty() {
            self.tell_the_others(|| Message::Free(keys));
        }
        self.images.free_unused();
    }

    /// Fails if the device has, or another member.
    pub fn check_device(&self) -> Result<()> {
        self.check_members().and_then(|()| self.ex.backend.finish())
    }

    pub fn check_members(&self) -> Result<()> {
        self.ex.peers.as_ref().map_or(Ok(()), |peers| peers.check())
    }

    pub fn now(&self) -> SpanEnd {
        self.ex.now()
    }

    /// When profiling: the parts of the model that have ended since the last call.
    pub fn take_spans(&mut self) -> Vec<SpanEnd> {
        self.ex.spans.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
