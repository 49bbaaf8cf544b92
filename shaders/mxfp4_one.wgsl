// y = x W^T for MXFP4 weights and jobs of one row. Decoding is the limit, so a thread keeps one block of x in
// registers and goes down that column of blocks, loading nothing but weights.

override COLUMNS: u32 = 112u; // blocks of a row that are taken at once
override TEAMS: u32 = 2u; // of COLUMNS threads
override QUADS: u32 = 4u; // groups of four outputs for each team
override OUTPUTS: u32 = TEAMS * QUADS * 4u;

struct Loaded { a: vec4u, b: vec4u, c: vec4u, d: vec4u, scales: vec4f }

// An odd stride spreads the final sums over the memory banks.
var<workgroup> block_sums: array<vec4f, TEAMS * QUADS * (COLUMNS | 1u)>;

fn load(job: Job, first_output: u32, block: u32) -> Loaded {
    let outputs = four_outputs(first_output, 1u);
    let i = job.weights + outputs * (p.depth / 32u) + block;
    return Loaded(weights[i.x], weights[i.y], weights[i.z], weights[i.w], block_scales(job, outputs, block));
}

fn add(sums: vec4f, a: u32, b: u32, c: u32, d: u32, x: Unit) -> vec4f {
    return chain_unit(sums, quad(mxfp4_unit(a), mxfp4_unit(b), mxfp4_unit(c), mxfp4_unit(d)), x);
}

@compute @workgroup_size(TEAMS * COLUMNS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs[p.first_job + group.x];
    let blocks = p.depth / 32u;
    let first_output = group.y * OUTPUTS;
    let column = thread % COLUMNS;

    var total = 0.0;
    for (var first_block = 0u; first_block < blocks; first_block += COLUMNS) {
        let block = min(first_block + column, blocks - 1u);
        let x0 = x_unit(job, 0u, 4u * block);
        let x1 = x_unit(job, 0u, 4u * block + 1u);
        let x2 = x_unit(job, 0u, 4u * block + 2u);
        let x3 = x_unit(job, 0u, 4u * block + 3u);
        for (var i = 0u; i < QUADS; i++) {
            let index = i * TEAMS + thread / COLUMNS;
            let w = load(job, first_output + 4u * index, block);
            var sums = add(vec4(0.0), w.a.x, w.b.x, w.c.x, w.d.x, x0);
            sums = add(sums, w.a.y, w.b.y, w.c.y, w.d.y, x1);
            sums = add(sums, w.a.z, w.b.z, w.c.z, w.d.z, x2);
            sums = add(sums, w.a.w, w.b.w, w.c.w, w.d.w, x3);
            block_sums[index * (COLUMNS | 1u) + column] = sums * w.scales;
        }
        workgroupBarrier();
        if thread < OUTPUTS {
            let start = thread / 4u * (COLUMNS | 1u);
            for (var i = 0u; i < min(COLUMNS, blocks - first_block); i++) { total += block_sums[start + i][thread % 4u]; }
        }
        workgroupBarrier();
    }
    if thread < OUTPUTS { store(job, 0u, first_output + thread, total); }
}
