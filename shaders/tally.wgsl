// Counts finished passes. wgpu does not report one that Metal abandons, so each read-back checks this count.

@group(0) @binding(0) var<storage, read_write> finished: u32;

@compute @workgroup_size(1)
fn main() { finished += 1u; }
