//! The kernel for a few rows, where memory is the limit. Each lane of a vector is one chain of a sum.

use std::array::from_fn;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Zeroable;

use super::matrix::{Matrix, Unit};
use super::simd::{Simd, floats_mut};

/// Outputs in a task.
pub const PANEL: usize = 32;

/// Of the arranged rows, in vectors.
pub fn len<S: Simd, W: Matrix>(rows: usize, depth: usize) -> usize {
    rows * depth.next_multiple_of(8 * W::UNITS * S::LANES) / S::LANES
}

/// Gives each lane its segment of every step, as `[step, unit, row]`.
pub fn arrange<'a, S: Simd, W: Matrix>(rows: impl ExactSizeIterator<Item = &'a [f32]>, into: &mut [S::Vector]) {
    let count = rows.len();
    for (row, values) in rows.enumerate() {
        for (unit, values) in values.as_chunks::<8>().0.iter().enumerate() {
            let segment = unit / W::UNITS;
            let first = 8 * ((segment / S::LANES * W::UNITS + unit % W::UNITS) * count + row);
            let columns = floats_mut(&mut into[first..first + 8]).chunks_exact_mut(S::LANES);
            columns.zip(values).for_each(|(lanes, value)| lanes[segment % S::LANES] = *value);
        }
    }
}

/// `sums` becomes `[row, PANEL]`.
pub fn run<S: Simd, W: Matrix>(
    simd: S,
    matrix: &W,
    depth: usize,
    outputs: Range<usize>,
    x: &[S::Vector],
    [chains, sums]: &mut [Vec<S::Vector>; 2],
) {
    let rows = x.len() / len::<S, W>(1, depth);
    let segments = depth / (8 * W::UNITS);
    let count = W::CHAINS.map_or(segments, |chains| chains.min(segments));
    let each = count.div_ceil(S::LANES) * rows;
    chains.clear();
    chains.resize(PANEL * each, Zeroable::zeroed()); // [output, vector of chains, row]
    let x = x.as_chunks().0;
    match (rows, W::CHAINS) {
        (1, Some(_)) => in_streams(matrix, segments, outputs, chains, |weights, chains| {
            simd.enter(
                #[inline(always)]
                || one_row(simd, weights, x, chains),
            );
        }),
        (1, None) => in_streams(matrix, segments, outputs, chains, |weights, chains| {
            simd.enter(
                #[inline(always)]
                || one_row_of_blocks(simd, weights, x, chains),
            );
        }),
        _ => in_streams(matrix, segments, outputs, chains, |weights, chains| {
            simd.enter(
                #[inline(always)]
                || several_rows(simd, weights, x, rows, chains),
            );
        }),
    }
    sums.clear();
    sums.resize(rows * PANEL / S::LANES, Zeroable::zeroed());
    simd.enter(
        #[inline(always)]
        || add_chains(simd, chains, count, rows, sums),
    );
}

/// Cuts the panel into `N` parts, and gives `multiply` an output of each at a time. Memory likes long streams.
fn in_streams<V, W: Matrix, const N: usize>(
    matrix: &W,
    segments: usize,
    outputs: Range<usize>,
    chains: &mut [V],
    multiply: impl Fn([W; N], [&mut [V]; N]),
) {
    let (each, part) = (chains.len() / PANEL, outputs.len().div_ceil(N));
    for first in 0..part {
        // Outputs past the end repeat the last one, and are not stored.
        let output = |stream: usize| (outputs.start + first + stream * part).min(outputs.end - 1);
        let mut own = chains.chunks_mut(each).skip(first).step_by(part);
        multiply(from_fn(|stream| matrix.after(output(stream) * segments)), from_fn(|_| own.next().expect("it fits")));
    }
}

#[inline(always)]
fn one_row<S: Simd, W: Matrix>(simd: S, [mut a, mut b]: [W; 2], x: &[Unit<S>], chains: [&mut [S::Vector]; 2]) {
    let [first, second] = chains;
    for x in x.chunks(first.len()) {
        for (x, (first, second)) in x.iter().zip(first.iter_mut().zip(&mut *second)) {
            [*first, *second] = add_units(simd, &[a.step(simd), b.step(simd)], x, [*first, *second]);
        }
    }
}

