//! The CPU back end. Operations run at once, and no sum is ever split between threads.

pub mod math;
mod rowwise;

use std::cell::{Ref, RefCell, RefMut};
use std::hint::black_box;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use moonwell_matmul::simd::portable::Portable;
use moonwell_matmul::{Elements, Kernels, Matmul, Product, Strided, Threads, simd};

use super::*;
use crate::error::Error;

/// The back end for the best instruction set that this processor has.
pub fn open(threads: usize) -> Result<Box<dyn Backend>> {
    Ok(open_each(threads)?.swap_remove(0))
}

/// The best that has some [arithmetic](Info::arithmetic), which must be one of theirs.
pub fn open_with(arithmetic: &str, threads: usize) -> Result<Box<dyn Backend>> {
    Ok(open_each(threads)?.into_iter().find(|cpu| cpu.info().arithmetic == arithmetic).expect("one has it"))
}

/// A back end for each instruction set that this processor has, from the best to the portable one. That alone does not
/// fuse its multiply-adds, and the others all give the same bits.
pub fn open_each(threads: usize) -> Result<Vec<Box<dyn Backend>>> {
    let started = Threads::start(threads, crate::progress::note);
    let threads = Rc::new(started.map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?);
    let backends = [
        #[cfg(target_arch = "x86_64")]
        simd::x86::Avx512::detect().map(|simd| Cpu::boxed(simd, &threads)),
        #[cfg(target_arch = "x86_64")]
        simd::x86::Avx2::detect().map(|simd| Cpu::boxed(simd, &threads)),
        #[cfg(target_arch = "aarch64")]
        simd::neon::Neon::detect().map(|simd| Cpu::boxed(simd, &threads)),
        Some(Cpu::boxed(Portable, &threads)),
    ];
    Ok(backends.into_iter().flatten().collect())
}

/// Runs `work`, which should be inlined, with wider vectors than every processor of this kind has, if this one does.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = simd::x86::Avx512::detect() {
        return simd::Simd::enter(simd, work);
    } else if let Some(simd) = simd::x86::Avx2::detect() {
        return simd::Simd::enter(simd, work);
    }
    work()
}

struct Cpu<S> {
    simd: S,
    threads: Rc<Threads>,
    info: Info,
}

fn values(rows: &Tensor) -> Ref<'_, Vec<f32>> {
    rows.buffer::<RefCell<Vec<f32>>>().borrow()
}

fn values_mut(rows: &Tensor) -> RefMut<'_, Vec<f32>> {
    rows.buffer::<RefCell<Vec<f32>>>().borrow_mut()
}

/// Binds each name to a function from an index to that row, which other threads can call.
macro_rules! borrow_rows {
    ($($name:ident),+) => {$(
        let borrowed = values($name);
        let data = &borrowed[$name.offset..];
        let stride = $name.stride;
        let width = $name.width;
        let $name = move |row: usize| &data[row * stride..][..width];
    )+};
}

fn rows_mut<'a>(rows: &Tensor, values: &'a mut [f32]) -> impl Iterator<Item = &'a mut [f32]> + use<'a> {
    let width = rows.width;
    values[rows.offset..].chunks_mut(rows.stride).take(rows.count).map(move |row| &mut row[..width])
}

fn host(buffer: &WeightBuffer) -> &HostMemory {
    buffer.host.as_ref().expect("the CPU's buffers are host memory")
}

impl<S: Kernels> Cpu<S> {
    fn boxed(simd: S, threads: &Rc<Threads>) -> Box<dyn Backend> {
        let count = threads.count;
        let info = Info {
            name: format!("CPU ({}, {count} thread{})", S::NAME, if count == 1 { "" } else { "s" }),
            arithmetic: if S::FUSED { "CPU" } else { "CPU, unfused" }.into(),
            largest_buffer: 1 << 32,
            alignment: 1,
            memory: Memory::Host,
            ..Info::default()
        };
        Box::new(Self { simd, threads: threads.clone(), info })
    }

    /// Runs `work`, which should be inlined so that it is compiled for `S`, on each item. One takes about so many cycles.
    fn each<T: Send>(&self, items: impl Iterator<Item = T>, cycles: usize, work: impl Fn(usize, T) + Sync) {
        let simd = self.simd;
        self.threads.each(items.enumerate().collect(), cycles, |(): &mut (), (index, item)| {
            simd.enter(
                #[inline(always)]
                || work(index, item),
            );
        });
    }

