//! The kernel for many rows, where arithmetic is the limit. Each lane of a vector is one output. A *group* of chains is
//! decoded into memory, and then all the rows pass through one chain after another.

use std::ops::Range;

use bytemuck::Zeroable;

use super::matrix::Matrix;
use super::simd::{Simd, floats_mut};

/// Whose sums are in registers at once.
pub const ROWS: usize = 6;

/// Chains that are decoded together. Their segments lie side by side from column `first` on, and again each `period`.
pub struct Group {
    pub chains: usize,
    /// The columns of each. Those past the end of a row are zeros.
    pub len: usize,
    first: usize,
    segment: usize,
    period: usize,
    depth: usize,
}

impl Group {
    /// One chain's columns of some rows, as `[rows / ROWS, column, ROWS]`.
    pub fn arrange<'a>(&self, chain: usize, rows: impl Iterator<Item = &'a [f32]>, into: &mut [f32]) {
        for (index, row) in rows.enumerate() {
            let into = into[index / ROWS * ROWS * self.len..][..ROWS * self.len].as_chunks_mut::<ROWS>().0;
            let segments = row[self.first + chain * self.segment..].chunks(self.period);
            for (values, into) in segments.zip(into.chunks_mut(self.segment)) {
                into.iter_mut().zip(values).for_each(|(into, value)| into[index % ROWS] = *value);
            }
        }
    }
}

pub trait Panels: Sync {
    fn groups<S: Simd>(depth: usize) -> Vec<Group>;

    /// For an output in each lane, fills in vector `at` of `[chain, 1 + column]`: a chain's scale, and its weights.
    fn decode<S: Simd, const V: usize>(
        &self,
        simd: S,
        group: &Group,
        outputs: Range<usize>,
        into: &mut [[S::Vector; V]],
        at: usize,
    );
}

impl<W: Matrix> Panels for W {
    fn groups<S: Simd>(depth: usize) -> Vec<Group> {
        let segment = 8 * W::UNITS;
        let period = W::CHAINS.map_or(depth, |chains| chains * segment);
        let group = |first: usize| Group {
            chains: S::LANES.min((depth - first) / segment),
            len: (depth - first).div_ceil(period) * segment,
            first,
            segment,
            period,
            depth,
        };
        (0..period.min(depth)).step_by(S::LANES * segment).map(group).collect()
    }

    #[inline(always)]
    fn decode<S: Simd, const V: usize>(
        &self,
        simd: S,
        group: &Group,
        outputs: Range<usize>,
        into: &mut [[S::Vector; V]],
        at: usize,
    ) {
        let segment = 8 * W::UNITS;
        let mut squares = [[S::Square::zeroed(); 8]; 4];
        let mut scales = S::Square::zeroed();
        for step in 0..group.len / segment {
            for (lane, output) in outputs.clone().enumerate().take(S::LANES) {
                let first = (output * group.depth + group.first + step * group.period) / segment;
                let loaded = self.after(first).step(simd);
                for (unit, squares) in squares.iter_mut().enumerate().take(W::UNITS) {
                    for (square, weights) in squares.iter_mut().zip(W::unit(simd, &loaded, unit)) {
                        square.as_mut()[lane] = weights;
                    }
                }
                scales.as_mut()[lane] = W::scales(simd, &loaded);
            }
            for (column, square) in squares.as_flattened().iter().enumerate().take(segment) {
                store(simd, *square, group, 1 + step * segment + column, into, at);
            }
        }
        store(simd, scales, group, 0, into, at);
    }
}

#[inline(always)]
fn store<S: Simd, const V: usize>(
    simd: S,
    mut square: S::Square,
    group: &Group,
    column: usize,
    into: &mut [[S::Vector; V]],
    at: usize,
) {
    simd.transpose(&mut square);
    for (chain, weights) in square.as_ref().iter().enumerate() {
        into[chain * (1 + group.len) + column][at] = *weights;
    }
}

