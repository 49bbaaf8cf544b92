// y = x W^T for a matrix of the spine and jobs of up to 64 or 128 rows. It walks the depth lane by lane, so that
// its sums are those of `spine_few`.

struct Loaded { w: vec4u, x: Unit }

fn load(job: Job, thread: u32, output: u32, first_unit: u32) -> Loaded {
    let units = p.depth / 8u;
    let unit = first_unit + thread % 2u * LANES;
    var loaded = Loaded();
    if unit < units {
        loaded.w = load_unit(job, output * units + unit);
        if thread / 2u < tile_rows() { loaded.x = x_unit(job, thread / 2u, unit); }
    }
    return loaded;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * tile_outputs();
    let units = p.depth / 8u;
    let output = share_output(thread, first_output);

    var total = Sums();
    var loaded = load(job, thread, output, 0u);
    for (var lane = 0u; lane < min(units, LANES); lane++) {
        var sums = Sums();
        for (var unit = lane; unit < units; unit += 2u * LANES) {
            stage(thread, Share(decode_unit(job, loaded.w), loaded.x));
            // The next step's loads fly while this one is computed.
            loaded = load(job, thread, output, select(lane + 1u, unit + 2u * LANES, unit + 2u * LANES < units));
            sums = add_staged(sums, thread);
        }
        total = add_scaled(total, sums, vec4(opaque_one()), vec4(opaque_one()));
    }
    store_sums(job, thread, first_output, total);
}
