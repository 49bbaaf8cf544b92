//! The kinds of matrix that the CPU kernels multiply by. A row is a list of *segments*: runs of weights that join one
//! chain of a sum. A *step* decodes a segment for each lane, a unit of 8 weights at a time.

use bytemuck::{Zeroable, bytes_of_mut};

use super::simd::{Simd, ZERO, floats_mut};
use crate::formats::int8::{GROUP, Int8};
use crate::formats::packed::Packed;

/// How far the weights are asked for ahead of their use, in bytes.
const AHEAD: usize = 1024;

/// The `n`th weight of each lane's unit, for each `n`.
pub type Unit<S> = [<S as Simd>::Vector; 8];

/// What is left of a matrix. Steps past its end are zeros.
pub trait Matrix: Sync {
    /// In a segment.
    const UNITS: usize = 1;
    /// Segments join these chains in turn. Without a number, each is a chain of its own, and has a scale.
    const CHAINS: Option<usize> = Some(32);

    fn after(&self, segments: usize) -> Self;

    fn step<S: Simd>(&mut self, simd: S) -> Unit<S>;

    #[inline(always)]
    fn unit<S: Simd>(_simd: S, step: &Unit<S>, _unit: usize) -> Unit<S> {
        *step
    }

    #[inline(always)]
    fn scales<S: Simd>(simd: S, _step: &Unit<S>) -> S::Vector {
        simd.splat(1f32.to_bits())
    }
}

/// Reads a step's part of a plane that has so many bytes for each segment.
macro_rules! take {
    ($simd:ident.$read:ident($plane:expr, $each:literal)) => {{
        let (plane, len): (&mut &[u8], _) = ($plane, $each * S::LANES);
        for line in 0..len.div_ceil(64) {
            $simd.prefetch(plane.as_ptr().wrapping_add(AHEAD + 64 * line));
        }
        let spare;
        $simd.$read(match plane.split_off(..len) {
            Some(bytes) => bytes,
            None => {
                spare = padded(plane);
                &spare[..len]
            }
        })
    }};
}

#[cold]
#[inline(never)]
fn padded(rest: &[u8]) -> [u8; 256] {
    let mut padded = [0; 256];
    padded[..rest.len()].copy_from_slice(rest);
    padded
}

pub struct Bf16<'a>(pub &'a [u8]);

impl Matrix for Bf16<'_> {
    #[inline(always)]
    fn after(&self, segments: usize) -> Self {
        Self(&self.0[16 * segments..])
    }

    #[inline(always)]
    fn step<S: Simd>(&mut self, simd: S) -> Unit<S> {
        let [a, b, c, d] = take!(simd.four_words(&mut self.0, 16));
        let [a, b, c, d] = [simd.widen(a), simd.widen(b), simd.widen(c), simd.widen(d)];
        [a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[1]]
    }
}

impl Matrix for Packed<'_> {
    #[inline(always)]
    fn after(&self, segments: usize) -> Self {
        Self { mantissas: &self.mantissas[8 * segments..], offsets: &self.offsets[4 * segments..], ..*self }
    }

    #[inline(always)]
    fn step<S: Simd>(&mut self, simd: S) -> Unit<S> {
        #[cold]
        #[inline(never)]
        fn replace_escapes<S: Simd>(packed: &Packed, pairs: &mut [S::Vector; 4]) {
            let offsets = packed.offsets.as_chunks::<4>().0.iter().take(S::LANES);
            for (lane, _) in offsets.enumerate().filter(|(_, offsets)| **offsets == [0; 4]) {
                let [a, b, c, d, e, f, g, h]: [[u8; 2]; 8] = bytemuck::cast(packed.unit(lane));
                for (vector, pair) in pairs.iter_mut().zip([[a, c], [b, d], [e, g], [f, h]]) {
                    bytes_of_mut(vector)[4 * lane..][..4].copy_from_slice(pair.as_flattened());
                }
            }
        }
        let before = *self;
        let [first, second] = take!(simd.two_words(&mut self.mantissas, 8));
        let offsets = take!(simd.load(&mut self.offsets, 4));
        let base = simd.splat((self.base >> 7 & 0xff) * 0x0101_0101);
        // The exponents of weights 0, 4, 2 and 6, and of 1, 5, 3 and 7.
        let [even, odd] = simd.nibbles(simd.shuffle(offsets, [0, 2, 1, 3]));
        let [even, odd] = [simd.add(even, base), simd.add(odd, base)];
        let mask = simd.splat(0x7f80_7f80);
        // A byte that fills a BF16 has its sign and its mantissa in place.
        let mut pairs = [
            simd.select(mask, simd.shift(even, 7), simd.shuffle(first, [0, 0, 2, 2])),
            simd.select(mask, simd.shift(odd, 7), simd.shuffle(first, [1, 1, 3, 3])),
            simd.select(mask, simd.shift(even, -1), simd.shuffle(second, [0, 0, 2, 2])),
            simd.select(mask, simd.shift(odd, -1), simd.shuffle(second, [1, 1, 3, 3])),
        ];
        if simd.has_zero(offsets) {
            // Copies, so that the usual case stays in registers.
            let (packed, mut replaced) = ({ before }, pairs);
            replace_escapes::<S>(&packed, &mut replaced);
            pairs = replaced;
        }
        let [a, b, c, d] = [simd.widen(pairs[0]), simd.widen(pairs[1]), simd.widen(pairs[2]), simd.widen(pairs[3])];
        [a[0], b[0], a[1], b[1], c[0], d[0], c[1], d[1]]
    }
}

