// The arithmetic limit: each thread does 256 multiply-adds a round, all in registers.

var<immediate> rounds: u32;
@group(0) @binding(0) var<storage, read_write> sink: array<f32>;

fn chain_rows(sums: Square, w: Square, x: Square) -> Square {
    return Square(chain(sums[0], w, x[0]), chain(sums[1], w, x[1]), chain(sums[2], w, x[2]), chain(sums[3], w, x[3]));
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let seed = f32(id.x) * vec4(1e-9, 2e-9, 3e-9, 4e-9);
    let w = mat4x4f(seed, seed * 0.9, seed * 0.8, seed * 0.7);
    let x = w * 0.6;
    var sums = w;
    for (var round = 0u; round < rounds; round++) {
        sums = chain_rows(chain_rows(chain_rows(chain_rows(sums, w, x), w, x), w, x), w, x);
    }
    let total = dot(sums * vec4(1.0), vec4(1.0));
    if total < 0.0 { sink[0] = total; }
}
