// Attention's matrix products, for any number of rows. Each sum is one chain in rising order.

fn load(job: Job, thread: u32, output: u32, first_k: u32) -> Share {
    let k = first_k + thread % 2u * 8u;
    return Share(weight_unit(job, output, k), x_unit(job, thread / 2u % tile_rows(), k));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = Job(group.x * tile_rows(), group.z);
    let first_output = group.y * tile_outputs();
    let output = share_output(thread, first_output);

    var sums = Sums();
    var share = load(job, thread, output, 0u);
    for (var k = 0u; k < p.depth; k += 16u) {
        stage(thread, share);
        share = load(job, thread, output, k + 16u);
        // In decoding, most threads have no row and only help to load.
        if job.first_row + corner(thread).y < p.rows { sums = add_staged(sums, thread); }
    }
    store_sums(job, thread, first_output, sums);
}
