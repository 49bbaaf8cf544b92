//! The self-check must be able to fail. These are the faults that it is there to catch.

use super::simd::scalar::Scalar;
use super::*;

#[derive(Clone, Copy)]
enum Faulty {
    /// As a GPU does that flushes subnormals.
    LosesHalves,
    /// As a compiler does that reorders one kernel's sums.
    RoundsByPlace,
}

impl Simd for Faulty {
    const NAME: &str = "faulty";
    type Vector = f32;
    type Block = [f32; BLOCK];

    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        Scalar.fma(a, b, c)
    }

    fn sums(self, [first, b, c, d]: [f32; 4]) -> [f32; 4] {
        [if matches!(self, Self::RoundsByPlace) { first.next_up() } else { first }, b, c, d]
    }

    fn bf16(self, bytes: &[u8; 2 * BLOCK]) -> Self::Block {
        Scalar.bf16(bytes)
    }

    fn packed(self, mantissas: &[u8; BLOCK], offsets: &[u8; BLOCK / 2], base: u32) -> Self::Block {
        Scalar.packed(mantissas, offsets, base)
    }

    fn mxfp4(self, codes: &[u8; BLOCK / 2], scale: u8) -> Self::Block {
        // The kernels learn the decoder's order at the scale of 1.
        let is_lost = |weight: f32| {
            matches!(self, Self::LosesHalves) && scale != 127 && weight == simd::MXFP4[usize::from(scale)][1]
        };
        Scalar.mxfp4(codes, scale).map(|weight| if is_lost(weight) { 0.0 } else { weight })
    }
}

#[test]
fn the_self_check_catches_planted_faults() {
    let model = crate::Model::open(crate::registry().open(crate::DEMO).unwrap()).unwrap();
    let shapes = crate::runner::shapes(&model.config, &model.catalog, 8);
    let (pool, twin) = (super::pool(2).unwrap(), open(2).unwrap());
    for (fault, report) in [
        (Faulty::LosesHalves, ["the MXFP4 product", "differs from the CPU's"]),
        (Faulty::RoundsByPlace, ["", "gives a row other bits in another batch"]),
    ] {
        let found = check(&*Cpu::<_, 2>::boxed(fault, &pool), &*twin, &shapes, 1).unwrap().unwrap();
        assert!(found.starts_with(report[0]) && found.ends_with(report[1]), "{found}");
    }
}
