#![allow(unsafe_code)]

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{BLOCK, MXFP4_BYTES, Simd};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    /// Eight BF16 as their even and their odd elements.
    #[inline(always)]
    fn widen(self, pairs: uint8x16_t) -> [float32x4_t; 2] {
        // SAFETY: `self` proves NEON.
        unsafe { [cast(vshlq_n_u32::<16>(cast(pairs))), cast(vandq_u32(cast(pairs), vdupq_n_u32(!0xffff)))] }
    }

    /// The weights of sixteen codes.
    #[inline(always)]
    fn look_up(self, nibbles: uint8x16_t, [low, high]: [uint8x16_t; 2]) -> [[float32x4_t; 2]; 2] {
        // SAFETY: `self` proves NEON.
        unsafe {
            let low = vqtbl1q_u8(low, nibbles);
            let high = vqtbl1q_u8(high, nibbles);
            [self.widen(vzip1q_u8(low, high)), self.widen(vzip2q_u8(low, high))]
        }
    }
}

impl Simd for Neon {
    const NAME: &str = "NEON";
    type Vector = float32x4_t;
    type Block = [float32x4_t; 8];

    /// Every 64-bit Arm target is compiled with NEON.
    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn fma(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: `self` proves NEON.
        unsafe { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [float32x4_t; 4]) -> [f32; 4] {
        // SAFETY: `self` proves NEON.
        cast(unsafe { vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)) })
    }

    #[inline(always)]
    fn bf16(self, bytes: &[u8; 2 * BLOCK]) -> Self::Block {
        let [a, b, c, d]: [uint8x16_t; 4] = cast(*bytes);
        cast([self.widen(a), self.widen(b), self.widen(c), self.widen(d)])
    }

    #[inline(always)]
    fn packed(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> Self::Block {
        // SAFETY: `self` proves NEON.
        unsafe {
            let offsets = cast(*offsets);
            let [even, odd] = [vandq_u8(offsets, vdupq_n_u8(15)), vshrq_n_u8::<4>(offsets)];
            let base = vdupq_n_u8((base >> 7) as u8);
            let [first, second]: [uint8x16_t; 2] = cast(*mantissas);
            let mut block = [[[vdupq_n_f32(0.0); 2]; 2]; 2];
            for (half, (mantissas, offsets)) in
                [(first, vzip1q_u8(even, odd)), (second, vzip2q_u8(even, odd))].into_iter().enumerate()
            {
                // The exponent's last bit goes over the mantissa, and the rest under the sign.
                let exponents = vaddq_u8(offsets, base);
                let (low, high) = (vsliq_n_u8::<7>(mantissas, exponents), vsriq_n_u8::<1>(mantissas, exponents));
                block[half] = [self.widen(vzip1q_u8(low, high)), self.widen(vzip2q_u8(low, high))];
            }
            cast(block)
        }
    }

    #[inline(always)]
    fn mxfp4(self, codes: &[u8; BLOCK / 2], scale: u8) -> Self::Block {
        let table = cast(MXFP4_BYTES[usize::from(scale)]);
        let codes = cast(*codes);
        // SAFETY: `self` proves NEON.
        let (even, odd) = unsafe { (vandq_u8(codes, vdupq_n_u8(15)), vshrq_n_u8::<4>(codes)) };
        cast([self.look_up(even, table), self.look_up(odd, table)])
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes no register or memory.
        unsafe { std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
    }
}
