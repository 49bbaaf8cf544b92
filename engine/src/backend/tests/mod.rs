mod formats;

use std::any::Any;
use std::cell::RefCell;
use std::rc::{Rc, Weak};

use base64::Engine as _;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use sha2::Digest;

use super::check::Operation;
use super::gpu::Gpu;
use super::seeded::slice;
use super::trial::{Cut, Trial};
use super::*;
use crate::support;

/// The rows that are alive, with their bytes, and the most bytes that have been.
type Census = (Vec<(Weak<dyn Any>, usize)>, usize);

thread_local!(static CENSUS: RefCell<Option<Census>> = const { RefCell::new(None) });

pub fn note_allocation(buffer: &Rc<dyn Any>, bytes: usize) {
    CENSUS.with_borrow_mut(|census| {
        let Some((live, peak)) = census else { return };
        live.retain(|(buffer, _)| buffer.strong_count() > 0);
        live.push((Rc::downgrade(buffer), bytes));
        *peak = live.iter().map(|(_, bytes)| bytes).sum::<usize>().max(*peak);
    });
}

/// The most bytes of rows that `work` has alive at once.
pub fn peak_of_rows(work: impl FnOnce()) -> usize {
    CENSUS.set(Some(Census::default()));
    work();
    CENSUS.take().unwrap().1
}

pub fn gpu() -> Option<Gpu> {
    Gpu::any()
}

fn portable() -> Box<dyn Backend> {
    cpu::open_each(2).unwrap().pop().unwrap()
}

fn shapes() -> impl Strategy<Value = Shapes> {
    let pieces = prop::collection::vec(prop_oneof![1..3usize, 1..8usize, 20..110usize], 2..5);
    let width = prop_oneof![1..20usize, 120..300usize].prop_map(|units| 8 * units);
    let expert_widths = prop::sample::select(vec![[32, 96], [64, 1056], [3584, 4128]]);
    let head_dim = prop::sample::select(vec![8, 40, 128]);
    let routing = (1..300usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(20)));
    (pieces, width, 1..150usize, expert_widths, 1..4usize, head_dim, routing).prop_map(
        |(pieces, width, outputs, expert_widths, heads, head_dim, (experts, chosen))| {
            let spine = [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8].map(|format| (format, width));
            let others = expert_widths.map(|depth| (Format::Mxfp4, depth)).into_iter().chain([(Format::Bf16, 1024)]);
            Shapes {
                pieces,
                outputs,
                matrices: spine.into_iter().chain(others).collect(),
                norms: vec![width],
                hidden: width,
                blocks: heads,
                heads,
                kda_dim: head_dim,
                head_dim,
                rank: width.min(576),
                page: outputs,
                experts,
                chosen,
                indexer: Some(IndexerShape { heads: 2 * chosen + heads, dim: head_dim, chosen: experts }),
            }
        },
    )
}

fn for_seeded_shapes(cases: u32, test: impl Fn(&Shapes, u64)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        max_shrink_iters: 30,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(shapes(), any::<u64>()), |(shapes, seed)| {
        test(&shapes, seed);
        Ok(())
    });
    outcome.unwrap();
}

fn hold_to_portable(backend: &dyn Backend, cases: u32) {
    let twin = portable();
    for_seeded_shapes(cases, |shapes, seed| {
        assert_eq!(check(backend, &*twin, shapes, seed).unwrap(), None, "{}", backend.info().name);
    });
}

#[test]
fn cpu_kernels_match_their_twins_in_any_company() {
    for backend in cpu::open_each(3).unwrap() {
        hold_to_portable(&*backend, 12);
    }
}

#[test]
fn weights_that_are_sent_to_a_card_multiply_as_their_twins_do() {
    let Some(gpu) = gpu() else { return };
    hold_to_portable(&gpu.pretend(Memory::Discrete { free: 1 << 32, mappable: None }), 2);
}

#[test]
fn gpu_kernels_match_their_twins_in_any_company() {
    let Some(mut gpu) = gpu() else { return };
    gpu.with_each_path(|gpu| hold_to_portable(gpu, 2));
    hold_to_portable(&gpu, 4);
}

#[test]
fn every_size_of_tile_gives_the_same_bits() {
    let Some(mut gpu) = gpu() else { return };
    // The same cases as above, whose kernels the driver will have cached.
    let cases = std::cell::RefCell::new(&mut gpu);
    for_seeded_shapes(2, |shapes, seed| {
        for operation in shapes.operations() {
            let (trial, mut first) = (Trial::new(operation, shapes, seed), None);
            cases.borrow_mut().with_each_size(|gpu| {
                let bits: Vec<_> = trial.run(gpu, Cut::Pieces).unwrap().into_iter().map(f32::to_bits).collect();
                assert!(bits == *first.get_or_insert_with(|| bits.clone()), "{operation:?}");
            });
        }
    });
}

