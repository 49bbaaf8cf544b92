// y = x W^T for a matrix of the spine and jobs of one row. Memory is the limit. A workgroup is a thread for each lane,
// and has so few outputs that even a small matrix is spread over the GPU.

override DEPTH: u32;
override OUTPUTS: u32; // 1 or 2
// Units of an output that a thread loads before it uses any; at most 8.
override AHEAD: u32;
override UNITS: u32 = DEPTH / 8u;

// One more than the lanes, which spreads the final sums over the memory banks.
const STRIDE = LANES + 1u;

var<workgroup> lane_sums: array<f32, 2u * STRIDE>;

fn exists(unit: u32) -> bool { return UNITS % (AHEAD * LANES) == 0u || unit < UNITS; }

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) lane: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * OUTPUTS;

    var sums = vec2(0.0);
    for (var step = 0u; step < ceil_div(UNITS, AHEAD * LANES); step++) {
        let first_unit = step * AHEAD * LANES + lane;
        var loaded: array<vec4u, 16>; // [unit, output]
        for (var i = 0u; i < AHEAD; i++) {
            for (var output = 0u; output < OUTPUTS; output++) {
                let start = min(first_output + output, p.outputs - 1u) * UNITS;
                if exists(first_unit + i * LANES) { loaded[i * OUTPUTS + output] = load_unit(job, start + first_unit + i * LANES); }
            }
        }
        for (var i = 0u; i < AHEAD; i++) {
            if exists(first_unit + i * LANES) {
                let x = x_unit(job, 0u, first_unit + i * LANES);
                for (var output = 0u; output < OUTPUTS; output++) {
                    sums[output] = chain_one(sums[output], decode_unit(job, loaded[i * OUTPUTS + output]), x);
                }
            }
        }
    }

    for (var output = 0u; output < OUTPUTS; output++) { lane_sums[output * STRIDE + lane] = sums[output]; }
    workgroupBarrier();
    if lane < OUTPUTS {
        var total = 0.0;
        for (var i = 0u; i < LANES; i++) { total = fma(lane_sums[lane * STRIDE + i], opaque_one(), total); }
        store(job, 0u, first_output + lane, total);
    }
}
