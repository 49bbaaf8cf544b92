// y = x W^T for BF16 weights and jobs of up to ROWS rows. Memory is the limit: 32 threads, one a lane, read
// four weight rows side by side.

override ROWS: u32 = 1u; // 1 or 4
override TEAMS: u32 = 4u; // of 32 threads
override AHEAD: u32 = 4u; // 1, 2 or 4 units are loaded before any is used

struct Loaded { a: vec4u, b: vec4u, c: vec4u, d: vec4u }

var<workgroup> lane_sums: array<vec4f, ROWS * TEAMS * LANES>;

fn load(starts: vec4u, unit: u32) -> Loaded {
    return Loaded(weights[starts.x + unit], weights[starts.y + unit], weights[starts.z + unit], weights[starts.w + unit]);
}

fn add(sums: mat4x4f, job: Job, loaded: Loaded, unit: u32) -> mat4x4f {
    let w = quad(bf16_unit(loaded.a), bf16_unit(loaded.b), bf16_unit(loaded.c), bf16_unit(loaded.d));
    var next = sums;
    next[0] = chain_unit(sums[0], w, x_unit(job, 0u, unit));
    if ROWS == 4u {
        next[1] = chain_unit(sums[1], w, x_unit(job, 1u, unit));
        next[2] = chain_unit(sums[2], w, x_unit(job, 2u, unit));
        next[3] = chain_unit(sums[3], w, x_unit(job, 3u, unit));
    }
    return next;
}

@compute @workgroup_size(TEAMS * LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs[p.first_job + group.x];
    let units = p.depth / 8u;
    let first_output = group.y * TEAMS * 4u;
    let starts = job.weights + four_outputs(first_output + thread / LANES * 4u, 1u) * units;

    var sums = mat4x4f();
    var unit = thread % LANES;
    if AHEAD == 4u {
        for (; unit + 3u * LANES < units; unit += 4u * LANES) {
            let a = load(starts, unit);
            let b = load(starts, unit + LANES);
            let c = load(starts, unit + 2u * LANES);
            let d = load(starts, unit + 3u * LANES);
            sums = add(add(sums, job, a, unit), job, b, unit + LANES);
            sums = add(add(sums, job, c, unit + 2u * LANES), job, d, unit + 3u * LANES);
        }
    }
    if AHEAD == 2u {
        for (; unit + LANES < units; unit += 2u * LANES) {
            let a = load(starts, unit);
            let b = load(starts, unit + LANES);
            sums = add(add(sums, job, a, unit), job, b, unit + LANES);
        }
    }
    for (; unit < units; unit += LANES) { sums = add(sums, job, load(starts, unit), unit); }

    lane_sums[thread] = sums[0];
    if ROWS == 4u {
        lane_sums[thread + TEAMS * LANES] = sums[1];
        lane_sums[thread + 2u * TEAMS * LANES] = sums[2];
        lane_sums[thread + 3u * TEAMS * LANES] = sums[3];
    }
    workgroupBarrier();
    if thread < ROWS * TEAMS * 4u {
        var total = 0.0;
        for (var lane = 0u; lane < LANES; lane++) { total += lane_sums[thread / 4u * LANES + lane][thread % 4u]; }
        store(job, thread / (TEAMS * 4u), first_output + thread % (TEAMS * 4u), total);
    }
}
