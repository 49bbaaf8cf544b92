//! The GPU back end: each operation records a WGSL kernel.

#[cfg(not(target_vendor = "apple"))]
mod copy_queue;
mod device;
mod matmul;
mod native;
mod pipelines;
mod pool;
mod read_back;
mod recorder;
mod start;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::sync::Arc;

use moonwell_shaders as shaders;

use self::device::Device;
use self::matmul::TILE;
use self::pipelines::Kernel;
use self::pool::{Pool, Pooled};
use self::recorder::Recorder;
use super::*;

/// The threads of a workgroup in the kernels that are not matrix products.
const THREADS: usize = 256;
/// On one axis of a dispatch.
const MOST_GROUPS: usize = 65_535;

pub struct Gpu {
    device: Device,
    info: Info,
    paths: Paths,
    /// Uses both axes even for a short list of workgroups, so that the self-check covers what long ones need.
    always_folds: bool,
    pool: Pool,
    recorder: RefCell<Recorder>,
}

/// The fast paths that the self-check can turn off.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Paths {
    /// Multiplies many rows in 16 bits.
    matrix_units: bool,
    f16_subnormals: bool,
    many_rows: bool,
    copy_queue: bool,
}

/// A field of a kernel's `Params`.
trait Parameter {
    fn append_to(self, words: &mut Vec<u32>);
}

impl Parameter for usize {
    fn append_to(self, words: &mut Vec<u32>) {
        words.push(self as u32);
    }
}

impl Parameter for f32 {
    fn append_to(self, words: &mut Vec<u32>) {
        words.push(self.to_bits());
    }
}

impl Parameter for &Tensor {
    fn append_to(self, words: &mut Vec<u32>) {
        words.extend([self.offset as u32, self.stride as u32]);
    }
}

macro_rules! parameters {
    ($($field:expr),*) => {{
        let mut words = Vec::with_capacity(32);
        $($crate::backend::gpu::Parameter::append_to($field, &mut words);)*
        words
    }};
}
use parameters;

fn buffer(rows: &Tensor) -> &wgpu::Buffer {
    &rows.buffer::<Pooled>().buffer
}

/// The device's buffer, and where in it the weights start.
fn weights(buffer: &WeightBuffer) -> (&wgpu::Buffer, usize) {
    let (buffer, origin) = buffer.handle.downcast_ref().expect("weights stay on the back end that made them");
    (buffer, *origin)
}

fn address(slice: &WeightSlice) -> (wgpu::Buffer, u64) {
    let (buffer, origin) = weights(&slice.buffer);
    (buffer.clone(), (origin + slice.offset) as u64)
}

impl Gpu {
    /// Two axes of a dispatch that together hold at least this many workgroups.
    fn fold(&self, groups: usize) -> [usize; 2] {
        let across = groups.div_ceil(MOST_GROUPS).max(1 + usize::from(self.always_folds && groups > 2));
        [groups.div_ceil(across), across]
    }

    /// Runs a kernel whose workgroups form one list.
    fn run(&self, kernel: Kernel, inputs: &[&wgpu::Buffer], outputs: &[&Tensor], parameters: &[u32], groups: usize) {
        let [along, across] = self.fold(groups);
        let outputs: Vec<_> = outputs.iter().copied().map(buffer).collect();
        self.recorder.borrow_mut().dispatch(kernel, inputs, &outputs, parameters, [along, across, 1]);
    }
}

impl Backend for Gpu {
    fn info(&self) -> &Info {
        &self.info
    }

    fn tensor(&self, count: usize, width: usize) -> Tensor {
        if self.pool.has_dropped() {
            self.recorder.borrow_mut().pipelines.forget_buffers();
        }
        Tensor::new(self.pool.take(&self.device, 4 * count * width, self.info.largest_buffer), count, width)
    }

    fn zeros(&self, count: usize, width: usize) -> Tensor {
        let rows = self.tensor(count, width);
        self.recorder.borrow_mut().encoder().clear_buffer(buffer(&rows), 0, None);
        rows
    }

    fn upload(&self, values: &[f32], width: usize) -> Tensor {
        let rows = self.tensor(values.len() / width, width);
        self.recorder.borrow_mut().write(buffer(&rows), bytemuck::cast_slice(values));
        rows
    }

    fn read_later(&self, rows: &Tensor) -> Pending {
        assert!(rows.is_dense());
        self.recorder.borrow_mut().read(buffer(rows), rows.offset, rows.count * rows.width)
    }

    fn keep_spare(&self, bytes: usize) {
        self.pool.set_limit(bytes);
    }

