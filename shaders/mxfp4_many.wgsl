// y = x W^T for MXFP4 weights and jobs of up to 32 rows, with the sums of `mxfp4_one`. Each expert's last job is
// short, so sums past its rows are left out: the bottom ones of tall threads, and otherwise whole threads'.

// How many outputs a thread stages: 1 or 2.
override SHARES: u32 = (OUTPUTS + THREADS - 1u) / THREADS;

var<workgroup> scales: array<f32, OUTPUTS>;

fn staged_scales(i: u32) -> vec4f { return vec4(scales[i], scales[i + 1u], scales[i + 2u], scales[i + 3u]); }

fn multiply(job: Job, thread: u32, first_output: u32, tall: bool) {
    let blocks = p.depth / 32u;
    let starts = min(first_output + (thread + vec2(0u, THREADS)) % OUTPUTS, vec2(job.outputs - 1u)) * blocks;

    var total = Sums();
    var codes: array<vec4u, 2>;
    var scale_words: vec2u;
    for (var i = 0u; i < SHARES; i++) {
        codes[i] = weights[job.weights + starts[i]];
        scale_words[i] = scale_word(job, starts[i] / 4u);
    }
    var inputs = load_inputs(job, thread, 0u);
    for (var block = 0u; block < blocks; block++) {
        var sums = Sums();
        for (var unit = 0u; unit < 4u; unit++) {
            for (var i = 0u; i < SHARES; i++) {
                let output = i * THREADS + thread;
                stage_weights(unit, output, mxfp4_unit(codes[i].x));
                codes[i] = codes[i].yzwx;
                if unit == 3u && output < OUTPUTS {
                    scales[output] = scale_of(scale_words[i], (starts[i] + block) % 4u);
                    let next = starts[i] + min(block + 1u, blocks - 1u);
                    codes[i] = weights[job.weights + next];
                    scale_words[i] = scale_word(job, next / 4u);
                }
            }
            stage_inputs(unit, thread, inputs);
            // The next step's loads fly while this one is computed. After the barrier, compilers would put them off.
            inputs = load_inputs(job, thread, min(4u * block + unit + 1u, 4u * blocks - 1u));
            workgroupBarrier();
            if TALL || corner(thread).y < job.rows { sums = add_staged(sums, unit, thread, tall); }
        }
        let first = corner(thread).x;
        total = add_scaled(total, sums, staged_scales(first), staged_scales(first + OUTPUTS / 2u * u32(WIDE)));
    }
    store_sums(job, thread, first_output, total);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = job_of(group);
    let first_output = output_group(group, groups) * OUTPUTS;
    // A branch inside the loop would slow the full jobs.
    if TALL && job.rows > ROWS / 2u { multiply(job, thread, first_output, true); } else { multiply(job, thread, first_output, false); }
}
