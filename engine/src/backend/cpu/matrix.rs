//! The kinds of matrix that the CPU kernels multiply by, each decoded a block at a time.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;

use super::simd::{BLOCK, Simd};
use crate::backend::formats::int8::Int8;
use crate::backend::formats::packed::Packed;

/// Which column of a block each decoded place holds.
pub type Order = [usize; BLOCK];

pub trait Matrix: Sync {
    fn order<S: Simd>(simd: S) -> Order;

    /// Decodes some blocks of a row, counting from the first of them.
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) -> impl Fn(usize) -> S::Block;

    fn prefetch<S: Simd>(&self, _simd: S, _row: usize, _blocks: Range<usize>) {}
}

#[inline(always)]
fn prefetch<S: Simd>(simd: S, bytes: &[u8]) {
    bytes.chunks(64).for_each(|line| simd.prefetch(line.as_ptr()));
}

/// Rows of whole blocks.
pub struct Bf16<'a> {
    pub bytes: &'a [u8],
    pub width: usize,
}

impl Bf16<'_> {
    #[inline(always)]
    fn run(&self, row: usize, blocks: Range<usize>) -> &[[u8; 2 * BLOCK]] {
        &self.bytes[2 * row * self.width..].as_chunks().0[blocks.start..][..blocks.len()]
    }
}

impl Matrix for Bf16<'_> {
    fn order<S: Simd>(simd: S) -> Order {
        let columns: [u16; BLOCK] = from_fn(|column| half::bf16::from_f32(column as f32).to_bits());
        floats::<S>(simd.bf16(&cast(columns))).map(|column| column as usize)
    }

    #[inline(always)]
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) -> impl Fn(usize) -> S::Block {
        let blocks = self.run(row, blocks);
        #[inline(always)]
        move |i| simd.bf16(&blocks[i])
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) {
        prefetch(simd, self.run(row, blocks).as_flattened());
    }
}

/// A converted matrix, in rows of whole blocks.
pub struct Converted<W> {
    pub weights: W,
    pub width: usize,
}

impl<W> Converted<W> {
    /// The part of a plane, with `N` bytes for each block, that some blocks of a row take.
    #[inline(always)]
    fn run<'a, const N: usize>(&self, plane: &'a [u8], row: usize, blocks: &Range<usize>) -> &'a [[u8; N]] {
        &plane.as_chunks().0[row * self.width / BLOCK + blocks.start..][..blocks.len()]
    }
}

/// It becomes BF16 first, so its sums are BF16's.
impl Matrix for Converted<Packed<'_>> {
    fn order<S: Simd>(simd: S) -> Order {
        Bf16::order(simd)
    }

    #[inline(always)]
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) -> impl Fn(usize) -> S::Block {
        #[cold]
        fn escaping(packed: &Packed, block: usize) -> [u8; 2 * BLOCK] {
            cast::<[_; BLOCK / 8], _>(from_fn(|unit| packed.unit(BLOCK / 8 * block + unit)))
        }
        let packed = self.weights;
        let first = row * self.width / BLOCK + blocks.start;
        let mantissas = self.run(packed.mantissas, row, &blocks);
        let offsets = self.run(packed.offsets, row, &blocks);
        #[inline(always)]
        move |i| match cast::<_, [u32; BLOCK / 8]>(offsets[i]) {
            [0, _, _, _] | [_, 0, _, _] | [_, _, 0, _] | [_, _, _, 0] => simd.bf16(&escaping(&packed, first + i)),
            _ => simd.packed(&mantissas[i], &offsets[i], packed.base),
        }
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) {
        prefetch(simd, self.run::<BLOCK>(self.weights.mantissas, row, &blocks).as_flattened());
        prefetch(simd, self.run::<{ BLOCK / 2 }>(self.weights.offsets, row, &blocks).as_flattened());
    }
}

impl Matrix for Converted<Int8<'_>> {
    fn order<S: Simd>(_: S) -> Order {
        from_fn(|column| column)
    }

    #[inline(always)]
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) -> impl Fn(usize) -> S::Block {
        let int8 = self.weights;
        let first = row * self.width + blocks.start * BLOCK;
        let codes = self.run(int8.codes, row, &blocks);
        #[inline(always)]
        move |i| simd.int8(&codes[i], int8.scale(first + i * BLOCK))
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) {
        prefetch(simd, self.run::<BLOCK>(self.weights.codes, row, &blocks).as_flattened());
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

    #[inline(always)]
    fn run(&self, row: usize, blocks: Range<usize>) -> (&[[u8; BLOCK / 2]], &[u8]) {
        let first = row * self.row_blocks + blocks.start;
        (&self.codes[first..][..blocks.len()], &self.scales[first..][..blocks.len()])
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
    fn decoder<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) -> impl Fn(usize) -> S::Block {
        let (codes, scales) = self.run(row, blocks);
        #[inline(always)]
        move |i| simd.mxfp4(&codes[i], scales[i])
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, row: usize, blocks: Range<usize>) {
        let (codes, scales) = self.run(row, blocks);
        prefetch(simd, codes.as_flattened());
        prefetch(simd, scales);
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
    fn decoder<S: Simd>(&self, _: S, row: usize, blocks: Range<usize>) -> impl Fn(usize) -> S::Block {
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
