// For kernels in which a workgroup takes one row. With a constant width their loops unroll, and the loads of all the
// rounds fly together: with a single row, waiting for memory is the whole cost.

override WIDTH: u32;
override ROUNDS: u32 = (WIDTH + 4u * THREADS - 1u) / (4u * THREADS);

// The first of a thread's four columns in a round.
fn column_of(thread: u32, round: u32) -> u32 { return 4u * (round * THREADS + thread); }

fn is_inside(column: u32) -> bool { return WIDTH % (4u * THREADS) == 0u || column < WIDTH; }
