//! What each instruction means, in plain Rust. It is also the fallback for processors without the others.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};

use super::{E2M1, Simd};

/// A processor that ends up here would have to fuse in software. Some GPUs do not fuse either.
#[derive(Clone, Copy)]
pub struct Portable;

type Vector = [u32; 4];

#[inline(always)]
fn words<const N: usize>(bytes: &[u8]) -> [Vector; N] {
    from_fn(|word| from_fn(|lane| pod_read_unaligned(&bytes[4 * (lane * N + word)..][..4])))
}

impl Simd for Portable {
    const NAME: &str = "portable";
    const FUSED: bool = false;
    type Vector = Vector;
    type Square = [Vector; 4];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Vector {
        [bits; 4]
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> Vector {
        cast(bytes)
    }

    #[inline(always)]
    fn fma(self, a: Vector, b: Vector, c: Vector) -> Vector {
        let [a, b, c]: [[f32; 4]; 3] = cast([a, b, c]);
        from_fn(|lane| (a[lane] * b[lane] + c[lane]).to_bits())
    }

    #[inline(always)]
    fn to_f32(self, a: Vector) -> Vector {
        a.map(|a| (a.cast_signed() as f32).to_bits())
    }

    #[inline(always)]
    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn min(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane].min(b[lane]))
    }

    #[inline(always)]
    fn and(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn select(self, mask: Vector, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] & mask[lane] | b[lane] & !mask[lane])
    }

    #[inline(always)]
    fn shift(self, a: Vector, count: i32) -> Vector {
        a.map(|a| if count < 0 { a >> -count } else { a << count })
    }

    #[inline(always)]
    fn look_up(self, table: Vector, indices: Vector) -> Vector {
        let [table, indices]: [[u8; 16]; 2] = cast([table, indices]);
        cast(indices.map(|index| table.get(usize::from(index)).copied().unwrap_or(0)))
    }

    #[inline(always)]
    fn has_zero(self, a: Vector) -> bool {
        a.contains(&0)
    }

    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> Vector {
        from_fn(|lane| bytes[lane].into())
    }

    #[inline(always)]
    fn two_words(self, bytes: &[u8]) -> [Vector; 2] {
        words(bytes)
    }

    #[inline(always)]
    fn four_words(self, bytes: &[u8]) -> [Vector; 4] {
        words(bytes)
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Vector; 4]) {
        *square = from_fn(|row| square.map(|vector| vector[row]));
    }

    #[inline(always)]
    fn e2m1(self, codes: Vector) -> [Vector; 8] {
        from_fn(|code| codes.map(|word| E2M1[(word >> (4 * code) & 15) as usize].to_bits()))
    }
}
