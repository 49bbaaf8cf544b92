mod loss;
#[cfg(not(target_vendor = "apple"))]
mod msl;
#[cfg(not(target_vendor = "apple"))]
mod registers;
#[cfg(not(target_vendor = "apple"))]
mod variants;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::{Mutex, OnceLock};

use moonwell_shaders::Shader;
use moonwell_storage::store::Home;
use moonwell_storage::{FileInfo, Source};

use super::pipelines::Key;
use super::tiles::{Kind, Size};
use super::*;
use crate::runner::tests::{alone, last_logits, matches_the_reference};
use crate::support::{copy_of, files_under, fixture, json, skip};
use crate::weights::{Executor, Machine};
use crate::{Install, Location, Model, Settings, SpineForm};

type Edit = Arc<dyn Fn(&Key, &str) -> Option<String> + Send + Sync>;

thread_local!(static NEXT_FAULT: RefCell<Option<Edit>> = const { RefCell::new(None) });

/// A change to the source of some of a device's pipelines. A device starts with its thread's next one.
pub struct Fault(Mutex<Option<Edit>>);

impl Default for Fault {
    fn default() -> Self {
        Self(NEXT_FAULT.with_borrow(Clone::clone).into())
    }
}

impl Fault {
    pub fn plant(&self, key: &Key, shader: &'static Shader) -> &'static Shader {
        let source = self.0.lock().unwrap().as_ref().and_then(|edit| edit(key, shader.source));
        source.map_or(shader, |source| Box::leak(Box::new(Shader { name: shader.name, source: source.leak() })))
    }
}

impl Gpu {
    /// Any GPU, unchecked.
    pub fn any() -> Option<Self> {
        Self::with_paths(Paths::EXACT)
    }

    fn with_paths(paths: Paths) -> Option<Self> {
        let adapter = device::find_adapter(true, 0).or_else(|| skip("there is no GPU, and no software Vulkan"))?;
        Some(Self::open(&adapter, paths).unwrap())
    }

    pub fn with_matrix_units() -> Option<Self> {
        let adapter = device::find_adapter(true, 0).filter(|adapter| device::approximation(adapter).is_some());
        let adapter = adapter.or_else(|| skip("there is no GPU with matrix units"))?;
        Some(Self::open(&adapter, Paths { matrix_units: true, ..Paths::EXACT }).unwrap())
    }

    pub fn raw_device(&self) -> wgpu::Device {
        self.device.raw.clone()
    }

    /// Makes the engine treat this GPU as one with this kind of memory.
    pub fn pretend(mut self, memory: Memory) -> Self {
        static MATCH: OnceLock<Option<String>> = OnceLock::new();
        self.info.memory = memory;
        if memory.kernels_tier() == Tier::Device {
            let find = || shapes_of(&tiny("k3-tiny")).with_packed().matching_cpu(&self).unwrap();
            self.info.matching_cpu = MATCH.get_or_init(find).clone();
        }
        self
    }

    /// Runs `test` with each fallback's kernels, and with each size of tile.
    pub fn with_each_path(&mut self, mut test: impl FnMut(&Self)) {
        self.paths = Paths { f16_subnormals: false, many_rows: false, ..Paths::EXACT };
        test(self);
        self.paths.many_rows = true;
        test(self);
        self.paths = Paths::EXACT;
        self.with_each_size(test);
    }

    pub fn with_each_size(&mut self, mut test: impl FnMut(&Self)) {
        for size in Size::ALL {
            self.sizes = Sizes::all(size);
            test(self);
        }
    }

    fn compiled(&self) -> BTreeSet<Key> {
        self.device.compiled.pipelines.lock().unwrap().keys().cloned().collect()
    }

