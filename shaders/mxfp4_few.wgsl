// y = x W^T for MXFP4 weights and jobs of up to 8 rows, with the sums of `mxfp4_one`. A thread owns one or two outputs,
// and decodes each of their blocks once for all the rows. The workgroup brings in four blocks of everything at a step.

override BLOCKS: u32;
override THREADS: u32 = 64u; // or more
override OUTPUTS: u32; // of a thread

const ROWS = 8u;
const STEP = 4u;
// One more than the blocks, which spreads the outputs over the memory banks.
const STRIDE = STEP + 1u;

alias Totals = array<vec2f, ROWS>;

var<workgroup> code_tile: array<vec4u, OUTPUTS * THREADS * STRIDE>; // [output, block]
var<workgroup> x_tile: array<vec4f, ROWS * STEP * 8u>; // [row, 4 columns]

struct Loaded { codes: array<vec4u, 2u * STEP>, scales: vec2u, x: array<vec4f, 4> }

fn first_block(job: Job, output: u32) -> u32 { return min(output, job.outputs - 1u) * BLOCKS; }

fn four_scales(job: Job, index: u32) -> u32 {
    let word = scale_word(job, index / 4u);
    if BLOCKS % 4u == 0u || index % 4u == 0u { return word; }
    let shift = index % 4u * 8u;
    return (word >> shift) | (scale_word(job, min(index + 3u, job.outputs * BLOCKS - 1u) / 4u) << (32u - shift));
}

// A thread's part of the step's codes and of x, which others may use, and its own outputs' scales.
fn load(job: Job, rows: u32, thread: u32, first_output: u32, block: u32) -> Loaded {
    var loaded: Loaded;
    for (var i = 0u; i < OUTPUTS * STEP; i++) {
        let output = first_output + (i * THREADS + thread) / STEP;
        loaded.codes[i] = weights[job.weights + first_block(job, output) + min(block + thread % STEP, BLOCKS - 1u)];
    }
    for (var i = 0u; i < OUTPUTS; i++) {
        loaded.scales[i] = four_scales(job, first_block(job, first_output + i * THREADS + thread) + min(block, BLOCKS - 1u));
    }
    for (var i = 0u; i < ROWS * 32u / THREADS; i++) {
        let four = min(8u * block + thread % 32u, 8u * BLOCKS - 1u);
        if i * THREADS < rows * 32u { loaded.x[i] = x_four(job, (i * THREADS + thread) / 32u, four); }
    }
    return loaded;
}

fn add_block(before: Totals, rows: u32, thread: u32, block: u32, scales: vec2u) -> Totals {
    var codes: array<vec4u, 2>;
    for (var i = 0u; i < OUTPUTS; i++) { codes[i] = code_tile[(i * THREADS + thread) * STRIDE + block]; }
    var sums = Totals();
    for (var unit = 0u; unit < 4u; unit++) {
        let first = mxfp4_unit(codes[0][unit]);
        let second = mxfp4_unit(codes[1][unit]);
        for (var row = 0u; row < ROWS; row++) {
            if row < rows {
                let four = (row * STEP + block) * 8u + 2u * unit;
                let x = Unit(x_tile[four], x_tile[four + 1u]);
                sums[row].x = chain_one(sums[row].x, first, x);
                if OUTPUTS == 2u { sums[row].y = chain_one(sums[row].y, second, x); }
            }
        }
    }
    let scale = vec2(scale_of(scales.x, block), scale_of(scales.y, block));
    var totals = before;
    for (var row = 0u; row < ROWS; row++) { if row < rows { totals[row] = fma(sums[row], scale, totals[row]); } }
    return totals;
}

fn multiply(job: Job, rows: u32, thread: u32, first_output: u32) {
    var totals = Totals();
    var loaded = load(job, rows, thread, first_output, 0u);
    for (var first = 0u; first < BLOCKS; first += STEP) {
        workgroupBarrier();
        for (var i = 0u; i < OUTPUTS * STEP; i++) {
            code_tile[(i * THREADS + thread) / STEP * STRIDE + thread % STEP] = loaded.codes[i];
        }
        for (var i = 0u; i < ROWS * 32u / THREADS; i++) { if i * THREADS < rows * 32u { x_tile[i * THREADS + thread] = loaded.x[i]; } }
        workgroupBarrier();
        let scales = loaded.scales;
        // The next step's loads fly while this one is computed.
        loaded = load(job, rows, thread, first_output, first + STEP);
        for (var block = 0u; block < min(STEP, BLOCKS - first); block++) { totals = add_block(totals, rows, thread, block, scales); }
    }
    for (var row = 0u; row < ROWS; row++) {
        store(job, row, first_output + thread, totals[row].x);
        if OUTPUTS == 2u { store(job, row, first_output + THREADS + thread, totals[row].y); }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * OUTPUTS * THREADS;
    // With a constant number of rows there is no branch among the sums, and their chains interleave.
    switch job.rows {
        case 1u: { multiply(job, 1u, thread, first_output); }
        case 2u: { multiply(job, 2u, thread, first_output); }
        case 3u, 4u: { multiply(job, 4u, thread, first_output); }
        default: { multiply(job, ROWS, thread, first_output); }
    }
}
