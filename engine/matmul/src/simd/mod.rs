//! The few vector instructions that the matrix kernels are written in, for each instruction set.

/// Implements methods whose instructions touch only registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($($name:ident($this:ident, $($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($this, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the processor has them.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// A value of this type proves that the processor has its instructions.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &str;
    /// Whether `fma` rounds only once.
    const FUSED: bool = true;
    const LANES: usize = size_of::<Self::Vector>() / 4;
    /// Its lanes are f32 or u32, as each operation says.
    type Vector: Pod + Send + Sync;
    /// A vector for each lane.
    type Square: Pod + AsRef<[Self::Vector]> + AsMut<[Self::Vector]>;

    /// Compiles `work`, and all that is inlined into it, for this instruction set.
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, bits: u32) -> Self::Vector;

    /// The same 16 bytes again and again.
    fn repeat(self, bytes: [u8; 16]) -> Self::Vector;

    /// `a × b + c`, in f32.
    fn fma(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// From i32.
    fn to_f32(self, a: Self::Vector) -> Self::Vector;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The bits of `a` where the mask has ones, and of `b` elsewhere.
    fn select(self, mask: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// To the left, or to the right if the count is negative. It should be a constant.
    fn shift(self, a: Self::Vector, count: i32) -> Self::Vector;

    /// Each byte is looked up among the same 16 of the table. An index of [`ZERO`] gives 0.
    fn look_up(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;

    fn has_zero(self, a: Self::Vector) -> bool;

    /// A byte in each lane.
    fn bytes(self, bytes: &[u8]) -> Self::Vector;

    /// Each lane takes 8 bytes in turn: its first word, and its second.
    fn two_words(self, bytes: &[u8]) -> [Self::Vector; 2];

    /// Likewise for 16 bytes.
    fn four_words(self, bytes: &[u8]) -> [Self::Vector; 4];

    fn transpose(self, square: &mut Self::Square);

    /// Each lane's eight E2M1 codes, low nibble first, as [`E2M1`] has them.
    fn e2m1(self, codes: Self::Vector) -> [Self::Vector; 8];

    /// Asks for the cache line at an address, which need not be valid.
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> Self::Vector {
        bytemuck::pod_read_unaligned(&bytes[..4 * Self::LANES])
    }

    /// A pair of BF16 in each lane, as two f32.
    #[inline(always)]
    fn widen(self, pairs: Self::Vector) -> [Self::Vector; 2] {
        [self.shift(pairs, 16), self.and(pairs, self.splat(0xffff_0000))]
    }

    /// The low and the high nibble of each byte.
    #[inline(always)]
    fn nibbles(self, bytes: Self::Vector) -> [Self::Vector; 2] {
        let mask = self.splat(0x0f0f_0f0f);
        [self.and(bytes, mask), self.and(self.shift(bytes, -4), mask)]
    }

    /// Rearranges the bytes of each lane.
    #[inline(always)]
    fn shuffle(self, a: Self::Vector, bytes: [u8; 4]) -> Self::Vector {
        let lane = |first: u32| u32::from_le_bytes(bytes) + first * 0x0101_0101;
        self.look_up(a, self.repeat(bytemuck::cast([lane(0), lane(4), lane(8), lane(12)])))
    }
}

pub const ZERO: u8 = 0x80;

/// What each code means, times 2^-14 as in the shaders.
pub const E2M1: [f32; 16] = {
    let mut table = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
    let mut code = 0;
    while code < 16 {
        table[code] /= 16384.0;
        code += 1;
    }
    table
};

/// They are exact in BF16, so two tables of bytes hold them: the low, and the high.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const E2M1_BYTES: [[u8; 16]; 2] = {
    let mut table = [[0; 16]; 2];
    let mut code = 0;
    while code < 16 {
        [_, _, table[0][code], table[1][code]] = E2M1[code].to_le_bytes();
        code += 1;
    }
    table
};

#[inline(always)]
pub fn floats<V: Pod>(vectors: &[V]) -> &[f32] {
    cast_slice(vectors)
}

#[inline(always)]
pub fn floats_mut<V: Pod>(vectors: &mut [V]) -> &mut [f32] {
    cast_slice_mut(vectors)
}
