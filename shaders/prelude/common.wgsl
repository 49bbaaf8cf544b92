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

fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + safe_exp(-x)); }

// Metal's own tanh gives NaN for large arguments. The series keeps small ones accurate.
fn safe_tanh(x: f32) -> f32 {
    let s = min(x * x, 1.0);
    let series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    return select(1.0 - 2.0 / (1.0 + safe_exp(2.0 * x)), series, abs(x) < 0.25);
}

// log(1 + exp(x)). A GPU's log is coarse near 1, hence the series.
fn softplus(x: f32) -> f32 {
    let e = safe_exp(-abs(x));
    let series = e * (1.0 + e * (-1.0 / 2.0 + e * (1.0 / 3.0 + e * (-1.0 / 4.0 + e / 5.0))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.05);
}
