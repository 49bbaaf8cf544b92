//! A lossy form: a signed byte for each weight, then a BF16 scale for each group. Their product is exact in f32.

use half::bf16;

use super::bf16_at;

pub const GROUP: usize = 64;

pub fn bytes(weights: usize) -> usize {
    (weights + 2 * weights.div_ceil(GROUP)).next_multiple_of(16)
}

/// `None` if a weight is not finite.
pub fn encode(bf16: &[u8]) -> Option<Vec<u8>> {
    let weights = bf16.len() / 2;
    let mut encoded = vec![0; bytes(weights)];
    let (codes, scales) = encoded.split_at_mut(weights);
    for ((group, codes), scale) in bf16.chunks(2 * GROUP).zip(codes.chunks_mut(GROUP)).zip(scales.as_chunks_mut().0) {
        let sizes = group.as_chunks().0.iter().map(|bits| u16::from_le_bytes(*bits) & 0x7fff);
        let largest = sizes.max().map(bf16::from_bits).filter(|largest| largest.is_finite())?;
        // Rounded up, so that the largest weight fits.
        let step = ((largest.to_f32() / 127.0).to_bits() + 0xffff) & !0xffff;
        *scale = ((step >> 16) as u16).to_le_bytes();
        for (index, code) in codes.iter_mut().enumerate() {
            let steps = bf16_at(group, index) / f32::from_bits(step);
            *code = ((steps + 0.5f32.copysign(steps)) as i8).cast_unsigned();
        }
    }
    Some(encoded)
}

#[derive(Clone, Copy)]
pub struct Int8<'a> {
    pub codes: &'a [u8],
    scales: &'a [u8],
}

impl<'a> Int8<'a> {
    pub fn new(bytes: &'a [u8], weights: usize) -> Self {
        let (codes, scales) = bytes.split_at(weights);
        Self { codes, scales }
    }

    #[inline(always)]
    pub fn scale(&self, index: usize) -> f32 {
        bf16_at(self.scales, index / GROUP)
    }

    /// The plain decoder, which the kernels' are held to.
    pub fn weight(&self, index: usize) -> f32 {
        f32::from(self.codes[index].cast_signed()) * self.scale(index)
    }
}
