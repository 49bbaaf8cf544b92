//! A second Vulkan queue, for copies from the host to a discrete GPU. wgpu has one queue, on which copies and kernels
//! take turns; on this one a copy runs beside them.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Mutex;

use ash::prelude::VkResult;
use ash::vk::{self, MemoryPropertyFlags as Flags};
use wgpu::hal::api::Vulkan;

use super::native::Mapping;
use crate::backend::Tier;

/// wgpu's own.
const MAIN_FAMILY: u32 = 0;

pub struct CopyQueue {
    raw: ash::Device,
    family: u32,
    queue: Mutex<vk::Queue>,
    idle: Mutex<Vec<Commands>>,
    /// A bit for each type of memory that is only on the device, and for each that is the host's and cached.
    card_memory: u32,
    host_memory: u32,
    device: wgpu::Device,
}

/// What one copy at a time needs.
#[derive(Clone, Copy)]
struct Commands {
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    fence: vk::Fence,
}

impl CopyQueue {
    /// Opens the device with it. `None` if there is no family of queues to spare.
    pub fn open(adapter: &wgpu::Adapter, wanted: &wgpu::DeviceDescriptor) -> Option<(wgpu::Device, wgpu::Queue, Self)> {
        // SAFETY: the handle is not destroyed.
        let hal = unsafe { adapter.as_hal::<Vulkan>() }?;
        let instance = hal.shared_instance().raw_instance();
        let physical = hal.raw_physical_device();
        // SAFETY: the physical device belongs to the instance.
        let (families, memory) = unsafe {
            let families = instance.get_physical_device_queue_family_properties(physical);
            (families, instance.get_physical_device_memory_properties(physical))
        };
        // The family that can do the least beside copying is the copy engine's.
        let others = families.iter().map(|family| family.queue_flags).zip(0..).skip(1);
        let copiers = others.filter(|(flags, _)| flags.contains(vk::QueueFlags::TRANSFER));
        let (_, family) = copiers.min_by_key(|(flags, _)| flags.as_raw().count_ones())?;
        let types = |fits: fn(Flags) -> bool| {
            let fitting = memory.memory_types_as_slice().iter().zip(0..).filter(|(kind, _)| fits(kind.property_flags));
            Some(fitting.map(|(_, index)| 1 << index).sum::<u32>()).filter(|bits| *bits != 0)
        };
        let card_memory = types(|flags| flags == Flags::DEVICE_LOCAL)?;
        let host_memory = types(|flags| flags == Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED)?;

        let queue = vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0]);
        let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = wanted;
        if !adapter.features().contains(*required_features) {
            return None;
        }
        // SAFETY: the adapter has these features and limits, the callback only adds a queue of a family that exists,
        // and the device that it opens is handed straight back to it.
        unsafe {
            let add_queue: Box<wgpu::hal::vulkan::CreateDeviceCallback> =
                Box::new(move |arguments| arguments.queue_create_infos.push(queue));
            let open =
                hal.open_with_callback(*required_features, required_limits, memory_hints, Some(add_queue)).ok()?;
            let raw = open.device.raw_device().clone();
            let (device, main_queue) = adapter.create_device_from_hal(open, wanted).ok()?;
            let queue = Mutex::new(raw.get_device_queue(family, 0));
            let idle = Mutex::default();
            Some((device.clone(), main_queue, Self { raw, family, queue, idle, card_memory, host_memory, device }))
        }
    }

    /// A buffer that both queues may use, with its mapping if it is on the host. Those that wgpu makes belong to one
    /// family of queues at a time, and Vulkan does not define what another reads from them.
    pub fn buffer(&self, size: u64, tier: Tier) -> VkResult<(wgpu::Buffer, Option<Mapping>)> {
        let families = [MAIN_FAMILY, self.family];
        let info = vk::BufferCreateInfo::default()
            .size(size)
            .usage(
                vk::BufferUsageFlags::STORAGE_BUFFER
                    | vk::BufferUsageFlags::TRANSFER_SRC
                    | vk::BufferUsageFlags::TRANSFER_DST,
            )
            .sharing_mode(vk::SharingMode::CONCURRENT)
            .queue_family_indices(&families);
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        // SAFETY: the buffer is this device's, matches the descriptor, and has memory of its own, which wgpu takes
        // over. Freeing that memory is what unmaps it, and the host's types are all coherent.
        unsafe {
            let buffer = self.raw.create_buffer(&info, None)?;
            let needs = self.raw.get_buffer_memory_requirements(buffer);
            let kinds = needs.memory_type_bits & if tier == Tier::Host { self.host_memory } else { self.card_memory };
            if kinds == 0 {
                self.raw.destroy_buffer(buffer, None);
                return Err(vk::Result::ERROR_FEATURE_NOT_PRESENT);
            }
            let kind = kinds.trailing_zeros();
            let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
            let memory =
                self.raw.allocate_memory(&info, None).inspect_err(|_| self.raw.destroy_buffer(buffer, None))?;
            let bound = self.raw.bind_buffer_memory(buffer, memory, 0);
            let buffer = wgpu::hal::vulkan::Buffer::from_raw_managed(buffer, memory, 0, needs.size);
            let buffer = self.device.create_buffer_from_hal::<Vulkan>(buffer, &descriptor);
            bound?;
            let map = || self.raw.map_memory(memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty());
            let start = (tier == Tier::Host).then(map).transpose()?.and_then(|start| NonNull::new(start.cast()));
            Ok((buffer, start.map(|start| Mapping::at(start))))
        }
    }

    /// Copies between two of [its own](Self::buffer) buffers, and waits. The fence makes the bytes available, and any
    /// later submission, to either queue, makes them visible.
    pub fn copy(&self, from: (&wgpu::Buffer, u64), to: (&wgpu::Buffer, u64), bytes: u64) -> VkResult<()> {
        assert!([from, to].iter().all(|(buffer, offset)| offset + bytes <= buffer.size()));
        // SAFETY: the handles are not destroyed, and are used only while the buffers are borrowed.
        let handles = [from, to].map(|(buffer, _)| unsafe { Some(buffer.as_hal::<Vulkan>()?.raw_handle()) });
        let [Some(source), Some(target)] = handles else { return Err(vk::Result::ERROR_DEVICE_LOST) };
        let idle = self.idle.lock().expect("nothing panics under this lock").pop();
        let recorded @ Commands { pool, commands, fence } = idle.map_or_else(|| self.new_commands(), Ok)?;
        let region = vk::BufferCopy { src_offset: from.1, dst_offset: to.1, size: bytes };
        let once = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        let submission = vk::SubmitInfo::default().command_buffers(std::slice::from_ref(&commands));
        // SAFETY: the commands are idle and ours alone, the queue is locked, and the region is inside both buffers.
        unsafe {
            self.raw.reset_command_pool(pool, vk::CommandPoolResetFlags::empty())?;
            self.raw.begin_command_buffer(commands, &once)?;
            self.raw.cmd_copy_buffer(commands, source, target, &[region]);
            self.raw.end_command_buffer(commands)?;
            let queue = self.queue.lock().expect("nothing panics under this lock");
            self.raw.queue_submit(*queue, &[submission], fence)?;
            drop(queue);
            self.raw.wait_for_fences(&[fence], true, u64::MAX)?;
            self.raw.reset_fences(&[fence])?;
        }
        self.idle.lock().expect("nothing panics under this lock").push(recorded);
        Ok(())
    }

    fn new_commands(&self) -> VkResult<Commands> {
        // SAFETY: the device is alive, and was opened with a queue of this family.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default().queue_family_index(self.family);
            let pool = self.raw.create_command_pool(&info, None)?;
            let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            let commands = self.raw.allocate_command_buffers(&info)?[0];
            Ok(Commands { pool, commands, fence: self.raw.create_fence(&Default::default(), None)? })
        }
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        for Commands { pool, fence, .. } in self.idle.get_mut().into_iter().flatten() {
            // SAFETY: their copies have ended, and our handle keeps the device alive until after this.
            unsafe {
                self.raw.destroy_command_pool(*pool, None);
                self.raw.destroy_fence(*fence, None);
            }
        }
    }
}
