//! The GPU back end: each operation records a WGSL kernel.

#[cfg(not(target_vendor = "apple"))]
mod copy_queue;
mod device;
#[cfg(test)]
pub mod dry;
mod mapping;
mod matmul;
#[cfg(target_vendor = "apple")]
mod metal;
mod native;
mod pace;
mod pipelines;
mod pool;
mod read_back;
mod recorder;
#[cfg(any(target_vendor = "apple", test))]
mod residency;
mod start;
#[cfg(test)]
mod tests;
mod tiles;
mod tuning;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use moonwell_shaders as shaders;

use self::device::Device;
pub use self::device::adapters;
use self::mapping::SharedBuffer;
use self::pace::{arithmetic, traffic};
use self::pipelines::Kernel;
use self::pool::{Pool, Pooled};
use self::read_back::ReadBack;
use self::recorder::Recorder;
pub use self::start::Wanted;
use self::tiles::Sizes;
use super::*;

/// The threads of a workgroup in the kernels that are not matrix products.
const THREADS: usize = 256;
/// On one axis of a dispatch.
const MOST_GROUPS: usize = 65_535;

pub struct Gpu {
    device: Device,
    info: Info,
    paths: Paths,
    sizes: Sizes,
    /// Treats small work as it would large, with both axes, several dispatches and every kernel, so that the self-check
    /// covers what a model needs.
    is_checking: bool,
    pool: Pool,
    recorder: RefCell<Recorder>,
}

/// The fast paths that the self-check can turn off.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Paths {
    /// Multiplies many rows in 16 bits.
    matrix_units: bool,
    f16_subnormals: bool,
    /// Takes the quickest size of each tile, and not the smallest.
    tuned: bool,
    many_rows: bool,
    /// Imports host memory, and copies on a queue of its own.
    native_memory: bool,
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
    let (shared, origin) = handle(buffer);
    (&shared.buffer, *origin)
}

/// The weights start at `origin`.
fn weights_in(shared: SharedBuffer, origin: usize, host: Option<HostMemory>) -> WeightBuffer {
    WeightBuffer { host: host.map(Arc::new), handle: Box::new((shared, origin)) }
}

fn handle(buffer: &WeightBuffer) -> &(SharedBuffer, usize) {
    buffer.handle.downcast_ref().expect("weights stay on the back end that made them")
}

fn address(slice: &WeightSlice) -> (SharedBuffer, u64) {
    let (shared, origin) = handle(&slice.buffer);
    (shared.clone(), (origin + slice.offset) as u64)
}

impl Gpu {
    /// Two axes of a dispatch that together hold at least this many workgroups.
    fn fold(&self, groups: usize) -> [usize; 2] {
        let across = groups.div_ceil(MOST_GROUPS).max(1 + usize::from(self.is_checking && groups > 2));
        [groups.div_ceil(across), across]
    }

    /// Cuts a list of things, each of which is so much work, into dispatches.
    fn cut(&self, count: usize, each: usize) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        // Parts of one would leave a dispatch's later workgroups unchecked.
        let pace = self.device.pace;
        if self.is_checking && count > 2 { pace.within(count * each / 4 * 3) } else { pace }.parts(count, each)
    }

    /// Cuts rows, each of which moves so many f32, into dispatches.
    fn parts(&self, count: usize, floats: usize) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        self.cut(count, traffic(4 * floats.max(THREADS)))
    }

    /// Runs a kernel whose workgroups form one list, and do so much work.
    fn run(
        &self,
        kernel: Kernel,
        inputs: &[&wgpu::Buffer],
        outputs: &[&Tensor],
        parameters: &[u32],
        (groups, work): (usize, usize),
    ) {
        let [along, across] = self.fold(groups);
        let outputs: Vec<_> = outputs.iter().copied().map(buffer).collect();
        self.recorder.borrow_mut().dispatch(kernel, inputs, &outputs, parameters, ([along, across, 1], work));
    }

    fn read_back(&self, rows: &Tensor) -> Result<ReadBack> {
        assert!(rows.is_dense());
        self.recorder.borrow_mut().read(buffer(rows), rows.offset, rows.count * rows.width)
    }

    /// Multiplies and adds in registers, and returns how many operations that was.
    fn spin(&self, groups: usize) -> usize {
        let rounds = 256;
        let operations = 2 * 256 * groups * THREADS * rounds;
        self.run((&shaders::PEAK, &[]), &[], &[&self.tensor(1, 1)], &parameters![rounds], (groups, operations));
        operations
    }
}

