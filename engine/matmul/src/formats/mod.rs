//! How a matrix of weights is stored, row by row. `docs/storage.md` has the converted forms, which users keep.

pub mod int8;
pub mod packed;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Bf16,
    /// All the 4-bit codes, then a scale byte for each block of 32.
    Mxfp4,
    Packed {
        escapes: usize,
    },
    Int8,
}

impl Format {
    pub fn bytes(self, weights: usize) -> usize {
        match self {
            Self::Bf16 => 2 * weights,
            Self::Mxfp4 => weights / 2 + weights / 32,
            Self::Packed { escapes } => packed::bytes(weights, escapes),
            Self::Int8 => int8::bytes(weights),
        }
    }

    /// This format, for a matrix that takes so many bytes, if it can.
    pub fn sized(self, weights: usize, bytes: usize) -> Option<Self> {
        let escapes = bytes.saturating_sub(packed::bytes(weights, 0)) / size_of::<packed::Unit>();
        let format = if matches!(self, Self::Packed { .. }) { Self::Packed { escapes } } else { self };
        (format.bytes(weights) == bytes).then_some(format)
    }

    /// Without what differs from one matrix to the next.
    pub fn kind(self) -> Self {
        if matches!(self, Self::Packed { .. }) { Self::Packed { escapes: 0 } } else { self }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "BF16",
            Self::Mxfp4 => "MXFP4",
            Self::Packed { .. } => "packed",
            Self::Int8 => "int8",
        }
    }
}

#[inline(always)]
pub fn bf16_at(bytes: &[u8], index: usize) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes.as_chunks().0[index])) << 16)
}
