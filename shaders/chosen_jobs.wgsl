// Writes the jobs of one row for the experts that a token has chosen: for each row of `places`, one for each id.

struct Params { places: View, ids: u32, chosen: u32, experts: u32, x_rows: u32, origin: u32, outputs: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> ids: array<f32>;
@group(0) @binding(1) var<storage, read> places: array<u32>;
@group(0) @binding(2) var<storage, read_write> jobs: array<array<u32, 6>>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) rank: u32) {
    if rank >= p.chosen { return; }
    // Numbers that are not finite may have left anything here.
    let id = min(u32(ids[p.ids + rank]), p.experts - 1u);
    let row = group.x * p.chosen + rank;
    jobs[row] = array((p.origin + places[at(p.places, group.x, id)]) / 16u, rank % p.x_rows, row, 1u, 0u, p.outputs);
}
