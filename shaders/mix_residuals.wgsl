// Attention residuals: y is the norm of a softmax mixture of the finished blocks and the running sum, each scored by
// unit_rms(it) . (scorer[0] * scorer[1]). A workgroup takes a row.

const MOST_BLOCKS = 127u;
// So many rounds are mixed at once, so that their loads fly together.
const TOGETHER = 7u;

struct Params { blocks: View, running: View, scorer: View, weight: View, y: View, rows: u32, count: u32, epsilon: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> blocks: array<vec4f>; // [rows, count * width]
@group(0) @binding(1) var<storage, read> running: array<vec4f>;
@group(0) @binding(2) var<storage, read> scorer: array<vec4f>; // [2, width]
@group(0) @binding(3) var<storage, read> norm_weight: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> y: array<vec4f>;

var<workgroup> scores: array<f32, MOST_BLOCKS + 1u>;

fn candidate(row: u32, index: u32, column: u32) -> vec4f {
    let i = min(column, WIDTH - 4u);
    let block = blocks[at(p.blocks, row, min(index, p.count - 1u) * WIDTH + i) / 4u];
    return select(block, running[at(p.running, row, i) / 4u], index == p.count);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    var highest = LOWEST;
    for (var index = 0u; index <= p.count; index++) {
        var sums = vec2(0.0);
        for (var round = 0u; round < ROUNDS; round++) {
            let i = column_of(thread, round);
            let value = candidate(row, index, i);
            let weight = scorer[at(p.scorer, 0u, min(i, WIDTH - 4u)) / 4u] * scorer[at(p.scorer, 1u, min(i, WIDTH - 4u)) / 4u];
            sums += select(vec2(0.0), vec2(dot(value, value), dot(value, weight)), is_inside(i));
        }
        sums = group_sums(thread, sums);
        let score = sums.y * inverseSqrt(sums.x / f32(WIDTH) + p.epsilon);
        highest = max(highest, score);
        if thread == 0u { scores[index] = score; }
    }
    workgroupBarrier();
    var squares = 0.0;
    for (var first = 0u; first < ROUNDS; first += TOGETHER) {
        var mixed = array<vec4f, TOGETHER>();
        var total = 0.0;
        for (var index = 0u; index <= p.count; index++) {
            let weight = safe_exp(scores[index] - highest);
            for (var round = 0u; round < min(ROUNDS, TOGETHER); round++) {
                mixed[round] += weight * candidate(row, index, column_of(thread, first + round));
            }
            total += weight;
        }
        for (var round = 0u; round < min(ROUNDS, TOGETHER); round++) {
            let i = column_of(thread, first + round);
            let value = mixed[round] / total;
            if i < WIDTH {
                y[at(p.y, row, i) / 4u] = value;
                squares += dot(value, value);
            }
        }
    }
    let scale = inverseSqrt(group_sum(thread, squares) / f32(WIDTH) + p.epsilon);
    for (var round = 0u; round < ROUNDS; round++) {
        let i = column_of(thread, round);
        if is_inside(i) { y[at(p.y, row, i) / 4u] = y[at(p.y, row, i) / 4u] * scale * norm_weight[at(p.weight, 0u, i) / 4u]; }
    }
}
