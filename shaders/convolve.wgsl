// KDA's short causal convolution of each column, then SiLU. `history` holds the rows before x, and `next_history`
// receives the last rows of the two together.

struct Params { x: View, history: View, taps: View, y: View, next_history: View, rows: u32, width: u32, kept: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> history: array<f32>; // [kept, width]
@group(0) @binding(2) var<storage, read> taps: array<f32>; // [width, kept + 1]; the last meets the current row
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(4) var<storage, read_write> next_history: array<f32>;

fn joined(row: u32, column: u32) -> f32 {
    if row < p.kept { return history[at(p.history, row, column)]; }
    return x[at(p.x, row - p.kept, column)];
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = unfold(group, groups) * 256u + thread;
    let row = i / p.width;
    let column = i % p.width;
    if row < p.rows {
        var sum = 0.0;
        for (var tap = 0u; tap <= p.kept; tap++) { sum = fma(joined(row + tap, column), taps[at(p.taps, column, tap)], sum); }
        y[at(p.y, row, column)] = sum * sigmoid(sum);
    } else if row < p.rows + p.kept {
        next_history[at(p.next_history, row - p.rows, column)] = joined(row, column);
    }
}
