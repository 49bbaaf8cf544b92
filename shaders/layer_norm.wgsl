// y = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias. A workgroup takes a row.

struct Params { x: View, affine: View, y: View, rows: u32, width: u32, epsilon: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> affine: array<f32>; // the weight's row, then the bias's
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    var sum = 0.0;
    for (var i = thread; i < p.width; i += THREADS) { sum += x[at(p.x, row, i)]; }
    let mean = group_sum(thread, sum) / f32(p.width);
    var squares = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        let centred = x[at(p.x, row, i)] - mean;
        squares += centred * centred;
    }
    let scale = inverseSqrt(group_sum(thread, squares) / f32(p.width) + p.epsilon);
    for (var i = thread; i < p.width; i += THREADS) {
        y[at(p.y, row, i)] = (x[at(p.x, row, i)] - mean) * scale * affine[at(p.affine, 0u, i)] + affine[at(p.affine, 1u, i)];
    }
}