/// From one of its weights on.
pub struct Int8From<'a>(pub Int8<'a>, pub usize);

impl Matrix for Int8From<'_> {
    #[inline(always)]
    fn after(&self, segments: usize) -> Self {
        Self(self.0, self.1 + 8 * segments)
    }

    #[inline(always)]
    fn step<S: Simd>(&mut self, simd: S) -> Unit<S> {
        #[cold]
        #[inline(never)]
        fn of_each_lane<S: Simd>(int8: Int8, first: usize) -> S::Vector {
            let mut scales = [S::Vector::zeroed()];
            let units = (first..int8.codes.len()).step_by(8);
            floats_mut(&mut scales).iter_mut().zip(units).for_each(|(scale, unit)| *scale = int8.scale(unit));
            scales[0]
        }
        let Self(int8, first) = *self;
        self.1 += 8 * S::LANES;
        let mut scales = [S::Vector::zeroed()];
        if first.is_multiple_of(GROUP.min(8 * S::LANES)) && self.1 <= int8.codes.len() {
            for (group, scales) in floats_mut(&mut scales).chunks_mut(GROUP / 8).enumerate() {
                scales.fill(int8.scale(first + GROUP * group));
            }
        } else {
            scales = [of_each_lane::<S>(int8, first)];
        }
        // A code is taken as its lane's highest byte.
        let zero = simd.splat(0);
        let scales = simd.fma(scales[0], simd.splat(0.5f32.powi(24).to_bits()), zero);
        let words = take!(simd.two_words(&mut &int8.codes[first..], 8));
        let mut unit = [zero; 8];
        for (index, weight) in unit.iter_mut().enumerate() {
            let code = simd.shuffle(words[index / 4], [ZERO, ZERO, ZERO, index as u8 % 4]);
            *weight = simd.fma(simd.to_f32(code), scales, zero);
        }
        unit
    }
}

pub struct Mxfp4<'a> {
    codes: &'a [u8],
    scales: &'a [u8],
}

impl<'a> Mxfp4<'a> {
    pub fn new(bytes: &'a [u8], weights: usize) -> Self {
        let (codes, scales) = bytes.split_at(weights / 2);
        Self { codes, scales }
    }
}

impl Matrix for Mxfp4<'_> {
    const UNITS: usize = 4;
    const CHAINS: Option<usize> = None;

    #[inline(always)]
    fn after(&self, segments: usize) -> Self {
        Self { codes: &self.codes[16 * segments..], scales: &self.scales[segments..] }
    }

    /// Each unit's codes, and then the scales.
    #[inline(always)]
    fn step<S: Simd>(&mut self, simd: S) -> Unit<S> {
        let [a, b, c, d] = take!(simd.four_words(&mut self.codes, 16));
        let scales = take!(simd.bytes(&mut self.scales, 1));
        [a, b, c, d, scales, scales, scales, scales]
    }

    #[inline(always)]
    fn unit<S: Simd>(simd: S, step: &Unit<S>, unit: usize) -> Unit<S> {
        simd.e2m1(step[unit])
    }

    /// Times the 2^14 that the codes leave out.
    #[inline(always)]
    fn scales<S: Simd>(simd: S, step: &Unit<S>) -> S::Vector {
        simd.shift(simd.min(simd.add(step[4], simd.splat(14)), simd.splat(254)), 23)
    }
}
