// Sums and maxima over a workgroup of THREADS threads, in a fixed order. Every thread gets the result.

const THREADS = 256u;

var<workgroup> leaves: array<vec2f, THREADS>;
var<workgroup> branches: array<vec2f, 16>;

fn join(a: vec2f, b: vec2f, maximum: bool) -> vec2f { return select(a + b, max(a, b), maximum); }

fn reduce(thread: u32, value: vec2f, maximum: bool) -> vec2f {
    leaves[thread] = value;
    workgroupBarrier();
    if thread < 16u {
        var branch = value;
        for (var i = 16u; i < THREADS; i += 16u) { branch = join(branch, leaves[thread + i], maximum); }
        branches[thread] = branch;
    }
    workgroupBarrier();
    var result = branches[0];
    for (var i = 1u; i < 16u; i++) { result = join(result, branches[i], maximum); }
    return result;
}

fn group_sums(thread: u32, values: vec2f) -> vec2f { return reduce(thread, values, false); }

fn group_sum(thread: u32, value: f32) -> f32 { return reduce(thread, vec2(value), false).x; }

fn group_max(thread: u32, value: f32) -> f32 { return reduce(thread, vec2(value), true).x; }
