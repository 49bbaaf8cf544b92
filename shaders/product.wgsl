// Attention's matrix products, for many rows. Each sum is one chain in rising order.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = Job(group.x * ROWS, group.z);
    let first_output = group.y * OUTPUTS;
    let output = first_output + thread % OUTPUTS;

    var sums = Sums();
    var loaded = weight_unit(job, output, 0u);
    var inputs = load_inputs(job, thread, 0u);
    for (var unit = 0u; unit < ceil_div(p.depth, 8u); unit++) {
        stage_weights(unit, thread, loaded);
        stage_inputs(unit, thread, inputs);
        workgroupBarrier();
        loaded = weight_unit(job, output, unit + 1u);
        inputs = load_inputs(job, thread, unit + 1u);
        sums = add_staged(sums, unit, thread, TALL);
    }
    store_sums(job, thread, first_output, sums);
}
