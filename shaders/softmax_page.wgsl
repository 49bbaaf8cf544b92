// Merges one page of positions into a running softmax. The scores become this page's share of the attention so far
// (0 where a position is hidden), and the context shrinks to the share that earlier pages keep.
// A workgroup takes a row.

struct Params {
    scores: View, running: View, context: View,
    rows: u32, positions: u32, context_width: u32,
    heads: u32, visible: u32, // row r sees the first visible + r / heads positions
    is_first: u32, scale: f32,
}

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read_write> scores: array<f32>;
@group(0) @binding(1) var<storage, read_write> running: array<f32>; // [rows, (highest score, sum of weights)]
@group(0) @binding(2) var<storage, read_write> context: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    let visible = min(p.visible + row / p.heads, p.positions);
    let start = at(p.scores, row, 0u);
    var before = vec2(LOWEST, 0.0);
    if p.is_first == 0u { before = vec2(running[at(p.running, row, 0u)], running[at(p.running, row, 1u)]); }

    var highest = before.x;
    for (var i = thread; i < visible; i += THREADS) { highest = max(highest, scores[start + i]); }
    highest = group_max(thread, highest);
    var sum = 0.0;
    for (var i = thread; i < visible; i += THREADS) { sum += safe_exp((scores[start + i] - highest) * p.scale); }
    let kept = before.y * safe_exp((before.x - highest) * p.scale);
    let total = kept + group_sum(thread, sum);

    for (var i = thread; i < p.positions; i += THREADS) {
        var weight = 0.0;
        if i < visible { weight = safe_exp((scores[start + i] - highest) * p.scale) / total; }
        scores[start + i] = weight;
    }
    if p.is_first == 0u {
        for (var i = thread; i < p.context_width; i += THREADS) { context[at(p.context, row, i)] *= kept / total; }
    }
    // Every thread has read `running` before it changes.
    storageBarrier();
    if thread == 0u {
        running[at(p.running, row, 0u)] = highest;
        running[at(p.running, row, 1u)] = total;
    }
}
