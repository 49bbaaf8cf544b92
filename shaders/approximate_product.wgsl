// For `--approx`: attention's scores, and its sum of values.

struct Loaded { w: Unit, x: Unit }

fn load(job: Job, first_output: u32, line: u32, unit: u32) -> Loaded {
    return Loaded(weight_unit(job, min(first_output + line, p.outputs - 1u), 8u * unit), x_unit(job, line, 8u * unit));
}

fn decode(job: Job, loaded: Unit) -> Unit { return loaded; }

// The values meet probabilities, most of which would be too small for an f16.
fn gain() -> f32 { return select(1.0, 32768.0, TRANSPOSED); }

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    multiply_tile(Job(group.x * 2u * team_rows(), group.z), thread, group.y * TILE);
}
