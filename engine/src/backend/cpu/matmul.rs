//! `y = x Wᵀ`, written once for every instruction set and kind of matrix.
//!
//! The order of each sum: the depth is cut into chunks. Within a chunk, each vector lane is one chain of fused
//! multiply-adds from 0; then the lanes are added, and then the chunks, in order. Both kernels keep to it.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Zeroable, cast, cast_slice};
use rayon::prelude::*;

use super::matrix::{Matrix, Order};
use super::simd::{BLOCK, Simd};

/// Blocks in a chunk: a few rows' worth of it stay in the first-level cache.
const CHUNK: usize = 32;
/// Outputs in a task: a chunk of their weights, as f32, stays in the second-level cache.
const PANEL: usize = 48;
/// From this many rows on, decoding the weights once beats decoding them in registers for every three rows.
const MANY: usize = 9;
/// Rows, and bytes of arranged rows, that are taken at a time, so that they stay in the last-level cache.
const STRIP_ROWS: usize = 192;
const BATCH_BYTES: usize = 8 << 20;

/// Some rows of `x`, the matrix that they meet, and where the results go. Offsets count elements.
pub struct Workspace<W> {
    pub x_offset: usize,
    pub y_offset: usize,
    pub rows: usize,
    pub matrix: W,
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

impl Matmul<'_> {
    /// `R` rows by four outputs of sums fit the instruction set's registers.
    pub fn run<S: Simd, const R: usize, W: Matrix>(&self, simd: S, works: &[Workspace<W>]) {
        let order = W::order(simd);
        let strips = works.iter().flat_map(|work| {
            (0..work.rows).step_by(STRIP_ROWS).map(move |first| (work, first..work.rows.min(first + STRIP_ROWS)))
        });
        let strips: Vec<_> = strips.collect();
        let tallest = strips.iter().map(|(_, rows)| rows.len()).max().unwrap_or(1);

        for batch in strips.chunks(BATCH_BYTES.div_ceil(4 * tallest * self.depth)) {
            batch.par_iter().for_each(|(work, rows)| {
                let x = self.arrange::<S>(work.x_offset, rows, if rows.len() < MANY { 1 } else { R }, &order);
                let panels = (0..self.outputs.div_ceil(PANEL)).into_par_iter();
                panels.for_each_init(Vec::new, |decoded, panel| {
                    let outputs = panel * PANEL..self.outputs.min((panel + 1) * PANEL);
                    let mut sums = vec![[0.0; PANEL]; rows.len().next_multiple_of(R)];
                    let task = Task { simd, matrix: &work.matrix, outputs: outputs.clone(), blocks: self.blocks() };
                    match rows.len() {
                        ..MANY => task.few_rows(&x, &mut sums),
                        _ => task.many_rows::<R>(cast_slice(&x), decoded, &mut sums),
                    }
                    self.store(work.y_offset, rows, outputs, &sums);
                });
            });
        }
    }

    fn blocks(&self) -> usize {
        self.depth.div_ceil(BLOCK)
    }

    /// Copies rows into the decoder's column order, padded with zeros, with `group` rows' vectors interleaved.
    fn arrange<S: Simd>(&self, offset: usize, rows: &Range<usize>, group: usize, order: &Order) -> Vec<S::Vector> {
        let group_len = group * self.blocks() * vectors::<S>();
        let mut arranged = vec![S::Vector::zeroed(); rows.len().div_ceil(group) * group_len];
        arranged.par_chunks_mut(group_len).enumerate().for_each(|(index, arranged)| {
            for (member, row) in rows.clone().skip(index * group).take(group).enumerate() {
                let blocks = self.x[offset + row * self.x_stride..][..self.depth].chunks(BLOCK);
                for (block, places) in blocks.zip(arranged.chunks_mut(group * vectors::<S>())) {
                    let block: S::Block = cast(order.map(|column| block.get(column).copied().unwrap_or(0.0)));
                    places.chunks_mut(group).zip(block.as_ref()).for_each(|(slice, vector)| slice[member] = *vector);
                }
            }
        });
        arranged
    }

    fn store(&self, offset: usize, rows: &Range<usize>, outputs: Range<usize>, sums: &[[f32; PANEL]]) {
        let mut y = self.y.lock().expect("no task panicked");
        for (row, sums) in rows.clone().zip(sums) {
            let y = &mut y[offset + row * self.y_stride..][outputs.clone()];
            y.iter_mut().zip(sums).for_each(|(y, sum)| *y = if self.accumulate { *y + sum } else { *sum });
        }
    }
}

/// Vectors in a block.
const fn vectors<S: Simd>() -> usize {
    size_of::<S::Block>() / size_of::<S::Vector>()
}

/// One panel of outputs.
struct Task<'a, S, W> {
    simd: S,
    matrix: &'a W,
    outputs: Range<usize>,
    blocks: usize,
}

