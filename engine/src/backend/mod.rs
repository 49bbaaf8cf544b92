//! The operations that the forward pass is written in, and the chips that run them.

mod attention;
mod check;
pub mod cpu;
pub mod formats;
pub mod gpu;
mod host_memory;
mod operands;
mod rows;
pub mod seeded;
#[cfg(test)]
pub mod tests;
mod trial;

use std::sync::Arc;

pub use attention::{Sight, attend};
pub use check::Shapes;
#[cfg(test)]
pub use check::check;
pub use formats::Format;
pub use host_memory::HostMemory;
pub use operands::*;
pub use rows::Rows;

use crate::error::Result;

/// Every width that a dot product runs over is a multiple of this.
pub const WIDTH_MULTIPLE: usize = 8;
pub const LARGEST_HEAD_DIM: usize = 256;
pub const WIDEST_EXPERT: usize = 8192;
pub const MOST_EXPERTS: usize = 2048;
pub const MOST_CHOSEN_EXPERTS: usize = 256;
pub const MOST_RESIDUAL_BLOCKS: usize = 127;

/// How [`Info::arithmetic`] ends when some of it is in 16 bits.
const APPROXIMATE: &str = ", approximate";

#[derive(Clone, Debug)]
pub struct Info {
    pub name: String,
    /// Back ends that say the same here give the same bits.
    pub arithmetic: String,
    /// No slab and no matrix of rows may be larger, in bytes.
    pub largest_buffer: usize,
    /// Kernels need weights to start at a multiple of this many bytes.
    pub alignment: usize,
    pub memory: Memory,
    /// How long it took to pass.
    pub self_check: std::time::Duration,
}

impl Info {
    pub fn is_approximate(&self) -> bool {
        self.arithmetic.ends_with(APPROXIMATE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The CPU's own.
    Host,
    /// A GPU that works in host memory, up to a limit if it states one.
    Unified(Option<u64>),
    /// A GPU with this much free memory of its own, and a limit on how much of the host's it can map.
    Discrete { free: u64, mappable: Option<u64> },
}

impl Memory {
    /// Where weights must be for kernels to read them.
    pub fn kernels_tier(self) -> Tier {
        if matches!(self, Self::Discrete { .. }) { Tier::Device } else { Tier::Host }
    }
}

/// Something slow that any thread can do.
pub type Errand = Box<dyn FnOnce() -> Result<()> + Send>;

/// Blocks any thread until the work recorded before it was made has finished.
pub type Fence = Option<Arc<dyn Fn() + Send + Sync>>;

/// Waits for rows to come back. Any failure of the device shows here.
pub type Pending = Box<dyn FnOnce() -> Result<Vec<f32>>>;

/// Operations take effect in the order of the calls, but may be only recorded until [`read`](Self::read).
///
/// An output never shares a buffer with an input. A row's result has the same bits whichever rows come with it.
pub trait Backend {
    fn info(&self) -> &Info;

    /// Rows with arbitrary contents.
    fn rows(&self, count: usize, width: usize) -> Rows;

    fn zeros(&self, count: usize, width: usize) -> Rows;

    fn upload(&self, values: &[f32], width: usize) -> Rows;

    /// Starts all recorded work. More can be recorded before the result is waited for.
    fn read_later(&self, rows: &Rows) -> Pending;

    fn read(&self, rows: &Rows) -> Result<Vec<f32>> {
        self.read_later(rows)()
    }

    /// Allows this many bytes of dropped rows to be kept for reuse.
    fn keep_spare(&self, _bytes: usize) {}

    fn slab(&self, bytes: usize, tier: Tier) -> Result<Slab>;

    /// Copies weights between two slabs.
    fn transfer(&self, from: &Place, to: &Place, bytes: usize);

    /// A copy of weights from the host to a discrete GPU. It takes no turn among the operations.
    fn send(&self, _from: &Place, _to: &Place, _bytes: usize) -> Errand {
        unreachable!("only a GPU has memory of its own")
    }

    /// Starts all recorded work.
    fn fence(&self) -> Fence;

    /// `y = x Wᵀ` for each job, where `W` is `[y.width, x.width]`.
    fn matmul(&self, x: &Rows, slab: &Slab, format: Format, jobs: &[Job], y: &Rows);

    fn product(&self, product: Product);

    /// `y = x / sqrt(mean(x²) + epsilon) × weight`
    fn norm(&self, x: &Rows, weight: &Rows, epsilon: f32, y: &Rows);

    fn pairwise(&self, function: Pairwise, a: &Rows, b: &Rows, y: &Rows);

    /// Each row of `y` is the weighted sum, in order, of its equal share of `picks` from `x`.
    fn gather(&self, x: &Rows, picks: &[Pick], y: &Rows);

    /// A softmax mixture of the `blocks`, side by side in each row, and `running`. Each is scored by the dot product
    /// of its normalised self with the product of `scorer`'s two rows.
    fn mix_residuals(&self, blocks: &Rows, running: &Rows, scorer: &Rows, epsilon: f32, y: &Rows);

    fn convolve(&self, convolution: Convolution);

    fn delta_rule(&self, rule: DeltaRule);

    fn softmax_page(&self, page: SoftmaxPage);

    /// Chooses the experts with the highest `σ(logit) + bias`, the lower id on a tie. The first half of a row of `y`
    /// is their ids, rising, and the second their unbiased scores, scaled to add up to `scale`.
    fn route(&self, logits: &Rows, bias: &Rows, scale: f32, y: &Rows);

    /// For benchmarks: reads weights and does nothing else.
    fn plain_read(&self, place: &Place, bytes: usize);

    /// For benchmarks: multiplies and adds in registers, and returns how many operations that was.
    fn peak(&self) -> u64;
}

impl dyn Backend + '_ {
    pub fn copy(&self, from: &Rows, to: &Rows) {
        self.pairwise(Pairwise::First, from, from, to);
    }

    /// Waits for all recorded work.
    pub fn finish(&self) -> Result<()> {
        self.read(&self.rows(1, 1)).map(drop)
    }
}
