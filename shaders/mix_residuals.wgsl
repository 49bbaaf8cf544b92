// Attention residuals: y is a softmax mixture of the finished blocks and the running sum, each scored by
// unit_rms(it) . (scorer[0] * scorer[1]). A workgroup takes a row.

const MOST_BLOCKS = 127u;

struct Params { blocks: View, running: View, scorer: View, y: View, rows: u32, width: u32, count: u32, epsilon: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> blocks: array<vec4f>; // [rows, count * width]
@group(0) @binding(1) var<storage, read> running: array<vec4f>;
@group(0) @binding(2) var<storage, read> scorer: array<vec4f>; // [2, width]
@group(0) @binding(3) var<storage, read_write> y: array<vec4f>;

var<workgroup> scores: array<f32, MOST_BLOCKS + 1u>;

fn candidate(row: u32, index: u32, i: u32) -> vec4f {
    if index == p.count { return running[at(p.running, row, i) / 4u]; }
    return blocks[at(p.blocks, row, index * p.width + i) / 4u];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    var highest = LOWEST;
    for (var index = 0u; index <= p.count; index++) {
        var sums = vec2(0.0);
        for (var i = 4u * thread; i < p.width; i += 4u * THREADS) {
            let value = candidate(row, index, i);
            sums += vec2(dot(value, value), dot(value, scorer[at(p.scorer, 0u, i) / 4u] * scorer[at(p.scorer, 1u, i) / 4u]));
        }
        sums = group_sums(thread, sums);
        let score = sums.y * inverseSqrt(sums.x / f32(p.width) + p.epsilon);
        highest = max(highest, score);
        if thread == 0u { scores[index] = score; }
    }
    workgroupBarrier();
    for (var i = 4u * thread; i < p.width; i += 4u * THREADS) {
        var mixed = vec4(0.0);
        var total = 0.0;
        for (var index = 0u; index <= p.count; index++) {
            let weight = safe_exp(scores[index] - highest);
            mixed += weight * candidate(row, index, i);
            total += weight;
        }
        y[at(p.y, row, i) / 4u] = mixed / total;
    }
}