    fn each_row(&self, y: &Tensor, work: impl Fn(usize, &mut [f32]) + Sync) {
        self.each(rows_mut(y, &mut values_mut(y)), 4 * y.width, work);
    }

    fn multiply_strided(&self, product: &BatchedGemm, elements: Elements, stride: usize) {
        let all = Strided { elements, steps: if product.transposed { [1, stride] } else { [stride, 1] } };
        with_matmul(product.x, product.y, product.accumulate, |matmul| {
            self.simd.multiply_strided(&self.threads, matmul, all, &each_group(product, |first| first));
        });
    }
}

fn with_matmul(x: &Tensor, y: &Tensor, accumulate: bool, run: impl FnOnce(&Matmul)) {
    run(&Matmul {
        x: &values(x)[x.offset..],
        x_stride: x.stride,
        depth: x.width,
        y: Mutex::new(&mut values_mut(y)[y.offset..]),
        y_stride: y.stride,
        outputs: y.width,
        accumulate,
    });
}

fn each_group<W>(product: &BatchedGemm, matrix_from: impl Fn(usize) -> W) -> Vec<Product<W>> {
    let BatchedGemm { x, groups, .. } = *product;
    let each = (0..groups.count).map(|group| Product {
        x_offset: group * groups.x_step,
        y_offset: group * groups.y_step,
        rows: x.count,
        matrix: matrix_from(group * groups.w_step),
    });
    each.collect()
}

impl<S: Kernels> Backend for Cpu<S> {
    fn info(&self) -> &Info {
        &self.info
    }

    fn tensor(&self, count: usize, width: usize) -> Tensor {
        // Tests would notice a read of what nothing wrote.
        let filler = if cfg!(test) { f32::NAN } else { 0.0 };
        Tensor::new(RefCell::new(vec![filler; count * width]), count, width)
    }

