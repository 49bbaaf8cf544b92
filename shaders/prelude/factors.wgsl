// What the kernels for attention's matrix products share. There is one for each group: y = x W^T, or x W when transposed,
// optionally added to y. W is BF16 or f32. A dispatch is (tiles of rows, tiles of outputs, groups).

override BF16: bool;
override TRANSPOSED: bool;

struct Params {
    x: View, w: View, y: View,
    x_step: u32, w_step: u32, y_step: u32, // from one group to the next
    rows: u32, outputs: u32, depth: u32, accumulate: u32,
}

struct Job { first_row: u32, group: u32 }

var<immediate> p: Params;
@group(0) @binding(0) var<storage, read> x: array<vec4f>;
@group(0) @binding(1) var<storage, read> weights: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

// What lies past the depth may be anything, so it is masked as bits.
fn within_depth(values: vec4f, k: u32) -> vec4f {
    return bitcast<vec4f>(select(vec4(0u), bitcast<vec4u>(values), k + vec4(0u, 1u, 2u, 3u) < vec4(p.depth)));
}

// Rows and outputs past the end repeat the last one, and are not stored.
fn x_four(job: Job, row: u32, four: u32) -> vec4f {
    let i = at(p.x, min(job.first_row + row, p.rows - 1u), min(4u * four, p.depth - 1u)) + job.group * p.x_step;
    return within_depth(x[i / 4u], 4u * four);
}

fn transposed_weight(job: Job, output: u32, k: u32) -> f32 {
    let i = at(p.w, min(k, p.depth - 1u), output) + job.group * p.w_step;
    if BF16 { return bitcast<f32>((weights[i / 8u][i / 2u % 4u] >> (i % 2u * 16u)) << 16u); }
    return bitcast<f32>(weights[i / 4u][i % 4u]);
}

fn four_weights(job: Job, output: u32, k: u32) -> vec4f {
    let i = at(p.w, output, min(k, p.depth - 1u)) + job.group * p.w_step;
    var four: vec4f;
    if TRANSPOSED {
        four = vec4(
            transposed_weight(job, output, k), transposed_weight(job, output, k + 1u),
            transposed_weight(job, output, k + 2u), transposed_weight(job, output, k + 3u),
        );
    } else if BF16 {
        let pairs = select(weights[i / 8u].xy, weights[i / 8u].zw, i % 8u >= 4u);
        four = bf16_pairs(pairs.x, pairs.y);
    } else {
        four = bitcast<vec4f>(weights[i / 4u]);
    }
    return within_depth(four, k);
}

fn weight_unit(job: Job, output: u32, unit: u32) -> Unit {
    let own = min(output, p.outputs - 1u);
    return Unit(four_weights(job, own, 8u * unit), four_weights(job, own, 8u * unit + 4u));
}

fn store(job: Job, row: u32, output: u32, value: f32) {
    if job.first_row + row >= p.rows || output >= p.outputs { return; }
    let i = at(p.y, job.first_row + row, output) + job.group * p.y_step;
    if p.accumulate == 0u { y[i] = value; } else { y[i] += value; }
}