#[test]
fn any_few_rows_have_the_bits_of_each_alone_in_every_size() {
    let Some(mut gpu) = gpu() else { return };
    let (shape @ [outputs, depth], mut data) = ([70, 544], seeded::Seeded::new(1));
    let x = data.floats(64 * depth, 1.0);
    for format in [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8, Format::Mxfp4] {
        let weights = data.matrix(format, outputs, depth);
        let format = format.sized(outputs * depth, weights.len()).unwrap();
        let alone = multiply(&gpu, &x, &weights, format, shape, 1);
        gpu.with_each_size(|gpu| {
            // With each number that an expert's last tile can have.
            for rows in 2..=if format == Format::Mxfp4 { 64 } else { 24 } {
                let together = multiply(gpu, &x[..rows * depth], &weights, format, shape, rows);
                assert!(together == alone[..rows * outputs], "{rows} rows of {}", format.name());
            }
        });
    }
}

#[test]
fn the_approximate_kernels_stay_near_their_twins() {
    let Some(mut gpu) = Gpu::with_matrix_units() else { return };
    assert!(gpu.info().is_approximate());
    hold_to_portable(&gpu, 1);
    // Software Vulkan takes 20 s to compile a larger size, and all forms of weights are staged by the same code.
    let mut operations = [
        vec![Operation::Matmul(Format::Mxfp4, 1056), Operation::Attention],
        vec![Operation::Matmul(Format::Packed { escapes: 0 }, 136)],
    ]
    .into_iter();
    gpu.with_each_size(|gpu| {
        for operation in operations.next().unwrap_or_default() {
            for_seeded_shapes(2, |shapes, seed| {
                assert_eq!(operation.check(gpu, &*portable(), shapes, seed).unwrap(), None)
            });
        }
    });
}

#[test]
fn the_widest_residuals_are_mixed_rightly_and_a_wider_model_without_them_passes_the_check() {
    let Some(gpu) = gpu() else { return };
    for_seeded_shapes(1, |shapes, seed| {
        let shapes = Shapes { hidden: WIDEST_RESIDUAL + 2048, pieces: vec![1, 2], ..shapes.clone() };
        assert_eq!(Operation::MixResiduals.check(&gpu, &*portable(), &shapes, seed).unwrap(), None);
    });
}

#[test]
fn every_bf16_is_widened_to_its_own_bits() {
    let bytes = Vec::from_iter((0..=u16::MAX).flat_map(u16::to_le_bytes));
    for backend in [portable()].into_iter().chain(gpu().map(|gpu| Box::new(gpu) as _)) {
        let rows = backend.tensor(64, 1024);
        backend.write_bf16(&bytes, &rows);
        assert!(backend.read(&rows).unwrap().into_iter().map(f32::to_bits).eq((0..1 << 16).map(|bits| bits << 16)));
    }
}

#[test]
fn the_cpu_uses_its_vector_instructions() {
    #[cfg(target_arch = "x86_64")]
    let expected = [("AVX-512", is_x86_feature_detected!("avx512bw")), ("AVX2", is_x86_feature_detected!("avx2"))];
    #[cfg(not(target_arch = "x86_64"))]
    let expected = [("NEON", cfg!(target_arch = "aarch64"))];
    let expected = expected.iter().filter(|(_, is_present)| *is_present).map(|(name, _)| *name).chain(["portable"]);
    let names: Vec<_> = cpu::open_each(1).unwrap().iter().map(|backend| backend.info().name.clone()).collect();
    assert_eq!(names, expected.map(|name| format!("CPU ({name}, 1 thread)")).collect::<Vec<_>>());
}

pub fn multiply(
    backend: &dyn Backend,
    x: &[f32],
    weights: &[u8],
    format: Format,
    [outputs, depth]: [usize; 2],
    height: usize,
) -> Vec<f32> {
    let (x, weights) = (backend.upload(x, depth), slice(backend, weights).unwrap());
    let y = backend.tensor(x.count, outputs);
    let job = |first| Job { weights: weights.offset, x_row: first, y_row: first, rows: height.min(x.count - first) };
    backend.matmul(&x, &weights.buffer, format, &(0..x.count).step_by(height).map(job).collect::<Vec<_>>(), &y);
    backend.read(&y).unwrap()
}