    fn zeros(&self, count: usize, width: usize) -> Tensor {
        Tensor::new(RefCell::new(vec![0f32; count * width]), count, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Tensor {
        Tensor::new(RefCell::new(values.to_vec()), values.len() / width, width)
    }

    fn write(&self, values: &[f32], rows: &Tensor) {
        let mut own = values_mut(rows);
        rows_mut(rows, &mut own).zip(values.chunks(rows.width)).for_each(|(row, values)| row.copy_from_slice(values));
    }

    fn read_later(&self, rows: &Tensor) -> Pending {
        let values = values(rows);
        let copy = (0..rows.count).map(|row| &values[rows.span(row)]).collect::<Vec<_>>().concat();
        Box::new(|| Ok(copy))
    }

    fn weight_buffer(&self, bytes: usize, _: Tier) -> Result<WeightBuffer> {
        Ok(WeightBuffer { host: Some(Arc::new(HostMemory::allocate(bytes)?)), handle: Box::new(()) })
    }

    fn transfer(&self, from: &WeightSlice, to: &WeightSlice, bytes: usize) {
        host(&from.buffer).read(&[from.range(bytes)], |source| {
            host(&to.buffer).write(to.range(bytes), |target| target.copy_from_slice(source[0]));
        });
    }

    fn fence(&self) -> Fence {
        None
    }

    fn matmul(&self, x: &Tensor, buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor) {
        let len = format.bytes(y.width * x.width);
        let ranges: Vec<Range<_>> = jobs.iter().map(|job| job.weights..job.weights + len).collect();
        host(buffer).read(&ranges, |bytes| {
            let products = jobs.iter().zip(bytes).map(|(job, &matrix)| Product {
                x_offset: job.x_row * x.stride,
                y_offset: job.y_row * y.stride,
                rows: job.rows,
                matrix,
            });
            let products: Vec<_> = products.collect();
            with_matmul(x, y, false, |matmul| self.simd.multiply(&self.threads, matmul, format, &products));
        });
    }

    fn matmul_chosen(&self, x: &Tensor, Chosen { ids, places, buffer, format }: Chosen, y: &Tensor) {
        let count = ids.width;
        borrow_rows!(ids, places);
        let job = |row| {
            let weights = Chosen::offset(places(row / count)[ids(0)[row % count] as usize]);
            Job { weights, x_row: row % x.count, y_row: row, rows: 1 }
        };
        self.matmul(x, buffer, format, &(0..y.count).map(job).collect::<Vec<_>>(), y);
    }

    fn batched_gemm(&self, product: BatchedGemm) {
        let BatchedGemm { x, y, groups, transposed, accumulate, .. } = product;
        match product.w {
            Factor::F32(w) => self.multiply_strided(&product, Elements::F32(&values(w)[w.offset..]), w.stride),
            Factor::Bf16 { slice, width } => {
                let len = (groups.count - 1) * groups.w_step + width * if transposed { x.width } else { y.width };
                host(&slice.buffer).read(&[slice.range(2 * len)], |bytes| match bytes[0] {
                    bytes if transposed || x.width != width => {
                        self.multiply_strided(&product, Elements::Bf16(bytes), width)
                    }
                    bytes => with_matmul(x, y, accumulate, |matmul| {
                        let products = each_group(&product, |first| &bytes[2 * first..]);
                        self.simd.multiply(&self.threads, matmul, Format::Bf16, &products);
                    }),
                });
            }
        }
    }

    fn norm(&self, x: &Tensor, weight: &Tensor, epsilon: f32, y: &Tensor) {
        borrow_rows!(x, weight);
        self.each_row(y, |row, y| rowwise::norm(x(row), weight(0), epsilon, y));
    }

    fn layer_norm(&self, x: &Tensor, affine: &Tensor, epsilon: f32, y: &Tensor) {
        borrow_rows!(x, affine);
        self.each_row(y, |row, y| rowwise::layer_norm(x(row), affine(0), affine(1), epsilon, y));
    }

    fn elementwise(&self, function: Elementwise, a: &Tensor, b: &Tensor, y: &Tensor) {
        borrow_rows!(a, b);
        self.each_row(
            y,
            #[inline(always)]
            |row, y| match S::FUSED {
                true => rowwise::elementwise::<true>(function, a(row), b(row), y),
                false => rowwise::elementwise::<false>(function, a(row), b(row), y),
            },
        );
    }

    fn gather(&self, x: &Tensor, picks: &[Pick], y: &Tensor) {
        let count = picks.len() / y.count;
        borrow_rows!(x);
        self.each_row(y, |row, y| {
            y.fill(0.0);
            for pick in &picks[row * count..][..count] {
                math::add_scaled(y, pick.weight, x(pick.row as usize));
            }
        });
    }

    fn mix_residuals(&self, Mixture { blocks, running, scorer, weight, epsilon }: Mixture, y: &Tensor) {
        let mixed = &self.tensor(y.count, y.width);
        borrow_rows!(blocks, running, scorer);
        let scorer: Vec<_> = scorer(0).iter().zip(scorer(1)).map(|(norm, projection)| norm * projection).collect();
        self.each_row(mixed, |row, y| rowwise::mix_residuals(blocks(row), running(row), &scorer, epsilon, y));
        self.norm(mixed, weight, epsilon, y);
    }

    fn convolve(&self, Convolution { x, history, taps, y, next_history }: Convolution) {
        let count = x.count;
        let kept = history.count;
        let taps = &taps.reshape(taps.count * taps.width);
        borrow_rows!(x, history, taps);
        let joined = |row: usize| if row < kept { history(row) } else { x(row - kept) };
        self.each_row(
            y,
            #[inline(always)]
            |row, y| rowwise::convolve(&(row..=row + kept).map(joined).collect::<Vec<_>>(), taps(0), y),
        );
        self.each_row(next_history, |row, next| next.copy_from_slice(joined(count + row)));
    }

    fn delta_rule(&self, rule: DeltaRule) {
        let DeltaRule { qkv, forget, beta, bias, log_rate, lower_bound, epsilon, state, y, next_state } = rule;
        let count = y.count;
        let inner = y.width;
        let dim = state.width;
        let state = &state.reshape(dim * dim);
        let next_state = &next_state.reshape(dim * dim);
        borrow_rows!(qkv, forget, beta, bias, log_rate, state);
        let mut by_head = vec![0.0; count * inner];
        self.each(
            rows_mut(next_state, &mut values_mut(next_state)).zip(by_head.chunks_mut(count * dim)),
            count * dim * dim,
            #[inline(always)]
            |head, (next_state, outputs)| {
                next_state.copy_from_slice(state(head));
                let own = head * dim..(head + 1) * dim;
                for (row, y) in outputs.chunks_mut(dim).enumerate() {
                    let step = rowwise::DeltaStep {
                        qkv: [0, 1, 2].map(|part| &qkv(row)[part * inner..][own.clone()]),
                        forget: &forget(row)[own.clone()],
                        bias: &bias(0)[own.clone()],
                        beta: beta(row)[head],
                        log_rate: log_rate(0)[head],
                        lower_bound,
                        epsilon,
                    };
                    rowwise::delta_step(step, next_state, y);
                }
            },
        );
        self.each_row(y, |row, y| {
            for (y, outputs) in y.chunks_mut(dim).zip(by_head.chunks(count * dim)) {
                y.copy_from_slice(&outputs[row * dim..][..dim]);
            }
        });
    }

    fn softmax_page(&self, page: SoftmaxPage) {
        let SoftmaxPage { scores, running, context, heads, visible, is_first, scale } = page;
        let [mut a, mut b, mut c] = [scores, running, context].map(values_mut);
        let running = b[running.offset..].chunks_mut(running.stride);
        self.each(
            rows_mut(scores, &mut a).zip(running).zip(rows_mut(context, &mut c)),
            4 * scores.width + context.width,
            #[inline(always)]
            |row, ((scores, running), context)| {
                if is_first {
                    running[..2].copy_from_slice(&[-1e30, 0.0]);
                }
                let visible = scores.len().min(visible + row / heads);
                let kept = rowwise::softmax_page(scores, visible, scale, &mut running[..2]);
                context.iter_mut().for_each(|value| *value *= kept);
            },
        );
    }

    fn route(&self, logits: &Tensor, bias: &Tensor, scale: f32, y: &Tensor) {
        borrow_rows!(logits, bias);
        self.each_row(y, |row, y| rowwise::route(logits(row), bias(0), scale, y));
    }

    fn index_scores(&self, queries: &Tensor, weights: &Tensor, keys: &Tensor, y: &Tensor) {
        const POSITIONS: usize = 64;
        borrow_rows!(queries, weights, keys);
        for row in 0..y.count {
            self.each(
                values_mut(y)[y.span(row)].chunks_mut(POSITIONS),
                POSITIONS * queries(0).len() / 4,
                #[inline(always)]
                |index, scores| {
                    for (score, position) in scores.iter_mut().zip(index * POSITIONS..) {
                        *score = rowwise::index_score(queries(row), weights(row), keys(position));
                    }
                },
            );
        }
    }

    fn top_k(&self, scores: &Tensor, y: &Tensor) {
        let visible = scores.width + 1 - scores.count;
        borrow_rows!(scores);
        self.each_row(y, |row, y| rowwise::top_k(&scores(row)[..visible + row], y));
    }

    fn take_rows(&self, page: &Tensor, first: usize, positions: &Tensor, y: &Tensor) {
        let held = first..first + page.count;
        let positions = &positions.reshape(y.count);
        borrow_rows!(page, positions);
        let mut values = values_mut(y);
        for (row, position) in positions(0).iter().map(|&position| position as usize).enumerate() {
            if held.contains(&position) {
                values[y.span(row)].copy_from_slice(page(position - first));
            }
        }
    }

    fn plain_read(&self, slice: &WeightSlice, bytes: usize) {
        host(&slice.buffer).read(&[slice.range(bytes)], |bytes| {
            self.each(
                bytes[0].chunks(1 << 20),
                1 << 18,
                #[inline(always)]
                |_, piece| {
                    // Several streams at once is the fastest way that we know.
                    let lines = piece.as_chunks::<64>().0;
                    let mut seen = [0u8; 64];
                    let quarter = lines.len() / 4;
                    for i in 0..quarter {
                        for line in [i, i + quarter, i + 2 * quarter, i + 3 * quarter].map(|i| &lines[i]) {
                            seen.iter_mut().zip(line).for_each(|(seen, byte)| *seen |= byte);
                        }
                    }
                    black_box(seen);
                },
            );
        });
    }

    fn peak(&self) -> u64 {
        self.simd.peak(&self.threads)
    }
}
