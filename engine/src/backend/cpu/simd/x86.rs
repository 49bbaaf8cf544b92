#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{BLOCK, MXFP4, MXFP4_BYTES, Simd};

#[derive(Clone, Copy)]
pub struct Avx2(());

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }

    /// Sixteen BF16 as their even and their odd elements.
    #[inline(always)]
    fn widen(self, pairs: __m256i) -> [__m256; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe { [cast(_mm256_slli_epi32::<16>(pairs)), cast(_mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)))] }
    }

    /// Packed weights as BF16, sixteen to a vector.
    #[inline(always)]
    fn unpack(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> [__m256i; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let offsets = _mm256_broadcastsi128_si256(cast(*offsets));
            let mut halves = [_mm256_set1_epi32(base.cast_signed()); 2];
            for (half, mantissas) in cast::<_, [__m128i; 2]>(*mantissas).into_iter().enumerate() {
                // Both weights of a pair get its byte, and a product moves each one's four bits to the exponent.
                let places: [u32; 8] = std::array::from_fn(|pair| 0x8000_8000 + 0x0001_0001 * (8 * half + pair) as u32);
                let moved =
                    _mm256_mullo_epi16(_mm256_shuffle_epi8(offsets, cast(places)), _mm256_set1_epi32(0x0008_0080));
                let exponents = _mm256_add_epi16(_mm256_and_si256(moved, _mm256_set1_epi16(0x0780)), halves[half]);
                let signed = _mm256_and_si256(_mm256_cvtepi8_epi16(mantissas), _mm256_set1_epi16(!0x7f80));
                halves[half] = _mm256_or_si256(signed, exponents);
            }
            halves
        }
    }
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(Self)
    }
}

impl Simd for Avx2 {
    const NAME: &str = "AVX2";
    type Vector = __m256;
    type Block = [__m256; 4];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves AVX2 and FMA.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    fn fma(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: `self` proves FMA.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }
    }

    #[inline(always)]
    fn bf16(self, bytes: &[u8; 2 * BLOCK]) -> Self::Block {
        let [first, second]: [__m256i; 2] = cast(*bytes);
        cast([self.widen(first), self.widen(second)])
    }

    #[inline(always)]
    fn packed(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> Self::Block {
        self.bf16(&cast(self.unpack(mantissas, offsets, base)))
    }

    #[inline(always)]
    fn mxfp4(self, codes: &[u8; BLOCK / 2], scale: u8) -> Self::Block {
        let [low, high] = &MXFP4_BYTES[usize::from(scale)];
        // SAFETY: `self` proves AVX2.
        unsafe {
            let twice = _mm256_broadcastsi128_si256(cast(*codes));
            let shifted = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
            let nibbles = _mm256_and_si256(shifted, _mm256_set1_epi8(15));
            let low = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*low)), nibbles);
            let high = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*high)), nibbles);
            cast([self.widen(_mm256_unpacklo_epi8(low, high)), self.widen(_mm256_unpackhi_epi8(low, high))])
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

impl Simd for Avx512 {
    const NAME: &str = "AVX-512";
    type Vector = __m512;
    type Block = [__m512; 2];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx2,fma")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves AVX-512F, AVX2 and FMA.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    fn fma(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn sums(self, vectors: [__m512; 4]) -> [f32; 4] {
        let [a0, a1, b0, b1, c0, c1, d0, d1]: [__m256; 8] = cast(vectors);
        // SAFETY: `self` proves AVX2.
        self.0.sums(unsafe {
            [_mm256_add_ps(a0, a1), _mm256_add_ps(b0, b1), _mm256_add_ps(c0, c1), _mm256_add_ps(d0, d1)]
        })
    }

    #[inline(always)]
    fn bf16(self, bytes: &[u8; 2 * BLOCK]) -> Self::Block {
        let pairs: __m512i = cast(*bytes);
        // SAFETY: `self` proves AVX-512F.
        unsafe { [cast(_mm512_slli_epi32::<16>(pairs)), cast(_mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)))] }
    }

    #[inline(always)]
    fn packed(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> Self::Block {
        let [first, second] = self.0.unpack(mantissas, offsets, base);
        // SAFETY: `self` proves AVX-512F.
        self.bf16(&cast(unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second) }))
    }

    #[inline(always)]
    fn mxfp4(self, codes: &[u8; BLOCK / 2], scale: u8) -> Self::Block {
        let table: __m512 = cast(MXFP4[usize::from(scale)]);
        // SAFETY: `self` proves AVX-512F.
        unsafe {
            // The permutation looks at the low four bits alone.
            let bytes = _mm512_cvtepu8_epi32(cast(*codes));
            [_mm512_permutexvar_ps(bytes, table), _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), table)]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}
