// y = x W^T for MXFP4 weights and jobs of up to 64 or 128 rows, with the sums of `mxfp4_one`.

struct Loaded { w: u32, x: Unit }

fn load(job: Job, thread: u32, output: u32, first_unit: u32) -> Loaded {
    let units = p.depth / 8u;
    let unit = min(first_unit + thread % 2u, units - 1u);
    var loaded = Loaded(weight_words[job.weights * 4u + output * units + unit], Unit());
    if thread / 2u < tile_rows() { loaded.x = x_unit(job, thread / 2u, unit); }
    return loaded;
}

// For four of a thread's outputs.
fn block_scales(job: Job, first: u32, block: u32) -> vec4f {
    let i = min(first + vec4(0u, 16u, 32u, 48u), vec4(p.outputs - 1u)) * (p.depth / 32u) + block;
    return vec4(block_scale(job, i.x), block_scale(job, i.y), block_scale(job, i.z), block_scale(job, i.w));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * tile_outputs();
    let output = share_output(thread, first_output);
    let first_owned = first_output + corner(thread).x;

    var total = Sums();
    var loaded = load(job, thread, output, 0u);
    for (var block = 0u; block < p.depth / 32u; block++) {
        let left = block_scales(job, first_owned, block);
        let right = block_scales(job, first_owned + 64u, block);
        var sums = Sums();
        for (var unit = 4u * block; unit < 4u * block + 4u; unit += 2u) {
            stage(thread, Share(mxfp4_unit(loaded.w), loaded.x));
            loaded = load(job, thread, output, unit + 2u);
            sums = add_staged(sums, thread);
        }
        total = add_scaled(total, sums, left, right);
    }
    store_sums(job, thread, first_output, total);
}
