// y = x W^T for a matrix of the spine and jobs of up to ROWS rows, with the sums of `spine_one`. A team of 32 threads,
// one for each lane, reads four weight rows side by side, and decodes each unit once for all the rows.

override ROWS: u32; // a multiple of 4, up to 24
override TEAMS: u32; // 4 or 8
override THREADS: u32 = TEAMS * LANES;
// The fours of x that a thread brings to a step: at most 6.
override SHARE: u32 = ROWS * 2u * STEP / THREADS;
// Puts the two halves of a unit in different banks.
override PITCH: u32 = STEP + 4u;
override TILE_SIZE: u32 = max(ROWS * 2u * PITCH, TEAMS * 4u * STRIDE);

// Four rows of four outputs each. They have names, as an array of so many is not kept in registers.
struct Sums { a: Square, b: Square, c: Square, d: Square, e: Square, f: Square }

// A unit of the four outputs: each vector is a column.
struct Columns { low: Square, high: Square }

// A step of x as [row, half, unit], and in the end the sums as [team, row, lane].
var<workgroup> tile: array<vec4f, TILE_SIZE>;

// Neighbouring threads have the same lane in two teams, and so share their reads of x.
fn team_of(thread: u32) -> u32 { return thread / (2u * LANES) * 2u + thread % 2u; }

fn lane_of(thread: u32) -> u32 { return thread / 2u % LANES; }

fn load_inputs(job: Job, thread: u32, first_unit: u32) -> array<vec4f, 6> {
    var inputs: array<vec4f, 6>;
    for (var i = 0u; i < SHARE; i++) {
        let place = i * THREADS + thread % THREADS;
        let four = 2u * first_unit + place % (2u * STEP);
        inputs[i] = x_four(job, place / (2u * STEP), select(0u, four, exists(four / 2u)));
    }
    return inputs;
}

fn add_to_row(sums: vec4f, w: Columns, row: u32, unit: u32) -> vec4f {
    return chain(chain(sums, w.low, tile[2u * row * PITCH + unit]), w.high, tile[(2u * row + 1u) * PITCH + unit]);
}

fn add_to_rows(sums: Square, w: Columns, first: u32, unit: u32) -> Square {
    if first >= ROWS { return sums; }
    return Square(
        add_to_row(sums[0], w, first, unit), add_to_row(sums[1], w, first + 1u, unit),
        add_to_row(sums[2], w, first + 2u, unit), add_to_row(sums[3], w, first + 3u, unit),
    );
}

fn add_unit(sums: Sums, w: Columns, unit: u32) -> Sums {
    return Sums(
        add_to_rows(sums.a, w, 0u, unit), add_to_rows(sums.b, w, 4u, unit), add_to_rows(sums.c, w, 8u, unit),
        add_to_rows(sums.d, w, 12u, unit), add_to_rows(sums.e, w, 16u, unit), add_to_rows(sums.f, w, 20u, unit),
    );
}

fn columns(a: Unit, b: Unit, c: Unit, d: Unit) -> Columns {
    return Columns(transpose(Square(a[0], b[0], c[0], d[0])), transpose(Square(a[1], b[1], c[1], d[1])));
}

// `first` is an output and a row.
fn store_rows(job: Job, thread: u32, first: vec2u, sums: Square) {
    if first.y >= ROWS { return; }
    workgroupBarrier();
    for (var row = 0u; row < 4u; row++) { tile[(team_of(thread) * 4u + row) * STRIDE + lane_of(thread)] = sums[row]; }
    workgroupBarrier();
    if thread < TEAMS * 4u {
        var totals = vec4(0.0);
        for (var i = 0u; i < LANES; i++) { totals = fma(tile[thread * STRIDE + i], vec4(opaque_one()), totals); }
        for (var i = 0u; i < 4u; i++) { store(job, first.y + thread % 4u, first.x + thread / 4u * 4u + i, totals[i]); }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * TEAMS * 4u;
    let own_output = first_output + 4u * team_of(thread);

    var sums = Sums();
    var loaded = load_step(job, own_output, lane_of(thread));
    var inputs = load_inputs(job, thread, 0u);
    for (var first = 0u; first < UNITS; first += STEP) {
        workgroupBarrier();
        for (var i = 0u; i < SHARE; i++) {
            let place = i * THREADS + thread % THREADS;
            tile[(place / (2u * STEP) * 2u + place % 2u) * PITCH + place / 2u % STEP] = inputs[i];
        }
        workgroupBarrier();
        var words = words_of(job, loaded);
        if first + STEP < UNITS {
            loaded = load_step(job, own_output, first + STEP + lane_of(thread));
            inputs = load_inputs(job, thread, first + STEP);
        }
        for (var i = 0u; i < AHEAD; i++) {
            let w = columns(widen(words[4u * i]), widen(words[4u * i + 1u]), widen(words[4u * i + 2u]), widen(words[4u * i + 3u]));
            let unit = i * LANES + lane_of(thread);
            if exists(first + unit) { sums = add_unit(sums, w, unit); }
        }
    }

    store_rows(job, thread, vec2(first_output, 0u), sums.a);
    store_rows(job, thread, vec2(first_output, 4u), sums.b);
    store_rows(job, thread, vec2(first_output, 8u), sums.c);
    store_rows(job, thread, vec2(first_output, 12u), sums.d);
    store_rows(job, thread, vec2(first_output, 16u), sums.e);
    store_rows(job, thread, vec2(first_output, 20u), sums.f);
}
