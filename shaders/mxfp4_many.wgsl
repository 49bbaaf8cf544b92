// y = x W^T for MXFP4 weights and jobs of up to 64 or 128 rows, with the sums of `mxfp4_one`.

struct Loaded { w: u32, x: Unit }

fn load(job: Job, thread: u32, output: u32, first_unit: u32) -> Loaded {
    let units = p.depth / 8u;
    let unit = min(first_unit + thread % 2u, units - 1u);
    var loaded = Loaded(weight_words[job.weights * 4u + output * units + unit], Unit());
    if thread / 2u < tile_rows() { loaded.x = x_unit(job, thread / 2u, unit); }
    return loaded;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs[p.first_job + group.x];
    let output = min(group.y * TILE + thread / 2u, p.outputs - 1u);
    let first_owned = group.y * TILE + corner(thread).x;

    var total = Sums();
    var loaded = load(job, thread, output, 0u);
    for (var block = 0u; block < p.depth / 32u; block++) {
        let left = block_scales(job, four_outputs(first_owned, 16u), block);
        let right = block_scales(job, four_outputs(first_owned + 64u, 16u), block);
        var sums = Sums();
        for (var unit = 4u * block; unit < 4u * block + 4u; unit += 2u) {
            stage(thread, Share(mxfp4_unit(loaded.w), loaded.x));
            loaded = load(job, thread, output, unit + 2u);
            sums = add_staged(sums, thread);
        }
        total = add_scaled(total, sums, left, right);
    }
    store_sums(job, thread, group.y * TILE, total);
}