    fn weight_buffer(&self, bytes: usize, tier: Tier) -> Result<WeightBuffer> {
        // This one may be replacing others.
        self.recorder.borrow_mut().pipelines.forget_buffers();
        let (buffer, mapping) = self.device.weight_buffer(bytes, tier)?;
        self.recorder.borrow_mut().encoder().clear_buffer(&buffer, 0, None);
        (self as &dyn Backend).finish()?;
        if tier == Tier::Device {
            return Ok(WeightBuffer { host: None, handle: Box::new((buffer, 0usize)) });
        }
        let (host, origin) = native::map(&self.device.raw, &buffer, mapping).ok_or_else(|| {
            crate::error::Error::Device(
                "the GPU cannot share memory with the host; --device cpu runs without it".into(),
            )
        })?;
        Ok(WeightBuffer { host: Some(Arc::new(host)), handle: Box::new((buffer, origin)) })
    }

    fn transfer(&self, from: &WeightSlice, to: &WeightSlice, bytes: usize) {
        let [(source, from), (target, to)] = [from, to].map(address);
        self.recorder.borrow_mut().encoder().copy_buffer_to_buffer(&source, from, &target, to, bytes as u64);
    }

    fn send(&self, from: &WeightSlice, to: &WeightSlice, bytes: usize) -> Task {
        let device = self.device.clone();
        let [from, to] = [from, to].map(address);
        Box::new(move || device.upload((&from.0, from.1), (&to.0, to.1), bytes as u64))
    }

    fn fence(&self) -> Fence {
        self.recorder.borrow_mut().fence()
    }

    fn matmul(&self, x: &Tensor, buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor) {
        self.multiply(x, buffer, format, jobs, y);
    }

    fn batched_gemm(&self, BatchedGemm { x, w, y, transposed, accumulate, groups }: BatchedGemm) {
        let is_bf16 = matches!(w, Factor::Bf16 { .. });
        let (w, offset, stride) = match w {
            Factor::F32(rows) => (buffer(rows), rows.offset, rows.stride),
            Factor::Bf16 { slice, width } => {
                let (buffer, origin) = weights(&slice.buffer);
                (buffer, (origin + slice.offset) / 2, width)
            }
        };
        let tall = self.paths.many_rows && x.count > TILE;
        let overrides = [("BF16", is_bf16.into()), ("TRANSPOSED", transposed.into()), ("TALL", tall.into())];
        let Groups { count, x_step, w_step, y_step } = groups;
        let accumulate = usize::from(accumulate);
        let parameters =
            parameters![x, offset, stride, y, x_step, w_step, y_step, x.count, y.width, x.width, accumulate];
        let groups = [x.count.div_ceil(if tall { TILE } else { TILE / 2 }), y.width.div_ceil(TILE), count];
        let mut recorder = self.recorder.borrow_mut();
        recorder.dispatch((&shaders::PRODUCT, &overrides), &[buffer(x), w], &[buffer(y)], &parameters, groups);
        recorder.count_work(count * groups[0] * y.width * x.width);
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f32, y: &Tensor) {
        let parameters = parameters![x, weight, y, y.count, epsilon];
        self.run((&shaders::NORM, &[("WIDTH", y.width)]), &[x, weight].map(buffer), &[y], &parameters, y.count);
    }

    fn layer_norm(&self, x: &Tensor, affine: &Tensor, epsilon: f32, y: &Tensor) {
        let parameters = parameters![x, affine, y, y.count, y.width, epsilon];
        self.run((&shaders::LAYER_NORM, &[]), &[x, affine].map(buffer), &[y], &parameters, y.count);
    }

    fn elementwise(&self, function: Elementwise, a: &Tensor, b: &Tensor, y: &Tensor) {
        let (case, gate_limit, up_limit) = match function {
            Elementwise::First => (0, 1.0, 1.0),
            Elementwise::Add => (1, 1.0, 1.0),
            Elementwise::Gate => (2, 1.0, 1.0),
            Elementwise::Silu => (3, 1.0, 1.0),
            Elementwise::Situ { gate_limit, up_limit } => (4, gate_limit, up_limit),
            Elementwise::GeluTanh => (5, 1.0, 1.0),
            Elementwise::Gelu => (6, 1.0, 1.0),
            Elementwise::Rotate => (7, 1.0, 1.0),
        };
        let parameters = parameters![a, b, y, y.count, y.width, case, gate_limit, up_limit];
        self.run(
            (&shaders::ELEMENTWISE, &[]),
            &[a, b].map(buffer),
            &[y],
            &parameters,
            (y.count * y.width).div_ceil(THREADS),
        );
    }

    fn gather(&self, x: &Tensor, picks: &[Pick], y: &Tensor) {
        let first = self.recorder.borrow_mut().table(picks);
        let parameters = parameters![x, y, y.count, y.width, picks.len() / y.count, first];
        let table = self.recorder.borrow().table_buffer.clone();
        self.run(
            (&shaders::GATHER, &[]),
            &[buffer(x), &table],
            &[y],
            &parameters,
            (y.count * y.width).div_ceil(THREADS),
        );
    }

