// For `--approx`: y = x W^T for weights of any form.

override MXFP4: bool;

alias Loaded = vec4u;

fn load(job: Job, output: u32, unit: u32) -> Loaded {
    let units = p.depth / 8u;
    let index = min(output, job.outputs - 1u) * units + min(unit, units - 1u);
    if MXFP4 { return vec4(weight_words[job.weights * 4u + index], scale_word(job, index / 16u), index / 4u % 4u, 0u); }
    return load_unit(job, index);
}

fn decode(job: Job, loaded: Loaded) -> Unit {
    if MXFP4 { return mxfp4_unit(loaded.x) * scale_of(loaded.y, loaded.z); }
    return decode_unit(job, loaded);
}

fn gain() -> f32 { return 1.0; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    multiply_tile(job_of(group), thread, output_group(group, groups) * OUTPUTS);
}