impl<S: Simd, W: Matrix> Task<'_, S, W> {
    #[inline(always)]
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.blocks).step_by(CHUNK).map(|first| first..self.blocks.min(first + CHUNK))
    }

    /// Outputs past the end repeat the last one, and are not stored.
    #[inline(always)]
    fn row_of(&self, output: usize) -> usize {
        (self.outputs.start + output).min(self.outputs.end - 1)
    }

    /// Memory is the limit: the panel's quarters are read side by side, as four long streams, and decoded in registers.
    fn few_rows(&self, x: &[S::Vector], sums: &mut [[f32; PANEL]]) {
        let x: &[S::Block] = cast_slice(x);
        let quarter = self.outputs.len().div_ceil(4);
        for first in 0..quarter {
            let outputs = [0, 1, 2, 3].map(|stream| first + stream * quarter);
            for (x, sums) in x.chunks(3 * self.blocks).zip(sums.chunks_mut(3)) {
                match x.len() / self.blocks {
                    1 => self.four_outputs::<1>(outputs, x, sums),
                    2 => self.four_outputs::<2>(outputs, x, sums),
                    _ => self.four_outputs::<3>(outputs, x, sums),
                }
            }
        }
    }

    /// For `N` rows, which share the decoding.
    fn four_outputs<const N: usize>(&self, outputs: [usize; 4], x: &[S::Block], sums: &mut [[f32; PANEL]]) {
        let Self { simd, blocks, .. } = *self;
        simd.enter(
            #[inline(always)]
            || {
                let decoder = |stream: usize| self.matrix.decoder(simd, self.row_of(outputs[stream]), 0..blocks);
                let (a, b, c, d) = (decoder(0), decoder(1), decoder(2), decoder(3));
                let x: [_; N] = from_fn(|row| &x[row * blocks..][..blocks]);
                let mut totals = [[0.0; 4]; N];
                let mut i = 0;
                while i < blocks {
                    let end = blocks.min(i + CHUNK);
                    let mut lanes = [[S::Vector::zeroed(); N]; 4];
                    loop {
                        chain(simd, &mut lanes[0], &a(i), &x, i);
                        chain(simd, &mut lanes[1], &b(i), &x, i);
                        chain(simd, &mut lanes[2], &c(i), &x, i);
                        chain(simd, &mut lanes[3], &d(i), &x, i);
                        i += 1;
                        if i >= end {
                            break;
                        }
                    }
                    for (row, totals) in totals.iter_mut().enumerate() {
                        add_lanes(simd, [lanes[0][row], lanes[1][row], lanes[2][row], lanes[3][row]], totals);
                    }
                }
                for (sums, totals) in sums.iter_mut().zip(totals) {
                    outputs.into_iter().zip(totals).for_each(|(output, total)| sums[output] = total);
                }
            },
        );
    }

    /// Arithmetic is the limit: a chunk of the panel is decoded once, and every group of rows passes through it.
    fn many_rows<const R: usize>(
        &self,
        x: &[[S::Vector; R]],
        decoded: &mut Vec<[S::Vector; 4]>,
        sums: &mut [[f32; PANEL]],
    ) {
        let simd = self.simd;
        let per_block = vectors::<S>();
        decoded.resize(PANEL / 4 * CHUNK.min(self.blocks) * per_block, Zeroable::zeroed());
        simd.enter(
            #[inline(always)]
            || {
                for chunk in self.chunks() {
                    let len = chunk.len() * per_block;
                    let decoded = &mut decoded[..self.outputs.len().div_ceil(4) * len];
                    for output in 0..self.outputs.len().next_multiple_of(4) {
                        let decode = self.matrix.decoder(simd, self.row_of(output), chunk.clone());
                        // A chunk of a row is too short for the hardware to notice in time.
                        self.matrix.prefetch(simd, self.row_of(output + 2), chunk.clone());
                        for (i, places) in decoded[output / 4 * len..][..len].chunks_exact_mut(per_block).enumerate() {
                            for (slice, vector) in places.iter_mut().zip(decode(i).as_ref()) {
                                slice[output % 4] = *vector;
                            }
                        }
                    }
                    for (x, sums) in x.chunks(self.blocks * per_block).zip(sums.as_chunks_mut::<R>().0) {
                        let x = &x[chunk.start * per_block..][..len];
                        for (quad, w) in decoded.chunks(len).enumerate() {
                            let lanes = tile(simd, x, w);
                            for row in 0..R {
                                add_lanes(simd, lanes[row], &mut sums[row][4 * quad..4 * quad + 4]);
                            }
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn chain<S: Simd, const N: usize>(simd: S, lanes: &mut [S::Vector; N], w: &S::Block, x: &[&[S::Block]; N], i: usize) {
    for (vector, w) in w.as_ref().iter().enumerate() {
        for row in 0..N {
            lanes[row] = simd.fma(*w, x[row][i].as_ref()[vector], lanes[row]);
        }
    }
    // Stops the compiler from decoding all four streams at once, which would spill registers.
    compiler_fence(Ordering::SeqCst);
}

#[inline(always)]
fn tile<S: Simd, const R: usize>(simd: S, x: &[[S::Vector; R]], w: &[[S::Vector; 4]]) -> [[S::Vector; 4]; R] {
    let mut lanes = [[S::Vector::zeroed(); 4]; R];
    for (x, w) in x.iter().zip(w) {
        for output in 0..4 {
            for row in 0..R {
                lanes[row][output] = simd.fma(w[output], x[row], lanes[row][output]);
            }
        }
    }
    lanes
}

#[inline(always)]
fn add_lanes<S: Simd>(simd: S, lanes: [S::Vector; 4], sums: &mut [f32]) {
    for (sum, part) in sums.iter_mut().zip(simd.sums(lanes)) {
        *sum += part;
    }
}
