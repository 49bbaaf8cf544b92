//! The few vector instructions that the matrix kernels are written in, for each instruction set.

#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod scalar;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use bytemuck::{Pod, cast};

/// Weights are decoded this many at a time.
pub const BLOCK: usize = 32;

/// A value of this type proves that the processor has its instructions.
///
/// A decoder may return a block's weights in any fixed order; the activations are arranged to match.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &str;
    type Vector: Pod + Send + Sync;
    /// [`BLOCK`] f32, as vectors.
    type Block: Pod + AsRef<[Self::Vector]>;

    /// Compiles `work`, and all that is inlined into it, for this instruction set.
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    /// `a × b + c`
    fn fma(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// The sum of each vector's lanes, in the same order for all four.
    fn sums(self, vectors: [Self::Vector; 4]) -> [f32; 4];

    fn bf16(self, bytes: &[u8; 2 * BLOCK]) -> Self::Block;

    fn mxfp4(self, codes: &[u8; BLOCK / 2], scale: u8) -> Self::Block;

    /// As [`bf16`](Self::bf16) would give the same weights, if no unit of them escapes.
    fn packed(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> Self::Block;

    /// In the order of the columns. Compilers make good vector code of this.
    #[inline(always)]
    fn int8(self, codes: &[u8; BLOCK], scale: f32) -> Self::Block {
        let mut weights = [0.0; BLOCK];
        for (weight, code) in weights.iter_mut().zip(codes) {
            *weight = f32::from(code.cast_signed()) * scale;
        }
        cast(weights)
    }

    /// Asks for the cache line at an address, which need not be valid.
    fn prefetch(self, _address: *const u8) {}
}

/// The weight of each E2M1 code under each scale byte. A model uses only a few of the rows.
pub static MXFP4: [[f32; 16]; 256] = {
    let mut table = [[0.0; 16]; 256];
    let mut i = 0;
    while i < 256 * 8 {
        let scale = i / 8;
        let code = i % 8;
        let power = f64::from_bits((1023 + scale as u64 - 127) << 52);
        table[scale][code] = ([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code] * power) as f32;
        table[scale][code + 8] = -table[scale][code];
        i += 1;
    }
    table
};

/// The same weights, which are exact in BF16, as their low and their high bytes: tables for byte shuffles.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static MXFP4_BYTES: [[[u8; 16]; 2]; 256] = {
    let mut table = [[[0; 16]; 2]; 256];
    let mut i = 0;
    while i < 256 * 16 {
        let scale = i / 16;
        let code = i % 16;
        [_, _, table[scale][0][code], table[scale][1][code]] = MXFP4[scale][code].to_le_bytes();
        i += 1;
    }
    table
};