impl Backend for Gpu {
    fn info(&self) -> &Info {
        &self.info
    }

    fn tensor(&self, count: usize, width: usize) -> Tensor {
        self.pool.note_pass(self.recorder.borrow().passes);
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
        self.write(values, &rows);
        rows
    }

    fn write(&self, values: &[f32], rows: &Tensor) {
        let run = if rows.is_dense() { values.len().max(1) } else { rows.width };
        for (row, values) in values.chunks(run).enumerate() {
            self.recorder.borrow_mut().write(buffer(rows), 4 * rows.span(row).start, bytemuck::cast_slice(values));
        }
    }

    /// They are widened on the device, as the queue's writes take only about 3 GB/s.
    fn write_bf16(&self, bytes: &[u8], y: &Tensor) {
        let pairs = self.tensor(y.count, y.width / 2);
        self.recorder.borrow_mut().write(buffer(&pairs), 0, bytes);
        for (rows, work) in self.parts(y.count, 2 * y.width) {
            let [x, y] = &[&pairs, y].map(|all| all.rows(rows.clone()));
            let size = ((x.count * x.width).div_ceil(THREADS), work);
            self.run((&shaders::WIDEN, &[]), &[buffer(x)], &[y], &parameters![x, y, x.count, x.width], size);
        }
    }

    fn read_later(&self, rows: &Tensor) -> Pending {
        let read_back = self.read_back(rows);
        Box::new(|| Ok(read_back?.wait()?.to_vec()))
    }

    fn read(&self, rows: &Tensor) -> Result<Vec<f32>> {
        Ok(self.view(rows)?.to_vec())
    }

    fn view(&self, rows: &Tensor) -> Result<Values> {
        let read_back = self.read_back(rows)?;
        self.fence();
        Ok(Box::new(read_back.wait()?))
    }

    fn keep_spare(&self, bytes: usize) {
        self.pool.set_limit(bytes);
    }

    fn weight_buffer(&self, bytes: usize, tier: Tier) -> Result<WeightBuffer> {
        // This one may be replacing others.
        self.recorder.borrow_mut().pipelines.forget_buffers();
        let (shared, mapping) = self.device.weight_buffer(bytes, tier)?;
        // wgpu does not clear what it only borrows. The wait keeps the clearing from landing on weights.
        self.recorder.borrow_mut().encoder().clear_buffer(&shared.buffer, 0, None);
        (self as &dyn Backend).finish()?;
        if tier == Tier::Device {
            return Ok(weights_in(shared, 0, None));
        }
        let (host, origin) = mapping.and_then(|mapping| mapping.pages()).ok_or_else(|| {
            crate::error::Error::Device(
                "the GPU cannot share memory with the host; --device cpu runs without it".into(),
            )
        })?;
        #[cfg(target_vendor = "apple")]
        let host = host.keeping(self.device.residency.add(metal::allocation(&shared.buffer), bytes as u64));
        Ok(weights_in(shared, origin, Some(host)))
    }

    fn transfer(&self, from: &WeightSlice, to: &WeightSlice, bytes: usize) {
        let [(source, from), (target, to)] = [from, to].map(address);
        let mut recorder = self.recorder.borrow_mut();
        recorder.encoder().copy_buffer_to_buffer(&source.buffer, from, &target.buffer, to, bytes as u64);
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
        self.multiply(x, buffer, format, &Vec::from_iter(jobs.iter().map(|&job| (job, 0..y.width))), y);
    }

    /// Blocks share a dispatch where they can, as one alone is too short for a large GPU to reach its speed.
    fn linear(&self, x: &Tensor, blocks: &[Block], y: &Tensor) {
        let shared = |block: &Block| (Rc::as_ptr(&block.weights.buffer), block.format.kind());
        for blocks in blocks.chunk_by(|a, b| shared(a) == shared(b)) {
            let jobs: Vec<_> = blocks.iter().map(|block| (block.job(x.count), block.outputs.clone())).collect();
            self.multiply(x, &blocks[0].weights.buffer, blocks[0].format, &jobs, y);
        }
    }

    fn matmul_chosen(&self, x: &Tensor, chosen: Chosen, y: &Tensor) {
        self.multiply_chosen(x, chosen, y);
    }

