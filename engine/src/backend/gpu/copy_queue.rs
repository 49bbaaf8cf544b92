//! A second Vulkan queue, for copies from the host to a discrete GPU. wgpu has one queue, on which copies and kernels
//! take turns; on this one a copy runs beside them.
#![allow(unsafe_code)]

use std::sync::Mutex;

use ash::prelude::VkResult;
use ash::vk;
use wgpu::hal::api::Vulkan;

use super::mapping::SharedBuffer;

pub struct CopyQueue {
    raw: ash::Device,
    pub family: u32,
    queue: Mutex<vk::Queue>,
    idle: Mutex<Vec<Commands>>,
    _device: wgpu::Device,
}

/// What one copy at a time needs.
#[derive(Clone, Copy)]
struct Commands {
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    fence: vk::Fence,
}

impl CopyQueue {
    /// The family that can do the least beside copying is the copy engine's. The first is wgpu's own.
    pub fn family(families: &[vk::QueueFamilyProperties]) -> Option<u32> {
        let others = families.iter().map(|family| family.queue_flags).zip(0..).skip(1);
        let copiers = others.filter(|(flags, _)| flags.contains(vk::QueueFlags::TRANSFER));
        copiers.min_by_key(|(flags, _)| flags.as_raw().count_ones()).map(|(_, family)| family)
    }

    /// # Safety
    /// `raw` is that of `device`, which was opened with a queue of this family that nothing else uses.
    pub unsafe fn new(raw: ash::Device, device: wgpu::Device, family: u32) -> Self {
        // SAFETY: the caller says so.
        let queue = Mutex::new(unsafe { raw.get_device_queue(family, 0) });
        Self { raw, family, queue, idle: Mutex::default(), _device: device }
    }

    /// Copies between two buffers that both queues may use, and waits. The fence makes the bytes available, and any
    /// later submission, to either queue, makes them visible.
    pub fn copy(&self, from: (&SharedBuffer, u64), to: (&SharedBuffer, u64), bytes: u64) -> VkResult<()> {
        assert!([from, to].iter().all(|(shared, offset)| offset + bytes <= shared.buffer.size()));
        // SAFETY: the handles are not destroyed, and are used only while their memory is held.
        let handles = [from, to].map(|(shared, _)| unsafe { Some(shared.buffer.as_hal::<Vulkan>()?.raw_handle()) });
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
