// A row of y is the columns of its highest scores, rising. The earlier wins a tie. A workgroup takes a row.
// It is a radix select: the lowest score that is kept is found a byte at a time.

struct Params { scores: View, y: View, rows: u32, visible: u32, count: u32 } // row r has visible + r scores

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> scores: array<u32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

var<workgroup> histogram: array<atomic<u32>, 256>;
// The bytes of that score so far, and how many of the scores that start with them are kept.
var<workgroup> edge: vec2u;
// How many of each thread's scores are above it, and equal to it.
var<workgroup> counts: array<vec2u, 256>;

// In the order of the scores, with -0 as 0.
fn rank(row: u32, column: u32) -> u32 {
    let bits = scores[at(p.scores, row, column)];
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups);
    if row >= p.rows { return; }
    let visible = p.visible + row;
    var least = 0u;
    var wanted = p.count;
    for (var known = 0u; known < 32u; known += 8u) {
        let mask = ~(0xffffffffu >> known);
        atomicStore(&histogram[thread], 0u);
        workgroupBarrier();
        for (var column = thread; column < visible; column += 256u) {
            let own = rank(row, column);
            if (own & mask) == least { atomicAdd(&histogram[(own << known) >> 24u], 1u); }
        }
        workgroupBarrier();
        var above = 0u;
        for (var bin = thread + 1u; bin < 256u; bin++) { above += atomicLoad(&histogram[bin]); }
        if above < wanted && above + atomicLoad(&histogram[thread]) >= wanted {
            edge = vec2(least | (thread << (24u - known)), wanted - above);
        }
        workgroupBarrier();
        least = edge.x;
        wanted = edge.y;
    }

    // Each thread now takes consecutive columns, so that they come out in order.
    let first = thread * ceil_div(visible, 256u);
    let end = min(first + ceil_div(visible, 256u), visible);
    var found = vec2(0u);
    for (var column = first; column < end; column++) {
        let own = rank(row, column);
        found += vec2u(vec2(own > least, own == least));
    }
    counts[thread] = found;
    workgroupBarrier();
    var before = vec2(0u);
    for (var other = 0u; other < thread; other++) { before += counts[other]; }
    for (var column = first; column < end; column++) {
        let own = rank(row, column);
        if own > least || (own == least && before.y < wanted) {
            y[at(p.y, row, before.x + min(before.y, wanted))] = f32(column);
        }
        before += vec2u(vec2(own > least, own == least));
    }
}
