//! The plain reference for the vector kernels, and the fallback for processors without them.

use std::array::from_fn;

use super::{BLOCK, MXFP4, Simd};

#[derive(Clone, Copy)]
pub struct Scalar;

impl Simd for Scalar {
    const NAME: &str = "scalar";
    type Vector = f32;
    type Block = [f32; BLOCK];

    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    /// Not fused: a processor that ends up here would have to do that in software.
    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    fn sums(self, vectors: [f32; 4]) -> [f32; 4] {
        vectors
    }

    fn bf16(self, bytes: &[u8; 2 * BLOCK]) -> Self::Block {
        from_fn(|i| f32::from_le_bytes([0, 0, bytes[2 * i], bytes[2 * i + 1]]))
    }

    fn packed(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> Self::Block {
        from_fn(|i| {
            let byte = u32::from(mantissas[i]);
            let offset = u32::from(offsets[i / 2] >> (i % 2 * 4) & 15);
            f32::from_bits((((byte & 0x80) << 8 | byte & 0x7f) + (base & 0xffff) + (offset << 7)) << 16)
        })
    }

    fn mxfp4(self, codes: &[u8; BLOCK / 2], scale: u8) -> Self::Block {
        from_fn(|i| MXFP4[usize::from(scale)][usize::from(codes[i / 2] >> (i % 2 * 4) & 15)])
    }
}
