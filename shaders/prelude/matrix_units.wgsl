// The core of the kernels for `--approx`: a tile of 128 outputs and 64 or 128 rows on the GPU's matrix units. Both
// operands are rounded to f16, and the sums are f32. The kernel defines `Loaded`, `load`, `decode` and `gain`.
//
// A team of 32 threads holds 32 outputs of half the rows. Narrower subgroups only repeat each other's work. Wider ones
// would be split between teams, and fail the self-check.

override TALL: bool;

const TILE = 128u;
const TEAM = 32u;
const BLOCK = 16u;
// A step takes four units. The tiles' lines are a unit longer, so that they start in different banks.
const STEP = 32u;
const PITCH = STEP + 8u;

var<workgroup> w_tile: array<f16, TILE * PITCH>;
var<workgroup> x_tile: array<f16, TILE * PITCH>;
// A block for each team, on its way to the part of y that exists.
var<workgroup> finished: array<f32, 256u / TEAM * BLOCK * BLOCK>;

// A team's sums have names, because an array of them is not kept in registers, which costs most of the speed.
struct Band { left: Outputs, right: Outputs }
struct Sums { first: Band, second: Band, third: Band, fourth: Band }

fn team_rows() -> u32 { return select(32u, 64u, TALL); }

fn narrow(values: vec4f) -> vec4h { return vec4h(clamp(values, vec4(-65504.0), vec4(65504.0))); }

fn stage_four(i: u32, w: vec4h, x: vec4h) {
    for (var k = 0u; k < 4u; k++) {
        w_tile[i + k] = w[k];
        x_tile[i + k] = x[k];
    }
}

fn stage(job: Job, line: u32, unit: u32, loaded: Loaded) {
    let w = decode(job, loaded.w);
    stage_four(line * PITCH + 8u * unit, narrow(w[0]), narrow(loaded.x[0] * gain()));
    stage_four(line * PITCH + 8u * unit + 4u, narrow(w[1]), narrow(loaded.x[1] * gain()));
}

fn add_to_band(band: Band, x: Inputs, left: Weights, right: Weights) -> Band {
    return Band(multiply_add(x, left, band.left), multiply_add(x, right, band.right));
}

// Goes on by a block of columns, which starts at `i` in the tiles of w and x.
fn add_staged(sums: Sums, i: vec2u) -> Sums {
    let left = weights_at(i.x);
    let right = weights_at(i.x + BLOCK * PITCH);
    var next = sums;
    next.first = add_to_band(sums.first, inputs_at(i.y), left, right);
    next.second = add_to_band(sums.second, inputs_at(i.y + BLOCK * PITCH), left, right);
    if TALL {
        next.third = add_to_band(sums.third, inputs_at(i.y + 2u * BLOCK * PITCH), left, right);
        next.fourth = add_to_band(sums.fourth, inputs_at(i.y + 3u * BLOCK * PITCH), left, right);
    }
    return next;
}

// `place` is an output and a row.
fn store_block(job: Job, thread: u32, place: vec2u, sums: Outputs) {
    let first = thread / TEAM * BLOCK * BLOCK;
    workgroupBarrier();
    finish_at(first, sums);
    workgroupBarrier();
    for (var i = thread % TEAM; i < BLOCK * BLOCK; i += TEAM) {
        store(job, place.y + i / BLOCK, place.x + i % BLOCK, finished[first + i] / gain());
    }
}

fn store_band(job: Job, thread: u32, place: vec2u, band: Band) {
    store_block(job, thread, place, band.left);
    store_block(job, thread, place + vec2(BLOCK, 0u), band.right);
}

fn multiply_tile(job: Job, thread: u32, first_output: u32) {
    let line = thread / 4u;
    let unit = thread % 4u;
    let corner = vec2(thread / TEAM % 4u * 2u * BLOCK, thread / TEAM / 4u * team_rows());

    var sums = Sums();
    var upper = load(job, first_output, line, unit);
    var lower = load(job, first_output, line + 64u, unit);
    for (var done = 0u; done < p.depth; done += STEP) {
        workgroupBarrier();
        stage(job, line, unit, upper);
        stage(job, line + 64u, unit, lower);
        workgroupBarrier();
        // The next step's loads fly while this one is computed.
        upper = load(job, first_output, line, (done + STEP) / 8u + unit);
        lower = load(job, first_output, line + 64u, (done + STEP) / 8u + unit);
        sums = add_staged(add_staged(sums, corner * PITCH), corner * PITCH + BLOCK);
    }

    let place = corner + vec2(first_output, 0u);
    store_band(job, thread, place, sums.first);
    store_band(job, thread, place + vec2(0u, BLOCK), sums.second);
    if TALL {
        store_band(job, thread, place + vec2(0u, 2u * BLOCK), sums.third);
        store_band(job, thread, place + vec2(0u, 3u * BLOCK), sums.fourth);
    }
}