/// Any matrix, by its output and column. Its sums are chains of [`PLAIN_CHAIN`] consecutive columns.
pub struct Plain<F>(pub F);

const PLAIN_CHAIN: usize = 128;

impl<F: Fn(usize, usize) -> f32 + Sync> Panels for Plain<F> {
    fn groups<S: Simd>(depth: usize) -> Vec<Group> {
        let group = |first: usize| {
            let len = PLAIN_CHAIN.min(depth - first);
            Group { chains: 1, len, first, segment: len, period: depth, depth }
        };
        (0..depth).step_by(PLAIN_CHAIN).map(group).collect()
    }

    #[inline(always)]
    fn decode<S: Simd, const V: usize>(
        &self,
        simd: S,
        group: &Group,
        outputs: Range<usize>,
        into: &mut [[S::Vector; V]],
        at: usize,
    ) {
        into[0][at] = simd.splat(1f32.to_bits());
        for (column, into) in (group.first..).zip(&mut into[1..=group.len]) {
            for (weight, output) in floats_mut(&mut into[at..=at]).iter_mut().zip(outputs.clone()) {
                *weight = self.0(output, column);
            }
        }
    }
}

/// `x` is each chain in turn, as it was [arranged](Group::arrange).
pub fn run<S: Simd, const V: usize, W: Panels>(
    simd: S,
    matrix: &W,
    groups: &[Group],
    outputs: Range<usize>,
    x: &[f32],
    decoded: &mut Vec<S::Vector>,
    sums: &mut [[[S::Vector; V]; ROWS]],
) {
    decoded.resize(S::LANES * (1 + groups[0].len) * V, Zeroable::zeroed());
    let decoded = decoded.as_chunks_mut::<V>().0;
    let mut x = x.as_chunks::<ROWS>().0;
    for group in groups {
        for (at, first) in outputs.clone().step_by(S::LANES).enumerate() {
            simd.enter(
                #[inline(always)]
                || matrix.decode(simd, group, first..outputs.end, decoded, at),
            );
        }
        for chain in decoded.chunks(1 + group.len).take(group.chains) {
            let own = x.split_off(..sums.len() * group.len).expect("there is a part for each chain");
            simd.enter(
                #[inline(always)]
                || add_chain(simd, chain, own, sums),
            );
        }
    }
}

#[inline(always)]
fn add_chain<S: Simd, const V: usize>(
    simd: S,
    chain: &[[S::Vector; V]],
    x: &[[f32; ROWS]],
    sums: &mut [[[S::Vector; V]; ROWS]],
) {
    let [scales, weights @ ..] = chain else { return };
    for (x, sums) in x.chunks(weights.len()).zip(sums) {
        let mut parts = [[simd.splat(0); V]; ROWS];
        for (x, weights) in x.as_chunks::<2>().0.iter().zip(weights.as_chunks::<2>().0) {
            simd.prefetch(x.as_ptr().cast::<u8>().wrapping_add(2048));
            add_column(simd, &weights[0], &x[0], &mut parts);
            add_column(simd, &weights[1], &x[1], &mut parts);
        }
        if weights.len() % 2 == 1 {
            add_column(simd, &weights[weights.len() - 1], &x[weights.len() - 1], &mut parts);
        }
        for row in 0..ROWS {
            for at in 0..V {
                sums[row][at] = simd.fma(parts[row][at], scales[at], sums[row][at]);
            }
        }
    }
}

#[inline(always)]
fn add_column<S: Simd, const V: usize>(
    simd: S,
    weights: &[S::Vector; V],
    x: &[f32; ROWS],
    parts: &mut [[S::Vector; V]; ROWS],
) {
    for row in 0..ROWS {
        let x = simd.splat(x[row].to_bits());
        for at in 0..V {
            parts[row][at] = simd.fma(weights[at], x, parts[row][at]);
        }
    }
}
