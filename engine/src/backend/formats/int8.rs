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

    #[cfg(test)]
    pub fn weight(&self, index: usize) -> f32 {
        f32::from(self.codes[index].cast_signed()) * self.scale(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Format;
    use crate::backend::seeded::Seeded;

    #[test]
    fn each_weight_is_within_half_a_step_of_its_own_group() {
        let mut bf16 = Seeded::new(1).matrix(Format::Bf16, 7, 104);
        bf16[..2 * GROUP].fill(0);
        bf16[2 * GROUP..][..2].copy_from_slice(&bf16::from_f32(-900.0).to_le_bytes());
        let encoded = encode(&bf16).unwrap();
        for index in 0..7 * 104 {
            let largest = [0.0, 900.0].get(index / GROUP).copied().unwrap_or((3.0f32 / 104.0).sqrt());
            let error = Int8::new(&encoded, 7 * 104).weight(index) - bf16_at(&bf16, index);
            assert!(error.abs() <= largest / 250.0, "weight {index} is off by {error}");
        }
        bf16[..2].copy_from_slice(&bf16::NAN.to_le_bytes());
        assert_eq!(encode(&bf16), None);
    }
}
