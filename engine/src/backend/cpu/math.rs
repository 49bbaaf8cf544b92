//! Functions of f32 without branches or library calls, so that loops over them become vector code.

const LANES: usize = 16;

#[inline(always)]
fn fma<const FUSED: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// The functions of `shaders/prelude/common.wgsl`, step for step, so that an expert is the same function on any chip.
pub struct Exact<const FUSED: bool>;

impl<const FUSED: bool> Exact<FUSED> {
    /// Within two units in the last place. The result is never subnormal or infinite.
    #[inline(always)]
    pub fn exp(x: f32) -> f32 {
        // Adding this leaves a float's nearest integer in its low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let fma = fma::<FUSED>;
        let x = x.clamp(-80.0, 80.0);
        let power = fma(x, std::f32::consts::LOG2_E, ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
        let steps = power.cast_signed() as f32;
        let r = fma(steps, 2.121_944_4e-4, fma(steps, -355.0 / 512.0, x));
        let tail = fma(r, fma(r, fma(r, 1.984_127e-4, 1.388_888_9e-3), 8.333_334e-3), 4.166_666_8e-2);
        let series = fma(r, fma(r, fma(r, fma(r, tail, 0.166_666_67), 0.5), 1.0), 1.0);
        series * f32::from_bits(power.wrapping_add(127) << 23)
    }

    /// `1 / (1 + exp(x))`, by Newton's method.
    #[inline(always)]
    fn falling(x: f32) -> f32 {
        let fma = fma::<FUSED>;
        let divisor = 1.0 + Self::exp(x);
        let mut y = f32::from_bits(0x7ef3_11c7u32.wrapping_sub(divisor.to_bits()));
        for _ in 0..2 {
            let error = fma(-divisor, y, 1.0);
            y = fma(y, fma(error, error, error), y);
        }
        y
    }

    #[inline(always)]
    pub fn sigmoid(x: f32) -> f32 {
        Self::falling(-x)
    }

    #[inline(always)]
    pub fn tanh(x: f32) -> f32 {
        let fma = fma::<FUSED>;
        let s = (x * x).min(1.0);
        let series = fma(s, fma(s, fma(s, fma(s, 2.186_948_8e-2, -5.396_825_4e-2), 0.133_333_34), -0.333_333_34), 1.0);
        if x.abs() < 0.25 { x * series } else { fma(-2.0, Self::falling(x + x), 1.0) }
    }
}

/// For code that may be compiled without fused multiply-adds.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    Exact::<false>::exp(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    Exact::<false>::sigmoid(x)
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
        match_the_library(exp, Exact::<false>::tanh, sigmoid);
        match_the_library(Exact::<true>::exp, Exact::<true>::tanh, Exact::<true>::sigmoid);
    }

    fn match_the_library(exp: fn(f32) -> f32, tanh: fn(f32) -> f32, sigmoid: fn(f32) -> f32) {
        for x in (-80_000..80_000).map(|i| i as f32 * 0.001).chain([1e-20, -1e-9]) {
            let error = |ours: f32, exact: f64| (f64::from(ours) - exact).abs() / exact.abs().max(1e-300);
            assert!(error(exp(x), f64::from(x).exp()) < 2.4e-7, "exp({x})");
            assert!(error(tanh(x), f64::from(x).tanh()) < 1e-6, "tanh({x})");
            assert!(error(sigmoid(x), 1.0 / (1.0 + f64::from(-x).exp())) < 4e-7, "sigmoid({x})");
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
