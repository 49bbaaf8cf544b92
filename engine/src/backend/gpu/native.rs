//! What wgpu does not offer safely, taken from the driver beneath it.
#![allow(unsafe_code)]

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
