//! Functions of f32 without branches or library calls, so that loops over them become vector code.

const LANES: usize = 16;

/// Within two units in the last place. The result is never subnormal or infinite.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves a float's nearest integer in its low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let x = x.clamp(-80.0, 80.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = x - power * LN_2.0 - power * LN_2.1;
    let series =
        1.0 / 2.0 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)))));
    (1.0 + (r + r * r * series)) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let s = x * x;
    let series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    let closed = 1.0 - 2.0 / (1.0 + exp(2.0 * x));
    if x.abs() < 0.25 { series } else { closed }
}

/// Within 2e-7, by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = t * (0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5))));
    let tail = 0.398_942_3 * exp(-0.5 * x * x) * series;
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// The sum of `term(a[i], b[i])`, in an order that depends on the length alone.
#[inline(always)]
pub fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| term(*a, *b)).sum::<f32>()
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |a, b| a * b)
}

/// `y += weight × x`
#[inline(always)]
pub fn add_scaled(y: &mut [f32], weight: f32, x: &[f32]) {
    for (y, x) in y.iter_mut().zip(x) {
        *y += weight * x;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_match_the_library() {
        for x in (-80_000..80_000).map(|i| i as f32 * 0.001).chain([1e-20, -1e-9]) {
            let error = |ours: f32, exact: f64| (f64::from(ours) - exact).abs() / exact.abs().max(1e-300);
            assert!(error(exp(x), f64::from(x).exp()) < 2.4e-7, "exp({x})");
            assert!(error(tanh(x), f64::from(x).tanh()) < 1e-6, "tanh({x})");
        }
        assert_eq!([tanh(1e30), tanh(-1e30), sigmoid(1e30)], [1.0, -1.0, 1.0]);
        for (x, exact) in
            [(-3.0, 0.001_349_898), (-1.0, 0.158_655_26), (0.0, 0.5), (0.5, 0.691_462_46), (2.0, 0.977_249_86)]
        {
            assert!((normal_cdf(x) - exact).abs() < 2e-7, "normal_cdf({x})");
        }
        assert!(exp(f32::NAN).is_nan());
    }
}
