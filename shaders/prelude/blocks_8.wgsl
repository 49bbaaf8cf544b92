// The 16 x 16 blocks of `matrix_units` in quarters, for matrix units of 8 x 8, such as Apple's and software Vulkan's.

enable f16;
enable wgpu_cooperative_matrix;

alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sum = coop_mat8x8<f32, C>;

// Each is [a b; c d].
struct Inputs { a: Left, b: Left, c: Left, d: Left }
struct Weights { a: Right, b: Right, c: Right, d: Right }
struct Outputs { a: Sum, b: Sum, c: Sum, d: Sum }

override LINE: u32 = 4u * PITCH;
override W_SIZE: u32 = OUTPUTS * LINE;
override X_SIZE: u32 = ROWS * LINE;

var<workgroup> w_tile: array<f16, W_SIZE>;
var<workgroup> x_tile: array<f16, X_SIZE>;

fn narrow(value: f32) -> f16 { return f16(clamp(value, -65504.0, 65504.0)); }

fn stage_weights(i: u32, four: vec4f) { for (var k = 0u; k < 4u; k++) { w_tile[4u * i + k] = narrow(four[k]); } }

fn stage_inputs(i: u32, four: vec4f) { for (var k = 0u; k < 4u; k++) { x_tile[4u * i + k] = narrow(four[k]); } }

fn left_at(i: u32) -> Left { return coopLoadT<Left>(&x_tile[4u * i], LINE); }

fn right_at(i: u32) -> Right { return coopLoad<Right>(&w_tile[4u * i], LINE); }

fn inputs_at(i: u32) -> Inputs {
    return Inputs(left_at(i), left_at(i + 2u), left_at(i + 8u * PITCH), left_at(i + 8u * PITCH + 2u));
}

fn weights_at(i: u32) -> Weights {
    return Weights(right_at(i), right_at(i + 8u * PITCH), right_at(i + 2u), right_at(i + 8u * PITCH + 2u));
}

fn multiply_add(x: Inputs, w: Weights, sums: Outputs) -> Outputs {
    return Outputs(
        coopMultiplyAdd(x.b, w.c, coopMultiplyAdd(x.a, w.a, sums.a)), coopMultiplyAdd(x.b, w.d, coopMultiplyAdd(x.a, w.b, sums.b)),
        coopMultiplyAdd(x.d, w.c, coopMultiplyAdd(x.c, w.a, sums.c)), coopMultiplyAdd(x.d, w.d, coopMultiplyAdd(x.c, w.b, sums.d)),
    );
}

fn finish_at(i: u32, sums: Outputs) {
    coopStoreT(sums.a, &finished[i], BLOCK);
    coopStoreT(sums.b, &finished[i + 8u], BLOCK);
    coopStoreT(sums.c, &finished[i + 8u * BLOCK], BLOCK);
    coopStoreT(sums.d, &finished[i + 8u * BLOCK + 8u], BLOCK);
}

