// y = x W^T for a matrix of the spine and jobs of up to ROWS rows. Memory is the limit: a team of 32 threads, one for
// each lane, reads a few weight rows side by side. Every bound is a constant, so that the arrays stay in registers.

override DEPTH: u32;
override ROWS: u32; // at most 8
override OUTPUTS: u32; // of a team; at most 4
override TEAMS: u32;
// Units of a row that a thread loads before it uses any; at most 16 in all.
override AHEAD: u32;
override UNITS: u32 = DEPTH / 8u;

// One more than the lanes, which spreads the final sums over the memory banks.
const STRIDE = LANES + 1u;

var<workgroup> lane_sums: array<f32, TEAMS * ROWS * OUTPUTS * STRIDE>;

fn exists(unit: u32) -> bool { return UNITS % (AHEAD * LANES) == 0u || unit < UNITS; }

@compute @workgroup_size(TEAMS * LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_team = output_group(group, groups) * TEAMS;
    // The teams take turns, 8 lanes at a time, so that neighbouring threads share their reads of x.
    let team = thread / 8u % TEAMS;
    let lane = thread / (TEAMS * 8u) * 8u + thread % 8u;

    var sums: array<f32, 32>; // [row, output]
    for (var step = 0u; step < ceil_div(UNITS, AHEAD * LANES); step++) {
        let first_unit = step * AHEAD * LANES + lane;
        var loaded: array<vec4u, 16>; // [unit, output]
        for (var i = 0u; i < AHEAD; i++) {
            for (var output = 0u; output < OUTPUTS; output++) {
                let start = min((first_team + team) * OUTPUTS + output, p.outputs - 1u) * UNITS;
                if exists(first_unit + i * LANES) { loaded[i * OUTPUTS + output] = load_unit(job, start + first_unit + i * LANES); }
            }
        }
        for (var i = 0u; i < AHEAD; i++) {
            if exists(first_unit + i * LANES) {
                var decoded: array<Unit, 4>;
                for (var output = 0u; output < OUTPUTS; output++) { decoded[output] = decode_unit(job, loaded[i * OUTPUTS + output]); }
                for (var row = 0u; row < ROWS; row++) {
                    let x = x_unit(job, row, first_unit + i * LANES);
                    for (var output = 0u; output < OUTPUTS; output++) {
                        let sum = row * OUTPUTS + output;
                        sums[sum] = chain_one(sums[sum], decoded[output], x);
                    }
                }
            }
        }
    }

    for (var sum = 0u; sum < ROWS * OUTPUTS; sum++) { lane_sums[(team * ROWS * OUTPUTS + sum) * STRIDE + lane] = sums[sum]; }
    workgroupBarrier();
    for (var sum = thread; sum < TEAMS * ROWS * OUTPUTS; sum += TEAMS * LANES) {
        var total = 0.0;
        for (var i = 0u; i < LANES; i++) { total = fma(lane_sums[sum * STRIDE + i], opaque_one(), total); }
        store(job, sum / OUTPUTS % ROWS, (first_team + sum / (ROWS * OUTPUTS)) * OUTPUTS + sum % OUTPUTS, total);
    }
}
