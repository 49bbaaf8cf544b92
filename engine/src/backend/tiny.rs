//! GPUs may flush subnormals, which the CPU keeps. If no weight or input but 0 is under 2^-40, no sum is subnormal.

use super::Format;
use super::formats::int8::GROUP;
use super::formats::packed::{self, Packed};
use crate::backend::cpu::vectorized;

/// The exponent of 2^-40, as f32, BF16 and MXFP4's scales have it.
const LEAST: u8 = 127 - 40;

#[inline(always)]
fn any<T>(items: &[T], is_tiny: impl Fn(&T) -> bool) -> bool {
    vectorized(
        #[inline(always)]
        || items.iter().fold(false, |any, item| any | is_tiny(item)),
    )
}

fn in_bf16(bytes: &[u8]) -> bool {
    any(bytes.as_chunks().0, |bits| (1..u16::from(LEAST) << 7).contains(&(u16::from_le_bytes(*bits) & 0x7fff)))
}

pub fn is_among(values: &[f32]) -> bool {
    any(values, |value| (1..u32::from(LEAST) << 23).contains(&(value.to_bits() & !(1 << 31))))
}

/// Whether a matrix of so many weights may have one.
pub fn may_be_in(format: Format, bytes: &[u8], weights: usize) -> bool {
    match format {
        Format::Bf16 => in_bf16(bytes),
        Format::Mxfp4 => any(&bytes[weights / 2..], |scale| *scale <= LEAST),
        Format::Int8 => in_bf16(&bytes[weights..][..2 * weights.div_ceil(GROUP)]),
        Format::Packed { .. } => {
            ((Packed::new(bytes, weights).base >> 7) as u8) < LEAST || in_bf16(&bytes[packed::bytes(weights, 0)..])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::formats::int8;
    use crate::backend::seeded::Seeded;

    #[test]
    fn tiny_numbers_are_found_in_every_format_and_zeros_are_not_tiny() {
        for (value, is_tiny) in [(0.0, false), (-0.0, false), (1e-9, false), (-1e-13, true), (1e-37, true)] {
            let mut bf16 = Seeded::new(1).matrix(Format::Bf16, 4, 128);
            bf16[128..256].copy_from_slice(&half::bf16::from_f32(value).to_le_bytes().repeat(64));
            let (packed, escapes) = packed::encode(&bf16);
            let int8 = int8::encode(&bf16).unwrap();
            let forms = [(Format::Packed { escapes }, packed), (Format::Int8, int8), (Format::Bf16, bf16)];
            assert_eq!(forms.map(|(format, bytes)| may_be_in(format, &bytes, 512)), [is_tiny; 3], "{value}");
            assert_eq!(is_among(&[1.0, value]), is_tiny);
        }
        let mxfp4 = |scale| may_be_in(Format::Mxfp4, &[&[0; 16][..], &[scale]].concat(), 32);
        assert_eq!([80, 120].map(mxfp4), [true, false]);
    }
}
