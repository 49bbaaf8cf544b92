// For `--approx`: the many-row kernels keep their tiles and their chains in f16, and only their totals in f32.

enable f16;
alias Real = f16;
const IS_HALF = true;

