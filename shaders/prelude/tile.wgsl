// The core of the many-row kernels. 256 threads hold 64 or 128 outputs of 64 or 128 rows, and walk the depth two units
// at a step. A thread owns every 16th output and every 16th row, so that neighbours read neighbouring memory.

// 128 rows rather than 64, and as many outputs. Only a wide tile may be tall.
override TALL: bool;
override WIDE: bool;

const TILE = 128u;

var<workgroup> w_tile: array<vec4f, 4u * TILE>; // [4 columns of the step, output]
var<workgroup> x_tile: array<vec4f, 4u * TILE>; // [4 columns of the step, row]

// A thread's 8 x 8 sums, as four named matrices so that they stay in registers on any compiler.
struct Sums { top_left: Square, top_right: Square, bottom_left: Square, bottom_right: Square }

// What one thread brings to a step: unit `thread % 2` of output and row `thread / 2`.
struct Share { w: Unit, x: Unit }

fn tile_rows() -> u32 { return select(TILE / 2u, TILE, TALL); }

fn tile_outputs() -> u32 { return select(TILE / 2u, TILE, WIDE); }

// The output that a thread loads.
fn share_output(thread: u32, first_output: u32) -> u32 { return min(first_output + thread / 2u % tile_outputs(), p.outputs - 1u); }

// A thread's first (output, row). Each 2 x 2 square of threads shares its reads of the tiles.
fn corner(thread: u32) -> vec2u {
    return vec2((thread & 1u) | ((thread >> 1u) & 14u), ((thread >> 1u) & 1u) | ((thread >> 4u) & 14u));
}

fn stage(thread: u32, share: Share) {
    let i = thread % 2u * 2u * TILE + thread / 2u;
    workgroupBarrier();
    w_tile[i] = share.w[0];
    w_tile[i + TILE] = share.w[1];
    x_tile[i] = share.x[0];
    x_tile[i + TILE] = share.x[1];
    workgroupBarrier();
}

fn staged_w(i: u32) -> Square { return transpose(Square(w_tile[i], w_tile[i + 16u], w_tile[i + 32u], w_tile[i + 48u])); }

fn staged_x(i: u32) -> Square { return Square(x_tile[i], x_tile[i + 16u], x_tile[i + 32u], x_tile[i + 48u]); }

fn four_columns(sums: Sums, i: vec2u) -> Sums {
    let left = staged_w(i.x);
    let right = staged_w(i.x + 64u);
    let top = staged_x(i.y);
    var next = Sums(chain_rows(sums.top_left, left, top), Square(), Square(), Square());
    if WIDE { next.top_right = chain_rows(sums.top_right, right, top); }
    if TALL {
        let bottom = staged_x(i.y + 64u);
        next.bottom_left = chain_rows(sums.bottom_left, left, bottom);
        next.bottom_right = chain_rows(sums.bottom_right, right, bottom);
    }
    return next;
}

fn add_staged(sums: Sums, thread: u32) -> Sums {
    let i = corner(thread);
    return four_columns(four_columns(four_columns(four_columns(sums, i), i + TILE), i + 2u * TILE), i + 3u * TILE);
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
    store(job, place.y, place.x + 16u, sums.y);
    store(job, place.y, place.x + 32u, sums.z);
    store(job, place.y, place.x + 48u, sums.w);
}

fn store_square(job: Job, place: vec2u, sums: Square) {
    store_four(job, place, sums[0]);
    store_four(job, place + vec2(0u, 16u), sums[1]);
    store_four(job, place + vec2(0u, 32u), sums[2]);
    store_four(job, place + vec2(0u, 48u), sums[3]);
}

// The kernel defines `Job` and `store`.
fn store_sums(job: Job, thread: u32, first_output: u32, sums: Sums) {
    let place = corner(thread) + vec2(first_output, 0u);
    store_square(job, place, sums.top_left);
    if WIDE { store_square(job, place + vec2(64u, 0u), sums.top_right); }
    if TALL {
        store_square(job, place + vec2(0u, 64u), sums.bottom_left);
        store_square(job, place + vec2(64u, 64u), sums.bottom_right);
    }
}
