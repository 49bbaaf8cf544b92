//! The operations that the forward pass is written in, and the chips that run them.

mod attention;
mod check;
pub mod cpu;
pub mod gpu;
mod host_memory;
mod operands;
pub mod seeded;
mod tensor;
#[cfg(test)]
pub mod tests;
pub mod tiny;
mod trial;

use std::ops::Deref;
use std::sync::Arc;

pub use attention::{Mask, attend, attend_to_chosen};
#[cfg(test)]
pub use check::check;
pub use check::{IndexerShape, Shapes};
pub use host_memory::HostMemory;
pub use moonwell_matmul::formats::{self, Format};
pub use operands::*;
use serde::{Deserialize, Serialize};
pub use tensor::Tensor;

use crate::error::Result;

/// Every width that a dot product runs over is a multiple of this.
pub const WIDTH_MULTIPLE: usize = 8;
pub const LARGEST_HEAD_DIM: usize = 256;
pub const WIDEST_EXPERT: usize = 8192;
pub const MOST_EXPERTS: usize = 2048;
pub const MOST_CHOSEN_EXPERTS: usize = 256;
pub const WIDEST_RESIDUAL: usize = 16_384;

/// How [`Info::arithmetic`] ends when some of it is in 16 bits.
const APPROXIMATE: &str = ", approximate";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Info {
    pub name: String,
    /// Back ends that say the same here give the same bits.
    pub arithmetic: String,
    /// No weight buffer and no tensor may be larger, in bytes.
    pub largest_buffer: usize,
    /// Kernels need weights to start at a multiple of this many bytes.
    pub alignment: usize,
    pub memory: Memory,
    /// Whether a GPU's buffers on the host are ordinary memory, and not its driver's.
    pub imports: bool,
    /// A GPU's operations a second, by a short timing at its start.
    pub peak: Option<f64>,
    /// For a discrete GPU: the [`arithmetic`](Self::arithmetic) of the CPU's kernels that give its products the same bits.
    pub matching_cpu: Option<String>,
    /// How long it took to pass.
    pub self_check: std::time::Duration,
}

