// For `--approx`: attention's scores, and its sum of values.

alias Loaded = Unit;

fn load(job: Job, output: u32, unit: u32) -> Loaded { return weight_unit(job, output, unit); }

fn decode(job: Job, loaded: Loaded) -> Unit { return loaded; }

// The values meet probabilities, most of which would be too small for an f16.
fn gain() -> f32 { return select(1.0, 32768.0, TRANSPOSED); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    multiply_tile(Job(group.x * ROWS, group.z), thread, group.y * OUTPUTS);
}
