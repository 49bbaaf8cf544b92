// KDA's recurrence, row by row, with q and k scaled to unit length:
//   S = diag(decay) S;  S += k (beta (v - k S))^T;  y = q S / sqrt(DIM)
// A workgroup takes a head. Each thread keeps one column of S in registers, so no sum crosses threads.

override DIM: u32;
const LARGEST_DIM = 256u;

struct Params {
    qkv: View, forget: View, beta: View, y: View,
    bias: u32, log_rate: u32, state: u32, next_state: u32, // offsets
    rows: u32, heads: u32, lower_bound: f32, epsilon: f32,
}

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> qkv: array<f32>; // [rows, 3, heads, DIM]
@group(0) @binding(1) var<storage, read> forget: array<f32>; // [rows, heads, DIM]
@group(0) @binding(2) var<storage, read> beta: array<f32>; // [rows, heads], before the sigmoid
@group(0) @binding(3) var<storage, read> bias: array<f32>; // [heads, DIM]
@group(0) @binding(4) var<storage, read> log_rate: array<f32>; // [heads]
@group(0) @binding(5) var<storage, read> state: array<f32>; // [heads, key, value]
@group(0) @binding(6) var<storage, read_write> y: array<f32>;
@group(0) @binding(7) var<storage, read_write> next_state: array<f32>;

// (q, k, decay, unused) of each key dimension.
var<workgroup> keys: array<vec4f, DIM>;

// A lower bound of 0 stands for none.
fn decay(rate: f32, z: f32) -> f32 {
    if p.lower_bound != 0.0 { return safe_exp(p.lower_bound * sigmoid(rate * z)); }
    return safe_exp(-rate * softplus(z));
}

@compute @workgroup_size(DIM)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.x;
    let channel = head * DIM + thread;
    let inner = p.heads * DIM;
    let rate = safe_exp(log_rate[p.log_rate + head]);
    let first = head * DIM * DIM + thread;

    var column: array<f32, LARGEST_DIM>;
    for (var i = 0u; i < DIM; i++) { column[i] = state[p.state + first + i * DIM]; }
    for (var row = 0u; row < p.rows; row++) {
        let own = at(p.qkv, row, channel);
        let z = forget[at(p.forget, row, channel)] + bias[p.bias + channel];
        workgroupBarrier();
        keys[thread] = vec4(qkv[own], qkv[own + inner], decay(rate, z), 0.0);
        workgroupBarrier();

        var squares = vec2(0.0);
        var recalled = 0.0;
        for (var i = 0u; i < DIM; i++) {
            let key = keys[i];
            squares = fma(key.xy, key.xy, squares);
            column[i] *= key.z;
            recalled = fma(key.y, column[i], recalled);
        }
        let scales = inverseSqrt(squares + p.epsilon);
        let update = scales.y * sigmoid(beta[at(p.beta, row, head)]) * (qkv[own + 2u * inner] - scales.y * recalled);
        var output = 0.0;
        for (var i = 0u; i < DIM; i++) {
            let key = keys[i];
            column[i] = fma(key.y, update, column[i]);
            output = fma(key.x, column[i], output);
        }
        y[at(p.y, row, channel)] = output * scales.x * inverseSqrt(f32(DIM));
    }
    for (var i = 0u; i < DIM; i++) { next_state[p.next_state + first + i * DIM] = column[i]; }
}
