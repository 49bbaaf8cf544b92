// KDA's recurrence, row by row, with q and k scaled to unit length:
//   S = diag(decay) S;  S += k (beta (v - k S))^T;  y = q S / sqrt(DIM)
// A workgroup takes 32 columns of a head's S. Each thread keeps a quarter of one in registers.

override DIM: u32;
override PART: u32 = DIM / PARTS;

const PARTS = 4u;
const COLUMNS = 32u;
const THREADS = PARTS * COLUMNS;
const LONGEST_PART = 64u;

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
// Each thread's part of (q.q, k.k, k S), and of y.
var<workgroup> recalls: array<vec3f, THREADS>;
var<workgroup> outputs: array<f32, THREADS>;

// A lower bound of 0 stands for none.
fn decay(rate: f32, z: f32) -> f32 {
    if p.lower_bound != 0.0 { return safe_exp(p.lower_bound * sigmoid(rate * z)); }
    return safe_exp(-rate * softplus(z));
}

// What a thread reads of a row: (q, k, forget) of up to two key dimensions, its v, and beta.
struct Inputs { keys: array<vec3f, 2>, v: f32, beta: f32 }

fn load(row: u32, head: u32, thread: u32, value: u32) -> Inputs {
    let inner = p.heads * DIM;
    var inputs = Inputs(array<vec3f, 2>(), qkv[at(p.qkv, row, 2u * inner + head * DIM + value)], beta[at(p.beta, row, head)]);
    for (var i = 0u; i < ceil_div(DIM, THREADS); i++) {
        let channel = head * DIM + min(i * THREADS + thread, DIM - 1u);
        inputs.keys[i] = vec3(qkv[at(p.qkv, row, channel)], qkv[at(p.qkv, row, inner + channel)], forget[at(p.forget, row, channel)]);
    }
    return inputs;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let lane = thread % COLUMNS;
    let exists = group.x * COLUMNS + lane < DIM;
    let value = min(group.x * COLUMNS + lane, DIM - 1u);
    let first_key = thread / COLUMNS * PART;
    let rate = safe_exp(log_rate[p.log_rate + head]);
    let first = (head * DIM + first_key) * DIM + value;

    var column: array<f32, LONGEST_PART>;
    for (var i = 0u; i < PART; i++) { column[i] = state[p.state + first + i * DIM]; }
    let channels = head * DIM + min(thread + vec2(0u, THREADS), vec2(DIM - 1u));
    let biases = vec2(bias[p.bias + channels.x], bias[p.bias + channels.y]);
    var inputs = load(0u, head, thread, value);
    for (var row = 0u; row < p.rows; row++) {
        for (var i = 0u; i < ceil_div(DIM, THREADS); i++) {
            let key = inputs.keys[i];
            if i * THREADS + thread < DIM { keys[i * THREADS + thread] = vec4(key.xy, decay(rate, key.z + biases[i]), 0.0); }
        }
        let v = inputs.v;
        let strength = sigmoid(inputs.beta);
        // The next row's loads fly while this one is computed.
        inputs = load(min(row + 1u, p.rows - 1u), head, thread, value);
        workgroupBarrier();

        var own = vec3(0.0);
        for (var i = 0u; i < PART; i++) {
            let key = keys[first_key + i];
            column[i] *= key.z;
            own = fma(key.xyy, vec3(key.xy, column[i]), own);
        }
        recalls[thread] = own;
        workgroupBarrier();

        var sums = vec3(0.0);
        for (var i = 0u; i < PARTS; i++) { sums += recalls[i * COLUMNS + lane]; }
        let scales = inverseSqrt(sums.xy + p.epsilon);
        let update = scales.y * strength * (v - scales.y * sums.z);
        var output = 0.0;
        for (var i = 0u; i < PART; i++) {
            let key = keys[first_key + i];
            column[i] = fma(key.y, update, column[i]);
            output = fma(key.x, column[i], output);
        }
        outputs[thread] = output;
        workgroupBarrier();

        if thread < COLUMNS && exists {
            for (var i = 1u; i < PARTS; i++) { output += outputs[i * COLUMNS + lane]; }
            y[at(p.y, row, head * DIM + value)] = output * scales.x * inverseSqrt(f32(DIM));
        }
    }
    if exists {
        for (var i = 0u; i < PART; i++) { next_state[p.next_state + first + i * DIM] = column[i]; }
    }
}
