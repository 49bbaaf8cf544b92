//! `y = x Wᵀ`: cuts it into tasks for the threads, and gives each to the kernel that suits its rows.
//!
//! Both kernels keep to the order of the shaders' sums, which `shaders/prelude/matmul.wgsl` gives.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::Zeroable;

use super::gemm::{self, Panels};
use super::gemv;
use super::matrix::Matrix;
use super::simd::{Simd, floats, floats_mut};
use super::threads::Threads;

/// From this many rows on, decoding the weights into memory beats keeping them in registers.
const MANY: usize = 17;
/// The rows that are taken at a time, and the bytes of them, so that they stay in the last-level cache.
const STRIP_ROWS: usize = 264;
const BATCH_BYTES: usize = 8 << 20;

/// Some rows of `x`, the matrix that they meet, and where the results go. Offsets count elements.
pub struct Product<W> {
    pub x_offset: usize,
    pub y_offset: usize,
    pub rows: usize,
    pub matrix: W,
}

impl<W: Copy> Product<W> {
    pub(crate) fn each_as<M>(products: &[Self], matrix: impl Fn(W) -> M) -> Vec<Product<M>> {
        let with =
            |&Self { x_offset, y_offset, rows, matrix: own }| Product { x_offset, y_offset, rows, matrix: matrix(own) };
        products.iter().map(with).collect()
    }
}

pub struct Matmul<'a> {
    pub x: &'a [f32],
    pub x_stride: usize,
    pub depth: usize,
    pub y: Mutex<&'a mut [f32]>,
    pub y_stride: usize,
    pub outputs: usize,
    pub accumulate: bool,
}

/// Some rows of a product, with `x` as its kernel wants it.
struct Strip<'a, S: Simd, W> {
    product: &'a Product<W>,
    rows: Range<usize>,
    x: Vec<S::Vector>,
}

impl Matmul<'_> {
    /// [`gemm::ROWS`] rows by `V` vectors of sums fit the instruction set's registers.
    pub(crate) fn run<S: Simd, const V: usize, W: Matrix>(&self, simd: S, threads: &Threads, products: &[Product<W>]) {
        self.in_strips(products.iter().filter(|product| product.rows < MANY), |strips: &mut [Strip<S, W>]| {
            threads.each(strips.iter_mut().collect(), self.depth, |(): &mut (), Strip { product, rows, x }| {
                *x = vec![Zeroable::zeroed(); gemv::len::<S, W>(rows.len(), self.depth)];
                gemv::arrange::<S, W>(rows.clone().map(|row| self.row(product, row)), x);
            });
            self.each_panel(threads, strips, gemv::PANEL, |strip, outputs, buffers| {
                gemv::run(simd, &strip.product.matrix, self.depth, outputs, &strip.x, buffers);
            });
        });
        self.run_many::<S, V, W>(simd, threads, products.iter().filter(|product| product.rows >= MANY));
    }

    pub(crate) fn run_many<'a, S: Simd, const V: usize, W: Panels + 'a>(
        &self,
        simd: S,
        threads: &Threads,
        products: impl Iterator<Item = &'a Product<W>>,
    ) {
        self.in_strips(products, |strips: &mut [Strip<S, W>]| {
            let groups = W::groups::<S>(self.depth);
            let mut chains = Vec::new();
            for Strip { product, rows, x } in strips.iter_mut() {
                let height = rows.len().next_multiple_of(gemm::ROWS);
                let columns: usize = groups.iter().map(|group| group.chains * group.len).sum();
                *x = vec![Zeroable::zeroed(); (height * columns).div_ceil(S::LANES)];
                let mut rest = floats_mut(x);
                for (group, chain) in groups.iter().flat_map(|group| (0..group.chains).map(move |at| (group, at))) {
                    let own = rest.split_off_mut(..height * group.len).expect("there is room for each chain");
                    chains.push((*product, rows.clone(), group, chain, own));
                }
            }
            let each = chains.first().map_or(0, |chain| 8 * chain.4.len());
            threads.each(chains, each, |(): &mut (), (product, rows, group, chain, x)| {
                group.arrange(chain, rows.map(|row| self.row(product, row)), x);
            });
            self.each_panel(threads, strips, V * S::LANES, |strip, outputs, [decoded, sums]| {
                sums.clear();
                sums.resize(strip.rows.len().next_multiple_of(gemm::ROWS) * V, Zeroable::zeroed());
                let sums = sums.as_chunks_mut().0.as_chunks_mut().0;
                gemm::run::<S, V, W>(simd, &strip.product.matrix, &groups, outputs, floats(&strip.x), decoded, sums);
            });
        });
    }

    fn row<W>(&self, product: &Product<W>, row: usize) -> &[f32] {
        &self.x[product.x_offset + row * self.x_stride..][..self.depth]
    }

    fn in_strips<'a, S: Simd, W: 'a>(
        &self,
        products: impl Iterator<Item = &'a Product<W>>,
        run: impl Fn(&mut [Strip<S, W>]),
    ) {
        let strips = products.filter(|product| product.rows > 0).flat_map(|product| {
            let height = product.rows.div_ceil(product.rows.div_ceil(STRIP_ROWS)).next_multiple_of(gemm::ROWS);
            let strip = move |first| Strip { product, rows: first..product.rows.min(first + height), x: Vec::new() };
            (0..product.rows).step_by(height).map(strip)
        });
        let mut strips = strips.peekable();
        while let Some(tallest) = strips.peek().map(|strip| strip.rows.len()) {
            let mut bytes = 4 * tallest * self.depth;
            let mut batch = Vec::from_iter(strips.next());
            batch.extend(std::iter::from_fn(|| {
                strips.next_if(|strip| {
                    bytes += 4 * strip.rows.len() * self.depth;
                    bytes <= BATCH_BYTES
                })
            }));
            run(&mut batch);
        }
    }

    /// `work` is given two buffers of its thread's, and leaves `width` sums for each row in the second.
    fn each_panel<S: Simd, W: Sync>(
        &self,
        threads: &Threads,
        strips: &[Strip<S, W>],
        width: usize,
        work: impl Fn(&Strip<S, W>, Range<usize>, &mut [Vec<S::Vector>; 2]) + Sync,
    ) {
        let panels = (0..self.outputs).step_by(width).map(|first| first..self.outputs.min(first + width));
        let tasks = strips.iter().flat_map(|strip| panels.clone().map(move |outputs| (strip, outputs)));
        let each = width * self.depth * (3 + strips[0].rows.len()) / 16;
        threads.each(tasks.collect(), each, |buffers, (strip, outputs)| {
            work(strip, outputs.clone(), buffers);
            let mut y = crate::lock(&self.y);
            for (row, sums) in strip.rows.clone().zip(floats(&buffers[1]).chunks(width)) {
                let y = &mut y[strip.product.y_offset + row * self.y_stride..][outputs.clone()];
                y.iter_mut().zip(sums).for_each(|(y, sum)| *y = if self.accumulate { *y + sum } else { *sum });
            }
        });
    }
}
