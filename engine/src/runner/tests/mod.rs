//! What the runner's tests share.

mod bits;
mod footprints;
mod reads;
mod reference;
mod requests;

use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use moonwell_storage::{FileInfo, Folder, Source};

pub use self::reference::matches_the_reference;
use super::*;
use crate::backend::tests::gpu;
use crate::backend::{Backend, cpu};
use crate::model::Chunk;
use crate::random::noise;
use crate::support::{self, Case};
use crate::{Model, Settings};

const TINY: [&str; 3] = ["k3-tiny", "k31-tiny", "linear-tiny"];

/// A folder whose reads are logged, and can be slowed, so that they end out of order, or made to fail.
struct Meddler {
    folder: Folder,
    reads: Mutex<Vec<(String, u64, usize)>>,
    longest_delay: AtomicU64,
    /// The number of the read that fails.
    failing: AtomicU64,
    /// The file and offset at which every read fails.
    broken: Mutex<Option<(String, u64)>>,
    is_local: OnceLock<()>,
}

impl std::fmt::Display for Meddler {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.folder.fmt(f)
    }
}

impl Source for Meddler {
    fn describe(&self, file: &str) -> moonwell_storage::Result<FileInfo> {
        self.folder.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> moonwell_storage::Result<()> {
        let number = {
            let mut reads = self.reads.lock().unwrap();
            reads.push((file.into(), offset, into.len()));
            reads.len() as u64
        };
        // Whatever used this memory too early, or still uses it, meets NaNs.
        into.fill(0xff);
        std::thread::sleep(Duration::from_micros(noise(9, number) % (self.longest_delay.load(Relaxed) + 1)));
        let fails = number == self.failing.load(Relaxed) || *self.broken.lock().unwrap() == Some((file.into(), offset));
        self.folder.read_hot(if fails { "unplugged" } else { file }, offset, into)
    }

    fn is_local(&self) -> bool {
        self.is_local.get().is_some()
    }
}

fn open(folder: &Path) -> (Arc<Model>, Arc<Meddler>) {
    let (folder, reads) = (Folder::open(folder).unwrap(), Mutex::default());
    let meddler = Arc::new(Meddler {
        folder,
        reads,
        longest_delay: 0.into(),
        failing: 0.into(),
        broken: None.into(),
        is_local: OnceLock::new(),
    });
    (Arc::new(Model::open(meddler.clone()).unwrap()), meddler)
}

fn cpu(threads: usize) -> Rc<dyn Backend> {
    cpu::open(threads).unwrap().into()
}

pub fn both_back_ends() -> impl Iterator<Item = Rc<dyn Backend>> {
    [cpu(2)].into_iter().chain(gpu().map(|gpu| Rc::new(gpu) as _))
}

fn chunk(cache: KvCache, tokens: &[u32]) -> Chunk {
    Chunk::new(cache, tokens.into(), 0, &[])
}

/// Each chunk's cache, and the logits of up to so many of its last tokens.
fn complete(ex: &mut Executor, model: &Model, mut batch: Batch, most: usize) -> Result<Vec<(KvCache, Vec<f32>)>> {
    let network = &model.network;
    while batch.next_layer < network.layers.len() {
        batch.step(ex, network)?;
    }
    let counts: Vec<_> = batch.chunks.iter().map(|chunk| chunk.tokens.len().min(most)).collect();
    let x = batch.head_input(ex, network, &counts).unwrap();
    let mut outputs =
        head::run(ex, network.lm_head, &x, &vec![Wanted::Logits; x.count], 50, &|_, _, _| ())?.into_iter();
    let chunks = batch.chunks.into_iter().zip(counts).map(|(chunk, count)| {
        let logits = outputs.by_ref().take(count).flat_map(|output| match output {
            HeadOutput::Logits(logits) => logits.to_vec(),
            HeadOutput::Score(_) => unreachable!(),
        });
        (network.commit(ex, chunk, 0).0, logits.collect())
    });
    Ok(chunks.collect())
}

/// The logits of every row, from one batch.
pub fn alone(ex: &mut Executor, model: &Model, tokens: &[u32]) -> Result<Vec<u32>> {
    let batch = Batch::start(ex, &model.network, vec![chunk(KvCache::default(), tokens)], Vec::new())?;
    Ok(bits(&complete(ex, model, batch, usize::MAX)?[0].1))
}

pub fn last_logits(ex: &mut Executor, model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    let batch = Batch::start(ex, &model.network, vec![chunk(KvCache::default(), tokens)], Vec::new())?;
    Ok(complete(ex, model, batch, 1)?.remove(0).1)
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn largest_gap(ours: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(ours.len(), expected.len());
    ours.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}
