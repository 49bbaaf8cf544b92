// The memory limit: reads a buffer once and does nothing else. A workgroup takes 16 KiB.

struct Params { first: u32, end: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> data: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> sink: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = p.first + unfold(group, groups) * 1024u + thread;
    let places = min(i + vec4(0u, 256u, 512u, 768u), vec4(p.end - 1u));
    let bits = data[places.x] ^ data[places.y] ^ data[places.z] ^ data[places.w];
    // Hardly ever true, but the compiler cannot drop the reads.
    if (bits.x ^ bits.y ^ bits.z ^ bits.w) == 0x12345678u { sink[0] = i; }
}
