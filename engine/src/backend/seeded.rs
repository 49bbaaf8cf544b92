//! Seeded operands, for checks and benchmarks.

use std::rc::Rc;

use super::formats::{int8, packed};
use super::{Backend, Format, Tensor, Tier, WeightSlice};
use crate::error::Result;
use crate::random::uniform;

pub struct Seeded {
    seed: u64,
    drawn: u64,
}

impl Seeded {
    pub fn new(seed: u64) -> Self {
        Self { seed, drawn: 0 }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() * bound as f64) as usize
    }

    /// Spread evenly around 0, up to `largest`.
    pub fn floats(&mut self, len: usize, largest: f32) -> Vec<f32> {
        (0..len).map(|_| (2.0 * self.next() - 1.0) as f32 * largest).collect()
    }

    pub fn tensor(&mut self, backend: &dyn Backend, count: usize, width: usize, largest: f32) -> Tensor {
        backend.upload(&self.floats(count * width, largest), width)
    }

    /// A matrix that about keeps the size of what it multiplies. MXFP4 uses all 16 codes and several scales.
    pub fn matrix(&mut self, format: Format, outputs: usize, depth: usize) -> Vec<u8> {
        let len = outputs * depth;
        match format {
            Format::Int8 => int8::encode(&self.matrix(Format::Bf16, outputs, depth)).expect("they are finite"),
            Format::Packed { .. } => packed::encode(&self.matrix(Format::Bf16, outputs, depth)).0,
            Format::Bf16 => {
                let weights = self.floats(len, (3.0 / depth as f32).sqrt());
                weights.into_iter().flat_map(|weight| half::bf16::from_f32(weight).to_le_bytes()).collect()
            }
            Format::Mxfp4 => {
                let least_scale = 123 - depth.ilog2() as usize / 2;
                let byte = |i| if i < len / 2 { self.below(256) } else { least_scale + self.below(4) };
                (0..format.bytes(len)).map(byte).map(|byte| byte as u8).collect()
            }
        }
    }

    fn next(&mut self) -> f64 {
        self.drawn += 1;
        uniform(self.seed, self.drawn)
    }
}

/// Puts weights in host memory, at the least aligned address that the back end takes.
pub fn slice(backend: &dyn Backend, bytes: &[u8]) -> Result<WeightSlice> {
    let offset = backend.info().alignment;
    let slice = WeightSlice { buffer: Rc::new(backend.weight_buffer(offset + bytes.len(), Tier::Host)?), offset };
    let host = slice.buffer.host.as_ref().expect("it is host memory");
    host.write(slice.range(bytes.len()), |memory| memory.copy_from_slice(bytes));
    Ok(slice)
}