    fn batched_gemm(&self, product: BatchedGemm) {
        self.multiply_groups(product);
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f32, y: &Tensor) {
        for (rows, work) in self.parts(y.count, 2 * y.width) {
            let [x, y] = &[x, y].map(|all| all.rows(rows.clone()));
            let parameters = parameters![x, weight, y, y.count, epsilon];
            self.run(
                (&shaders::NORM, &[("WIDTH", y.width)]),
                &[x, weight].map(buffer),
                &[y],
                &parameters,
                (y.count, work),
            );
        }
    }

    fn layer_norm(&self, x: &Tensor, affine: &Tensor, epsilon: f32, y: &Tensor) {
        for (rows, work) in self.parts(y.count, 2 * y.width) {
            let [x, y] = &[x, y].map(|all| all.rows(rows.clone()));
            let parameters = parameters![x, affine, y, y.count, y.width, epsilon];
            self.run((&shaders::LAYER_NORM, &[]), &[x, affine].map(buffer), &[y], &parameters, (y.count, work));
        }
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
        for (rows, work) in self.parts(y.count, 3 * y.width) {
            let [a, b, y] = &[a, b, y].map(|all| all.rows(rows.clone()));
            let mut parameters = parameters![a, b, y, y.count, y.width, case];
            parameters.extend(parameters![gate_limit, 1.0 / gate_limit, up_limit, 1.0 / up_limit]);
            let groups = (y.count * y.width).div_ceil(THREADS);
            self.run((&shaders::ELEMENTWISE, &[]), &[a, b].map(buffer), &[y], &parameters, (groups, work));
        }
    }

    fn gather(&self, x: &Tensor, picks: &[Pick], y: &Tensor) {
        let each = picks.len() / y.count;
        for (rows, work) in self.parts(y.count, (each + 1) * y.width) {
            let first = self.recorder.borrow_mut().table(&picks[rows.start * each..rows.end * each]);
            let y = &y.rows(rows);
            let parameters = parameters![x, y, y.count, y.width, each, first];
            let table = self.recorder.borrow().table_buffer.clone();
            let groups = (y.count * y.width).div_ceil(THREADS);
            self.run((&shaders::GATHER, &[]), &[buffer(x), &table], &[y], &parameters, (groups, work));
        }
    }

    fn mix_residuals(&self, Mixture { blocks, running, scorer, weight, epsilon }: Mixture, y: &Tensor) {
        for (rows, work) in self.parts(y.count, 2 * blocks.width + 5 * y.width) {
            let [blocks, running, y] = &[blocks, running, y].map(|all| all.rows(rows.clone()));
            let parameters = parameters![blocks, running, scorer, weight, y, y.count, blocks.width / y.width, epsilon];
            let inputs = [blocks, running, scorer, weight].map(buffer);
            self.run((&shaders::MIX_RESIDUALS, &[("WIDTH", y.width)]), &inputs, &[y], &parameters, (y.count, work));
        }
    }

    fn convolve(&self, Convolution { x, history, taps, y, next_history }: Convolution) {
        // In steps of the history's length, so that a later part finds all of its own in `x`.
        let kept = history.count;
        let step = kept.max(1);
        for (steps, work) in self.parts(y.count.div_ceil(step), 2 * step * y.width) {
            let rows = steps.start * step..y.count.min(steps.end * step);
            let history = &if rows.start == 0 { history.clone() } else { x.rows(rows.start - kept..rows.start) };
            let [x, y] = &[x, y].map(|all| all.rows(rows.clone()));
            let parameters = parameters![x, history, taps, y, next_history, y.count, y.width, kept];
            let groups = ((y.count + kept) * y.width).div_ceil(THREADS);
            self.run(
                (&shaders::CONVOLVE, &[]),
                &[x, history, taps].map(buffer),
                &[y, next_history],
                &parameters,
                (groups, work),
            );
        }
    }

