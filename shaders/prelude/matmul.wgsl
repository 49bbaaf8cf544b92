// What the kernels for y = x W^T share. W is [outputs, depth], and a dispatch is (jobs, groups of outputs).
//
// The order of each sum:
//   BF16   unit u belongs to lane u % 32. A lane is one chain from 0, and the lanes are added in order.
//   MXFP4  a block of 32 weights is one chain from 0, and the scaled blocks are added in order.

const LANES = 32u;

struct Params { x: View, y: View, outputs: u32, depth: u32, first_job: u32 }

// `rows` rows of x meet the matrix at `weights`, counted in 16 bytes.
struct Job { weights: u32, x_row: u32, y_row: u32, rows: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<vec4u>;
@group(0) @binding(2) var<storage, read> weight_words: array<u32>; // the same buffer
@group(0) @binding(3) var<storage, read> jobs: array<Job>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

// Rows and outputs past the end repeat the last one, and are not stored.
fn x_unit(job: Job, row: u32, unit: u32) -> Unit {
    let i = at(p.x, job.x_row + min(row, job.rows - 1u), 0u) / 4u + 2u * unit;
    return Unit(x[i], x[i + 1u]);
}

fn four_outputs(first: u32, step: u32) -> vec4u { return min(first + step * vec4(0u, 1u, 2u, 3u), vec4(p.outputs - 1u)); }

fn store(job: Job, row: u32, output: u32, value: f32) {
    if row < job.rows && output < p.outputs { y[at(p.y, job.y_row + row, output)] = value; }
}

// The scales of one block of four rows. A matrix's scales follow its codes.
fn block_scales(job: Job, outputs: vec4u, block: u32) -> vec4f {
    let blocks = p.depth / 32u;
    let i = outputs * blocks + block;
    let word = (job.weights + p.outputs * blocks) * 4u + i / 4u;
    return vec4(
        mxfp4_scale(weight_words[word.x], i.x), mxfp4_scale(weight_words[word.y], i.y),
        mxfp4_scale(weight_words[word.z], i.z), mxfp4_scale(weight_words[word.w], i.w),
    );
}
