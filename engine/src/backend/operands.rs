//! What the operations of a [`Backend`](super::Backend) are given.

use std::any::Any;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::{Backend, Format, HostMemory, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Memory that reads can land in. Kernels use it in place unless the device has memory of its own.
    Host,
    /// A discrete GPU's memory.
    Device,
}

/// A large block of memory for weights.
pub struct WeightBuffer {
    /// Present in [`Tier::Host`], and page-aligned.
    pub host: Option<Arc<HostMemory>>,
    pub(super) handle: Box<dyn Any>,
}

#[derive(Clone)]
pub struct WeightSlice {
    pub buffer: Rc<WeightBuffer>,
    pub offset: usize,
}

impl WeightSlice {
    pub fn tier(&self) -> Tier {
        if self.buffer.host.is_some() { Tier::Host } else { Tier::Device }
    }

    pub fn after(&self, bytes: usize) -> Self {
        Self { buffer: self.buffer.clone(), offset: self.offset + bytes }
    }

    pub fn range(&self, bytes: usize) -> Range<usize> {
        self.offset..self.offset + bytes
    }
}

/// Some rows of a matrix product, against the matrix at byte `weights` of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub weights: usize,
    pub x_row: usize,
    pub y_row: usize,
    pub rows: usize,
}

/// Whole rows of a matrix, and the columns of a product that they give.
#[derive(Clone)]
pub struct Block {
    pub weights: WeightSlice,
    pub format: Format,
    pub outputs: Range<usize>,
}

impl Block {
    pub fn job(&self, rows: usize) -> Job {
        Job { weights: self.weights.offset, x_row: 0, y_row: 0, rows }
    }

    /// Those columns alone.
    pub fn product(&self, backend: &dyn Backend, x: &Tensor) -> Tensor {
        let y = backend.tensor(x.count, self.outputs.len());
        backend.linear(x, &[Self { outputs: 0..y.width, ..self.clone() }], &y);
        y
    }
}

/// Matrices that are named by ids which the host need not have seen.
#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    /// One row.
    pub ids: &'a Tensor,
    /// A column for each id, of what [`place`](Self::place) gives.
    pub places: &'a Tensor,
    pub buffer: &'a WeightBuffer,
    pub format: Format,
}

impl Chosen<'_> {
    /// For the matrix at this byte of the buffer. Only its bits are used, and no GPU's buffer has more than 32 of those.
    pub fn place(offset: usize) -> f32 {
        f32::from_bits(offset as u32)
    }

    pub fn offset(place: f32) -> usize {
        place.to_bits() as usize
    }
}

pub enum Factor<'a> {
    Bf16 { slice: &'a WeightSlice, width: usize },
    F32(&'a Tensor),
}

/// `y = x Wᵀ`, or `x W` when transposed. `x` and `y` give the shape.
pub struct BatchedGemm<'a> {
    pub x: &'a Tensor,
    pub w: Factor<'a>,
    pub y: &'a Tensor,
    pub transposed: bool,
    /// Adds to `y` instead of replacing it.
    pub accumulate: bool,
    /// If this gives attention's scores or its sum of values, and may be approximate: for how many tokens. Else 0.
    pub attending: usize,
    pub groups: Groups,
}

/// Repeats a [`BatchedGemm`], moving each operand on by so many elements.
#[derive(Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pub x_step: usize,
    pub w_step: usize,
    pub y_step: usize,
}

impl Groups {
    pub const ONE: Self = Self { count: 1, x_step: 0, w_step: 0, y_step: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Elementwise {
    /// `a`
    First,
    /// `a + b`
    Add,
    /// `a σ(b)`
    Gate,
    /// `a σ(a) b`
    Silu,
    /// `a σ(a) b`, with the bare `a` and `b` each saturated by tanh at its limit.
    Situ { gate_limit: f32, up_limit: f32 },
    /// `a Φ(a)`, by the usual approximation with tanh.
    GeluTanh,
    /// `a Φ(a)`
    Gelu,
    /// Each pair of columns of `a`, turned by the angle whose cosine and sine are in those of `b`.
    Rotate,
}

/// One term of a weighted sum of rows.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Pick {
    pub row: u32,
    pub weight: f32,
}

impl Pick {
    /// For a copy of some rows.
    pub fn all(rows: impl Iterator<Item = usize>) -> Vec<Self> {
        rows.map(|row| Self { row: row as u32, weight: 1.0 }).collect()
    }
}

/// The norm of a softmax mixture of the `blocks`, side by side in each row, and `running`. Each is scored by the dot
/// product of its normalised self with the product of `scorer`'s two rows.
pub struct Mixture<'a> {
    pub blocks: &'a Tensor,
    pub running: &'a Tensor,
    pub scorer: &'a Tensor,
    /// The last norm's.
    pub weight: &'a Tensor,
    pub epsilon: f32,
}

/// A causal convolution of each column, then SiLU.
pub struct Convolution<'a> {
    pub x: &'a Tensor,
    /// The rows before `x`: one fewer than there are taps.
    pub history: &'a Tensor,
    /// `[columns, taps]`. The last tap meets the current row.
    pub taps: &'a Tensor,
    pub y: &'a Tensor,
    pub next_history: &'a Tensor,
}

/// KDA's recurrence over consecutive rows of one sequence.
#[derive(Clone, Copy)]
pub struct DeltaRule<'a> {
    /// `[rows, 3 × heads × dim]`
    pub qkv: &'a Tensor,
    /// `[rows, heads × dim]`: with `bias`, `log_rate` and `lower_bound`, it gives each key dimension's decay.
    pub forget: &'a Tensor,
    /// `[rows, heads]`, before the sigmoid.
    pub beta: &'a Tensor,
    pub bias: &'a Tensor,
    pub log_rate: &'a Tensor,
    pub lower_bound: Option<f32>,
    /// For scaling q and k to unit length.
    pub epsilon: f32,
    /// `[heads × dim (key), dim (value)]`
    pub state: &'a Tensor,
    pub y: &'a Tensor,
    pub next_state: &'a Tensor,
}

/// Merges one page of positions into a running softmax. All three operands have a row for each query and head.
pub struct SoftmaxPage<'a> {
    /// Become this page's share of all the attention so far.
    pub scores: &'a Tensor,
    /// The highest score and the sum of weights so far.
    pub running: &'a Tensor,
    /// Shrinks to the share that the earlier pages keep.
    pub context: &'a Tensor,
    pub heads: usize,
    /// How many positions the first query sees: at least one. Each next query sees one more.
    pub visible: usize,
    /// `running` and `context` hold nothing yet.
    pub is_first: bool,
    pub scale: f32,
}
