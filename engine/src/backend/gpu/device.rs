//! Finding a GPU, and turning its failures into errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use moonwell_shaders::{self as shaders, Shader};
use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::{DeviceType, Features};

use super::mapping::{Mapping, SharedBuffer, WEIGHTS};
use super::native;
use super::pace::Pace;
use super::pipelines::Compiled;
#[cfg(not(target_vendor = "apple"))]
use super::vulkan::{self, Native};
#[cfg(target_vendor = "apple")]
use super::{metal, residency::Residency};
use crate::backend::{Info, Memory, Tier};
use crate::error::{Error, Result};

const MATRIX_UNITS: Features = Features::SHADER_F16.union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
const OUT_OF_MEMORY: &str = "it is out of memory, so lower --gpu-memory or --memory";

/// The kernels for matrix units of one size.
#[derive(Clone, Copy)]
pub struct Approximation {
    pub matmul: &'static Shader,
    pub batched_gemm: &'static Shader,
}

impl Approximation {
    pub const BY_8: Self = Self { matmul: &shaders::APPROXIMATE_8, batched_gemm: &shaders::APPROXIMATE_PRODUCT_8 };
    pub const BY_16: Self = Self { matmul: &shaders::APPROXIMATE_16, batched_gemm: &shaders::APPROXIMATE_PRODUCT_16 };
}

#[derive(Clone)]
pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    /// If it was opened with its matrix units.
    pub approximation: Option<Approximation>,
    #[cfg(not(target_vendor = "apple"))]
    native: Option<Arc<Native>>,
    #[cfg(target_vendor = "apple")]
    pub residency: Arc<Residency<metal::MetalSet>>,
    pub pace: Pace,
    pub compiled: Arc<Compiled>,
    /// The first thing that went wrong. Nothing computed after it can be trusted.
    failure: Arc<OnceLock<String>>,
}

/// A GPU, for people.
pub struct Adapter {
    pub name: String,
    pub driver: String,
    pub is_software: bool,
    pub is_discrete: bool,
    /// Its place on the PCI bus, if that is known.
    pub slot: String,
}

/// In the order of [`find_adapter`].
pub fn adapters() -> Vec<Adapter> {
    let about = ranked().into_iter().map(|adapter| adapter.get_info());
    let adapter = |about: wgpu::AdapterInfo| Adapter {
        name: format!("{} ({:?})", about.name, about.backend),
        driver: format!("{} {}", about.driver, about.driver_info).trim().into(),
        is_software: about.device_type == DeviceType::Cpu,
        is_discrete: about.device_type == DeviceType::DiscreteGpu,
        slot: about.device_pci_bus_id,
    };
    about.map(adapter).collect()
}

/// The most promising adapter after so many others. A software one is slower than our own CPU kernels, so it is taken
/// only when asked for.
pub fn find_adapter(allow_software: bool, skipped: usize) -> Option<wgpu::Adapter> {
    ranked()
        .into_iter()
        .nth(skipped)
        .filter(|adapter| allow_software || adapter.get_info().device_type != DeviceType::Cpu)
}

fn ranked() -> Vec<wgpu::Adapter> {
    let descriptor = wgpu::InstanceDescriptor {
        backends: native::BACKENDS,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let mut adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(native::BACKENDS));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
}

pub fn describe(adapter: &wgpu::Adapter, device: &Device) -> Info {
    let about = adapter.get_info();
    let limits = adapter.limits();
    let memory = match (about.device_type, device.budgets(adapter)) {
        (DeviceType::DiscreteGpu, [Some(free), mappable]) => Memory::Discrete { free, mappable },
        (DeviceType::Cpu, _) => Memory::Unified(None),
        (_, [_, mappable]) => Memory::Unified(mappable),
    };
    // Metal names no driver, and its compiler changes with the system.
    let system = cfg!(target_vendor = "apple").then(sysinfo::System::kernel_version).flatten().unwrap_or_default();
    // Under 2 GiB, every index in a kernel fits an i32, which some drivers assume.
    let largest = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min((1 << 31) - 1);
    Info {
        name: format!("{} ({:?})", about.name, about.backend),
        arithmetic: format!("{}, {:?}, {} {}{system}", about.name, about.backend, about.driver, about.driver_info),
        // A weight buffer needs room to start at a page boundary.
        largest_buffer: (largest as usize - moonwell_storage::BLOCK) / 16 * 16,
        alignment: 16,
        memory,
        imports: device.imports(),
        ..Info::default()
    }
}

/// `None` unless it has matrix units that multiply f16 into f32.
pub fn approximation(adapter: &wgpu::Adapter) -> Option<Approximation> {
    let units = adapter.cooperative_matrix_properties();
    let has_side = |side| {
        let wanted = ([side; 3], [F16, F32], false);
        units.iter().any(|it| {
            ([it.m_size, it.n_size, it.k_size], [it.ab_type, it.cr_type], it.saturating_accumulation) == wanted
        })
    };
    let (_, kernels) =
        [(16, Approximation::BY_16), (8, Approximation::BY_8)].into_iter().find(|(side, _)| has_side(*side))?;
    adapter.features().contains(MATRIX_UNITS).then_some(kernels)
}

fn failure(cause: &str) -> Error {
    Error::Device(format!("the GPU failed: {cause}; --device cpu runs without it"))
}

fn padded(bytes: usize) -> u64 {
    bytes.max(1).next_multiple_of(16) as u64
}