    fn delta_rule(&self, rule: DeltaRule) {
        let count = rule.y.count;
        let dim = rule.state.width;
        let heads = rule.beta.width;
        // Software Vulkan silently ends a thread's loops after 65,535 rounds in all.
        // And each row waits for the last, which leaves most of a GPU idle.
        let each = 6 * arithmetic(8 * heads * dim * dim);
        let most_rows = self.device.pace.most(each).min(24_000 / dim);
        let mut state = rule.state.clone();
        for first in (0..count).step_by(most_rows) {
            let end = count.min(first + most_rows);
            let next = if end == count { rule.next_state.clone() } else { self.tensor(state.count, dim) };
            let [qkv, forget, beta, y] = [rule.qkv, rule.forget, rule.beta, rule.y].map(|rows| rows.rows(first..end));
            let mut parameters = parameters![&qkv, &forget, &beta, &y, rule.bias.offset, rule.log_rate.offset];
            let lower_bound = rule.lower_bound.unwrap_or(0.0);
            parameters.extend(parameters![state.offset, next.offset, y.count, heads, lower_bound, rule.epsilon]);
            let inputs = [&qkv, &forget, &beta, rule.bias, rule.log_rate, &state];
            let (kernel, size) =
                ((&shaders::DELTA_RULE, &[("DIM", dim)][..]), ([dim.div_ceil(32), heads, 1], y.count * each));
            self.recorder.borrow_mut().dispatch(
                kernel,
                &inputs.map(buffer),
                &[&y, &next].map(buffer),
                &parameters,
                size,
            );
            state = next;
        }
    }

    fn softmax_page(&self, SoftmaxPage { scores, running, context, heads, visible, is_first, scale }: SoftmaxPage) {
        for (queries, work) in self.parts(scores.count.div_ceil(heads), heads * (4 * scores.width + 2 * context.width))
        {
            let rows = queries.start * heads..scores.count.min(queries.end * heads);
            let [scores, running, context] = &[scores, running, context].map(|all| all.rows(rows.clone()));
            let mut parameters = parameters![scores, running, context, scores.count, scores.width, context.width];
            parameters.extend(parameters![heads, visible + queries.start, usize::from(is_first), scale]);
            self.run(
                (&shaders::SOFTMAX_PAGE, &[]),
                &[],
                &[scores, running, context],
                &parameters,
                (scores.count, work),
            );
        }
    }

    fn route(&self, logits: &Tensor, bias: &Tensor, scale: f32, y: &Tensor) {
        for (rows, work) in self.parts(y.count, logits.width * y.width / 2) {
            let [logits, y] = &[logits, y].map(|all| all.rows(rows.clone()));
            let parameters = parameters![logits, bias, y, y.count, y.width / 2, scale];
            let kernel = (&shaders::ROUTE, &[("EXPERTS", logits.width)][..]);
            self.run(kernel, &[logits, bias].map(buffer), &[y], &parameters, (y.count, work));
        }
    }

    fn index_scores(&self, queries: &Tensor, weights: &Tensor, keys: &Tensor, y: &Tensor) {
        for (rows, work) in self.parts(y.count, 2 * y.width * keys.width) {
            let [queries, weights, y] = &[queries, weights, y].map(|all| all.rows(rows.clone()));
            let parameters = parameters![queries, weights, keys, y, y.count, y.width, weights.width, keys.width];
            let groups = y.count * y.width.div_ceil(32);
            self.run(
                (&shaders::INDEX_SCORES, &[]),
                &[queries, weights, keys].map(buffer),
                &[y],
                &parameters,
                (groups, work),
            );
        }
    }

    fn top_k(&self, scores: &Tensor, y: &Tensor) {
        let parameters = parameters![scores, y, y.count, scores.width + 1 - y.count, y.width];
        let work = traffic(32 * y.count * scores.width);
        self.run((&shaders::TOP_K, &[]), &[buffer(scores)], &[y], &parameters, (y.count, work));
    }

    fn take_rows(&self, page: &Tensor, first: usize, positions: &Tensor, y: &Tensor) {
        let parameters = parameters![page, y, positions.offset, y.count, y.width, first, page.count];
        let size = (y.count.div_ceil(8), traffic(8 * y.count.min(page.count * positions.count) * y.width));
        self.run((&shaders::TAKE_ROWS, &[]), &[page, positions].map(buffer), &[y], &parameters, size);
    }

    fn plain_read(&self, slice: &WeightSlice, bytes: usize) {
        let (buffer, origin) = weights(&slice.buffer);
        let first = (origin + slice.offset) / 16;
        let size = (bytes.div_ceil(16 << 10), traffic(bytes));
        self.run(
            (&shaders::PLAIN_READ, &[]),
            &[buffer],
            &[&self.tensor(1, 1)],
            &parameters![first, first + bytes / 16],
            size,
        );
    }

    fn peak(&self) -> u64 {
        self.spin(self.device.pace.most(1 << 25).min(8192)) as u64
    }
}
