// Row r of y is the weighted sum, in order, of the rows of x that picks r * count and on name.

struct Params { x: View, y: View, rows: u32, width: u32, count: u32, first_pick: u32 }

struct Pick { row: u32, weight: f32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> picks: array<Pick>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = unfold(group, groups) * 256u + thread;
    let row = i / p.width;
    let column = i % p.width;
    if row >= p.rows { return; }
    var sum = 0.0;
    for (var rank = 0u; rank < p.count; rank++) {
        let pick = picks[p.first_pick + row * p.count + rank];
        sum = fma(x[at(p.x, pick.row, column)], pick.weight, sum);
    }
    y[at(p.y, row, column)] = sum;
}
