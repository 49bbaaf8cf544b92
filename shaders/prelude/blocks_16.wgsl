// The 16 x 16 blocks of `matrix_units`, for matrix units of that size, such as NVIDIA's.

enable f16;
enable wgpu_cooperative_matrix;

alias Inputs = coop_mat16x16<f16, A>;
alias Weights = coop_mat16x16<f16, B>;
alias Outputs = coop_mat16x16<f32, C>;

fn inputs_at(i: u32) -> Inputs { return coopLoadT<Inputs>(&x_tile[i], PITCH); }

fn weights_at(i: u32) -> Weights { return coopLoad<Weights>(&w_tile[i], PITCH); }

fn multiply_add(x: Inputs, w: Weights, sums: Outputs) -> Outputs { return coopMultiplyAdd(x, w, sums); }

fn finish_at(i: u32, sums: Outputs) { coopStoreT(sums, &finished[i], BLOCK); }

