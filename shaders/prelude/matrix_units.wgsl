// The core of the kernels for `--approx`: a tile of 128 outputs and ROWS rows on the GPU's matrix units. Both operands
// are rounded to f16, and the sums are f32. The kernel defines `Loaded`, `load`, `decode`, `x_four` and `gain`.
//
// A team of 32 threads holds 32 outputs of 32 rows, or of 64 if it is tall. Narrower subgroups only repeat each other's
// work. Wider ones would be split between teams, and fail the self-check.

override ROWS: u32 = 64u;
override TALL: bool;
// Units: 4 or 8.
override STEP: u32;

const OUTPUTS = 128u;
const TEAM = 32u;
const BLOCK = 16u;
override TEAM_ROWS: u32 = 32u + 32u * u32(TALL);
override THREADS: u32 = OUTPUTS * ROWS / TEAM_ROWS;
// Places in the tiles are counted in fours. Their lines are a unit longer than a step, so that they start in different banks.
override PITCH: u32 = 2u * STEP + 2u;

// A block for each team, on its way to the part of y that exists.
override FINISHED: u32 = THREADS / TEAM * BLOCK * BLOCK;
var<workgroup> finished: array<f32, FINISHED>;

// A team's sums have names, because an array of them is not kept in registers, which costs most of the speed.
struct Band { left: Outputs, right: Outputs }
struct Sums { first: Band, second: Band, third: Band, fourth: Band }

// What a thread brings to a step.
struct Share { w: array<Loaded, 4>, x: array<vec4f, 8> }

fn load_share(job: Job, thread: u32, first_output: u32, first_unit: u32) -> Share {
    var share: Share;
    for (var i = 0u; i < OUTPUTS * STEP / THREADS; i++) {
        share.w[i] = load(job, first_output + (i * THREADS + thread) / STEP, first_unit + thread % STEP);
    }
    for (var i = 0u; i < 2u * ROWS * STEP / THREADS; i++) {
        let four = min(2u * first_unit + thread % (2u * STEP), 2u * ceil_div(p.depth, 8u) - 1u);
        share.x[i] = x_four(job, (i * THREADS + thread) / (2u * STEP), four);
    }
    return share;
}

// Past the depth, x repeats and the weights are 0.
fn stage(job: Job, thread: u32, first_unit: u32, loaded: Share) {
    let exists = 8u * (first_unit + thread % STEP) < p.depth;
    var share = loaded;
    for (var i = 0u; i < OUTPUTS * STEP / THREADS; i++) {
        let w = decode(job, share.w[i]);
        let place = (i * THREADS + thread) / STEP * PITCH + thread % STEP * 2u;
        stage_weights(place, select(vec4(0.0), w[0], exists));
        stage_weights(place + 1u, select(vec4(0.0), w[1], exists));
    }
    for (var i = 0u; i < 2u * ROWS * STEP / THREADS; i++) {
        stage_inputs((i * THREADS + thread) / (2u * STEP) * PITCH + thread % (2u * STEP), share.x[i] * gain());
    }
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
    let corner = vec2(thread / TEAM % 4u * 2u * BLOCK, thread / TEAM / 4u * TEAM_ROWS);
    let first = corner * PITCH;

    var sums = Sums();
    var share = load_share(job, thread, first_output, 0u);
    for (var unit = 0u; 8u * unit < p.depth; unit += STEP) {
        workgroupBarrier();
        stage(job, thread, unit, share);
        // The next step's loads fly while this one is computed. After the barrier, compilers would put them off.
        share = load_share(job, thread, first_output, unit + STEP);
        workgroupBarrier();
        sums = add_staged(add_staged(sums, first), first + 4u);
        if STEP == 8u { sums = add_staged(add_staged(sums, first + 8u), first + 12u); }
    }

    let place = corner + vec2(first_output, 0u);
    store_band(job, thread, place, sums.first);
    store_band(job, thread, place + vec2(0u, BLOCK), sums.second);
    if TALL {
        store_band(job, thread, place + vec2(0u, 2u * BLOCK), sums.third);
        store_band(job, thread, place + vec2(0u, 3u * BLOCK), sums.fourth);
    }
}
