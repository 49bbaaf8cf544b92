// y[t, s] = the sum over heads h of weights[t, h] * max(0, queries[t, h] . keys[s]).
// A workgroup takes 32 positions of one row, and each position's eight threads take four heads at a time.

struct Params { queries: View, weights: View, keys: View, y: View, rows: u32, positions: u32, heads: u32, dim: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> queries: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<f32>;
@group(0) @binding(2) var<storage, read> keys: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

var<workgroup> sums: array<f32, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let across = ceil_div(p.positions, 32u);
    let row = unfold(group, groups) / across;
    if row >= p.rows { return; }
    let position = unfold(group, groups) % across * 32u + thread % 32u;
    let key = at(p.keys, min(position, p.positions - 1u), 0u) / 4u;

    var sum = 0.0;
    for (var first = thread / 32u * 4u; first < p.heads; first += 32u) {
        let heads = min(first + vec4(0u, 1u, 2u, 3u), vec4(p.heads - 1u));
        let starts = (at(p.queries, row, 0u) + heads * p.dim) / 4u;
        var dots = vec4(0.0);
        for (var k = 0u; k < p.dim / 4u; k++) {
            let i = starts + k;
            dots += keys[key + k] * mat4x4(queries[i.x], queries[i.y], queries[i.z], queries[i.w]);
        }
        for (var i = 0u; i < min(4u, p.heads - first); i++) {
            sum += weights[at(p.weights, row, first + i)] * max(dots[i], 0.0);
        }
    }
    sums[thread] = sum;
    workgroupBarrier();
    if thread < 32u && position < p.positions {
        for (var other = thread + 32u; other < 256u; other += 32u) { sum += sums[other]; }
        y[at(p.y, row, position)] = sum;
    }
}
