//! Metal, as far as it can be tested without one: the MSL that wgpu would write, compiled and run as C++.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use bytemuck::{cast_slice, pod_collect_to_vec};
use fancy_regex::Regex;
use naga::back::msl;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy::Restrict};

use super::device::Approximation;
use super::dry::{Dispatch, dispatches};
use super::tiles::TILE;
use super::variants::{SPINE_FORMATS, pipelines, shapes_of};
use super::*;
use crate::backend::seeded::{Seeded, slice};
use crate::install::SYNTHETIC_K3;
use crate::support::skip;

/// What makes C++ of MSL, with the help of `metal.hpp`.
const REWRITES: [(&str, &str); 6] = [
    (r"#include .*", ""),
    (r"(typedef .*)\[1\];", "$1[];"),
    (r"\.([xyzw]{2,4})\b", r#".swizzle("$1")"#),
    (r"\[\[max_total_threads_per_threadgroup(\(\d+\))\]\] kernel", "const uint threads$1;"),
    (r"\[\[(.*)\]\]", "= $1"),
    (r"\n, threadgroup .*", "$0 = shared()"),
];

/// As wgpu's Metal back end does for our pipelines. With the text come the bindings that it takes the sizes of.
fn translate(dispatch: &Dispatch) -> (String, Vec<usize>) {
    let (module, info) = dispatch.module();

    // The slots hold the parameters if there are any, the buffers, and then their sizes.
    let first = u8::from(!dispatch.parameters.is_empty());
    let [read, written] = dispatch.bindings.map(|count| count as u8);
    let resources = (0..read + written).map(|index| {
        let target = msl::BindTarget { buffer: Some(first + index), mutable: index >= read, ..Default::default() };
        (naga::ResourceBinding { group: 0, binding: index.into() }, target)
    });
    let resources = msl::EntryPointResources {
        resources: resources.collect(),
        immediates_buffer: first.checked_sub(1),
        sizes_buffer: Some(first + read + written),
    };
    let options = msl::Options {
        lang_version: (3, 2),
        per_entry_point_map: [("main".into(), resources)].into(),
        fake_missing_bindings: false,
        bounds_check_policies: BoundsCheckPolicies { index: Restrict, buffer: Restrict, ..Default::default() },
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: true,
        ..Default::default()
    };
    let entry_point = Some((naga::ShaderStage::Compute, "main".into()));
    let pipeline = msl::PipelineOptions { entry_point, vertex_pulling_transform: true, ..Default::default() };
    let (text, translation) = msl::write_string(&module, &info, &options, &pipeline).unwrap();
    translation.entry_point_names[0].as_ref().expect(dispatch.shader.name);
    let bindings = module.global_variables.iter().filter_map(|(_, global)| global.binding);
    (text, bindings.map(|resource| resource.binding as usize).collect())
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
}

/// Into one program, `kernels`, which numbers them in this order.
fn compile<'a>(folder: &Path, kernels: impl Iterator<Item = &'a Dispatch>, flags: &[&str]) {
    let rewrites = REWRITES.map(|(pattern, with)| (Regex::new(pattern).unwrap(), with));
    let (mut source, mut list) = (include_str!("metal.hpp").to_owned(), String::new());
    for (index, dispatch) in kernels.enumerate() {
        let (text, _) = translate(dispatch);
        let text = rewrites.iter().fold(text, |text, (regex, with)| regex.replace_all(&text, *with).into());
        let name = format!("{:?}", dispatch.key()).replace('"', "");
        source += &format!("namespace k{index} {{\n#line 1 \"{name}\"\n{text}}}\n");
        list += &format!("{{k{index}::threads, [] {{ k{index}::main_(); }}}},");
    }
    fs::write(folder.join("kernels.cpp"), format!("{source}Kernel kernels[] = {{{list}}};")).unwrap();
    let always = "kernels.cpp -o kernels -std=c++20 -fsingle-precision-constant -fno-strict-aliasing -fmax-errors=3";
    succeed(Command::new("g++").current_dir(folder).args(always.split(' ')).args(flags));
}

/// Only to ask it what it would run.
fn gpu() -> Option<Gpu> {
    Command::new("g++").arg("--version").output().ok().or_else(|| skip("there is no g++"))?;
    Gpu::any()
}

#[test]
fn every_kernel_of_k3_translates_to_msl_that_compiles() {
    let Some(mut gpu) = gpu() else { return };
    let variants = pipelines(&mut gpu, |gpu, run| {
        for approximation in [None, Some(Approximation::BY_8)] {
            gpu.device.approximation = approximation;
            gpu.with_each_size(run);
        }
    });
    let names: BTreeSet<_> = variants.keys().map(|(name, _)| name).collect();
    assert!(names.len() >= 23, "{names:?}");
    compile(tempfile::tempdir().unwrap().path(), variants.values(), &["-fsyntax-only"]);
    // Metal has no 16 x 16 matrices, so these are only translated.
    for dispatch in variants.into_values().filter(|dispatch| dispatch.shader.name.starts_with("APPROXIMATE")) {
        let Approximation { matmul, batched_gemm, .. } = Approximation::BY_16;
        let shader = if dispatch.shader == Approximation::BY_8.matmul { matmul } else { batched_gemm };
        translate(&Dispatch { shader, ..dispatch });
    }
}

