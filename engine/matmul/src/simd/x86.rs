#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::{E2M1, E2M1_BYTES, Simd};

#[derive(Clone, Copy)]
pub struct Avx2(());

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }

    methods! {
        halves(self, low: &[u8], high: &[u8]) -> __m256i =
            _mm256_set_m128i(pod_read_unaligned(&high[..16]), pod_read_unaligned(&low[..16]));
        even_and_odd(self, a: __m256i, b: __m256i) -> [__m256i; 2] =
            cast([_mm256_shuffle_ps::<0x88>(cast(a), cast(b)), _mm256_shuffle_ps::<0xdd>(cast(a), cast(b))]);
    }
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512bw")).map(Self)
    }

    methods! {
        even_and_odd(self, a: __m512i, b: __m512i) -> [__m512i; 2] = {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            [_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, self.add(even, self.splat(1)), b)]
        };
    }
}

impl Simd for Avx2 {
    const NAME: &str = "AVX2";
    type Vector = __m256i;
    type Square = [__m256i; 8];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves AVX2 and FMA.
        unsafe { compiled(work) }
    }

    methods! {
        splat(self, bits: u32) -> __m256i = _mm256_set1_epi32(bits.cast_signed());
        repeat(self, bytes: [u8; 16]) -> __m256i = _mm256_broadcastsi128_si256(cast(bytes));
        fma(self, a: __m256i, b: __m256i, c: __m256i) -> __m256i = cast(_mm256_fmadd_ps(cast(a), cast(b), cast(c)));
        to_f32(self, a: __m256i) -> __m256i = cast(_mm256_cvtepi32_ps(a));
        add(self, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        min(self, a: __m256i, b: __m256i) -> __m256i = _mm256_min_epu32(a, b);
        and(self, a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        select(self, mask: __m256i, a: __m256i, b: __m256i) -> __m256i =
            _mm256_or_si256(self.and(mask, a), _mm256_andnot_si256(mask, b));
        shift(self, a: __m256i, count: i32) -> __m256i = match count {
            ..0 => _mm256_srlv_epi32(a, self.splat(count.unsigned_abs())),
            _ => _mm256_sllv_epi32(a, self.splat(count.unsigned_abs())),
        };
        look_up(self, table: __m256i, indices: __m256i) -> __m256i = _mm256_shuffle_epi8(table, indices);
        has_zero(self, a: __m256i) -> bool = _mm256_movemask_epi8(_mm256_cmpeq_epi32(a, self.splat(0))) != 0;
        bytes(self, bytes: &[u8]) -> __m256i = _mm256_cvtepu8_epi32(cast([pod_read_unaligned::<u64>(&bytes[..8]), 0]));
        e2m1(self, codes: __m256i) -> [__m256i; 8] = {
            // Interleaving takes from half of the lanes at a time, so each half is given two bytes of every lane.
            let codes = self.look_up(codes, self.repeat([0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]));
            let [even, odd] = self.nibbles(codes);
            let mut weights = [self.splat(0); 8];
            for (first, nibbles) in [(0, even), (1, odd)] {
                let low = self.look_up(self.repeat(E2M1_BYTES[0]), nibbles);
                let high = self.look_up(self.repeat(E2M1_BYTES[1]), nibbles);
                [weights[first], weights[first + 2]] = self.widen(_mm256_unpacklo_epi8(low, high));
                [weights[first + 4], weights[first + 6]] = self.widen(_mm256_unpackhi_epi8(low, high));
            }
            weights
        };
    }

    #[inline(always)]
    fn two_words(self, bytes: &[u8]) -> [__m256i; 2] {
        self.even_and_odd(self.halves(bytes, &bytes[32..]), self.halves(&bytes[16..], &bytes[48..]))
    }

    #[inline(always)]
    fn four_words(self, bytes: &[u8]) -> [__m256i; 4] {
        let [a, b] = self.even_and_odd(self.halves(bytes, &bytes[64..]), self.halves(&bytes[16..], &bytes[80..]));
        let [c, d] =
            self.even_and_odd(self.halves(&bytes[32..], &bytes[96..]), self.halves(&bytes[48..], &bytes[112..]));
        let [[first, third], [second, fourth]] = [self.even_and_odd(a, c), self.even_and_odd(b, d)];
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m256i; 8]) {
        let rows: [[[u8; 16]; 2]; 8] = cast(*square);
        for (half, columns) in square.as_chunks_mut().0.iter_mut().enumerate() {
            *columns = self.four_words(std::array::from_fn::<_, 8, _>(|row| rows[row][half]).as_flattened());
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
    type Vector = __m512i;
    type Square = [__m512i; 16];

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx2,fma")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves AVX-512BW, which comes only with AVX-512F, and AVX2 and FMA.
        unsafe { compiled(work) }
    }

    methods! {
        splat(self, bits: u32) -> __m512i = _mm512_set1_epi32(bits.cast_signed());
        repeat(self, bytes: [u8; 16]) -> __m512i = _mm512_broadcast_i32x4(cast(bytes));
        fma(self, a: __m512i, b: __m512i, c: __m512i) -> __m512i = cast(_mm512_fmadd_ps(cast(a), cast(b), cast(c)));
        to_f32(self, a: __m512i) -> __m512i = cast(_mm512_cvtepi32_ps(a));
        add(self, a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        min(self, a: __m512i, b: __m512i) -> __m512i = _mm512_min_epu32(a, b);
        and(self, a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        select(self, mask: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_ternarylogic_epi32::<0xca>(mask, a, b);
        shift(self, a: __m512i, count: i32) -> __m512i = match count {
            ..0 => _mm512_srlv_epi32(a, self.splat(count.unsigned_abs())),
            _ => _mm512_sllv_epi32(a, self.splat(count.unsigned_abs())),
        };
        look_up(self, table: __m512i, indices: __m512i) -> __m512i = _mm512_shuffle_epi8(table, indices);
        has_zero(self, a: __m512i) -> bool = _mm512_testn_epi32_mask(a, a) != 0;
        bytes(self, bytes: &[u8]) -> __m512i = _mm512_cvtepu8_epi32(pod_read_unaligned(&bytes[..16]));
        e2m1(self, codes: __m512i) -> [__m512i; 8] = {
            let mut weights = [codes; 8];
            for (code, weight) in (0..).zip(&mut weights) {
                // The permutation looks at the low four bits alone.
                *weight = _mm512_permutexvar_epi32(self.shift(codes, -4 * code), cast(E2M1));
            }
            weights
        };
    }

    #[inline(always)]
    fn two_words(self, bytes: &[u8]) -> [__m512i; 2] {
        self.even_and_odd(self.load(bytes), self.load(&bytes[64..]))
    }

    #[inline(always)]
    fn four_words(self, bytes: &[u8]) -> [__m512i; 4] {
        let [[a, b], [c, d]] = [self.two_words(bytes), self.two_words(&bytes[128..])];
        let [[first, third], [second, fourth]] = [self.even_and_odd(a, c), self.even_and_odd(b, d)];
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m512i; 16]) {
        for _ in 0..4 {
            let rows = *square;
            for pair in 0..8 {
                [square[pair], square[pair + 8]] = self.even_and_odd(rows[2 * pair], rows[2 * pair + 1]);
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}
