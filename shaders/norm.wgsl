// y = x / sqrt(mean(x^2) + epsilon) * weight. A workgroup takes a row.

struct Params { x: View, weight: View, y: View, rows: u32, epsilon: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read> weight: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    var squares = 0.0;
    for (var round = 0u; round < ROUNDS; round++) {
        let i = column_of(thread, round);
        let value = x[at(p.x, row, min(i, WIDTH - 4u)) / 4u];
        squares += select(0.0, dot(value, value), is_inside(i));
    }
    let scale = inverseSqrt(group_sum(thread, squares) / f32(WIDTH) + p.epsilon);
    for (var round = 0u; round < ROUNDS; round++) {
        let i = column_of(thread, round);
        if is_inside(i) { y[at(p.y, row, i) / 4u] = x[at(p.x, row, i) / 4u] * scale * weight[at(p.weight, 0u, i) / 4u]; }
    }
}
