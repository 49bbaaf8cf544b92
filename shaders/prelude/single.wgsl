// The many-row kernels multiply and add in f32.

alias Real = f32;
const IS_HALF = false;

