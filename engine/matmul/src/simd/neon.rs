#![allow(unsafe_code)]

use std::arch::aarch64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::{E2M1_BYTES, Simd};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

type Vector = uint32x4_t;

impl Simd for Neon {
    const NAME: &str = "NEON";
    type Vector = Vector;
    type Square = [Vector; 4];

    /// Every 64-bit Arm target is compiled with NEON.
    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> Vector {
        cast(bytes)
    }

    methods! {
        splat(self, bits: u32) -> Vector = vdupq_n_u32(bits);
        fma(self, a: Vector, b: Vector, c: Vector) -> Vector = cast(vfmaq_f32(cast(c), cast(a), cast(b)));
        to_f32(self, a: Vector) -> Vector = cast(vcvtq_f32_s32(cast(a)));
        add(self, a: Vector, b: Vector) -> Vector = vaddq_u32(a, b);
        min(self, a: Vector, b: Vector) -> Vector = vminq_u32(a, b);
        and(self, a: Vector, b: Vector) -> Vector = vandq_u32(a, b);
        select(self, mask: Vector, a: Vector, b: Vector) -> Vector = vbslq_u32(mask, a, b);
        shift(self, a: Vector, count: i32) -> Vector = vshlq_u32(a, vdupq_n_s32(count));
        look_up(self, table: Vector, indices: Vector) -> Vector = cast(vqtbl1q_u8(cast(table), cast(indices)));
        has_zero(self, a: Vector) -> bool = vminvq_u32(a) == 0;
        bytes(self, bytes: &[u8]) -> Vector =
            vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(pod_read_unaligned::<u32>(&bytes[..4]).into()))));
        two_words(self, bytes: &[u8]) -> [Vector; 2] = {
            let [a, b] = pod_read_unaligned(&bytes[..32]);
            [vuzp1q_u32(a, b), vuzp2q_u32(a, b)]
        };
        four_words(self, bytes: &[u8]) -> [Vector; 4] = {
            let [a, b] = self.two_words(bytes);
            let [c, d] = self.two_words(&bytes[32..]);
            [vuzp1q_u32(a, c), vuzp1q_u32(b, d), vuzp2q_u32(a, c), vuzp2q_u32(b, d)]
        };
        e2m1(self, codes: Vector) -> [Vector; 8] = {
            let [low, high]: [uint8x16_t; 2] = cast(E2M1_BYTES);
            let codes = cast(codes);
            let mut weights = [vdupq_n_u32(0); 8];
            for (first, nibbles) in [(0, vandq_u8(codes, vdupq_n_u8(15))), (1, vshrq_n_u8::<4>(codes))] {
                let [low, high] = [vqtbl1q_u8(low, nibbles), vqtbl1q_u8(high, nibbles)];
                [weights[first], weights[first + 4]] = self.widen(cast(vtrn1q_u8(low, high)));
                [weights[first + 2], weights[first + 6]] = self.widen(cast(vtrn2q_u8(low, high)));
            }
            weights
        };
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Vector; 4]) {
        *square = self.four_words(bytemuck::bytes_of(square));
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes no register or memory.
        unsafe { std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
    }
}
