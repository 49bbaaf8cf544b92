//! Finding a GPU, and turning its failures into errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use moonwell_shaders::{APPROXIMATE_8, APPROXIMATE_16, Shader};
use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::{BufferUsages, DeviceType, Features};

#[cfg(not(target_vendor = "apple"))]
use super::copy_queue::CopyQueue;
use super::native::{self, Mapping};
use super::pipelines::Compiled;
use crate::backend::{Info, Memory, Tier};
use crate::error::{Error, Result};

const MATRIX_UNITS: Features = Features::SHADER_F16.union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
const OUT_OF_MEMORY: &str = "it is out of memory, so lower --gpu-memory or --memory";

#[derive(Clone)]
pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The kernel for its matrix units, if it was opened with them.
    pub approximation: Option<&'static Shader>,
    #[cfg(not(target_vendor = "apple"))]
    copy_queue: Option<Arc<CopyQueue>>,
    pub compiled: Arc<Compiled>,
    /// The first thing that went wrong. Nothing computed after it can be trusted.
    failure: Arc<OnceLock<String>>,
}

/// The most promising adapter. A software one is slower than our own CPU kernels, so it is taken only when asked for.
pub fn find_adapter(allow_software: bool) -> Option<wgpu::Adapter> {
    let descriptor = wgpu::InstanceDescriptor {
        backends: native::BACKENDS,
        flags: wgpu::InstanceFlags::empty().with_env(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(native::BACKENDS));
    let rank = |adapter: &wgpu::Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => Some(0),
        DeviceType::IntegratedGpu => Some(1),
        DeviceType::VirtualGpu | DeviceType::Other => Some(2),
        DeviceType::Cpu => allow_software.then_some(3),
    };
    adapters.into_iter().filter(|adapter| rank(adapter).is_some()).min_by_key(rank)
}

pub fn describe(adapter: &wgpu::Adapter) -> Info {
    let about = adapter.get_info();
    let limits = adapter.limits();
    let [own, mappable] = [Tier::Device, Tier::Host].map(|tier| native::memory_budget(adapter, tier));
    let memory = match (about.device_type, own) {
        (DeviceType::DiscreteGpu, Some(free)) => Memory::Discrete { free, mappable },
        (DeviceType::Cpu, _) => Memory::Unified(None),
        _ => Memory::Unified(mappable),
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
        self_check: Default::default(),
    }
}

/// `None` unless it has matrix units that multiply f16 into f32.
pub fn approximation(adapter: &wgpu::Adapter) -> Option<&'static Shader> {
    let units = adapter.cooperative_matrix_properties();
    let has_side = |side| {
        let wanted = ([side; 3], [F16, F32], false);
        units.iter().any(|it| {
            ([it.m_size, it.n_size, it.k_size], [it.ab_type, it.cr_type], it.saturating_accumulation) == wanted
        })
    };
    let (_, kernel) = [(16, &APPROXIMATE_16), (8, &APPROXIMATE_8)].into_iter().find(|(side, _)| has_side(*side))?;
    adapter.features().contains(MATRIX_UNITS).then_some(kernel)
}

fn failure(cause: &str) -> Error {
    Error::Device(format!("the GPU failed: {cause}; --device cpu runs without it"))
}

impl Device {
    pub fn open(adapter: &wgpu::Adapter, wants_matrix_units: bool, _wants_copy_queue: bool) -> Result<Self> {
        let approximation = approximation(adapter).filter(|_| wants_matrix_units);
        let more = if approximation.is_some() { MATRIX_UNITS } else { Features::empty() };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: Features::IMMEDIATES | Features::MAPPABLE_PRIMARY_BUFFERS | more,
            experimental_features: native::experiments(),
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        #[cfg(not(target_vendor = "apple"))]
        if _wants_copy_queue
            && adapter.get_info().device_type == DeviceType::DiscreteGpu
            && let Some((raw, queue, copy_queue)) = CopyQueue::open(adapter, &descriptor)
        {
            return Ok(Self { copy_queue: Some(Arc::new(copy_queue)), ..Self::watching(raw, queue, approximation) });
        }
        let (raw, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|cause| Error::Device(format!("cannot open {}: {cause}", adapter.get_info().name)))?;
        Ok(Self::watching(raw, queue, approximation))
    }

    fn watching(raw: wgpu::Device, queue: wgpu::Queue, approximation: Option<&'static Shader>) -> Self {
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
            raw,
            queue,
            approximation,
            #[cfg(not(target_vendor = "apple"))]
            copy_queue: None,
            compiled: Arc::default(),
            failure,
        }
    }

    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let size = bytes.max(1).next_multiple_of(16) as u64;
        self.raw.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    }

    /// A buffer for weights, which [`upload`](Self::upload) can use. One on the host has a page to spare.
    pub fn weight_buffer(&self, bytes: usize, tier: Tier) -> Result<(wgpu::Buffer, Option<Mapping>)> {
        let bytes = bytes + if tier == Tier::Host { moonwell_storage::BLOCK } else { 0 };
        #[cfg(not(target_vendor = "apple"))]
        if let Some(copy_queue) = &self.copy_queue {
            return copy_queue
                .buffer(bytes.max(1).next_multiple_of(16) as u64, tier)
                .map_err(|_| failure(OUT_OF_MEMORY));
        }
        // MAP_READ is cached host memory everywhere. MAP_WRITE may be the device's, which refuses direct reads.
        let mappable = if tier == Tier::Host { BufferUsages::MAP_READ } else { BufferUsages::empty() };
        Ok((
            self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST | mappable),
            None,
        ))
    }

    /// Copies from a host buffer, and waits.
    pub fn upload(&self, from: (&wgpu::Buffer, u64), to: (&wgpu::Buffer, u64), bytes: u64) -> Result<()> {
        #[cfg(not(target_vendor = "apple"))]
        if let Some(copy_queue) = &self.copy_queue {
            copy_queue.copy(from, to, bytes).unwrap_or_else(|cause| self.fail(cause));
            return self.check();
        }
        let mut encoder = self.raw.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, bytes);
        self.poll(wgpu::PollType::Wait { submission_index: self.queue.submit([encoder.finish()]), timeout: None });
        self.check()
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
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => self.fail(cause),
            Err(_) => self.fail("it was lost"),
        }
    }
}