impl Info {
    pub fn is_approximate(&self) -> bool {
        self.arithmetic.ends_with(APPROXIMATE)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// The CPU's own.
    #[default]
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
pub type Task = Box<dyn FnOnce() -> Result<()> + Send>;

/// Blocks any thread until the work recorded before it was made has finished.
pub type Fence = Option<Arc<dyn Fn() + Send + Sync>>;

/// Waits for rows to come back. Any failure of the device shows here.
pub type Pending = Box<dyn FnOnce() -> Result<Vec<f32>>>;

/// Rows that have come back, wherever they lie.
pub type Values = Box<dyn Deref<Target = [f32]>>;

/// Operations take effect in the order of the calls, but may be only recorded until [`read`](Self::read).
///
/// An output never shares a buffer with an input. A row's result has the same bits whichever rows come with it.
pub trait Backend {
    fn info(&self) -> &Info;

    /// Rows with arbitrary contents.
    fn tensor(&self, count: usize, width: usize) -> Tensor;

    fn zeros(&self, count: usize, width: usize) -> Tensor;

    fn upload(&self, values: &[f32], width: usize) -> Tensor;

    fn write(&self, values: &[f32], rows: &Tensor);

    /// The same from BF16, into rows of an even width.
    fn write_bf16(&self, bytes: &[u8], rows: &Tensor) {
        self.write(&Vec::from_iter((0..bytes.len() / 2).map(|index| formats::bf16_at(bytes, index))), rows);
    }

    /// Starts all recorded work. More can be recorded before the result is waited for.
    fn read_later(&self, rows: &Tensor) -> Pending;

    fn read(&self, rows: &Tensor) -> Result<Vec<f32>> {
        self.read_later(rows)()
    }

    /// The same with no further copy, for rows that are too long for one to be cheap.
    fn view(&self, rows: &Tensor) -> Result<Values> {
        Ok(Box::new(self.read(rows)?))
    }

    /// Allows this many bytes of dropped rows to be kept for reuse.
    fn keep_spare(&self, _bytes: usize) {}

    fn weight_buffer(&self, bytes: usize, tier: Tier) -> Result<WeightBuffer>;

    /// Copies weights between two buffers.
    fn transfer(&self, from: &WeightSlice, to: &WeightSlice, bytes: usize);

    /// A copy of weights from the host to a discrete GPU. It takes no turn among the operations.
    fn send(&self, _from: &WeightSlice, _to: &WeightSlice, _bytes: usize) -> Task {
        unreachable!("only a GPU has memory of its own")
    }

    /// Starts all recorded work.
    fn fence(&self) -> Fence;

    /// `y = x Wᵀ` for each job, where `W` is `[y.width, x.width]`.
    fn matmul(&self, x: &Tensor, buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor);

    /// `y = x Wᵀ`, for some blocks of `W`.
    fn linear(&self, x: &Tensor, blocks: &[Block], y: &Tensor) {
        for block @ Block { weights, format, outputs } in blocks {
            self.matmul(x, &weights.buffer, *format, &[block.job(x.count)], &y.columns(outputs.clone()));
        }
    }

    /// `y = x Wᵀ` for each chosen `W`: a row for each id, for each row of places. `x` is one row, or one for each id.
    fn matmul_chosen(&self, x: &Tensor, chosen: Chosen, y: &Tensor);

    fn batched_gemm(&self, product: BatchedGemm);

    /// `y = x / sqrt(mean(x²) + epsilon) × weight`
    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f32, y: &Tensor);

    /// The norm of `x` less its mean, plus a bias. `affine` is the weight's row and the bias's.
    fn layer_norm(&self, x: &Tensor, affine: &Tensor, epsilon: f32, y: &Tensor);

    fn elementwise(&self, function: Elementwise, a: &Tensor, b: &Tensor, y: &Tensor);

    /// Each row of `y` is the weighted sum, in order, of its equal share of `picks` from `x`.
    fn gather(&self, x: &Tensor, picks: &[Pick], y: &Tensor);

    fn mix_residuals(&self, mixture: Mixture, y: &Tensor);

    fn convolve(&self, convolution: Convolution);

    fn delta_rule(&self, rule: DeltaRule);

    fn softmax_page(&self, page: SoftmaxPage);

    /// Chooses the experts with the highest `σ(logit) + bias`, the lower id on a tie. The first half of a row of `y`
    /// is their ids, rising, and the second their unbiased scores, scaled to add up to `scale`.
    fn route(&self, logits: &Tensor, bias: &Tensor, scale: f32, y: &Tensor);

    /// `y[t, s] = Σ weights[t, h] max(0, queries[t, h] · keys[s])`, over the heads `h`.
    fn index_scores(&self, queries: &Tensor, weights: &Tensor, keys: &Tensor, y: &Tensor);

    /// Each row of `y` becomes the columns of its highest scores, rising. The earlier wins a tie. The last row has all
    /// the columns to choose from, and each row before it one fewer.
    fn top_k(&self, scores: &Tensor, y: &Tensor);

    /// `y` has a row for each of the `positions`. Those that `page` holds, from `first` on, are copied there.
    fn take_rows(&self, page: &Tensor, first: usize, positions: &Tensor, y: &Tensor);

    /// For benchmarks: reads weights and does nothing else.
    fn plain_read(&self, slice: &WeightSlice, bytes: usize);

    /// For benchmarks: multiplies and adds in registers, and returns how many operations that was.
    fn peak(&self) -> u64;
}

impl dyn Backend + '_ {
    pub fn copy(&self, from: &Tensor, to: &Tensor) {
        self.elementwise(Elementwise::First, from, from, to);
    }

    /// As [`read`](Backend::read), for rows that need not lie together.
    pub fn read_any(&self, rows: &Tensor) -> Result<Vec<f32>> {
        if rows.is_dense() {
            return self.read(rows);
        }
        let dense = self.tensor(rows.count, rows.width);
        self.copy(rows, &dense);
        self.read(&dense)
    }

    /// Waits for all recorded work.
    pub fn finish(&self) -> Result<()> {
        self.read(&self.tensor(1, 1)).map(drop)
    }
}
