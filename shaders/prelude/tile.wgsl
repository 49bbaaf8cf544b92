// The core of the many-row kernels. A workgroup holds 64 or 128 outputs of ROWS rows, and walks the depth a unit at a
// step. The steps take turns in two halves of its memory, so that each needs only one barrier.

override ROWS: u32 = 64u;
// A thread has 8 rows rather than 4, and as many outputs. Only a wide one may be tall.
override TALL: bool;
override WIDE: bool;

const ACROSS = 16u;
override DOWN: u32 = ROWS / (4u + 4u * u32(TALL));
override THREADS: u32 = ACROSS * DOWN;
override OUTPUTS: u32 = ACROSS * (4u + 4u * u32(WIDE));
// Puts the two threads that stage a row in different banks.
override PITCH: u32 = ROWS + 4u;

// Named, as naga panics on an override that comes after an array whose size is an expression.
override W_SIZE: u32 = 2u * 8u * OUTPUTS;
override X_SIZE: u32 = 2u * 8u * PITCH;

// Not vectors, as writing one component may rewrite the others.
var<workgroup> w_tile: array<f32, W_SIZE>; // [half, column, output]
var<workgroup> x_tile: array<f32, X_SIZE>; // [half, column, row]

// A thread's 8 x 8 sums, as four named matrices so that they stay in registers on any compiler.
struct Sums { top_left: Square, top_right: Square, bottom_left: Square, bottom_right: Square }

// A thread's first (output, row). Each 2 x 2 square of threads shares its reads of the tiles.
fn corner(thread: u32) -> vec2u {
    return 4u * vec2((thread & 1u) | ((thread >> 1u) & 14u), ((thread >> 1u) & 1u) | (thread % THREADS / 32u * 2u));
}

// A thread's part of a unit of x. The kernel defines `Job` and `x_four`.
fn load_inputs(job: Job, thread: u32, unit: u32) -> vec4f { return x_four(job, thread / 2u % ROWS, 2u * unit + thread % 2u); }

fn stage_inputs(step: u32, thread: u32, four: vec4f) {
    if thread >= 2u * ROWS { return; }
    for (var k = 0u; k < 4u; k++) { x_tile[(step % 2u * 8u + thread % 2u * 4u + k) * PITCH + thread / 2u] = four[k]; }
}

fn stage_weights(step: u32, output: u32, unit: Unit) {
    if output >= OUTPUTS { return; }
    for (var k = 0u; k < 4u; k++) {
        w_tile[(step % 2u * 8u + k) * OUTPUTS + output] = unit[0][k];
        w_tile[(step % 2u * 8u + 4u + k) * OUTPUTS + output] = unit[1][k];
    }
}

fn staged_w(i: u32) -> vec4f { return vec4(w_tile[i], w_tile[i + 1u], w_tile[i + 2u], w_tile[i + 3u]); }

fn staged_x(i: u32) -> vec4f { return vec4(x_tile[i], x_tile[i + 1u], x_tile[i + 2u], x_tile[i + 3u]); }

fn outer(sums: Square, w: vec4f, x: vec4f) -> Square {
    return Square(fma(w, x.xxxx, sums[0]), fma(w, x.yyyy, sums[1]), fma(w, x.zzzz, sums[2]), fma(w, x.wwww, sums[3]));
}

fn add_column(sums: Sums, corner: vec2u, column: u32, tall: bool) -> Sums {
    let i = corner + column * vec2(OUTPUTS, PITCH);
    let left = staged_w(i.x);
    let right = staged_w(i.x + OUTPUTS / 2u * u32(WIDE));
    let top = staged_x(i.y);
    var next = Sums(outer(sums.top_left, left, top), Square(), Square(), Square());
    if WIDE { next.top_right = outer(sums.top_right, right, top); }
    if tall {
        let bottom = staged_x(i.y + ROWS / 2u);
        next.bottom_left = outer(sums.bottom_left, left, bottom);
        next.bottom_right = outer(sums.bottom_right, right, bottom);
    }
    return next;
}

fn add_four(sums: Sums, corner: vec2u, k: u32, tall: bool) -> Sums {
    let half = add_column(add_column(sums, corner, k, tall), corner, k + 1u, tall);
    return add_column(add_column(half, corner, k + 2u, tall), corner, k + 3u, tall);
}

// After the step's barrier. Unless it is `tall`, the bottom sums stay zero.
fn add_staged(sums: Sums, step: u32, thread: u32, tall: bool) -> Sums {
    let first = corner(thread) + step % 2u * 8u * vec2(OUTPUTS, PITCH);
    return add_four(add_four(sums, first, 0u, tall), first, 4u, tall);
}

fn scaled_onto(total: Square, part: Square, scales: vec4f) -> Square {
    return Square(
        fma(part[0], scales, total[0]), fma(part[1], scales, total[1]),
        fma(part[2], scales, total[2]), fma(part[3], scales, total[3]),
    );
}

// total + part * scales, with a scale for each of the thread's outputs.
fn add_scaled(total: Sums, part: Sums, left: vec4f, right: vec4f) -> Sums {
    return Sums(
        scaled_onto(total.top_left, part.top_left, left), scaled_onto(total.top_right, part.top_right, right),
        scaled_onto(total.bottom_left, part.bottom_left, left), scaled_onto(total.bottom_right, part.bottom_right, right),
    );
}

fn store_four(job: Job, place: vec2u, sums: vec4f) {
    store(job, place.y, place.x, sums.x);
    store(job, place.y, place.x + 1u, sums.y);
    store(job, place.y, place.x + 2u, sums.z);
    store(job, place.y, place.x + 3u, sums.w);
}

fn store_square(job: Job, place: vec2u, sums: Square) {
    store_four(job, place, sums[0]);
    store_four(job, place + vec2(0u, 1u), sums[1]);
    store_four(job, place + vec2(0u, 2u), sums[2]);
    store_four(job, place + vec2(0u, 3u), sums[3]);
}

// The kernel defines `store`.
fn store_sums(job: Job, thread: u32, first_output: u32, sums: Sums) {
    let place = corner(thread) + vec2(first_output, 0u);
    store_square(job, place, sums.top_left);
    if WIDE { store_square(job, place + vec2(OUTPUTS / 2u, 0u), sums.top_right); }
    if TALL {
        store_square(job, place + vec2(0u, ROWS / 2u), sums.bottom_left);
        store_square(job, place + vec2(OUTPUTS, ROWS) / 2u, sums.bottom_right);
    }
}
