//! The kernels share their loops, so they are held to sums that share nothing with them.

use fastrand::Rng;
use half::bf16;

use super::formats::{int8, packed};
use super::*;

/// So many consecutive columns join one of so many chains in turn, and the chains are added in order.
fn plain_sum([segment, count]: [usize; 2], x: &[f32], weight: impl Fn(usize) -> f32, is_fused: bool) -> f32 {
    let mut chains = vec![0.0; count];
    for (column, x) in x.iter().enumerate() {
        let chain = &mut chains[column / segment % count];
        *chain = if is_fused { weight(column).mul_add(*x, *chain) } else { weight(column) * x + *chain };
    }
    chains.into_iter().fold(0.0, |total, chain| total + chain)
}

fn plain_weight(format: Format, bytes: &[u8], weights: usize, index: usize) -> f32 {
    match format {
        Format::Bf16 => bf16_at(bytes, index),
        Format::Packed { .. } => bf16_at(&Packed::new(bytes, weights).unit(index / 8), index % 8),
        Format::Int8 => Int8::new(bytes, weights).weight(index),
        Format::Mxfp4 => {
            let code = bytes[index / 2] >> (index % 2 * 4);
            let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
            let scale = 2f32.powi(i32::from(bytes[weights / 2 + index / 32]) - 127);
            if code & 8 == 0 { size * scale } else { -size * scale }
        }
    }
}

fn floats(dice: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| 2.0 * dice.f32() - 1.0).collect()
}

/// Scattered zeros make some packed units escape. MXFP4 has all 16 codes, and several scales.
fn matrix(dice: &mut Rng, format: Format, weights: usize) -> Vec<u8> {
    let mut values = floats(dice, weights);
    values.iter_mut().step_by(149).for_each(|value| *value = 0.0);
    let bf16: Vec<_> = values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
    match format {
        Format::Bf16 => bf16,
        Format::Packed { .. } => packed::encode(&bf16).0,
        Format::Int8 => int8::encode(&bf16).unwrap(),
        Format::Mxfp4 => {
            (0..format.bytes(weights)).map(|i| dice.u8(if i < weights / 2 { 0..=255 } else { 115..=125 })).collect()
        }
    }
}

/// Holds a product of `[rows, outputs, depth]`, in two jobs, to sums in some order.
fn check<S: Simd>(
    dice: &mut Rng,
    shape @ [rows, outputs, depth]: [usize; 3],
    order: [usize; 2],
    weight: impl Fn(usize, usize) -> f32,
    multiply: impl Fn(&Matmul, &[Product<()>]),
) {
    let (x, before, accumulate) = (floats(dice, 2 * rows * depth), floats(dice, 2 * rows * outputs), dice.bool());
    let mut y = before.clone();
    let matmul =
        Matmul { x: &x, x_stride: depth, depth, y: Mutex::new(&mut y), y_stride: outputs, outputs, accumulate };
    multiply(
        &matmul,
        &[0, rows].map(|row| Product { x_offset: row * depth, y_offset: row * outputs, rows, matrix: () }),
    );
    for (index, (y, before)) in y.into_iter().zip(before).enumerate() {
        let sum = plain_sum(order, &x[index / outputs * depth..][..depth], |at| weight(index % outputs, at), S::FUSED);
        assert_eq!(
            y.to_bits(),
            if accumulate { before + sum } else { sum }.to_bits(),
            "{}, {order:?}, {shape:?}",
            S::NAME
        );
    }
}

/// That of `shaders/prelude/matmul.wgsl`, for weights.
fn keeps_the_order_of_each_sum<S: Kernels>(simd: S) {
    let (dice, threads) = (&mut Rng::with_seed(3), &Threads::start(3, || ()).unwrap());
    for (turn, rows) in [1, 1, 1, 2, 3, 4, 5, 8, 16, 17, 31, 270].into_iter().enumerate() {
        let outputs = dice.usize(1..=if rows > 100 { 9 } else { 80 });
        for format in [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8, Format::Mxfp4] {
            let step = if format == Format::Mxfp4 { 32 } else { 8 };
            let depth = [1024, step * dice.usize(1..=8), step * dice.usize(1..=1300 / step)][turn % 3];
            let (bytes, order) = (matrix(dice, format, outputs * depth), [step, if step == 8 { 32 } else { depth }]);
            let weight = |output, column| plain_weight(format, &bytes, outputs * depth, output * depth + column);
            check::<S>(dice, [rows, outputs, depth], order, weight, |matmul, products| {
                simd.multiply(threads, matmul, format, &Product::each_as(products, |()| &bytes[..]));
            });
        }

        let depth = dice.usize(1..300);
        let bytes = matrix(dice, Format::Bf16, 3 + outputs * depth);
        let values = Vec::from_iter((0..bytes.len() / 2).map(|index| bf16_at(&bytes, index)));
        for (elements, steps) in [(Elements::F32(&values), [depth, 1]), (Elements::Bf16(&bytes), [1, outputs])] {
            let weight = |output, column| values[3 + output * steps[0] + column * steps[1]];
            check::<S>(dice, [rows, outputs, depth], [128, depth], weight, |matmul, products| {
                simd.multiply_strided(
                    threads,
                    matmul,
                    Strided { elements, steps },
                    &Product::each_as(products, |()| 3),
                );
            });
        }
    }
}

#[test]
fn every_instruction_set_keeps_the_order_of_each_sum() {
    #[cfg(target_arch = "x86_64")]
    simd::x86::Avx512::detect().into_iter().for_each(keeps_the_order_of_each_sum);
    #[cfg(target_arch = "x86_64")]
    simd::x86::Avx2::detect().into_iter().for_each(keeps_the_order_of_each_sum);
    #[cfg(target_arch = "aarch64")]
    keeps_the_order_of_each_sum(simd::neon::Neon::detect().unwrap());
    keeps_the_order_of_each_sum(simd::portable::Portable);
}
