// y = x W^T for a matrix of the spine and jobs of up to 64 rows. It walks the depth lane by lane, so that its sums are
// those of `spine_one`.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * OUTPUTS;
    let units = p.depth / 8u;
    let start = min(first_output + thread % OUTPUTS, job.outputs - 1u) * units;

    var total = Sums();
    var loaded = load_unit(job, start);
    var inputs = load_inputs(job, thread, 0u);
    var step = 0u;
    for (var lane = 0u; lane < min(units, LANES); lane++) {
        var sums = Sums();
        for (var unit = lane; unit < units; unit += LANES) {
            stage_weights(step, thread, decode_unit(job, loaded));
            stage_inputs(step, thread, inputs);
            workgroupBarrier();
            // The next step's loads fly while this one is computed. But for the branch, compilers would put them off.
            let next = select(min(lane + 1u, units - 1u), unit + LANES, unit + LANES < units);
            if step + 1u < units {
                loaded = load_unit(job, start + next);
                inputs = load_inputs(job, thread, next);
            }
            sums = add_staged(sums, step, thread, TALL);
            step++;
        }
        total = add_scaled(total, sums, vec4(opaque_one()), vec4(opaque_one()));
    }
    store_sums(job, thread, first_output, total);
}
