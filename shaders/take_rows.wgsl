// Row r of y becomes the row of position positions[r], if this page holds it. 32 threads take a row.

struct Params { page: View, y: View, positions: u32, rows: u32, width: u32, first: u32, held: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> page: array<vec4f>;
@group(0) @binding(1) var<storage, read> positions: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(group, groups) * 8u + thread / 32u;
    if row >= p.rows { return; }
    // An earlier position wraps round.
    let source = u32(positions[p.positions + row]) - p.first;
    if source >= p.held { return; }
    for (var i = thread % 32u * 4u; i < p.width; i += 128u) { y[at(p.y, row, i) / 4u] = page[at(p.page, source, i) / 4u]; }
}
