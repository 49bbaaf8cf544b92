// y = x W^T for MXFP4 weights and jobs of up to 8 rows, with the sums of `mxfp4_one`. A thread owns one or two outputs,
// and decodes each of their blocks once for all the rows. The workgroup brings in four blocks of everything at a step.

override BLOCKS: u32;
override THREADS: u32;
override OUTPUTS: u32; // of a thread

const ROWS = 8u;
const STEP = 4u;
// One more than the blocks, which spreads the outputs over the memory banks.
const STRIDE = STEP + 1u;

var<workgroup> code_tile: array<vec4u, OUTPUTS * THREADS * STRIDE>; // [output, block]
var<workgroup> x_tile: array<vec4f, ROWS * STEP * 8u>; // [row, 4 columns]

struct Loaded { codes: array<vec4u, 2u * STEP>, scales: vec2u }

fn first_block(output: u32) -> u32 { return min(output, p.outputs - 1u) * BLOCKS; }

fn four_scales(job: Job, index: u32) -> u32 {
    let word = scale_word(job, index / 4u);
    if BLOCKS % 4u == 0u || index % 4u == 0u { return word; }
    let shift = index % 4u * 8u;
    return (word >> shift) | (scale_word(job, min(index + 3u, p.outputs * BLOCKS - 1u) / 4u) << (32u - shift));
}

// A thread's part of the step's codes, which others may use, and its own outputs' scales.
fn load(job: Job, thread: u32, first_output: u32, block: u32) -> Loaded {
    var loaded: Loaded;
    for (var i = 0u; i < OUTPUTS * STEP; i++) {
        let output = first_output + (i * THREADS + thread) / STEP;
        loaded.codes[i] = weights[job.weights + first_block(output) + min(block + thread % STEP, BLOCKS - 1u)];
    }
    for (var i = 0u; i < OUTPUTS; i++) {
        loaded.scales[i] = four_scales(job, first_block(first_output + i * THREADS + thread) + min(block, BLOCKS - 1u));
    }
    return loaded;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * OUTPUTS * THREADS;

    var totals: array<vec2f, ROWS>;
    var loaded = load(job, thread, first_output, 0u);
    for (var first = 0u; first < BLOCKS; first += STEP) {
        workgroupBarrier();
        for (var i = 0u; i < OUTPUTS * STEP; i++) {
            code_tile[(i * THREADS + thread) / STEP * STRIDE + thread % STEP] = loaded.codes[i];
        }
        for (var i = thread; i < job.rows * STEP * 8u; i += THREADS) {
            x_tile[i] = x[at(p.x, job.x_row + i / (STEP * 8u), 0u) / 4u + min(8u * first + i % (STEP * 8u), 8u * BLOCKS - 1u)];
        }
        workgroupBarrier();
        let scales = loaded.scales;
        // The next step's loads fly while this one is computed.
        loaded = load(job, thread, first_output, first + STEP);
        for (var block = 0u; block < min(STEP, BLOCKS - first); block++) {
            var units: array<Unit, 8>; // [output, unit]
            for (var i = 0u; i < 4u * OUTPUTS; i++) { units[i] = mxfp4_unit(code_tile[(i / 4u * THREADS + thread) * STRIDE + block][i % 4u]); }
            for (var row = 0u; row < ROWS; row++) {
                if row < job.rows {
                    var sums = vec2(0.0);
                    for (var i = 0u; i < 4u; i++) {
                        let four = (row * STEP + block) * 8u + 2u * i;
                        let x = Unit(x_tile[four], x_tile[four + 1u]);
                        sums.x = chain_one(sums.x, units[i], x);
                        if OUTPUTS == 2u { sums.y = chain_one(sums.y, units[4u + i], x); }
                    }
                    totals[row] = fma(sums, vec2(scale_of(scales.x, block), scale_of(scales.y, block)), totals[row]);
                }
            }
        }
    }
    for (var row = 0u; row < ROWS; row++) {
        store(job, row, first_output + thread, totals[row].x);
        if OUTPUTS == 2u { store(job, row, first_output + THREADS + thread, totals[row].y); }
    }
}