    fn plant(&self, key: &Key, edit: Option<Edit>) {
        self.device.compiled.pipelines.lock().unwrap().remove(key);
        *self.device.compiled.fault.0.lock().unwrap() = edit;
    }
}

fn open(address: &str, home: &std::path::Path, spine: SpineForm) -> Model {
    let location = Location { home: home.into(), spine, ..Location::new(address) };
    Install::open(&crate::registry(), &location).unwrap().model().unwrap()
}

fn shapes_of(model: &Model) -> Shapes {
    crate::runner::shapes(&model.config, &model.catalog, 1024)
}

fn tiny(preset: &str) -> Model {
    Model::open(crate::registry().open(fixture(preset).to_str().unwrap()).unwrap()).unwrap()
}

#[test]
fn a_model_runs_no_pipeline_that_has_not_been_checked() {
    let home = copy_of(&fixture("home-1"));
    let converted = [SpineForm::Packed, SpineForm::Int8].map(|spine| (open("owner/model", home.path(), spine), None));
    for (model, preset) in
        ["k3-tiny", "linear-tiny"].map(|preset| (tiny(preset), Some(preset))).into_iter().chain(converted)
    {
        let Some(gpu) = Gpu::any().map(Rc::new) else { return };
        gpu.self_check(&shapes_of(&model)).unwrap();
        let checked = gpu.compiled();
        let (mut pass, _) = model.load(gpu.clone(), &Settings::default()).unwrap();
        for rows in [1, 3, 6, 40, 140] {
            alone(&mut pass, &model, &Vec::from_iter(0..rows)).unwrap();
        }
        preset.into_iter().for_each(|preset| matches_the_reference(preset, gpu.clone(), 1024));
        assert_eq!(gpu.compiled(), checked);
    }
    let (Some(gpu), model) = (Gpu::with_matrix_units().map(Rc::new), tiny("k3-tiny")) else { return };
    gpu.self_check(&shapes_of(&model)).unwrap();
    let checked = gpu.compiled();
    let (mut pass, _) = model.load(gpu.clone(), &Settings::default()).unwrap();
    [1, 20, 40].into_iter().for_each(|rows| _ = alone(&mut pass, &model, &Vec::from_iter(0..rows)).unwrap());
    assert_eq!(gpu.compiled(), checked);
}

/// Workgroups past the first tile of outputs, or past the first at all where there are no tiles, do the first's work.
fn spoil_later_groups((name, _): &Key, source: &str) -> String {
    let has_tiles = ["SPINE", "MXFP4", "APPROXIMATE"].iter().any(|kind| name.starts_with(kind));
    let spoiled = match *name {
        _ if name.contains("PRODUCT") => {
            "vec3(true_group.x * u32(true_group.y == 0u), 0u, true_group.z) * u32(true_group.x + true_group.y == 0u)"
        }
        _ if has_tiles => "vec3(true_group.x, 0u, 0u)",
        _ => "vec3(0u)",
    };
    let (before, main) = source.split_once("fn main(").unwrap();
    let main = main.replacen(") group: vec3u", ") true_group: vec3u", 1).replacen(
        '{',
        &format!("{{ let group = {spoiled};"),
        1,
    );
    format!("{before}fn main({main}")
}

#[test]
fn a_fault_past_the_first_tile_of_any_one_pipeline_fails_the_check() {
    let mut shapes = shapes_of(&tiny("k3-tiny"));
    shapes.matrices =
        [Format::Bf16, Format::Packed { escapes: 0 }, Format::Int8, Format::Mxfp4].map(|format| (format, 96)).into();
    (shapes.page, shapes.rank, shapes.head_dim) = (160, 136, 136);
    let twin = cpu::open(1).unwrap();
    let mut tried = BTreeSet::new();
    for gpu in [Gpu::any(), Gpu::with_matrix_units()].into_iter().flatten() {
        let checker = gpu.checkers();
        for operation in shapes.operations() {
            let fault = || operation.check(&checker(), &*twin, &shapes, 1).unwrap();
            assert_eq!(fault(), None);
            for key in gpu.compiled().into_iter().filter(|key| key.0 != "TALLY" && tried.insert(key.clone())) {
                let target = key.clone();
                gpu.plant(
                    &key,
                    Some(Arc::new(move |key, source| (*key == target).then(|| spoil_later_groups(key, source)))),
                );
                assert!(fault().is_some(), "{key:?}");
                gpu.plant(&key, None);
            }
        }
    }
    // All but the tally, and the two that only measure.
    let shaders: BTreeSet<_> = tried.iter().map(|(name, _)| name).collect();
    assert!(tried.is_empty() || shaders.len() >= 15, "{shaders:?}");
}

#[test]
fn a_few_rows_take_one_dispatch_in_every_size() {
    let Some(mut gpu) = Gpu::any() else { return };
    gpu.with_each_size(|gpu| {
        let weights = crate::backend::seeded::slice(gpu, &[0; 16]).unwrap();
        for format in [Format::Bf16, Format::Mxfp4] {
            for rows in 2..=24 {
                let job = Job { weights: 0, x_row: 0, y_row: 0, rows };
                let [x, y] = &[(); 2].map(|()| gpu.tensor(rows, 64));
                assert_eq!(
                    dry::dispatches(|| gpu.matmul(x, &weights.buffer, format, &[job], y)).len(),
                    1,
                    "{rows} rows"
                );
            }
        }
    });
}

#[test]
fn attention_is_approximate_only_for_over_24_tokens_however_many_heads_they_have() {
    let Some(gpu) = Gpu::with_matrix_units() else { return };
    for (tokens, is_approximate) in [(24, false), (25, true)] {
        let [queries, context] = &[(); 2].map(|()| gpu.tensor(96 * tokens, 8));
        let page = [(); 2].map(|()| gpu.tensor(tokens, 8));
        let dispatches = dry::dispatches(|| attend(&gpu, queries, &[page], Mask::Causal { heads: 96 }, 1.0, context));
        assert_eq!(dispatches.iter().any(|dispatch| dispatch.shader.name.starts_with("APPROXIMATE")), is_approximate);
    }
}

#[test]
fn the_self_check_catches_flushed_subnormals_and_reordered_sums() {
    let shapes = Shapes { matrices: vec![(Format::Bf16, 512), (Format::Mxfp4, 64)], ..shapes_of(&tiny("k3-tiny")) };
    for (old, new, report) in [
        ("even & 0x8e008e00u", "even & 0x8c008c00u", "the MXFP4 product of depth 64 differs from the CPU's"),
        ("lane_sums[lane * STRIDE + i]", "lane_sums[lane * STRIDE + 31u - i]", "other bits in another batch"),
    ] {
        NEXT_FAULT.set(Some(Arc::new(move |_, source| Some(source.replace(old, new)))));
        let (Some(gpu), twin) = (Gpu::any(), cpu::open(1).unwrap()) else { return };
        let mut products = shapes.operations().into_iter().filter(|it| matches!(it, check::Operation::Matmul(..)));
        let found = products.find_map(|product| product.check(&gpu, &*twin, &shapes, 1).unwrap()).unwrap();
        assert!(found.ends_with(report), "{found}");
    }
}

#[test]
fn the_cpu_is_a_match_only_while_every_bit_is_the_same() {
    let shapes = shapes_of(&tiny("k3-tiny")).with_packed();
    let edits = [("", ""), ("0.13333334", "0.1334"), ("STRIDE + i], opaque_one()", "STRIDE + i], 1.0000001")];
    for (old, new) in edits {
        NEXT_FAULT.set(Some(Arc::new(move |_, source| Some(source.replace(old, new)))));
        let Some(gpu) = Gpu::any() else { return };
        assert_eq!(shapes.matching_cpu(&gpu).unwrap().is_some(), old == new, "{new}");
    }
}

#[test]
fn a_kernel_that_is_wrong_or_does_not_compile_is_given_up_and_no_other() {
    let (Some(_), shapes) = (Gpu::any(), shapes_of(&tiny("linear-tiny"))) else { return };
    let shapes = Shapes { matrices: vec![(Format::Bf16, 64), (Format::Mxfp4, 64)], page: 8, ..shapes };
    let start = |tunes, is_broken: fn(&Key) -> bool, edit: fn(&Key, &str) -> String| {
        NEXT_FAULT.set(Some(Arc::new(move |key, source| is_broken(key).then(|| edit(key, source)))));
        let wanted = Wanted { allows_software: true, approximates: true, tunes, ..Wanted::default() };
        Gpu::start(&wanted, &shapes).map(Option::unwrap).map(|(gpu, warning)| (gpu.paths, warning.unwrap_or_default()))
    };
    let garble = |_: &Key, source: &str| source.replace("fn main", "fn (");

    let (paths, warning) =
        start(false, |(name, _)| ["APPROXIMATE_8", "APPROXIMATE_16", "SPINE_MANY"].contains(name), garble).unwrap();
    assert_eq!(paths, Paths { tuned: false, many_rows: false, ..Paths::EXACT });
    assert!(warning.contains("SPINE_MANY") && warning.contains("); using only the one-row kernels"), "{warning}");

    let (paths, warning) = start(true, |(_, overrides)| overrides.contains(&("TALL", 1)), garble).unwrap();
    assert_eq!(paths, Paths { tuned: false, ..Paths::EXACT });
    assert!(warning.contains("); using only the smallest tiles."), "{warning}");

    let (paths, warning) =
        start(false, |(_, overrides)| overrides.contains(&("F16_SUBNORMALS", 1)), spoil_later_groups).unwrap();
    assert_eq!(paths, Paths { f16_subnormals: false, ..Paths::EXACT });
    assert!(warning.contains("MXFP4 product of depth 64 differs from the CPU's); decoding experts"), "{warning}");

    let error = start(false, |(name, _)| *name == "DELTA_RULE", garble).unwrap_err();
    assert!(error.to_string().contains("--device cpu"));
}

#[test]
fn sizes_of_tile_are_timed_once_and_those_that_are_remembered_are_checked_and_used() {
    let (Some(_), shapes) = (Gpu::any(), shapes_of(&tiny("linear-tiny"))) else { return };
    let shapes = Shapes { matrices: vec![(Format::Mxfp4, 64)], page: 8, ..shapes };
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(folder.path().into());
    let wanted = Wanted { allows_software: true, tunes: true, home: Some(&home), ..Wanted::default() };
    let start = || {
        let (gpu, warning) = Gpu::start(&wanted, &shapes).unwrap().unwrap();
        assert_eq!(warning, None);
        let tiles = gpu.compiled().into_iter().filter(|(name, _)| *name == "MXFP4_MANY");
        (gpu.sizes.chosen, tiles.map(|(_, overrides)| [overrides[1].1, overrides[2].1]).collect::<Vec<_>>())
    };
    assert_eq!(start().1, [[0, 0], [0, 1], [1, 1]]);

    let [record] = &files_under(folder.path())[..] else { panic!("there should be one record") };
    let mut label = json(record);
    label["sizes"]["MXFP4 128 x 64"] = "Medium".into();
    std::fs::write(record, label.to_string()).unwrap();
    let (chosen, tiles) = start();
    assert!(chosen.contains(&(Kind::Matmul(Format::Mxfp4, 128), Size::Medium)) && tiles == [[0, 1]], "{tiles:?}");

    std::fs::write(record, "{").unwrap();
    assert_eq!(start().1.len(), 3);
    assert_eq!(json(record)["sizes"].as_object().unwrap().len(), 4);
}

/// Has another's files, and leaves the memory that it reads into as it was.
struct Blank(Arc<dyn Source>);

impl std::fmt::Display for Blank {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Source for Blank {
    fn describe(&self, file: &str) -> moonwell_storage::Result<FileInfo> {
        self.0.describe(file)
    }

