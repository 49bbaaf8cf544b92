//! Kernels are compiled at their first use, and bound once to each set of buffers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use moonwell_shaders::Shader;
use wgpu::{BindGroup, BindGroupLayout, Buffer, ComputePipeline};

use super::device::Device;
use super::native;

/// Well above what a batch of decoding binds.
const MOST_BIND_GROUPS: usize = 50_000;

/// A shader and the values of its overrides.
pub type Kernel<'a> = (&'static Shader, &'a [(&'static str, usize)]);

/// A shader's name, and the values of its overrides.
pub type Key = (&'static str, Vec<(&'static str, usize)>);
type Pipeline = (ComputePipeline, BindGroupLayout);

/// A device's pipelines. The model runs the very ones that the self-check's threads have compiled.
#[derive(Default)]
pub struct Compiled {
    pub(super) pipelines: Mutex<HashMap<Key, Arc<OnceLock<Pipeline>>>>,
    #[cfg(test)]
    pub(super) fault: super::tests::Fault,
}

impl Compiled {
    fn get(&self, (shader, overrides): Kernel, compile: impl FnOnce(&'static str) -> Pipeline) -> Pipeline {
        let key = (shader.name, overrides.to_vec());
        #[cfg(test)]
        let shader = self.fault.plant(&key, shader);
        let slot = self.pipelines.lock().expect("nothing panics under this lock").entry(key).or_default().clone();
        slot.get_or_init(|| compile(shader.source)).clone()
    }
}

#[derive(Default)]
pub struct Pipelines {
    variants: HashMap<&'static str, Vec<Variant>>,
    bind_groups: usize,
}

struct Variant {
    overrides: Vec<(&'static str, usize)>,
    pipeline: ComputePipeline,
    layout: BindGroupLayout,
    bound: HashMap<Vec<Buffer>, BindGroup>,
}

/// The buffers of a dispatch, in the order of their bindings. The last `written` of them are its outputs.
pub struct Bindings {
    pub buffers: Vec<Buffer>,
    pub written: usize,
}

impl Pipelines {
    pub fn bind(
        &mut self,
        Device { raw: device, compiled, .. }: &Device,
        kernel @ (shader, overrides): Kernel,
        bindings: Bindings,
        parameter_bytes: usize,
    ) -> (&ComputePipeline, &BindGroup) {
        if self.bind_groups > MOST_BIND_GROUPS {
            self.forget_buffers();
        }
        let variants = self.variants.entry(shader.name).or_default();
        let index = variants.iter().position(|variant| variant.overrides == overrides).unwrap_or_else(|| {
            let (pipeline, layout) =
                compiled.get(kernel, |source| compile(device, source, kernel, &bindings, parameter_bytes));
            variants.push(Variant { overrides: overrides.to_vec(), pipeline, layout, bound: HashMap::new() });
            variants.len() - 1
        });
        let Variant { pipeline, layout, bound, .. } = &mut variants[index];
        let group = bound.entry(bindings.buffers).or_insert_with_key(|buffers| {
            let entry =
                |(buffer, binding)| wgpu::BindGroupEntry { binding, resource: Buffer::as_entire_binding(buffer) };
            let entries: Vec<_> = buffers.iter().zip(0..).map(entry).collect();
            self.bind_groups += 1;
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        (pipeline, group)
    }

    /// A bind group keeps its buffers alive, so this must follow the dropping of any.
    pub fn forget_buffers(&mut self) {
        self.variants.values_mut().flatten().for_each(|variant| variant.bound.clear());
        self.bind_groups = 0;
    }
}

fn compile(
    device: &wgpu::Device,
    source: &'static str,
    (shader, overrides): Kernel,
    bindings: &Bindings,
    parameter_bytes: usize,
) -> Pipeline {
    let entries = (0..bindings.buffers.len()).map(|index| wgpu::BindGroupLayoutEntry {
        binding: index as u32,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: index + bindings.written < bindings.buffers.len() },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    });
    let entries: Vec<_> = entries.collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: parameter_bytes as u32,
    });
    let constants: Vec<_> = overrides.iter().map(|&(name, value)| (name, value as f64)).collect();
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(shader.name),
        layout: Some(&pipeline_layout),
        module: &native::compile(device, shader.name, source),
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &constants,
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    (pipeline, layout)
}
