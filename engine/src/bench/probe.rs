//! Timing a back end with nothing else going on.

use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::backend::seeded::{Seeded, slice};
use crate::backend::{Backend, Format, Tier, WeightSlice};
use crate::error::Result;

/// Weights are used in rotation over this many bytes, so that no cache holds them.
const ROTATION: usize = 1 << 30;
/// A GPU needs this long to reach its full speed, and its read-back is small beside this.
const WARM_UP: Duration = Duration::from_millis(400);
const SAMPLE: Duration = Duration::from_millis(60);

/// Bytes a second, and operations a second.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Bandwidths {
    pub storage: f64,
    /// From the host to a discrete GPU.
    pub upload: Option<f64>,
    /// The CPU's reading of the host's memory, if it works beside that GPU.
    pub cpu: Option<f64>,
    pub memory: f64,
    pub peak: f64,
}

pub struct Probe {
    pub backend: Rc<dyn Backend>,
    /// Seeded weights, which are also what the plain read reads.
    pub pool: WeightSlice,
    pub pool_bytes: usize,
    is_warm: std::cell::Cell<bool>,
    /// For the CPU, if it works beside this back end.
    pub helper: Option<Box<Probe>>,
    pub link_rate: Option<u64>,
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
        let probe = Self { backend, pool, pool_bytes, is_warm: false.into(), helper: None, link_rate: None };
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
        let memory = self.plain_read()?;
        let upload = self.upload()?.map(|rate| self.link_rate.map_or(rate, |cap| rate.min(cap as f64)));
        let cpu = self.helper.as_ref().map(|helper| helper.plain_read()).transpose()?;
        Ok(Bandwidths { storage, upload, cpu, memory, peak: self.peak()? })
    }

    pub fn without_helper(self) -> Self {
        Self { helper: None, ..self }
    }

    fn plain_read(&self) -> Result<f64> {
        Ok(self.pool_bytes as f64 / self.time(|_| self.backend.plain_read(&self.pool, self.pool_bytes))?)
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
