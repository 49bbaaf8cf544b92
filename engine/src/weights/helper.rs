//! The CPU beside a discrete GPU. It multiplies weights where they lie, with the same bits, whenever it would finish
//! before the link could bring them over.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Instant;

use super::budget::Help;
use super::routes::Permutation;
use super::routing::run_experts;
use crate::backend::seeded::Seeded;
use crate::backend::tiny;
use crate::backend::{Backend, Block, Format, Tensor, WeightBuffer, WeightSlice, cpu};
use crate::checkpoint::Config;
use crate::error::Result;

/// A batch of more tokens is bound by arithmetic, which the GPU does far better.
pub const MOST_HELPED_TOKENS: usize = 24;
/// The seconds that it takes to fetch a job's input from the GPU, and to return its output.
pub const ROUND_TRIP: f64 = 1e-4;
/// What is left of the earlier timings after each new one.
const MEMORY: f64 = 0.9;
/// Each job that the CPU does not get makes it seem a little quicker, so that one stall does not rule it out for good.
const DOUBT: f64 = 0.998;

#[derive(Clone, Copy)]
pub enum Work {
    Spine,
    Experts,
}

pub struct Helper {
    cpu: Box<dyn Backend>,
    /// The seconds and the bytes of the latest jobs, for each kind of work and number of rows.
    timings: RefCell<[[[f64; 2]; MOST_HELPED_TOKENS]; 2]>,
    dice: Option<RefCell<Seeded>>,
    /// Of all the weights that it has multiplied.
    pub bytes: Cell<u64>,
}

/// Whether a matrix that lies in host memory may have weights that are too small for the CPU to be given it.
pub fn may_be_tiny(matrix: &WeightSlice, format: Format, weights: usize) -> bool {
    let memory = matrix.buffer.host.as_ref().expect("it is host memory");
    memory.read(&[matrix.range(format.bytes(weights))], |bytes| tiny::may_be_in(format, bytes[0], weights))
}

impl Helper {
    pub fn new(arithmetic: &str, threads: usize, help: Help) -> Result<Self> {
        let cpu = cpu::open_with(arithmetic, threads)?;
        let dice = if let Help::AtRandom(seed) = help { Some(Seeded::new(seed).into()) } else { None };
        Ok(Self { cpu, timings: RefCell::default(), dice, bytes: 0.into() })
    }

    /// None, for work that it has not tried yet.
    pub fn seconds(&self, work: Work, bytes: usize, rows: usize) -> f64 {
        let [seconds, timed] = self.timings.borrow()[work as usize][rows - 1];
        bytes as f64 * seconds / timed.max(1.0)
    }

    /// Whether it takes a job, given when each way would finish it.
    pub fn takes(&self, work: Work, rows: usize, [own, by_link]: [f64; 2]) -> bool {
        if let Some(dice) = &self.dice {
            return dice.borrow_mut().below(2) == 0;
        } else if own >= by_link {
            self.timings.borrow_mut()[work as usize][rows - 1][0] *= DOUBT;
        }
        own < by_link
    }

    /// A copy of some of the GPU's rows. `None` if they must stay there.
    pub fn fetch(&self, gpu: &dyn Backend, x: &Tensor) -> Result<Option<Tensor>> {
        let values = gpu.read_any(x)?;
        Ok((!tiny::is_among(&values)).then(|| self.cpu.upload(&values, x.width)))
    }

    pub fn permute(&self, x: &Tensor, permutation: &Permutation) -> Tensor {
        permutation.apply(&*self.cpu, x)
    }

    pub fn linear(&self, x: &Tensor, block: &Block) -> Result<Vec<f32>> {
        let began = Instant::now();
        let y = block.product(&*self.cpu, x);
        self.note(Work::Spine, block.format.bytes(y.width * x.width), x.count, began);
        self.cpu.read(&y)
    }

    /// The outputs of each expert, for its rows of `x`. `None` if a tiny number came up on the way.
    pub fn experts(
        &self,
        config: &Config,
        buffer: &WeightBuffer,
        experts: &[(usize, Range<usize>)],
        x: &Tensor,
        tokens: usize,
    ) -> Result<Option<Vec<Vec<f32>>>> {
        let began = Instant::now();
        let y = self.cpu.tensor(x.count, x.width);
        let inner = run_experts(&*self.cpu, config, buffer, experts, x, &y);
        let bytes = 3 * config.expert_format().bytes(inner.width * x.width);
        self.note(Work::Experts, experts.len() * bytes, tokens, began);
        if tiny::is_among(&self.cpu.read(&inner)?) {
            return Ok(None);
        }
        experts.iter().map(|(_, rows)| self.cpu.read(&y.rows(rows.clone())).map(Some)).collect()
    }

    fn note(&self, work: Work, bytes: usize, rows: usize, began: Instant) {
        let [seconds, timed] = &mut self.timings.borrow_mut()[work as usize][rows - 1];
        *seconds = MEMORY * *seconds + began.elapsed().as_secs_f64();
        *timed = MEMORY * *timed + bytes as f64;
        self.bytes.set(self.bytes.get() + bytes as u64);
    }
}