    fn read(&self, _: &str, _: u64, _: &mut [u8]) -> moonwell_storage::Result<()> {
        Ok(())
    }
}

#[test]
fn no_dispatch_of_a_long_prefill_of_k3_holds_a_small_gpu_for_100_ms() {
    for address in ["synthetic:k3", "synthetic:k3.1"] {
        let Some(gpu) = Gpu::any() else { return };
        assert_eq!(gpu.device.pace.peak, 2.6e12);
        let backend = Rc::new(dry::Dry::new(gpu.pretend(Memory::Unified(None))));
        let model = Model::open(crate::registry().open(address).unwrap()).unwrap();
        let ram = 512 << 30;
        let machine = Machine { ram, available: None, cgroup: None, ..Machine::here(backend.info(), 2) };
        let settings = Settings { weight_memory: Some(0), sweep_rows: Some(16_000), ..Settings::default() };
        let plan = model.plan(&machine, &settings.expecting(16_000, 1, 1)).unwrap();
        let source = Arc::new(Blank(model.source.clone()));
        let mut ex = Executor::new(backend, source, model.catalog.clone(), model.config.clone(), &plan).unwrap();
        let dispatches = dry::dispatches(|| drop(last_logits(&mut ex, &model, &[0; 16_000]).unwrap()));

        let seconds = |dispatch: &dry::Dispatch| dispatch.work as f64 / 2.6e12;
        let longest = dispatches.iter().max_by_key(|dispatch| dispatch.work).unwrap();
        println!(
            "{address}: {} dispatches, the longest {} at {} s",
            dispatches.len(),
            longest.shader.name,
            seconds(longest)
        );
        assert!(seconds(longest) <= 0.1, "{} takes {} s", longest.shader.name, seconds(longest));
        // The forecasts cover the matrix products' arithmetic, at under the peak, and KDA's.
        let least = 2.0 * 16_000.0 * model.catalog.weights_of_a_row() as f64 / 2.6e12;
        assert!(dispatches.iter().map(seconds).sum::<f64>() > 2.0 * least);
        assert!(dispatches.iter().any(|dispatch| dispatch.shader.name == "DELTA_RULE" && seconds(dispatch) > 0.01));
    }
}

#[test]
fn many_new_sequences_stay_within_metals_command_buffers() {
    let Some(gpu) = Gpu::any() else { return };
    let backend: &dyn Backend = &gpu;
    let mut sum = backend.upload(&[1.0], 1);
    for _ in 0..3 * recorder::MOST_PASSES {
        let next = backend.tensor(1, 1);
        backend.elementwise(Elementwise::Add, &sum, &backend.zeros(1, 1), &next);
        sum = next;
        assert!(gpu.recorder.borrow().unsubmitted() <= recorder::MOST_PASSES);
    }
    assert_eq!(backend.read(&sum).unwrap(), [1.0]);
}

#[cfg(not(target_vendor = "apple"))]
#[test]
fn amds_limit_on_imports_is_that_of_the_same_card() {
    let cards = tempfile::tempdir().unwrap();
    for (card, device, total) in [("card0", "0x744c", "8000"), ("card1", "0x1586", "64000")] {
        let folder = cards.path().join(card).join("device");
        std::fs::create_dir_all(&folder).unwrap();
        let files =
            [("vendor", "0x1002"), ("device", device), ("mem_info_gtt_total", total), ("mem_info_gtt_used", "1000")];
        files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), format!("{text}\n")).unwrap());
    }
    assert_eq!(vulkan::import_limit(cards.path(), [0x1002, 0x1586]), Some(63_000));
    assert_eq!(vulkan::import_limit(cards.path(), [0x8086, 0x1586]), None);
}