impl Device {
    pub fn open(adapter: &wgpu::Adapter, wants_matrix_units: bool, _wants_native_memory: bool) -> Result<Self> {
        let approximation = approximation(adapter).filter(|_| wants_matrix_units);
        let more = if approximation.is_some() { MATRIX_UNITS } else { Features::empty() };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: Features::IMMEDIATES | more,
            experimental_features: native::experiments(),
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        #[cfg(not(target_vendor = "apple"))]
        if _wants_native_memory && let Some((raw, queue, native)) = Native::open(adapter, &descriptor) {
            return Ok(Self { native: Some(Arc::new(native)), ..Self::watching(adapter, raw, queue, approximation) });
        }
        let (raw, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|cause| Error::Device(format!("cannot open {}: {cause}", adapter.get_info().name)))?;
        Ok(Self::watching(adapter, raw, queue, approximation))
    }

    fn watching(
        _adapter: &wgpu::Adapter,
        raw: wgpu::Device,
        queue: wgpu::Queue,
        approximation: Option<Approximation>,
    ) -> Self {
        let failure = Arc::new(OnceLock::new());
        let on_error = failure.clone();
        let on_loss = failure.clone();
        raw.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| match error {
                wgpu::Error::OutOfMemory { .. } => OUT_OF_MEMORY.into(),
                error => error.to_string(),
            });
        }));
        raw.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| format!("it was lost ({message})"));
        });
        Self {
            #[cfg(target_vendor = "apple")]
            residency: metal::residency(_adapter, &raw).into(),
            pace: Pace::ASSUMED,
            raw,
            queue,
            approximation,
            #[cfg(not(target_vendor = "apple"))]
            native: None,
            compiled: Arc::default(),
            failure,
        }
    }

    /// How much of its own memory, and of the host's, it may be given.
    #[cfg(target_vendor = "apple")]
    fn budgets(&self, adapter: &wgpu::Adapter) -> [Option<u64>; 2] {
        [metal::working_set(adapter); 2]
    }

    #[cfg(not(target_vendor = "apple"))]
    fn budgets(&self, adapter: &wgpu::Adapter) -> [Option<u64>; 2] {
        let about = adapter.get_info();
        let imported = || vulkan::import_limit("/sys/class/drm".as_ref(), [about.vendor, about.device]);
        [
            vulkan::heap_budget(adapter, Tier::Device),
            if self.imports() { imported() } else { vulkan::heap_budget(adapter, Tier::Host) },
        ]
    }

    fn imports(&self) -> bool {
        #[cfg(not(target_vendor = "apple"))]
        return self.native.as_ref().is_some_and(|native| native.imports());
        #[cfg(target_vendor = "apple")]
        false
    }

    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let size = padded(bytes);
        self.raw.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    }

    pub fn host_buffer(&self, bytes: usize) -> Result<Mapping> {
        Mapping::new(&self.raw, padded(bytes)).ok_or_else(|| failure(self.failure.get_or_init(|| OUT_OF_MEMORY.into())))
    }

    /// A buffer for weights, which [`upload`](Self::upload) can use. One on the host has a page to spare.
    pub fn weight_buffer(&self, bytes: usize, tier: Tier) -> Result<(SharedBuffer, Option<Mapping>)> {
        let bytes = bytes + if tier == Tier::Host { moonwell_storage::BLOCK } else { 0 };
        #[cfg(not(target_vendor = "apple"))]
        if let Some(native) =
            self.native.as_ref().filter(|own| own.copy_queue.is_some() || (own.imports() && tier == Tier::Host))
        {
            return native.buffer(padded(bytes), tier).map_err(|_| failure(OUT_OF_MEMORY));
        }
        match tier {
            Tier::Host => self.host_buffer(bytes).map(|mapping| (mapping.shared.clone(), Some(mapping))),
            Tier::Device => Ok((self.buffer(bytes, WEIGHTS).into(), None)),
        }
    }

    /// Copies from a host buffer, and waits.
    pub fn upload(&self, from: (&SharedBuffer, u64), to: (&SharedBuffer, u64), bytes: u64) -> Result<()> {
        #[cfg(not(target_vendor = "apple"))]
        if let Some(copy_queue) = self.native.as_ref().and_then(|native| native.copy_queue.as_ref()) {
            copy_queue.copy(from, to, bytes).unwrap_or_else(|cause| self.fail(cause));
            return self.check();
        }
        let mut encoder = self.raw.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&from.0.buffer, from.1, &to.0.buffer, to.1, bytes);
        self.poll(wgpu::PollType::Wait { submission_index: self.queue.submit([encoder.finish()]), timeout: None });
        self.check()
    }

    /// Is set by the poll that finds the work submitted so far finished.
    pub fn signal_when_done(&self) -> Arc<AtomicBool> {
        let is_done = Arc::new(AtomicBool::new(false));
        let signal = is_done.clone();
        self.queue.on_submitted_work_done(move || signal.store(true, Ordering::Release));
        is_done
    }

    pub fn fail(&self, cause: impl ToString) {
        self.failure.get_or_init(|| cause.to_string());
    }

    /// On one line, as a compiler's has many.
    pub fn failure(&self) -> Option<String> {
        self.failure.get().map(|cause| cause.split_whitespace().take(40).collect::<Vec<_>>().join(" "))
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(failure(cause)))
    }

    pub fn poll(&self, kind: wgpu::PollType) {
        // wgpu panics here when the device is lost.
        match catch_unwind(AssertUnwindSafe(|| self.raw.poll(kind))) {
            Ok(Ok(_) | Err(wgpu::PollError::Timeout)) => {}
            Ok(Err(cause)) => self.fail(cause),
            Err(_) => self.fail("it was lost"),
        }
    }
}
