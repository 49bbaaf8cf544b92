//! Records dispatches and copies, and decides when to submit them.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use moonwell_shaders::TALLY;
use wgpu::{Buffer, BufferUsages};

use super::device::Device;
use super::pipelines::{Bindings, Kernel, Pipelines};
use super::read_back::{ReadBack, Spare};
use crate::backend::Fence;
use crate::error::Result;

const TABLE_BYTES: usize = 1 << 20;
/// The work that is worth a submission to an idle GPU, and to a busy one.
const FIRST_BATCH: usize = 3_300_000_000;
const LARGEST_BATCH: usize = 64 * FIRST_BATCH;
/// While a GPU runs one submission, the host can record so many times as much.
const GROWTH: usize = 4;
/// Each pass takes two of Metal's 4,096 command buffers until it is submitted, and so may the copy that ends it.
pub const MOST_PASSES: u32 = 256;

/// The workgroups on each axis, and their [work](super::pace) in all.
pub type Size = ([usize; 3], usize);

pub struct Recorder {
    device: Device,
    pub pipelines: Pipelines,
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// The lists that the recorded kernels read, uploaded together when they are submitted.
    table: Vec<u8>,
    pub table_buffer: Buffer,
    spare: Spare,
    tally: Buffer,
    pub passes: u32,
    unsubmitted: u32,
    last_submission: Option<wgpu::SubmissionIndex>,
    recorded_work: usize,
    batch: usize,
}

const TABLE_USAGE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_DST);

impl Recorder {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            pipelines: Pipelines::default(),
            pass: None,
            encoder: None,
            table: Vec::new(),
            table_buffer: device.buffer(TABLE_BYTES, TABLE_USAGE),
            spare: Spare::default(),
            tally: device.buffer(4, BufferUsages::STORAGE | BufferUsages::COPY_SRC),
            passes: 0,
            unsubmitted: 0,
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
        }
        if size_of::<T>() + bytes.len() > self.table_buffer.size() as usize {
            self.table_buffer = self.device.buffer(2 * bytes.len(), TABLE_USAGE);
            self.pipelines.forget_buffers();
        }
        let first = self.table.len().div_ceil(size_of::<T>());
        self.table.resize(first * size_of::<T>(), 0);
        self.table.extend(bytes);
        first
    }

    /// The inputs are bound first, and then the outputs. It submits once enough work is recorded, so that the GPU runs
    /// while the rest is being recorded.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        inputs: &[&Buffer],
        outputs: &[&Buffer],
        parameters: &[u32],
        size: Size,
    ) {
        #[cfg(test)]
        if super::dry::intercepts(kernel, [inputs.len(), outputs.len()], parameters, size) {
            return self.table.clear();
        }
        let (groups, work) = size;
        self.record(kernel, inputs, outputs, parameters, groups);
        self.recorded_work += work;
        if self.recorded_work >= self.batch.min(self.device.pace.longest()) {
            self.batch = LARGEST_BATCH.min(GROWTH * self.recorded_work);
            self.submit();
        }
    }

    fn record(
        &mut self,
        kernel: Kernel,
        inputs: &[&Buffer],
        outputs: &[&Buffer],
        parameters: &[u32],
        groups: [usize; 3],
    ) {
        let pass = self.pass.take();
        let mut pass = pass.unwrap_or_else(|| self.encoder().begin_compute_pass(&Default::default()).forget_lifetime());
        let buffers = inputs.iter().chain(outputs).map(|&buffer| buffer.clone()).collect();
        let bindings = Bindings { buffers, written: outputs.len() };
        let (pipeline, group) = self.pipelines.bind(&self.device, kernel, bindings, size_of_val(parameters));
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, group, &[]);
        if !parameters.is_empty() {
            pass.set_immediates(0, cast_slice(parameters));
        }
        pass.dispatch_workgroups(groups[0] as u32, groups[1] as u32, groups[2] as u32);
        self.pass = Some(pass);
    }

    /// For commands other than dispatches.
    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        if self.pass.is_some() {
            self.end_pass();
            if self.unsubmitted >= MOST_PASSES {
                self.finish_encoder();
            }
        }
        self.encoder.get_or_insert_with(|| self.device.raw.create_command_encoder(&Default::default()))
    }

    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) {
        // The queue writes ahead of its next submission, which must not hold earlier uses of this buffer.
        self.submit();
        self.device.queue.write_buffer(buffer, offset as u64, bytes);
    }

    pub fn fence(&mut self) -> Fence {
        self.submit();
        // Whoever asks is about to wait, and the GPU will run dry meanwhile.
        self.batch = FIRST_BATCH;
        let device = self.device.clone();
        let index = self.last_submission.clone()?;
        Some(Arc::new(move || {
            device.poll(wgpu::PollType::Wait { submission_index: Some(index.clone()), timeout: None })
        }))
    }

    pub fn read(&mut self, buffer: &Buffer, offset: usize, len: usize) -> Result<ReadBack> {
        let mut mapping = self.spare.take(&self.device, 4 * (len + 1))?;
        let tally = self.tally.clone();
        let bytes = 4 * len as u64;
        self.end_pass();
        // What was there before must not pass for the count.
        cast_slice_mut(&mut mapping)[len] = !self.passes;
        self.encoder().copy_buffer_to_buffer(buffer, 4 * offset as u64, &mapping.shared.buffer, 0, bytes);
        self.encoder().copy_buffer_to_buffer(&tally, 0, &mapping.shared.buffer, bytes, 4);
        // Vulkan promises the host only writes that a barrier has passed to it.
        let for_host = wgpu::BufferTransition { buffer: &mapping.shared.buffer, state: wgpu::BufferUses::MAP_READ };
        self.encoder().transition_resources([for_host].into_iter(), std::iter::empty());
        let earlier = self.last_submission.clone();
        self.finish_encoder();
        Ok(ReadBack {
            device: self.device.clone(),
            spare: self.spare.clone(),
            mapping,
            len,
            passes: self.passes,
            submissions: [earlier, self.last_submission.clone()],
            is_done: self.device.signal_when_done(),
        })
    }

    fn submit(&mut self) {
        if self.encoder.is_some() {
            self.end_pass();
            self.finish_encoder();
        }
    }

    /// Each pass is a command buffer of its own, which Metal may abandon in silence. So each ends by counting itself.
    fn end_pass(&mut self) {
        self.passes = self.passes.wrapping_add(1);
        self.unsubmitted += 1;
        self.record((&TALLY, &[]), &[], &[&self.tally.clone()], &[], [1; 3]);
        self.pass = None;
    }

    fn finish_encoder(&mut self) {
        if !self.table.is_empty() {
            self.device.queue.write_buffer(&self.table_buffer, 0, &self.table);
            self.table.clear();
        }
        self.last_submission = self.device.queue.submit(self.encoder.take().map(wgpu::CommandEncoder::finish));
        self.device.queue.on_submitted_work_done(crate::progress::note);
        self.recorded_work = 0;
        self.unsubmitted = 0;
        #[cfg(target_vendor = "apple")]
        self.device.residency.note_work();
    }

    #[cfg(test)]
    pub fn unsubmitted(&self) -> u32 {
        self.unsubmitted
    }
}
