//! Records dispatches and copies, submits them, and reads results back.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice};
use moonwell_shaders::{Shader, TALLY};
use wgpu::{Buffer, BufferUsages};

use super::device::Device;
use super::native;
use crate::backend::Fence;
use crate::error::Result;

/// Waking from a sleep takes longer than a layer of a fast GPU, so short waits spin.
const SPIN: Duration = Duration::from_millis(2);
const TABLE_BYTES: usize = 1 << 20;
/// The work, in weights, that is worth a submission to an idle GPU, and to a busy one.
const FIRST_BATCH: usize = 1 << 25;
const LARGEST_BATCH: usize = 1 << 29;

/// A shader and the values of its overrides.
pub type Kernel<'a> = (&'static Shader, &'a [(&'static str, usize)]);

#[derive(Clone, Copy)]
pub enum Binding<'a> {
    Read(&'a Buffer),
    Write(&'a Buffer),
    /// Holds what was given to [`Recorder::table`].
    Table,
}

type Pipeline = (wgpu::ComputePipeline, wgpu::BindGroupLayout);
type Variants = Vec<(Vec<(&'static str, usize)>, Pipeline)>;

pub struct Recorder {
    device: Device,
    pipelines: HashMap<&'static str, Variants>,
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// The lists that the recorded kernels read, uploaded together when they are submitted.
    table: Vec<u8>,
    table_buffer: Buffer,
    read_back: Buffer,
    tally: Buffer,
    submissions: u32,
    last_submission: Option<wgpu::SubmissionIndex>,
    recorded_work: usize,
    batch: usize,
}

const TABLE_USAGE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_DST);
const READ_BACK_USAGE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);

impl Recorder {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            pipelines: HashMap::new(),
            pass: None,
            encoder: None,
            table: Vec::new(),
            table_buffer: device.buffer(TABLE_BYTES, TABLE_USAGE),
            read_back: device.buffer(0, READ_BACK_USAGE),
            tally: device.buffer(4, BufferUsages::STORAGE | BufferUsages::COPY_SRC),
            submissions: 0,
            last_submission: None,
            recorded_work: 0,
            batch: FIRST_BATCH,
        }
    }

    /// Makes a list available to the next dispatch, and returns the index of its first entry.
    pub fn table<T: Pod>(&mut self, entries: &[T]) -> usize {
        let bytes: &[u8] = cast_slice(entries);
        if self.table.len() + size_of::<T>() + bytes.len() > self.table_buffer.size() as usize {
            self.submit();
            self.table_buffer = self.device.buffer(TABLE_BYTES.max(2 * bytes.len()), TABLE_USAGE);
        }
        let first = self.table.len().div_ceil(size_of::<T>());
        self.table.resize(first * size_of::<T>(), 0);
        self.table.extend(bytes);
        first
    }

    pub fn dispatch(&mut self, kernel: Kernel, bindings: &[Binding], parameters: &[u32], groups: [usize; 3]) {
        let (pipeline, layout) = self.pipeline(kernel, bindings, parameters);
        let entries = bindings.iter().zip(0..).map(|(binding, index)| {
            let buffer = match binding {
                Binding::Read(buffer) | Binding::Write(buffer) => buffer,
                Binding::Table => &self.table_buffer,
            };
            wgpu::BindGroupEntry { binding: index, resource: buffer.as_entire_binding() }
        });
        let entries: Vec<_> = entries.collect();
        let group = wgpu::BindGroupDescriptor { label: None, layout: &layout, entries: &entries };
        let group = self.device.raw.create_bind_group(&group);

        let pass = self.pass.take();
        let mut pass = pass.unwrap_or_else(|| self.encoder().begin_compute_pass(&Default::default()).forget_lifetime());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        if !parameters.is_empty() {
            pass.set_immediates(0, cast_slice(parameters));
        }
        pass.dispatch_workgroups(groups[0] as u32, groups[1] as u32, groups[2] as u32);
        self.pass = Some(pass);
    }

    /// Submits once enough work is recorded, so that the GPU runs while the rest is being recorded.
    pub fn count_work(&mut self, weights: usize) {
        self.recorded_work += weights;
        if self.recorded_work >= self.batch {
            self.submit();
            self.batch = LARGEST_BATCH.min(2 * self.batch);
        }
    }

    /// For commands other than dispatches.
    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| self.device.raw.create_command_encoder(&Default::default()))
    }

    pub fn write(&mut self, buffer: &Buffer, bytes: &[u8]) {
        // The queue writes ahead of its next submission, which must not hold earlier uses of this buffer.
        self.submit();
        self.device.queue.write_buffer(buffer, 0, bytes);
    }

    pub fn fence(&mut self) -> Fence {
        self.submit();
        let (device, index) = (self.device.clone(), self.last_submission.clone()?);
        Some(Arc::new(move || {
            device.poll(wgpu::PollType::Wait { submission_index: Some(index.clone()), timeout: None })
        }))
    }

    pub fn read(&mut self, buffer: &Buffer, offset: usize, len: usize) -> Result<Vec<f32>> {
        let bytes = 4 * len as u64;
        if self.read_back.size() < bytes + 4 {
            self.read_back = self.device.buffer(bytes as usize + 4, READ_BACK_USAGE);
        }
        let (target, tally) = (self.read_back.clone(), self.tally.clone());
        self.count_submission();
        self.encoder().copy_buffer_to_buffer(buffer, 4 * offset as u64, &target, 0, bytes);
        self.encoder().copy_buffer_to_buffer(&tally, 0, &target, bytes, 4);
        self.finish_encoder();
        self.batch = FIRST_BATCH;

        let slice = target.slice(..bytes + 4);
        let (is_mapped, started) = (Arc::new(AtomicBool::new(false)), Instant::now());
        let signal = is_mapped.clone();
        slice.map_async(wgpu::MapMode::Read, move |_| signal.store(true, Ordering::Release));
        while !is_mapped.load(Ordering::Acquire) {
            self.device.check()?;
            let spins = started.elapsed() < SPIN;
            self.device.poll(if spins { wgpu::PollType::Poll } else { wgpu::PollType::wait_indefinitely() });
        }
        let mut values = slice.get_mapped_range().map(|view| cast_slice::<_, f32>(&view).to_vec()).unwrap_or_default();
        target.unmap();
        if values.pop().map(f32::to_bits) != Some(self.submissions) {
            self.device.fail("it abandoned some of its work, as an overloaded one does, so lower --gpu-memory");
        }
        self.device.check().map(|()| values)
    }

    fn submit(&mut self) {
        if self.encoder.is_some() {
            self.count_submission();
            self.finish_encoder();
        }
    }

    fn count_submission(&mut self) {
        self.submissions = self.submissions.wrapping_add(1);
        self.dispatch((&TALLY, &[]), &[Binding::Write(&self.tally.clone())], &[], [1; 3]);
    }

    fn finish_encoder(&mut self) {
        self.pass = None;
        if !self.table.is_empty() {
            self.device.queue.write_buffer(&self.table_buffer, 0, &self.table);
            self.table.clear();
        }
        self.last_submission = self.device.queue.submit(self.encoder.take().map(wgpu::CommandEncoder::finish));
        self.recorded_work = 0;
    }

    fn pipeline(&mut self, (shader, overrides): Kernel, bindings: &[Binding], parameters: &[u32]) -> Pipeline {
        let variants = self.pipelines.entry(shader.name).or_default();
        if let Some((_, pipeline)) = variants.iter().find(|(values, _)| values == overrides) {
            return pipeline.clone();
        }
        let device = &self.device.raw;
        let entries = bindings.iter().zip(0..).map(|(binding, index)| wgpu::BindGroupLayoutEntry {
            binding: index,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !matches!(binding, Binding::Write(_)) },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        });
        let entries: Vec<_> = entries.collect();
        let group =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&group)],
            immediate_size: size_of_val(parameters) as u32,
        });
        let constants: Vec<_> = overrides.iter().map(|&(name, value)| (name, value as f64)).collect();
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(shader.name),
            layout: Some(&layout),
            module: &native::compile(device, shader),
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &constants,
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        variants.push((overrides.to_vec(), (pipeline.clone(), group.clone())));
        (pipeline, group)
    }
}
