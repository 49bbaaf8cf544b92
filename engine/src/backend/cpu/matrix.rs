//! The kinds of matrix that the CPU kernels multiply by, each decoded a block at a time.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;

use super::simd::{BLOCK, Simd};

/// Which column of a block each decoded place holds.
pub type Order = [usize; BLOCK];

pub trait Matrix: Sync {
    fn order<S: Simd>(simd: S) -> Order;

    /// Decodes some blocks of a row, counting from the first of them. Each call also prefetches the same place
    /// `ahead` rows on: the rows in hand are too short for the hardware to do that in time.
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>, ahead: usize) -> impl Fn(usize) -> S::Block;
}

/// Rows of whole blocks.
pub struct Bf16<'a> {
    pub bytes: &'a [u8],
    pub width: usize,
}

impl Matrix for Bf16<'_> {
    fn order<S: Simd>(simd: S) -> Order {
        let columns: [u16; BLOCK] = from_fn(|column| half::bf16::from_f32(column as f32).to_bits());
        floats::<S>(simd.bf16(&cast(columns))).map(|column| column as usize)
    }

    #[inline(always)]
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>, ahead: usize) -> impl Fn(usize) -> S::Block {
        let row_bytes = 2 * self.width;
        let blocks: &[[u8; 2 * BLOCK]] = &self.bytes[row * row_bytes..].as_chunks().0[blocks];
        #[inline(always)]
        move |i| {
            simd.prefetch(blocks[i].as_ptr().wrapping_add(ahead * row_bytes));
            simd.bf16(&blocks[i])
        }
    }
}

pub struct Mxfp4<'a> {
    codes: &'a [[u8; BLOCK / 2]],
    scales: &'a [u8],
    row_blocks: usize,
}

impl<'a> Mxfp4<'a> {
    pub fn new(bytes: &'a [u8], rows: usize, width: usize) -> Self {
        let (codes, scales) = bytes.split_at(rows * width / 2);
        Self { codes: codes.as_chunks().0, scales, row_blocks: width / BLOCK }
    }
}

impl Matrix for Mxfp4<'_> {
    fn order<S: Simd>(simd: S) -> Order {
        let mut order = [0; BLOCK];
        for column in 0..BLOCK {
            let mut codes = [0; BLOCK / 2];
            codes[column / 2] = 1 << (column % 2 * 4);
            let place = floats::<S>(simd.mxfp4(&codes, 127)).iter().position(|&weight| weight != 0.0);
            order[place.expect("every column is decoded")] = column;
        }
        order
    }

    #[inline(always)]
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>, ahead: usize) -> impl Fn(usize) -> S::Block {
        let codes = &self.codes[row * self.row_blocks..][blocks.clone()];
        let scales = &self.scales[row * self.row_blocks..][blocks];
        let distance = ahead * self.row_blocks;
        simd.prefetch(scales.as_ptr().wrapping_add(distance));
        #[inline(always)]
        move |i| {
            simd.prefetch(codes[i].as_ptr().wrapping_add(distance * BLOCK / 2));
            simd.mxfp4(&codes[i], scales[i])
        }
    }
}

/// Any matrix, element by element: transposed, f32, or of a width that is not whole blocks.
pub struct Plain<F> {
    pub element: F,
    pub width: usize,
}

impl<F: Fn(usize, usize) -> f32 + Sync> Matrix for Plain<F> {
    fn order<S: Simd>(_: S) -> Order {
        from_fn(|column| column)
    }

    #[inline(always)]
    fn decoder<S: Simd>(&self, _: S, row: usize, blocks: Range<usize>, _: usize) -> impl Fn(usize) -> S::Block {
        #[inline(always)]
        move |i| {
            let mut block = [0.0; BLOCK];
            for (value, column) in block.iter_mut().zip((blocks.start + i) * BLOCK..self.width) {
                *value = (self.element)(row, column);
            }
            cast(block)
        }
    }
}

fn floats<S: Simd>(block: S::Block) -> [f32; BLOCK] {
    cast(block)
}
