// The sums of `product`, where there is too little work to hide the wait for memory. A thread has one sum, and the
// workgroup brings in 16 units of everything at a step.

const SIDE = 16u;

var<workgroup> w_tile: array<Unit, SIDE * SIDE>; // [unit, output]
var<workgroup> x_tile: array<Unit, SIDE * SIDE>; // [unit, row]

fn x_unit(job: Job, row: u32, unit: u32) -> Unit { return Unit(x_four(job, row, 2u * unit), x_four(job, row, 2u * unit + 1u)); }

@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = Job(group.x * SIDE, group.z);
    let line = thread % SIDE;
    let row = thread / SIDE;
    let output = group.y * SIDE + line;
    let units = ceil_div(p.depth, 8u);

    var sum = 0.0;
    var loaded = weight_unit(job, output, row);
    var inputs = x_unit(job, line, row);
    for (var first = 0u; first < units; first += SIDE) {
        workgroupBarrier();
        w_tile[thread] = loaded;
        x_tile[thread] = inputs;
        workgroupBarrier();
        if first + SIDE < units {
            loaded = weight_unit(job, output, first + SIDE + row);
            inputs = x_unit(job, line, first + SIDE + row);
        }
        if job.first_row + row < p.rows {
            for (var i = 0u; i < min(units - first, SIDE); i++) { sum = chain_one(sum, w_tile[i * SIDE + line], x_tile[i * SIDE + row]); }
        }
    }
    store(job, row, output, sum);
}