/// A block is a long chain, so it takes more streams to keep the processor busy.
#[inline(always)]
fn one_row_of_blocks<S: Simd, W: Matrix>(simd: S, weights: [W; 4], x: &[Unit<S>], chains: [&mut [S::Vector]; 4]) {
    let [mut a, mut b, mut c, mut d] = weights;
    let [first, second, third, fourth] = chains;
    for (x, chains) in x.as_chunks::<4>().0.iter().zip(first.iter_mut().zip(second).zip(third.iter_mut().zip(fourth))) {
        let steps = [a.step(simd), b.step(simd), c.step(simd), d.step(simd)];
        let mut sums = [[simd.splat(0); 2]; 2];
        for (unit, x) in x.iter().enumerate() {
            for (sums, [a, b]) in sums.iter_mut().zip(steps.as_chunks().0) {
                *sums = add_units(simd, &[W::unit(simd, a, unit), W::unit(simd, b, unit)], x, *sums);
                // Stops the compiler from decoding all the streams at once, which would spill registers.
                compiler_fence(Ordering::SeqCst);
            }
        }
        let ((first, second), (third, fourth)) = chains;
        for (stream, chain) in [first, second, third, fourth].into_iter().enumerate() {
            *chain = simd.fma(sums.as_flattened()[stream], W::scales(simd, &steps[stream]), simd.splat(0));
        }
    }
}

#[inline(always)]
fn several_rows<S: Simd, W: Matrix>(
    simd: S,
    [mut first, mut second]: [W; 2],
    x: &[Unit<S>],
    rows: usize,
    [first_chains, second_chains]: [&mut [S::Vector]; 2],
) {
    for x in x.chunks(W::UNITS * first_chains.len()) {
        let chains = first_chains.chunks_exact_mut(rows).zip(second_chains.chunks_exact_mut(rows));
        for (x, (a, b)) in x.chunks_exact(W::UNITS * rows).zip(chains) {
            let steps = [first.step(simd), second.step(simd)];
            for (unit, x) in x.chunks_exact(rows).enumerate() {
                let weights = [W::unit(simd, &steps[0], unit), W::unit(simd, &steps[1], unit)];
                for (x, (a, b)) in x.iter().zip(a.iter_mut().zip(&mut *b)) {
                    [*a, *b] = add_units(simd, &weights, x, [*a, *b]);
                }
            }
            if W::CHAINS.is_none() {
                let scales = [W::scales(simd, &steps[0]), W::scales(simd, &steps[1])];
                for (a, b) in a.iter_mut().zip(b) {
                    *a = simd.fma(*a, scales[0], simd.splat(0));
                    *b = simd.fma(*b, scales[1], simd.splat(0));
                }
            }
        }
    }
}

/// Two chains by turns, as each step of one waits for the last.
#[inline(always)]
fn add_units<S: Simd>(simd: S, weights: &[Unit<S>; 2], x: &Unit<S>, [mut a, mut b]: [S::Vector; 2]) -> [S::Vector; 2] {
    for column in 0..8 {
        a = simd.fma(weights[0][column], x[column], a);
        b = simd.fma(weights[1][column], x[column], b);
    }
    [a, b]
}

/// Adds each output's first `count` chains in order, for as many outputs at once as there are lanes.
#[inline(always)]
fn add_chains<S: Simd>(simd: S, chains: &[S::Vector], count: usize, rows: usize, sums: &mut [S::Vector]) {
    let one = simd.splat(1f32.to_bits());
    let each = chains.len() / PANEL;
    for vector in 0..each / rows {
        for (index, sum) in sums.iter_mut().enumerate() {
            let (row, first) = (index * S::LANES / PANEL, index * S::LANES % PANEL);
            let mut square = S::Square::zeroed();
            for (output, lanes) in (first..).zip(square.as_mut()) {
                *lanes = chains[output * each + vector * rows + row];
            }
            simd.transpose(&mut square);
            for chain in square.as_ref().iter().take(count - vector * S::LANES) {
                *sum = simd.fma(*chain, one, *sum);
            }
        }
    }
}
