// Attention residuals: y is the norm of a softmax mixture of the finished blocks and the running sum, each scored by
// unit_rms(it) . (scorer[0] * scorer[1]). A workgroup takes a row.

// A thread's columns of a row, which may be up to 16,384 wide.
alias Share = array<vec4f, 16>;

struct Params { blocks: View, running: View, scorer: View, weight: View, y: View, rows: u32, count: u32, epsilon: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> blocks: array<vec4f>; // [rows, count * width]
@group(0) @binding(1) var<storage, read> running: array<vec4f>;
@group(0) @binding(2) var<storage, read> scorer: array<vec4f>; // [2, width]
@group(0) @binding(3) var<storage, read> norm_weight: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> y: array<vec4f>;

fn candidate(row: u32, index: u32, column: u32) -> vec4f {
    let i = min(column, WIDTH - 4u);
    let block = blocks[at(p.blocks, row, min(index, p.count - 1u) * WIDTH + i) / 4u];
    return select(block, running[at(p.running, row, i) / 4u], index == p.count);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    var projection: Share;
    for (var round = 0u; round < ROUNDS; round++) {
        let i = min(column_of(thread, round), WIDTH - 4u);
        projection[round] = scorer[at(p.scorer, 0u, i) / 4u] * scorer[at(p.scorer, 1u, i) / 4u];
    }

    // A running softmax, so that each candidate is read once.
    var mixed = Share();
    var highest = LOWEST;
    var total = 0.0;
    for (var index = 0u; index <= p.count; index++) {
        var values: Share;
        var sums = vec2(0.0);
        for (var round = 0u; round < ROUNDS; round++) {
            let i = column_of(thread, round);
            values[round] = select(vec4(0.0), candidate(row, index, i), is_inside(i));
            sums += vec2(dot(values[round], values[round]), dot(values[round], projection[round]));
        }
        sums = group_sums(thread, sums);
        let score = sums.y * inverseSqrt(sums.x / f32(WIDTH) + p.epsilon);
        let kept = safe_exp(min(highest - score, 0.0));
        let weight = safe_exp(min(score - highest, 0.0));
        for (var round = 0u; round < ROUNDS; round++) { mixed[round] = kept * mixed[round] + weight * values[round]; }
        total = kept * total + weight;
        highest = max(highest, score);
    }

    var squares = 0.0;
    for (var round = 0u; round < ROUNDS; round++) {
        let value = mixed[round] / total;
        squares += dot(value, value);
        mixed[round] = value * norm_weight[at(p.weight, 0u, min(column_of(thread, round), WIDTH - 4u)) / 4u];
    }
    let scale = inverseSqrt(group_sum(thread, squares) / f32(WIDTH) + p.epsilon);
    for (var round = 0u; round < ROUNDS; round++) {
        let i = column_of(thread, round);
        if is_inside(i) { y[at(p.y, row, i) / 4u] = mixed[round] * scale; }
    }
}
