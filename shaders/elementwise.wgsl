// y = f(a, b), element by element.

// With its reciprocal, as a division is not the same on every chip.
struct Limit { value: f32, reciprocal: f32 }

struct Params { a: View, b: View, y: View, rows: u32, width: u32, function: u32, gate_limit: Limit, up_limit: Limit }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

fn saturated(x: f32, limit: Limit) -> f32 { return limit.value * safe_tanh(x * limit.reciprocal); }

// By formula 26.2.17 of Abramowitz and Stegun.
fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let series = t * (0.31938154 + t * (-0.35656378 + t * (1.7814779 + t * (-1.8212559 + t * 1.3302745))));
    let tail = 0.3989423 * safe_exp(-0.5 * x * x) * series;
    return select(1.0 - tail, tail, x < 0.0);
}

fn rotated(row: u32, column: u32) -> f32 {
    let turn = at(p.b, row, column & ~1u);
    let other = a[at(p.a, row, column ^ 1u)];
    return a[at(p.a, row, column)] * b[turn] + select(other, -other, column % 2u == 0u) * b[turn + 1u];
}

// The cases are `Elementwise`'s, in order.
fn apply(row: u32, column: u32, a: f32, b: f32) -> f32 {
    switch p.function {
        case 0u: { return a; }
        case 1u: { return a + b; }
        case 2u: { return a * sigmoid(b); }
        case 3u: { return a * sigmoid(a) * b; }
        case 4u: { return saturated(a, p.gate_limit) * sigmoid(a) * saturated(b, p.up_limit); }
        case 5u: { return a * sigmoid(1.5957692 * (a + 0.044715 * a * a * a)); }
        case 6u: { return a * normal_cdf(a); }
        default: { return rotated(row, column); }
    }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = unfold(group, groups) * 256u + thread;
    let row = i / p.width;
    let column = i % p.width;
    if row < p.rows { y[at(p.y, row, column)] = apply(row, column, a[at(p.a, row, column)], b[at(p.b, row, column)]); }
}
