// y = x W^T for MXFP4 weights and jobs of one row. Decoding is the limit, so a thread keeps one block of x in
// registers and goes down that column of blocks, loading nothing but weights. A team is one thread for each block.

override BLOCKS: u32;
override TEAMS: u32;
override OUTPUTS: u32; // of a team
// How many outputs are loaded before any is used: 1, 2 or 4.
override AHEAD: u32;
// An odd stride spreads the final sums over the memory banks.
override STRIDE: u32 = BLOCKS | 1u;

var<workgroup> block_sums: array<f32, TEAMS * OUTPUTS * STRIDE>;

// The word and the byte of a block's scale, so many outputs on. Compilers do not see the shorter way.
fn scale_place(output: u32, block: u32, on: u32) -> vec2u {
    if BLOCKS % 4u == 0u { return vec2(output * (BLOCKS / 4u) + block / 4u + on * (BLOCKS / 4u), block % 4u); }
    let index = (output + on) * BLOCKS + block;
    return vec2(index / 4u, index % 4u);
}

@compute @workgroup_size(TEAMS * BLOCKS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * TEAMS * OUTPUTS;
    let block = thread % BLOCKS;

    var units: array<Unit, 4>;
    for (var i = 0u; i < 4u; i++) { units[i] = x_unit(job, 0u, 4u * block + i); }
    for (var step = 0u; step < OUTPUTS / AHEAD; step++) {
        let output = thread / BLOCKS % TEAMS * OUTPUTS + step * AHEAD;
        var codes: array<vec4u, 4>;
        var scales: array<f32, 4>;
        // Past the last output lies other data, or the buffer's bound holds. What comes of it is not stored.
        for (var i = 0u; i < AHEAD; i++) {
            let place = scale_place(first_output + output, block, i);
            codes[i] = weights[job.weights + (first_output + output) * BLOCKS + block + i * BLOCKS];
            scales[i] = scale_of(scale_word(job, place.x), place.y);
        }
        for (var i = 0u; i < AHEAD; i++) {
            var sum = 0.0;
            for (var j = 0u; j < 4u; j++) { sum = chain_one(sum, mxfp4_unit(codes[i][j]), units[j]); }
            block_sums[(output + i) * STRIDE + block] = sum * scales[i];
        }
    }
    workgroupBarrier();
    for (var output = thread; output < TEAMS * OUTPUTS; output += TEAMS * BLOCKS) {
        var total = 0.0;
        for (var i = 0u; i < BLOCKS; i++) { total = fma(block_sums[output * STRIDE + i], opaque_one(), total); }
        store(job, 0u, first_output + output, total);
    }
}
