// y = x, which is BF16. A thread takes a pair of numbers.

struct Params { x: View, y: View, rows: u32, pairs: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> y: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = unfold(group, groups) * 256u + thread;
    let row = i / p.pairs;
    if row >= p.rows { return; }
    let pair = x[at(p.x, row, i % p.pairs)];
    let first = at(p.y, row, i % p.pairs * 2u);
    y[first] = pair << 16u;
    y[first + 1u] = pair & 0xffff0000u;
}
