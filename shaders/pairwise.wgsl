// y = f(a, b), element by element.

struct Params { a: View, b: View, y: View, rows: u32, width: u32, function: u32, gate_limit: f32, up_limit: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

fn saturated(x: f32, limit: f32) -> f32 { return limit * safe_tanh(x / limit); }

// The cases are `Pairwise`'s, in order.
fn apply(a: f32, b: f32) -> f32 {
    switch p.function {
        case 0u: { return a; }
        case 1u: { return a + b; }
        case 2u: { return a * sigmoid(b); }
        case 3u: { return a * sigmoid(a) * b; }
        default: { return saturated(a, p.gate_limit) * sigmoid(a) * saturated(b, p.up_limit); }
    }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = unfold(group, groups) * 256u + thread;
    let row = i / p.width;
    let column = i % p.width;
    if row < p.rows { y[at(p.y, row, column)] = apply(a[at(p.a, row, column)], b[at(p.b, row, column)]); }
}
