// y = x W^T for a matrix of the spine and jobs of one row. Memory is the limit. A workgroup is a thread for each lane,
// and has only one or two outputs, so that even a small matrix is spread over the GPU.

var<workgroup> lane_sums: array<f32, 2u * STRIDE>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) lane: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * OUTPUTS;

    var sums = vec2(0.0);
    var loaded = load_step(job, first_output, lane);
    for (var first = 0u; first < UNITS; first += STEP) {
        var words = words_of(job, loaded);
        if first + STEP < UNITS { loaded = load_step(job, first_output, first + STEP + lane); }
        for (var i = 0u; i < AHEAD; i++) {
            let unit = first + i * LANES + lane;
            if exists(unit) {
                let x = x_unit(job, 0u, unit);
                for (var output = 0u; output < OUTPUTS; output++) {
                    sums[output] = chain_one(sums[output], widen(words[i * OUTPUTS + output]), x);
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
