// For `--approx`: y = x W^T for weights of any form.

override MXFP4: bool;

struct Loaded { w: vec4u, x: Unit }

// One unit of a line of each tile. Past the depth, x is 0.
fn load(job: Job, first_output: u32, line: u32, unit: u32) -> Loaded {
    let units = p.depth / 8u;
    let index = min(first_output + line, p.outputs - 1u) * units + min(unit, units - 1u);
    var loaded = Loaded();
    if MXFP4 {
        loaded.w = vec4(weight_words[job.weights * 4u + index], bitcast<u32>(block_scale(job, index / 4u)), 0u, 0u);
    } else {
        loaded.w = load_unit(job, index);
    }
    if unit < units && line < 2u * team_rows() { loaded.x = x_unit(job, line, unit); }
    return loaded;
}

fn decode(job: Job, loaded: vec4u) -> Unit {
    if MXFP4 { return mxfp4_unit(loaded.x) * bitcast<f32>(loaded.y); }
    return decode_unit(job, loaded);
}

fn gain() -> f32 { return 1.0; }

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    multiply_tile(job_of(group), thread, output_group(group, groups) * TILE);
}
