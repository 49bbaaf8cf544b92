// y = x W^T for a matrix of the spine and jobs of up to ROWS rows, with the sums of `spine_one`. A team of 32 threads,
// one for each lane, reads four weight rows side by side, and decodes each unit once for all the rows.

override DEPTH: u32;
override ROWS: u32; // 4, 8 or 16
override TEAMS: u32;
// Units of an output that a thread loads before it uses any; at most 4.
override AHEAD: u32;
override UNITS: u32 = DEPTH / 8u;

// One more than the lanes, which spreads the final sums over the memory banks.
const STRIDE = LANES + 1u;

// Four rows of four outputs each. They have names, as an array of so many is not kept in registers.
struct Sums { a: Square, b: Square, c: Square, d: Square }

// A unit of the four outputs: each vector is a column.
struct Columns { low: Square, high: Square }

var<workgroup> lane_sums: array<f32, TEAMS * 16u * STRIDE>; // [team, row, output, lane]

fn exists(unit: u32) -> bool { return UNITS % (AHEAD * LANES) == 0u || unit < UNITS; }

fn add_to_row(sums: vec4f, w: Columns, x: Unit) -> vec4f { return chain(chain(sums, w.low, x[0]), w.high, x[1]); }

fn add_to_rows(sums: Square, w: Columns, job: Job, first: u32, unit: u32) -> Square {
    if first >= ROWS { return sums; }
    return Square(
        add_to_row(sums[0], w, x_unit(job, first, unit)), add_to_row(sums[1], w, x_unit(job, first + 1u, unit)),
        add_to_row(sums[2], w, x_unit(job, first + 2u, unit)), add_to_row(sums[3], w, x_unit(job, first + 3u, unit)),
    );
}

fn add_unit(sums: Sums, w: Columns, job: Job, unit: u32) -> Sums {
    return Sums(
        add_to_rows(sums.a, w, job, 0u, unit), add_to_rows(sums.b, w, job, 4u, unit),
        add_to_rows(sums.c, w, job, 8u, unit), add_to_rows(sums.d, w, job, 12u, unit),
    );
}

fn columns(a: Unit, b: Unit, c: Unit, d: Unit) -> Columns {
    return Columns(transpose(Square(a[0], b[0], c[0], d[0])), transpose(Square(a[1], b[1], c[1], d[1])));
}

// The teams take turns, 8 lanes at a time, so that neighbouring threads share their reads of x.
fn team_of(thread: u32) -> u32 { return thread / 8u % TEAMS; }

fn lane_of(thread: u32) -> u32 { return thread / (TEAMS * 8u) * 8u + thread % 8u; }

// `first` is an output and a row.
fn store_rows(job: Job, thread: u32, first: vec2u, sums: Square) {
    if first.y >= ROWS { return; }
    if first.y > 0u { workgroupBarrier(); }
    for (var row = 0u; row < 4u; row++) {
        for (var output = 0u; output < 4u; output++) {
            lane_sums[(team_of(thread) * 16u + 4u * row + output) * STRIDE + lane_of(thread)] = sums[row][output];
        }
    }
    workgroupBarrier();
    if thread < TEAMS * 16u {
        var total = 0.0;
        for (var i = 0u; i < LANES; i++) { total = fma(lane_sums[thread * STRIDE + i], opaque_one(), total); }
        store(job, first.y + thread / 4u % 4u, first.x + thread / 16u * 4u + thread % 4u, total);
    }
}

@compute @workgroup_size(TEAMS * LANES)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * TEAMS * 4u;

    var sums = Sums();
    for (var step = 0u; step < ceil_div(UNITS, AHEAD * LANES); step++) {
        let first_unit = step * AHEAD * LANES + lane_of(thread);
        var loaded: array<vec4u, 16>; // [unit, output]
        var words: array<vec4u, 16>;
        var any_escapes = false;
        for (var i = 0u; i < 4u * AHEAD; i++) {
            let start = min(first_output + 4u * team_of(thread) + i % 4u, p.outputs - 1u) * UNITS;
            let unit = first_unit + i / 4u * LANES;
            loaded[i] = load_unit(job, start + select(UNITS - 1u, unit, exists(unit)));
            words[i] = usual_words(job, loaded[i]);
            any_escapes |= escapes(loaded[i]);
        }
        // One branch for them all leaves the compiler free to order the rest.
        if any_escapes {
            for (var i = 0u; i < 4u * AHEAD; i++) { if escapes(loaded[i]) { words[i] = escaped_words(job, loaded[i]); } }
        }
        for (var i = 0u; i < AHEAD; i++) {
            let w = columns(widen(words[4u * i]), widen(words[4u * i + 1u]), widen(words[4u * i + 2u]), widen(words[4u * i + 3u]));
            if exists(first_unit + i * LANES) { sums = add_unit(sums, w, job, first_unit + i * LANES); }
        }
    }

    store_rows(job, thread, vec2(first_output, 0u), sums.a);
    store_rows(job, thread, vec2(first_output, 4u), sums.b);
    store_rows(job, thread, vec2(first_output, 8u), sums.c);
    store_rows(job, thread, vec2(first_output, 12u), sums.d);
}
