// Shared by every kernel. Metal compiles with fast-math, so nothing may rely on inf or NaN.

// Where a matrix of f32 lies in its buffer, in elements.
struct View { offset: u32, stride: u32 }

fn at(view: View, row: u32, column: u32) -> u32 { return view.offset + row * view.stride + column; }

// An axis of a dispatch holds 65,535 workgroups, so long lists are folded into two axes.
fn unfold(group: vec3u, groups: vec3u) -> u32 { return group.y * groups.x + group.x; }

fn ceil_div(a: u32, b: u32) -> u32 { return (a + b - 1u) / b; }

// Below any real score, and still finite when another is subtracted.
const LOWEST = -1e30;

fn safe_exp(x: f32) -> f32 { return exp(clamp(x, -80.0, 80.0)); }

// The next three are only multiply-adds and bits, which the CPU repeats exactly: see `engine/src/backend/cpu/math.rs`.

// 1 / (1 + exp(x))
fn falling(argument: f32) -> f32 {
    let x = clamp(argument, -80.0, 80.0);
    let power = bitcast<u32>(fma(x, 1.442695, 12582912.0)) - 0x4b400000u;
    let steps = f32(bitcast<i32>(power));
    let r = fma(steps, 2.1219444e-4, fma(steps, -0.693359375, x));
    let tail = fma(r, fma(r, fma(r, 1.984127e-4, 1.3888889e-3), 8.333334e-3), 4.1666668e-2);
    let series = fma(r, fma(r, fma(r, fma(r, tail, 0.16666667), 0.5), 1.0), 1.0);
    let divisor = 1.0 + bitcast<f32>(bitcast<u32>(series) + (power << 23u));
    var y = bitcast<f32>(0x7ef311c7u - bitcast<u32>(divisor));
    for (var i = 0u; i < 2u; i++) {
        let error = fma(-divisor, y, 1.0);
        y = fma(y, fma(error, error, error), y);
    }
    return y;
}

fn sigmoid(x: f32) -> f32 { return falling(-x); }

// The series keeps small arguments accurate.
fn safe_tanh(x: f32) -> f32 {
    let s = min(x * x, 1.0);
    let series = fma(s, fma(s, fma(s, fma(s, 2.1869488e-2, -5.3968254e-2), 0.13333334), -0.33333334), 1.0);
    return select(fma(-2.0, falling(x + x), 1.0), x * series, abs(x) < 0.25);
}

// log(1 + exp(x)). A GPU's log is coarse near 1, hence the series.
fn softplus(x: f32) -> f32 {
    let e = safe_exp(-abs(x));
    let series = e * (1.0 + e * (-1.0 / 2.0 + e * (1.0 / 3.0 + e * (-1.0 / 4.0 + e / 5.0))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.05);
}
