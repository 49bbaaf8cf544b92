// The 16 x 16 blocks of `matrix_units`, for matrix units of that size, such as NVIDIA's. Only Vulkan has
// those, and it can load them from vectors.

enable f16;
enable wgpu_cooperative_matrix;

alias Inputs = coop_mat16x16<f16, A>;
alias Weights = coop_mat16x16<f16, B>;
alias Outputs = coop_mat16x16<f32, C>;

override W_SIZE: u32 = OUTPUTS * PITCH;
override X_SIZE: u32 = ROWS * PITCH;

var<workgroup> w_tile: array<vec4h, W_SIZE>;
var<workgroup> x_tile: array<vec4h, X_SIZE>;

fn narrow(values: vec4f) -> vec4h { return clamp(vec4h(values), vec4(-65504.0h), vec4(65504.0h)); }

fn stage_weights(i: u32, four: vec4f) { w_tile[i] = narrow(four); }

fn stage_inputs(i: u32, four: vec4f) { x_tile[i] = narrow(four); }

fn inputs_at(i: u32) -> Inputs { return coopLoadT<Inputs>(&x_tile[i], PITCH); }

fn weights_at(i: u32) -> Weights { return coopLoad<Weights>(&w_tile[i], PITCH); }

fn multiply_add(x: Inputs, w: Weights, sums: Outputs) -> Outputs { return coopMultiplyAdd(x, w, sums); }

fn finish_at(i: u32, sums: Outputs) { coopStoreT(sums, &finished[i], BLOCK); }

