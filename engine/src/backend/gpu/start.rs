//! Opening a GPU, and trusting it only as far as it passes the self-check.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use moonwell_storage::parallel;
use moonwell_storage::store::Home;

use super::device::{self, Device};
use super::pace::Pace;
use super::pool::Pool;
use super::recorder::Recorder;
use super::tiles::Sizes;
use super::{Gpu, Paths};
use crate::backend::{APPROXIMATE, Backend, Info, Shapes, Tier, cpu};
use crate::error::{Error, Result};

/// Most of the check is compiling, which drivers do on the calling thread.
const MOST_THREADS: usize = 16;
/// Seconds, beside which a submission takes no time. The last timing is up to four times as long.
const LONG_ENOUGH: f64 = 0.01;

pub(super) fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS)
}

/// Which GPU to start, and what for.
#[derive(Default)]
pub struct Wanted<'a> {
    /// In the order of [`adapters`](super::adapters).
    pub number: usize,
    pub allows_software: bool,
    pub approximates: bool,
    pub cpu_helps: bool,
    /// Whether to find the quickest tiles, and where those are remembered.
    pub tunes: bool,
    pub home: Option<&'a Home>,
}

impl Paths {
    pub(super) const EXACT: Self =
        Self { matrix_units: false, f16_subnormals: true, tuned: true, many_rows: true, native_memory: true };

    /// From the fastest to the safest.
    fn fallbacks() -> impl Iterator<Item = Self> {
        (0..12).map(|rung| Self {
            f16_subnormals: rung & 1 == 0,
            native_memory: rung & 2 == 0,
            tuned: rung < 4,
            many_rows: rung < 8,
            ..Self::EXACT
        })
    }

    /// What the user loses by them.
    fn cost(self) -> String {
        let costs = [
            (self.f16_subnormals, "decoding experts by slower arithmetic"),
            (self.tuned || !self.many_rows, "using only the smallest tiles"),
            (self.many_rows, "using only the one-row kernels, which read prompts slowly"),
            (self.native_memory, "using only the driver's own memory and one queue"),
        ];
        costs.iter().filter(|(is_on, _)| !is_on).map(|(_, cost)| *cost).collect::<Vec<_>>().join(", and ")
    }
}

impl Gpu {
    /// With the fastest paths that pass, and a warning if those are not the fastest exact ones. `None` if there is no GPU.
    pub fn start(wanted: &Wanted, shapes: &Shapes) -> Result<Option<(Self, Option<String>)>> {
        let Some(adapter) = device::find_adapter(wanted.allows_software, wanted.number) else { return Ok(None) };
        let is_vulkan = adapter.get_info().backend == wgpu::Backend::Vulkan;
        let approximate = Paths { matrix_units: true, ..Paths::EXACT };
        let first = Some(approximate).filter(|_| wanted.approximates && device::approximation(&adapter).is_some());
        let is_new =
            |paths: &Paths| (is_vulkan || paths.native_memory) && (wanted.tunes || paths.tuned == paths.many_rows);
        let mut first_fault = None;
        for paths in first.into_iter().chain(Paths::fallbacks().filter(is_new)) {
            // Afresh each time, as nothing can be trusted of a device that has had an error.
            match Self::open(&adapter, paths)?.prepared(wanted, shapes) {
                Ok(gpu) => {
                    let warning = first_fault
                        .map(|fault| format!("{fault}; {}. Results stay exact; please report this", paths.cost()));
                    return Ok(Some((gpu, warning)));
                }
                Err(_) if paths.matrix_units => {}
                Err(fault) => _ = first_fault.get_or_insert(format!("the GPU failed its self-check ({fault})")),
            }
        }
        Err(Error::Device(format!(
            "{}; please report this, and use --device cpu meanwhile",
            first_fault.unwrap_or_default()
        )))
    }

    /// Timed and checked, or else its first fault.
    fn prepared(self, wanted: &Wanted, shapes: &Shapes) -> std::result::Result<Self, String> {
        let device = self.device.clone();
        let is_discrete = self.info.memory.kernels_tier() == Tier::Device;
        let shapes = &if is_discrete { shapes.with_packed() } else { shapes.clone() };
        let mut gpu = guarded(&device, || self.paced())?;
        if wanted.tunes && gpu.paths.tuned {
            gpu.sizes = guarded(&device, || gpu.quickest_sizes(shapes, wanted.home))?;
        }
        let began = Instant::now();
        gpu.self_check(shapes)?;
        if is_discrete && wanted.cpu_helps {
            gpu.info.matching_cpu = guarded(&device, || shapes.matching_cpu(&gpu))?;
        }
        gpu.info.self_check = began.elapsed();
        Ok(gpu)
    }

    /// Nothing has been checked yet.
    pub(super) fn open(adapter: &wgpu::Adapter, paths: Paths) -> Result<Self> {
        let device = Device::open(adapter, paths.matrix_units, paths.native_memory)?;
        let mut info = device::describe(adapter, &device);
        info.arithmetic += if paths.matrix_units { APPROXIMATE } else { "" };
        Ok(Self::on(device, info, paths))
    }

    /// With its dispatches sized by its own speed. One that is still speeding up only gets smaller ones.
    fn paced(self) -> Result<Self> {
        let backend: &dyn Backend = &self;
        let time = |groups| {
            let began = Instant::now();
            let operations = self.spin(groups);
            backend.finish().map(|()| (operations as f64, began.elapsed().as_secs_f64()))
        };
        // The first compiles the kernel.
        time(1)?;
        let mut peak = 0f64;
        for groups in (0..8).map(|step| 1 << (2 * step)) {
            let (operations, seconds) = time(groups)?;
            peak = peak.max(operations / seconds);
            if seconds > LONG_ENOUGH {
                break;
            }
        }
        let mut device = self.device;
        device.pace = Pace { peak };
        Ok(Self::on(device, Info { peak: Some(peak), ..self.info }, self.paths))
    }

    pub(super) fn on(device: Device, info: Info, paths: Paths) -> Self {
        let recorder = RefCell::new(Recorder::new(&device));
        Self { device, info, paths, sizes: Sizes::default(), is_checking: false, pool: Pool::default(), recorder }
    }

    /// Makes back ends on this device, with its pipelines, for any thread to check.
    pub(super) fn checkers(&self) -> impl Fn() -> Self + Sync + use<> {
        let mut device = self.device.clone();
        // So that the check cuts its work alike on every GPU.
        device.pace = Pace::ASSUMED;
        let (info, paths, sizes) = (self.info.clone(), self.paths, self.sizes.clone());
        move || Self { is_checking: true, sizes: sizes.clone(), ..Self::on(device.clone(), info.clone(), paths) }
    }

    /// The first fault: a wrong result, a kernel that does not compile, or any other error of the device.
    pub(super) fn self_check(&self, shapes: &Shapes) -> std::result::Result<(), String> {
        let checker = self.checkers();
        let device = &self.device;
        let outcome = parallel::map(threads(), &shapes.operations(), |operation| {
            guarded(device, || operation.check(&checker(), &*cpu::open(1)?, shapes, 1))?.map_or(Ok(()), Err)
        });
        outcome.map(drop)
    }
}

/// Gives the cause of any failure. wgpu panics on some of a device's.
fn guarded<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> std::result::Result<T, String> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "its driver broke down")?;
    outcome.map_err(|error| device.failure().unwrap_or_else(|| error.to_string()))
}
