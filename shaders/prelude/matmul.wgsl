// What the kernels for y = x W^T share. W is [outputs, depth], and a dispatch is jobs by groups of outputs.
//
// The order of each sum:
//   spine  unit u belongs to lane u % 32. A lane is one chain from 0, and the lanes are added in order.
//   MXFP4  a block of 32 weights is one chain from 0, and the scaled blocks are added in order.

const LANES = 32u;

const NO_TABLE = 0xffffffffu;

struct Params { only_job: Job, x: View, y: View, depth: u32, first_job: u32, first_group: u32 }

// `rows` rows of x meet the matrix at `weights`, counted in 16 bytes, and fill `outputs` columns of y.
struct Job { weights: u32, x_row: u32, y_row: u32, rows: u32, y_column: u32, outputs: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<vec4u>;
@group(0) @binding(2) var<storage, read> weight_words: array<u32>; // the same buffer
@group(0) @binding(3) var<storage, read> weight_pairs: array<vec2u>; // and again
@group(0) @binding(4) var<storage, read> jobs: array<Job>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>;

fn job_of(group: vec3u) -> Job {
    if p.first_job == NO_TABLE { return p.only_job; }
    return jobs[p.first_job + group.x];
}

fn output_group(group: vec3u, groups: vec3u) -> u32 { return p.first_group + unfold(group.yzx, groups.yzx); }

// 1, which the compiler cannot see. Metal may reorder plain sums, and would make one of an fma with a literal 1.
fn opaque_one() -> f32 { return f32(min(p.depth, 1u)); }

// Rows past the end repeat the last one, and are not stored.
fn x_four(job: Job, row: u32, four: u32) -> vec4f { return x[at(p.x, job.x_row + min(row, job.rows - 1u), 0u) / 4u + four]; }

fn x_unit(job: Job, row: u32, unit: u32) -> Unit { return Unit(x_four(job, row, 2u * unit), x_four(job, row, 2u * unit + 1u)); }

fn store(job: Job, row: u32, output: u32, value: f32) {
    if row < job.rows && output < job.outputs { y[at(p.y, job.y_row + row, job.y_column + output)] = value; }
}

// Four blocks' scales. They follow the codes.
fn scale_word(job: Job, word: u32) -> u32 { return weight_words[(job.weights + job.outputs * (p.depth / 32u)) * 4u + word]; }

// One of them, times the 2^14 that `mxfp4_unit` leaves out.
fn scale_of(word: u32, byte: u32) -> f32 { return bitcast<f32>(min(((word >> (byte * 8u)) & 255u) + 14u, 254u) << 23u); }
