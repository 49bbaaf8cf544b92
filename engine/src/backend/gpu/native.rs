//! What wgpu does not offer safely, taken from the driver beneath it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use moonwell_storage::BLOCK;
use wgpu::hal::Device as _;

use crate::backend::HostMemory;

#[cfg(target_vendor = "apple")]
type Api = wgpu::hal::api::Metal;
#[cfg(not(target_vendor = "apple"))]
type Api = wgpu::hal::api::Vulkan;

#[cfg(target_vendor = "apple")]
pub const BACKENDS: wgpu::Backends = wgpu::Backends::METAL;
#[cfg(not(target_vendor = "apple"))]
pub const BACKENDS: wgpu::Backends = wgpu::Backends::VULKAN;

/// Compiles a kernel without the counter that wgpu adds to every loop, which costs time and stops compilers
/// unrolling. On Vulkan it goes without wgpu's bounds checks too, which break up a tile's vector loads and nearly double
/// its time. There the device checks the bounds of buffers itself, as Metal does not.
pub fn compile(device: &wgpu::Device, name: &str, source: &'static str) -> wgpu::ShaderModule {
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks: cfg!(target_vendor = "apple"),
        force_loop_bounding: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    // SAFETY: every loop in our kernels counts up to a bound, so each one ends. wgpu turns on Vulkan's robust buffer
    // access, and an index into any other array follows from a thread's number and from sizes that a config is held to,
    // or is a byte, or is tested first.
    unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label: Some(name), source }, checks) }
}

/// Leave to ask for matrix units, which wgpu still calls an experiment.
pub fn experiments() -> wgpu::ExperimentalFeatures {
    // SAFETY: only the approximate kernels use them. Their fragments lie inside their own arrays, and all threads load,
    // multiply and store them together.
    unsafe { wgpu::ExperimentalFeatures::enabled() }
}

/// Where the driver has mapped all of a buffer, coherently and for as long as it lives.
pub struct Mapping(NonNull<u8>);

impl Mapping {
    /// # Safety
    /// That is so of this address, and of the buffer that it will be passed to [`map`] with.
    #[cfg(not(target_vendor = "apple"))]
    pub unsafe fn at(start: NonNull<u8>) -> Self {
        Self(start)
    }

    fn of(device: &wgpu::Device, buffer: &wgpu::Buffer) -> Option<Self> {
        assert!(buffer.usage().contains(wgpu::BufferUsages::MAP_READ));
        // SAFETY: the buffer is mappable and belongs to the device. Both of wgpu's back ends keep such a buffer mapped
        // for its whole life, and this call only asks for the address.
        let mapping = unsafe { device.as_hal::<Api>()?.map_buffer(&*buffer.as_hal::<Api>()?, 0..buffer.size()).ok()? };
        mapping.is_coherent.then_some(Self(mapping.ptr))
    }
}

/// The lasting host address of a mappable buffer, from its first page boundary on, and that boundary's offset.
/// wgpu refuses to run kernels on a buffer that it knows to be mapped, so it is not told.
///
/// The buffer must have been cleared already, or wgpu would clear it at its first use, over what we wrote.
pub fn map(device: &wgpu::Device, buffer: &wgpu::Buffer, mapping: Option<Mapping>) -> Option<(HostMemory, usize)> {
    assert!(buffer.size() >= BLOCK as u64);
    let Mapping(start) = mapping.or_else(|| Mapping::of(device, buffer))?;
    let origin = start.align_offset(BLOCK);
    let len = buffer.size() as usize - origin;
    // SAFETY: the range is inside the buffer, which the clone keeps alive, and only kernels and copies read it.
    let memory = unsafe { HostMemory::adopt(start.add(origin), len, Box::new(buffer.clone())) };
    origin.is_multiple_of(16).then_some((memory, origin))
}
