//! Opening a GPU, and trusting it only as far as it passes the self-check.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use moonwell_storage::parallel;

use super::device::{self, Device};
use super::pool::Pool;
use super::recorder::Recorder;
use super::{Gpu, Paths};
use crate::backend::{APPROXIMATE, Info, Shapes, cpu};
use crate::error::{Error, Result};

/// Most of the check is compiling, which drivers do on the calling thread.
const MOST_THREADS: usize = 16;

impl Paths {
    pub(super) const EXACT: Self =
        Self { matrix_units: false, f16_subnormals: true, many_rows: true, copy_queue: true };

    /// From the fastest to the safest.
    pub(super) fn fallbacks() -> impl DoubleEndedIterator<Item = Self> {
        (0..8).map(|off| Self {
            f16_subnormals: off & 1 == 0,
            copy_queue: off & 2 == 0,
            many_rows: off & 4 == 0,
            ..Self::EXACT
        })
    }

    /// What the user loses by them.
    fn cost(self) -> String {
        let costs = [
            (self.f16_subnormals, "decoding experts by slower arithmetic"),
            (self.many_rows, "using only the one-row kernels, which read prompts slowly"),
            (self.copy_queue, "copying weights in turn with the kernels"),
        ];
        costs.iter().filter(|(is_on, _)| !is_on).map(|(_, cost)| *cost).collect::<Vec<_>>().join(", and ")
    }
}

impl Gpu {
    /// With the fastest paths that pass, and a warning if those are not the fastest exact ones. `None` if there is no GPU.
    pub fn start(allow_software: bool, approximates: bool, shapes: &Shapes) -> Result<Option<(Self, Option<String>)>> {
        let Some(adapter) = device::find_adapter(allow_software) else { return Ok(None) };
        let has_card = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        let approximate = Paths { matrix_units: true, ..Paths::EXACT };
        let first = Some(approximate).filter(|_| approximates && device::approximation(&adapter).is_some());
        let mut first_fault = None;
        for paths in first.into_iter().chain(Paths::fallbacks().filter(|paths| has_card || paths.copy_queue)) {
            // Afresh each time, as nothing can be trusted of a device that has had an error.
            let mut gpu = Self::open(&adapter, paths)?;
            let began = Instant::now();
            let Err(fault) = gpu.self_check(shapes) else {
                gpu.info.self_check = began.elapsed();
                let warning = first_fault
                    .map(|fault| format!("{fault}; {}. Results stay exact; please report this", paths.cost()));
                return Ok(Some((gpu, warning)));
            };
            if !paths.matrix_units {
                first_fault.get_or_insert(format!("the GPU failed its self-check ({fault})"));
            }
        }
        Err(Error::Device(format!(
            "{}; please report this, and use --device cpu meanwhile",
            first_fault.unwrap_or_default()
        )))
    }

    /// Nothing has been checked yet.
    pub(super) fn open(adapter: &wgpu::Adapter, paths: Paths) -> Result<Self> {
        let device = Device::open(adapter, paths.matrix_units, paths.copy_queue)?;
        let mut info = device::describe(adapter);
        info.arithmetic += if paths.matrix_units { APPROXIMATE } else { "" };
        Ok(Self::on(device, info, paths))
    }

    fn on(device: Device, info: Info, paths: Paths) -> Self {
        let recorder = RefCell::new(Recorder::new(&device));
        Self { device, info, paths, always_folds: false, pool: Pool::default(), recorder }
    }

    /// Makes back ends on this device, with its pipelines, for any thread to check.
    pub(super) fn checkers(&self) -> impl Fn() -> Self + Sync + use<> {
        let device = self.device.clone();
        let info = self.info.clone();
        let paths = self.paths;
        move || Self { always_folds: true, ..Self::on(device.clone(), info.clone(), paths) }
    }

    /// The first fault: a wrong result, a kernel that does not compile, or any other error of the device.
    pub(super) fn self_check(&self, shapes: &Shapes) -> std::result::Result<(), String> {
        let checker = self.checkers();
        let device = &self.device;
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let outcome = parallel::map(threads, &shapes.operations(), |operation| {
            let check = || operation.check(&checker(), &*cpu::open(1)?, shapes, 1);
            // wgpu panics on some failures of a device.
            match catch_unwind(AssertUnwindSafe(check)) {
                Ok(Ok(None)) => Ok(()),
                Ok(Ok(Some(fault))) => Err(fault),
                Ok(Err(error)) => Err(device.failure().unwrap_or_else(|| error.to_string())),
                Err(_) => Err("its driver broke down".into()),
            }
        });
        outcome.map(drop)
    }
}