/// Runs a product of one job, which needs no table. The weights go where the dispatch says that they are.
fn run(folder: &Path, kernel: usize, dispatch: &Dispatch, x: &[f32], weights: &[u8], y: &mut Vec<f32>) {
    let mut weights = [&vec![0; 16 * dispatch.parameters[0] as usize], weights].concat();
    weights.resize(weights.len().next_multiple_of(16), 0);
    let buffers = [cast_slice(x), &weights, &weights, &weights, &[0; 24], cast_slice(y)];
    let sizes: Vec<_> = translate(dispatch).1.iter().map(|&binding| buffers[binding].len() as u32).collect();
    let slots = [&[cast_slice(&dispatch.parameters)][..], &buffers, &[cast_slice(&sizes)]].concat();
    let files = ["parameters", "x", "weights", "words", "pairs", "jobs", "y", "sizes"].map(|name| folder.join(name));
    files.iter().zip(slots).for_each(|(file, bytes)| fs::write(file, bytes).unwrap());
    let numbers = [kernel].into_iter().chain(dispatch.groups).map(|number| number.to_string());
    succeed(Command::new(folder.join("kernels")).args(numbers).args(files));
    *y = pod_collect_to_vec(&fs::read(folder.join("y")).unwrap());
}

#[test]
fn under_fast_math_the_products_match_the_cpus_and_a_row_has_the_same_bits_in_any_batch() {
    let Some(mut gpu) = gpu() else { return };
    let (shapes, twin, outputs) = (shapes_of(SYNTHETIC_K3), cpu::open(1).unwrap(), TILE + 4);
    let experts = shapes.matrices.iter().copied().filter(|(format, _)| *format == Format::Mxfp4);
    // At this depth the few-row kernels load fewer units at a step than they could.
    let &(_, depth) = shapes.matrices.iter().find(|(_, depth)| !depth.is_multiple_of(1024)).unwrap();
    let mut products = Vec::new();
    for (format, depth) in SPINE_FORMATS.map(|format| (format, depth)).into_iter().chain(experts) {
        let mut data = Seeded::new(1);
        let x = data.floats(TILE * depth, 1.0);
        let weights = data.matrix(format, outputs, depth);
        let format = format.sized(outputs * depth, weights.len()).unwrap();
        assert_ne!(format, Format::Packed { escapes: 0 }, "some units should escape");
        let multiply = |backend: &dyn Backend, rows| {
            let (weights, y) = (slice(backend, &weights).unwrap(), backend.tensor(rows, outputs));
            let job = Job { weights: weights.offset, x_row: 0, y_row: 0, rows };
            backend.matmul(&backend.upload(&x, depth), &weights.buffer, format, &[job], &y);
            y
        };
        let expected = twin.read(&multiply(&*twin, TILE)).unwrap();
        // The tallest comes first, and each variant once.
        let mut batches = Vec::new();
        for f16_subnormals in [true, false] {
            gpu.paths.f16_subnormals = f16_subnormals;
            gpu.with_each_size(|gpu| {
                for rows in [TILE, 16, 8, 4, 2, 1].map(|most| gpu.matmul_tile(format, most, depth).rows.min(most)) {
                    let batch = (rows, dispatches(|| _ = multiply(gpu, rows)));
                    let variant = |(rows, dispatches): &(usize, Vec<Dispatch>)| (*rows, dispatches[0].key());
                    if batches.iter().all(|other| variant(other) != variant(&batch)) {
                        batches.push(batch);
                    }
                }
            });
        }
        products.push((x, weights, expected, batches));
    }

    let all = products.iter().flat_map(|(.., batches)| batches).flat_map(|(_, dispatches)| dispatches);
    let variants: BTreeMap<_, _> = all.map(|dispatch| (dispatch.key(), dispatch)).collect();
    let folder = tempfile::tempdir().unwrap();
    // Without the processor's own fma, the compiler would have none to make of plain sums.
    compile(folder.path(), variants.values().copied(), &["-O2", "-ffast-math", "-march=native"]);
    for (x, weights, expected, batches) in &products {
        let mut tallest = None;
        for (rows, dispatches) in batches {
            let mut y = vec![f32::NAN; rows * outputs];
            for dispatch in dispatches {
                run(folder.path(), variants.range(..dispatch.key()).count(), dispatch, x, weights, &mut y);
            }
            let name = dispatches[0].key();
            let is_close = |(ours, twins): (&f32, &f32)| (ours - twins).abs() <= 1e-4 * (twins.abs() + 0.1);
            assert!(y.iter().zip(expected).all(is_close), "{name:?} differs from the CPU's");
            let is_same = |(ours, others): (&f32, &f32)| ours.to_bits() == others.to_bits();
            assert!(y.iter().zip(&*tallest.get_or_insert(y.clone())).all(is_same), "{name:?} gives a row other bits");
        }
    }
}
