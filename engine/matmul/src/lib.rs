//! moonwell's matrix products on the CPU, and the formats of its weights, for the engine alone: nothing here is a stable
//! interface. They are a crate so that they build in seconds for any processor.

pub mod formats;
mod gemm;
mod gemv;
mod matrix;
pub mod simd;
mod tasks;
#[cfg(test)]
mod tests;
mod threads;

use std::hint::black_box;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;
pub use tasks::{Matmul, Product};
pub use threads::Threads;

use self::formats::int8::Int8;
use self::formats::packed::Packed;
use self::formats::{Format, bf16_at};
use self::gemm::{Plain, ROWS};
use self::matrix::{Bf16, Int8From, Mxfp4};
use self::simd::Simd;

/// Matrices in any layout, such as attention's keys.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub elements: Elements<'a>,
    /// From one output to the next, and from one column to the next.
    pub steps: [usize; 2],
}

#[derive(Clone, Copy)]
pub enum Elements<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u8]),
}

/// The kernels of an instruction set.
pub trait Kernels: Simd {
    fn multiply(self, threads: &Threads, matmul: &Matmul, format: Format, products: &[Product<&[u8]>]);

    /// Each product's matrix is the index of its first element.
    fn multiply_strided(self, threads: &Threads, matmul: &Matmul, all: Strided, products: &[Product<usize>]);

    /// For benchmarks: multiplies and adds in registers, and returns how many operations that was.
    fn peak(self, threads: &Threads) -> u64;
}

/// [`ROWS`] rows by so many vectors of sums fill its registers.
macro_rules! kernels {
    ($simd:ty, $vectors:literal) => {
        impl Kernels for $simd {
            fn multiply(self, threads: &Threads, matmul: &Matmul, format: Format, products: &[Product<&[u8]>]) {
                multiply::<_, $vectors>(self, threads, matmul, format, products);
            }

            fn multiply_strided(self, threads: &Threads, matmul: &Matmul, all: Strided, products: &[Product<usize>]) {
                multiply_strided::<_, $vectors>(self, threads, matmul, all, products);
            }

            fn peak(self, threads: &Threads) -> u64 {
                peak::<_, $vectors>(self, threads)
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
kernels!(simd::x86::Avx512, 4);
#[cfg(target_arch = "x86_64")]
kernels!(simd::x86::Avx2, 2);
#[cfg(target_arch = "aarch64")]
kernels!(simd::neon::Neon, 4);
kernels!(simd::portable::Portable, 2);

fn multiply<S: Simd, const V: usize>(
    simd: S,
    threads: &Threads,
    matmul: &Matmul,
    format: Format,
    products: &[Product<&[u8]>],
) {
    let weights = matmul.outputs * matmul.depth;
    macro_rules! run {
        ($matrix:expr) => {
            matmul.run::<S, V, _>(simd, threads, &Product::each_as(products, $matrix))
        };
    }
    match format {
        Format::Mxfp4 => run!(|bytes| Mxfp4::new(bytes, weights)),
        Format::Bf16 => run!(Bf16),
        Format::Packed { .. } => run!(|bytes| Packed::new(bytes, weights)),
        Format::Int8 => run!(|bytes| Int8From(Int8::new(bytes, weights), 0)),
    }
}

fn multiply_strided<S: Simd, const V: usize>(
    simd: S,
    threads: &Threads,
    matmul: &Matmul,
    Strided { elements, steps: [output_step, column_step] }: Strided,
    products: &[Product<usize>],
) {
    macro_rules! run {
        ($element:expr) => {{
            let matrix =
                |first| Plain(move |output, column| $element(first + output * output_step + column * column_step));
            matmul.run_many::<S, V, _>(simd, threads, Product::each_as(products, matrix).iter())
        }};
    }
    match elements {
        Elements::F32(values) => run!(|index: usize| values[index]),
        Elements::Bf16(bytes) => run!(|index| bf16_at(bytes, index)),
    }
}

fn peak<S: Simd, const V: usize>(simd: S, threads: &Threads) -> u64 {
    const ROUNDS: usize = 1 << 20;
    let tasks = 16 * threads.count;
    threads.each(vec![(); tasks], ROUNDS, |(): &mut (), ()| {
        simd.enter(
            #[inline(always)]
            || {
                let (a, b, mut sums) =
                    black_box((S::Vector::zeroed(), S::Vector::zeroed(), [[S::Vector::zeroed(); V]; ROWS]));
                for _ in 0..ROUNDS {
                    for sum in sums.as_flattened_mut() {
                        *sum = simd.fma(a, b, *sum);
                    }
                }
                black_box(sums);
            },
        );
    });
    (2 * tasks * ROUNDS * V * ROWS * S::LANES) as u64
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
