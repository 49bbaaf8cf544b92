//! Timing a back end and a source with nothing else going on.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use moonwell_storage::{BLOCK, Source, parallel};

use crate::backend::seeded::{Seeded, slice};
use crate::backend::{Backend, Format, HostMemory, Tier, WeightSlice};
use crate::checkpoint::Span;
use crate::error::Result;
use crate::random::noise;

/// Weights are used in rotation over this many bytes, so that no cache holds them.
const ROTATION: usize = 1 << 30;
/// A GPU needs this long to reach its full speed, and its read-back is small beside this.
const WARM_UP: Duration = Duration::from_millis(400);
const SAMPLE: Duration = Duration::from_millis(60);
const STORAGE_SAMPLE: Range<Duration> = Duration::from_millis(1500)..Duration::from_secs(15);

/// Bytes a second, and operations a second.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Bandwidths {
    pub storage: f64,
    /// From the host to a discrete GPU.
    pub upload: Option<f64>,
    pub memory: f64,
    pub peak: f64,
}

pub struct Probe {
    pub backend: Rc<dyn Backend>,
    /// Seeded weights, which are also what the plain read reads.
    pub pool: WeightSlice,
    pub pool_bytes: usize,
    is_warm: std::cell::Cell<bool>,
}

impl Probe {
    /// `memory` is a ceiling that it stays well under.
    pub fn new(backend: Rc<dyn Backend>, memory: Option<u64>) -> Result<Self> {
        let most = memory.map_or(ROTATION, |memory| (memory as usize / 2).clamp(ROTATION / 8, ROTATION));
        let pool_bytes = most.min(backend.info().largest_buffer);
        let pool = WeightSlice {
            buffer: Rc::new(backend.weight_buffer(pool_bytes, backend.info().memory.kernels_tier())?),
            offset: 0,
        };
        backend.keep_spare(pool_bytes);
        let probe = Self { backend, pool, pool_bytes, is_warm: false.into() };
        probe.fill(&Seeded::new(1).matrix(Format::Bf16, 1024, 4096))?;
        Ok(probe)
    }

    /// Fills the pool with copies of some weights, and returns how many fit.
    pub fn fill(&self, bytes: &[u8]) -> Result<usize> {
        let source = slice(&*self.backend, bytes)?;
        let copies = self.pool_bytes / bytes.len();
        (0..copies).for_each(|copy| self.backend.transfer(&source, &self.pool.after(copy * bytes.len()), bytes.len()));
        self.backend.finish().map(|()| copies)
    }

    pub fn bandwidths(&self, storage: f64) -> Result<Bandwidths> {
        // The GPU may have idled since it was last timed.
        self.is_warm.set(false);
        let memory = self.pool_bytes as f64 / self.time(|_| self.backend.plain_read(&self.pool, self.pool_bytes))?;
        Ok(Bandwidths { storage, upload: self.upload()?, memory, peak: self.peak()? })
    }

    fn upload(&self) -> Result<Option<f64>> {
        if self.pool.buffer.host.is_some() {
            return Ok(None);
        }
        let bytes = self.pool_bytes / 64 * 16;
        let source = WeightSlice { buffer: Rc::new(self.backend.weight_buffer(bytes, Tier::Host)?), offset: 0 };
        // To the pool's end, so that most of it stays seeded. A failure shows at the next wait.
        let target = self.pool.after(3 * bytes);
        Ok(Some(bytes as f64 / self.time(|_| _ = self.backend.send(&source, &target, bytes)())?))
    }

    pub fn peak(&self) -> Result<f64> {
        let mut operations = 0;
        let seconds = self.time(|_| operations = self.backend.peak())?;
        Ok(operations as f64 / seconds)
    }

    /// Seconds for one call, by the wall clock over many, so that the cost of launching them counts.
    pub fn time(&self, mut work: impl FnMut(usize)) -> Result<f64> {
        // The first call may compile a kernel.
        work(0);
        self.backend.finish()?;
        let begun = Instant::now();
        let mut calls = 1;
        let mut turns = 1..;
        loop {
            let started = Instant::now();
            turns.by_ref().take(calls).for_each(&mut work);
            self.backend.finish()?;
            if started.elapsed() < SAMPLE {
                calls *= 2;
            } else if self.is_warm.get() || begun.elapsed() >= WARM_UP {
                self.is_warm.set(true);
                return Ok(started.elapsed().as_secs_f64() / calls as f64);
            }
        }
    }
}

/// Bytes a second, reading spans of one size in a random order, as many at once as the source likes. It goes on until it
/// has read `wanted` bytes, within bounds of time, since a drive may burst at a rate that it cannot keep up.
pub fn storage_rate(source: &dyn Source, spans: &[&Span], wanted: usize) -> Result<f64> {
    let len = spans[0].len;
    let reads = AtomicUsize::new(0);
    let read = |memory: &HostMemory| {
        let span = spans[noise(5, reads.fetch_add(1, Relaxed) as u64) as usize % spans.len()];
        let at = span.offset as usize % BLOCK;
        Ok::<_, crate::error::Error>(memory.write(at..at + len, |bytes| source.read(&span.file, span.offset, bytes))?)
    };
    let readers = source.parallelism().min(32);
    let memories = (0..readers).map(|_| HostMemory::allocate(len + BLOCK)).collect::<Result<Vec<_>>>()?;
    parallel::map(readers, &memories, read)?;
    let started = Instant::now();
    let sample = || if reads.load(Relaxed) * len < wanted { STORAGE_SAMPLE.end } else { STORAGE_SAMPLE.start };
    parallel::map(readers, &memories, |memory| {
        std::iter::repeat(memory).take_while(|_| started.elapsed() < sample()).try_for_each(read)
    })?;
    Ok(((reads.into_inner() - readers) * len) as f64 / started.elapsed().as_secs_f64())
}
