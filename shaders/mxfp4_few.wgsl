// y = x W^T for MXFP4 weights and jobs of up to 8 rows, with the sums of `mxfp4_one`. A thread owns an output, and
// decodes each of its blocks once for all the rows. The workgroup brings in four blocks of everything at a step.

override BLOCKS: u32;

const ROWS = 8u;
const THREADS = 128u;
const STEP = 4u;
// One more than the blocks, which spreads the outputs over the memory banks.
const STRIDE = STEP + 1u;

var<workgroup> code_tile: array<vec4u, THREADS * STRIDE>; // [output, block]
var<workgroup> x_tile: array<vec4f, ROWS * STEP * 8u>; // [row, 4 columns]

struct Loaded { codes: array<vec4u, STEP>, scales: u32 }

fn first_block(output: u32) -> u32 { return min(output, p.outputs - 1u) * BLOCKS; }

// A thread's part of the step's codes, which others may use, and its own output's scales.
fn load(job: Job, thread: u32, first_output: u32, block: u32) -> Loaded {
    var loaded: Loaded;
    for (var i = 0u; i < STEP; i++) {
        let output = first_output + (i * THREADS + thread) / STEP;
        loaded.codes[i] = weights[job.weights + first_block(output) + min(block + thread % STEP, BLOCKS - 1u)];
    }
    let index = first_block(first_output + thread) + min(block, BLOCKS - 1u);
    loaded.scales = scale_word(job, index / 4u);
    if BLOCKS % 4u != 0u && index % 4u != 0u {
        let shift = index % 4u * 8u;
        let next = min(index + 3u, p.outputs * BLOCKS - 1u) / 4u;
        loaded.scales = (loaded.scales >> shift) | (scale_word(job, next) << (32u - shift));
    }
    return loaded;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * THREADS;

    var totals: array<f32, ROWS>;
    var loaded = load(job, thread, first_output, 0u);
    for (var first = 0u; first < BLOCKS; first += STEP) {
        workgroupBarrier();
        for (var i = 0u; i < STEP; i++) {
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
            let codes = code_tile[thread * STRIDE + block];
            var units: array<Unit, 4>;
            for (var i = 0u; i < 4u; i++) { units[i] = mxfp4_unit(codes[i]); }
            for (var row = 0u; row < ROWS; row++) {
                if row < job.rows {
                    var sum = 0.0;
                    for (var i = 0u; i < 4u; i++) {
                        let four = (row * STEP + block) * 8u + 2u * i;
                        sum = chain_one(sum, units[i], Unit(x_tile[four], x_tile[four + 1u]));
                    }
                    totals[row] = fma(sum, scale_of(scales, block), totals[row]);
                }
            }
        }
    }
    for (var row = 0u; row < ROWS; row++) { store(job, row, first_output + thread, totals[row]); }
}
