//! The kernels share their loops, so they are held to sums that share nothing with them.

use super::*;
use crate::backend::formats::packed;
use crate::backend::seeded::Seeded;
use crate::backend::tests::multiply;

/// In the order that `shaders/prelude/matmul.wgsl` gives.
fn plain_sum(format: Format, x: &[f32], weight: impl Fn(usize) -> f32, is_fused: bool) -> f32 {
    let (segment, count) = if format == Format::Mxfp4 { (32, x.len()) } else { (8, 32) };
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

#[test]
fn cpu_kernels_keep_the_order_of_each_sum() {
    let (mut data, backends) = (Seeded::new(3), open_each(3).unwrap());
    for (turn, rows) in [1, 1, 1, 2, 5, 16, 17, 31, 270].into_iter().enumerate() {
        for format in [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8, Format::Mxfp4] {
            let step = if format == Format::Mxfp4 { 32 } else { 8 };
            let depth = [1024, step * (1 + data.below(8)), step * (1 + data.below(1300 / step))][turn % 3];
            let outputs = 1 + data.below(if rows > 100 { 9 } else { 80 });
            let mut bytes = data.matrix(format, outputs, depth);
            if matches!(format, Format::Packed { .. }) {
                let mut bf16 = data.matrix(Format::Bf16, outputs, depth);
                bf16.chunks_mut(2 * 149).for_each(|stretch| stretch[..2].fill(0));
                bytes = packed::encode(&bf16).0;
            }
            let (format, x) = (format.sized(outputs * depth, bytes.len()).unwrap(), data.floats(rows * depth, 1.0));
            for backend in &backends {
                let Info { name, arithmetic, .. } = backend.info();
                for (index, y) in multiply(&**backend, &x, &bytes, format, [outputs, depth], rows).iter().enumerate() {
                    let weight = |at| plain_weight(format, &bytes, outputs * depth, index % outputs * depth + at);
                    let sum = plain_sum(format, &x[index / outputs * depth..][..depth], weight, arithmetic == "CPU");
                    assert_eq!(y.to_bits(), sum.to_bits(), "{name}, {format:?} [{outputs}, {depth}], {rows} rows");
                }
            }
        }
    }
}