#[test]
fn blocks_of_unequal_heights_in_one_product_give_the_bits_that_each_gives_alone() {
    let Some(gpu) = gpu() else { return };
    let (depth, heights, mut data) = (64, [40, 136, 8], seeded::Seeded::new(1));
    for format in [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8] {
        let matrices = heights.map(|outputs| data.matrix(format, outputs, depth));
        let padded = matrices.clone().map(|mut bytes| {
            bytes.resize(1 << 15, 0);
            bytes
        });
        let all = slice(&gpu, &padded.concat()).unwrap();
        let blocks = Vec::from_iter([0..40, 40..176, 176..184].into_iter().enumerate().map(|(index, outputs)| Block {
            weights: WeightSlice { offset: all.offset + (index << 15), ..all.clone() },
            format: format.sized(outputs.len() * depth, matrices[index].len()).unwrap(),
            outputs,
        }));
        for rows in [1, 3, 70] {
            let (x, y) = (data.floats(rows * depth, 1.0), gpu.upload(&vec![f32::NAN; rows * 184], 184));
            gpu.linear(&gpu.upload(&x, depth), &blocks, &y);
            let together = gpu.read(&y).unwrap();
            for (Block { outputs, format, .. }, weights) in blocks.iter().zip(&matrices) {
                let own = Vec::from_iter(together.chunks(184).flat_map(|row| row[outputs.clone()].to_vec()));
                assert_eq!(own, multiply(&gpu, &x, weights, *format, [outputs.len(), depth], rows), "{rows} rows");
            }
        }
    }
}

/// Multiplying by the identity gives back every weight, through the kernel that each height of job selects.
fn decodes_the_published_sample(backend: &dyn Backend, sample: &serde_json::Value) {
    let bytes = |field: &str| base64::prelude::BASE64_STANDARD.decode(sample[field].as_str().unwrap()).unwrap();
    let (codes, scales) = (bytes("packed_base64"), bytes("scales_base64"));
    // Its 64 rows are cut shorter, as the work grows with the square of the depth.
    let (outputs, depth) = (64 * 7, 512);
    let identity: Vec<_> = (0..depth * depth).map(|i| f32::from(i / depth == i % depth)).collect();
    for height in [1, 8, 64, 128] {
        let y = multiply(backend, &identity, &[&codes[..], &scales].concat(), Format::Mxfp4, [outputs, depth], height);
        let mut digest = sha2::Sha256::new();
        for index in 0..outputs * depth {
            let weight = y[index % depth * outputs + index / depth];
            // A sum cannot show the sign of a zero, which the published digest covers.
            let is_negative_zero = weight == 0.0 && codes[index / 2] >> (index % 2 * 4) & 15 == 8;
            digest.update(if is_negative_zero { -0.0 } else { weight }.to_le_bytes());
        }
        let digest = moonwell_storage::hexadecimal(&digest.finalize());
        assert_eq!(digest, sample["decoded_sha256"], "{}, {height} rows", backend.info().name);
    }
}

#[test]
fn cpu_kernels_decode_real_expert_weights() {
    let Some(data) = support::k3_data() else { return };
    for backend in cpu::open_each(2).unwrap() {
        decodes_the_published_sample(&*backend, &support::json(data.join("mxfp4-sample.json")));
    }
}

#[test]
fn gpu_kernels_decode_real_expert_weights() {
    let (Some(data), Some(mut gpu)) = (support::k3_data(), gpu()) else { return };
    gpu.with_each_path(|gpu| decodes_the_published_sample(gpu, &support::json(data.join("mxfp4-sample.json"))));
}

#[test]
fn a_failure_of_the_gpu_is_an_error() {
    let Some(gpu) = gpu() else { return };
    let error = gpu.weight_buffer(1 << 50, Tier::Device).err().unwrap().to_string();
    assert!(error.starts_with("the GPU failed") && error.ends_with("--device cpu runs without it"), "{error}");
}

#[test]
fn the_earlier_position_wins_a_tie_and_zeros_of_both_signs_tie() {
    for backend in [portable()].into_iter().chain(gpu().map(|gpu| Box::new(gpu) as _)) {
        let scores = backend.upload(&[-1.0, -0.0, 5.0, 0.0, 2.0, 9.0, -3.0, -2.0, -2.0, -2.0, -2.0, -1.0], 6);
        let chosen = backend.tensor(2, 3);
        backend.top_k(&scores, &chosen);
        assert_eq!(backend.read(&chosen).unwrap(), [1.0, 2.0, 4.0, 1.0, 2.0, 5.0], "{}", backend.info().name);
    }
}
