// Chooses each row's experts: the highest of sigmoid(logit) + bias, the lower id on a tie. A row of y is their ids,
// rising, then their weights: the unbiased scores, scaled to add up to `scale`. A workgroup takes a row.

override EXPERTS: u32;

struct Params { logits: View, bias: View, y: View, rows: u32, count: u32, scale: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> logits: array<f32>;
@group(0) @binding(1) var<storage, read> bias: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

var<workgroup> biased: array<f32, EXPERTS>;
var<workgroup> best: array<u32, THREADS>; // by rank

fn score(row: u32, expert: u32) -> f32 { return sigmoid(logits[at(p.logits, row, expert)]); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    best[thread] = 0u;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        biased[expert] = score(row, expert) + bias[at(p.bias, 0u, expert)];
    }
    workgroupBarrier();
    // An expert's rank is how many others beat it. A thread counts for four at once.
    for (var first = 4u * thread; first < EXPERTS; first += 4u * THREADS) {
        let ids = min(first + vec4(0u, 1u, 2u, 3u), vec4(EXPERTS - 1u));
        let own = vec4(biased[ids.x], biased[ids.y], biased[ids.z], biased[ids.w]);
        var ranks = vec4(0u);
        for (var other = 0u; other < EXPERTS; other++) {
            let rival = vec4(biased[other]);
            ranks += vec4u(select(rival > own, rival >= own, vec4(other) < ids));
        }
        for (var i = 0u; i < 4u; i++) {
            if ranks[i] < p.count { best[ranks[i]] = ids[i]; }
        }
    }
    workgroupBarrier();

    let expert = best[thread];
    let own = select(0.0, score(row, expert), thread < p.count);
    let total = group_sum(thread, own);
    if thread < p.count {
        var place = 0u;
        for (var rank = 0u; rank < p.count; rank++) { place += u32(best[rank] < expert); }
        y[at(p.y, row, place)] = f32(expert);
        y[at(p.y, row, p.count + place)] = own * p.scale / total;
    }
}
