//! BF16 in three quarters of the bytes, with every bit kept.
//!
//! Nearly all of a trained matrix's exponents fit a window of 16, so a weight becomes a byte of sign and mantissa and
//! a 4-bit offset. A *unit* of 8 weights that does not fit *escapes*: its offsets are all 0, and its first four bytes
//! say where it is kept whole.

use std::array::from_fn;

pub const HEADER: usize = 16;
/// The share of units that escape in a trained model.
pub const USUAL_ESCAPES: f64 = 0.0013;

/// Eight BF16.
pub type Unit = [u8; 16];

pub fn bytes(weights: usize, escapes: usize) -> usize {
    (HEADER + weights + weights / 2).next_multiple_of(size_of::<Unit>()) + escapes * size_of::<Unit>()
}

/// The most bytes for so many of BF16. With more escapes than that leaves room for, a packed matrix is also slower.
pub fn worthwhile(bf16: usize) -> usize {
    bf16 / 5 * 4
}

fn exponent([low, high]: [u8; 2]) -> u8 {
    high << 1 | low >> 7
}

/// The start of the window that holds the most exponents.
fn best_base<'a>(weights: impl Iterator<Item = &'a [u8; 2]>) -> u8 {
    let mut counts = [0usize; 256];
    weights.for_each(|&weight| counts[usize::from(exponent(weight))] += 1);
    (0..=240).max_by_key(|&base| counts[usize::from(base)..][..16].iter().sum::<usize>()).expect("there are windows")
}

/// Returns the bytes, and how many units escaped.
pub fn encode(bf16: &[u8]) -> (Vec<u8>, usize) {
    let weights = bf16.len() / 2;
    let mut packed = vec![0; bytes(weights, weights / 8)];
    let escapes = encode_with(best_base(bf16.as_chunks().0.iter()), bf16, &mut packed).expect("all may escape");
    packed.truncate(bytes(weights, escapes));
    (packed, escapes)
}

/// Quicker, as it takes its window from a sample. Returns how many units escaped, or `None` if there is no room for them.
#[inline(always)]
pub fn encode_into(bf16: &[u8], packed: &mut [u8]) -> Option<usize> {
    let sample = bf16.as_chunks().0.chunks(32).step_by(1 + (bf16.len() >> 19)).flatten();
    encode_with(best_base(sample), bf16, packed)
}

#[inline(always)]
fn encode_with(base: u8, bf16: &[u8], packed: &mut [u8]) -> Option<usize> {
    let weights = bf16.len() / 2;
    let (planes, escaped) = packed.split_at_mut_checked(bytes(weights, 0))?;
    let first_escape = planes.len() / size_of::<Unit>();
    planes[..4].copy_from_slice(&(u32::from(base) * 0x0080_0080).to_le_bytes());
    let (mantissas, offsets) = planes[HEADER..].split_at_mut(weights);
    let mut escapes = 0;
    // A stretch at a time, in loops that become vector code.
    let mut wide = [0u8; 1024];
    for ((bf16, mantissas), offsets) in bf16.chunks(2048).zip(mantissas.chunks_mut(1024)).zip(offsets.chunks_mut(512)) {
        for ((&[low, high], mantissa), wide) in bf16.as_chunks().0.iter().zip(&mut *mantissas).zip(&mut wide) {
            *mantissa = high & 0x80 | low & 0x7f;
            *wide = exponent([low, high]).wrapping_sub(base);
        }
        for (pair, [even, odd]) in offsets.iter_mut().zip(wide.as_chunks().0).take(mantissas.len() / 2) {
            *pair = even | odd << 4;
        }
        for (unit, wide) in wide[..mantissas.len()].as_chunks().0.iter().enumerate() {
            let wide = u64::from_le_bytes(*wide);
            if wide == 0 || wide & 0xf0f0_f0f0_f0f0_f0f0 != 0 {
                mantissas.as_chunks_mut().0[unit] = ((first_escape + escapes) as u64).to_le_bytes();
                offsets.as_chunks_mut().0[unit] = [0; 4];
                *escaped.as_chunks_mut::<16>().0.get_mut(escapes)? = bf16.as_chunks().0[unit];
                escapes += 1;
            }
        }
    }
    Some(escapes)
}

#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub bytes: &'a [u8],
    /// In the places of a pair of BF16's exponents.
    pub base: u32,
    pub mantissas: &'a [u8],
    pub offsets: &'a [u8],
}

impl<'a> Packed<'a> {
    pub fn new(bytes: &'a [u8], weights: usize) -> Self {
        let (mantissas, rest) = bytes[HEADER..].split_at(weights);
        Self { bytes, base: u32::from_le_bytes(bytes.as_chunks().0[0]), mantissas, offsets: &rest[..weights / 2] }
    }

    /// The plain decoder, which the kernels' are held to.
    pub fn unit(&self, index: usize) -> Unit {
        let mantissas = self.mantissas.as_chunks::<8>().0[index];
        let offsets = self.offsets.as_chunks::<4>().0[index];
        if offsets == [0; 4] {
            return self.bytes.as_chunks().0[u64::from_le_bytes(mantissas) as usize];
        }
        let weight = |i: usize| {
            let byte = u16::from(mantissas[i]);
            let offset = u16::from(offsets[i / 2] >> (i % 2 * 4) & 15);
            (((byte & 0x80) << 8 | byte & 0x7f) + self.base as u16 + (offset << 7)).to_le_bytes()
        };
        bytemuck::cast::<[[u8; 2]; 8], _>(from_fn(weight))
    }
}