    fn mix_residuals(&self, blocks: &Tensor, running: &Tensor, scorer: &Tensor, epsilon: f32, y: &Tensor) {
        let parameters = parameters![blocks, running, scorer, y, y.count, blocks.width / y.width, epsilon];
        self.run(
            (&shaders::MIX_RESIDUALS, &[("WIDTH", y.width)]),
            &[blocks, running, scorer].map(buffer),
            &[y],
            &parameters,
            y.count,
        );
    }

    fn convolve(&self, Convolution { x, history, taps, y, next_history }: Convolution) {
        let parameters = parameters![x, history, taps, y, next_history, y.count, y.width, history.count];
        let groups = ((y.count + history.count) * y.width).div_ceil(THREADS);
        self.run((&shaders::CONVOLVE, &[]), &[x, history, taps].map(buffer), &[y, next_history], &parameters, groups);
    }

    fn delta_rule(&self, rule: DeltaRule) {
        let count = rule.y.count;
        let dim = rule.state.width;
        let heads = rule.beta.width;
        // Software Vulkan silently ends a thread's loops after 65,535 rounds in all.
        let most_rows = 24_000 / dim;
        let mut state = rule.state.clone();
        for first in (0..count).step_by(most_rows) {
            let end = count.min(first + most_rows);
            let next = if end == count { rule.next_state.clone() } else { self.tensor(state.count, dim) };
            let [qkv, forget, beta, y] = [rule.qkv, rule.forget, rule.beta, rule.y].map(|rows| rows.rows(first..end));
            let mut parameters = parameters![&qkv, &forget, &beta, &y, rule.bias.offset, rule.log_rate.offset];
            let lower_bound = rule.lower_bound.unwrap_or(0.0);
            parameters.extend(parameters![state.offset, next.offset, y.count, heads, lower_bound, rule.epsilon]);
            let inputs = [&qkv, &forget, &beta, rule.bias, rule.log_rate, &state];
            self.run((&shaders::DELTA_RULE, &[("DIM", dim)]), &inputs.map(buffer), &[&y, &next], &parameters, heads);
            state = next;
        }
    }

    fn softmax_page(&self, SoftmaxPage { scores, running, context, heads, visible, is_first, scale }: SoftmaxPage) {
        let mut parameters = parameters![scores, running, context, scores.count, scores.width, context.width];
        parameters.extend(parameters![heads, visible, usize::from(is_first), scale]);
        self.run((&shaders::SOFTMAX_PAGE, &[]), &[], &[scores, running, context], &parameters, scores.count);
    }

    fn route(&self, logits: &Tensor, bias: &Tensor, scale: f32, y: &Tensor) {
        let parameters = parameters![logits, bias, y, y.count, y.width / 2, scale];
        self.run(
            (&shaders::ROUTE, &[("EXPERTS", logits.width)]),
            &[logits, bias].map(buffer),
            &[y],
            &parameters,
            y.count,
        );
    }

    fn index_scores(&self, queries: &Tensor, weights: &Tensor, keys: &Tensor, y: &Tensor) {
        let parameters = parameters![queries, weights, keys, y, y.count, y.width, weights.width, keys.width];
        let groups = y.count * y.width.div_ceil(32);
        self.run((&shaders::INDEX_SCORES, &[]), &[queries, weights, keys].map(buffer), &[y], &parameters, groups);
        self.recorder.borrow_mut().count_work(y.width * queries.width);
    }

    fn top_k(&self, scores: &Tensor, y: &Tensor) {
        let parameters = parameters![scores, y, y.count, scores.width + 1 - y.count, y.width];
        self.run((&shaders::TOP_K, &[]), &[buffer(scores)], &[y], &parameters, y.count);
    }

    fn take_rows(&self, page: &Tensor, first: usize, positions: &Tensor, y: &Tensor) {
        let parameters = parameters![page, y, positions.offset, y.count, y.width, first, page.count];
        self.run((&shaders::TAKE_ROWS, &[]), &[page, positions].map(buffer), &[y], &parameters, y.count.div_ceil(8));
    }

    fn plain_read(&self, slice: &WeightSlice, bytes: usize) {
        let (buffer, origin) = weights(&slice.buffer);
        let first = (origin + slice.offset) / 16;
        let sink = self.tensor(1, 1);
        self.run(
            (&shaders::PLAIN_READ, &[]),
            &[buffer],
            &[&sink],
            &parameters![first, first + bytes / 16],
            bytes.div_ceil(16 << 10),
        );
        self.recorder.borrow_mut().count_work(bytes / 2);
    }

    fn peak(&self) -> u64 {
        let groups = 8192;
        let rounds = 256;
        self.run((&shaders::PEAK, &[]), &[], &[&self.tensor(1, 1)], &parameters![rounds], groups);
        2 * 256 * (groups * THREADS * rounds) as u64
    }
}
