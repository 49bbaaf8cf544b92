//! Buffers that are used behind wgpu's back. It frees all those of a lost device at its next poll, on any thread and
//! whoever has their handles, while we may be reading weights into them. So their memory is ours, and it only borrows it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use moonwell_storage::BLOCK;
use wgpu::hal::{self, Device as _};
use wgpu::{BufferUsages, BufferUses};

use crate::backend::HostMemory;

#[cfg(target_vendor = "apple")]
type Api = hal::api::Metal;
#[cfg(not(target_vendor = "apple"))]
type Api = hal::api::Vulkan;
#[cfg(target_vendor = "apple")]
type Handle<'a> = &'a objc2::runtime::ProtocolObject<dyn objc2_metal::MTLBuffer>;
#[cfg(not(target_vendor = "apple"))]
type Handle<'a> = ash::vk::Buffer;

pub const WEIGHTS: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

#[derive(Clone)]
pub struct SharedBuffer {
    /// `None` if it is wgpu's own. It is dropped first, while the buffer keeps the device alive.
    _memory: Option<Arc<dyn Send + Sync>>,
    pub buffer: wgpu::Buffer,
}

impl SharedBuffer {
    /// # Safety
    /// The buffer is this device's, has this size, serves for [`WEIGHTS`], and lasts as long as `memory`.
    pub unsafe fn lend(device: &wgpu::Device, handle: Handle<'_>, size: u64, memory: Arc<dyn Send + Sync>) -> Self {
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage: WEIGHTS, mapped_at_creation: false };
        // SAFETY: it matches the descriptor, and wgpu has a hold of its own until it has finished with it. It is not
        // told that the buffer can be mapped.
        unsafe {
            #[cfg(target_vendor = "apple")]
            let raw = hal::metal::Device::buffer_from_raw(objc2::Message::retain(handle));
            #[cfg(not(target_vendor = "apple"))]
            let raw = {
                let held = memory.clone();
                hal::vulkan::Buffer::from_raw_externally_owned(handle, Box::new(move || drop(held)))
            };
            Self { _memory: Some(memory), buffer: device.create_buffer_from_hal::<Api>(raw, &descriptor) }
        }
    }
}

impl From<wgpu::Buffer> for SharedBuffer {
    fn from(buffer: wgpu::Buffer) -> Self {
        Self { _memory: None, buffer }
    }
}

/// The bytes of a buffer on the host, which the GPU may use too: wgpu would refuse that of one that it had mapped.
pub struct Mapping {
    start: NonNull<u8>,
    pub shared: SharedBuffer,
}

impl Mapping {
    /// # Safety
    /// All of the buffer is mapped there, coherently and for as long as its memory is held. This is its only mapping.
    pub unsafe fn at(start: NonNull<u8>, shared: SharedBuffer) -> Self {
        Self { start, shared }
    }

    /// A new buffer from wgpu's allocator, with arbitrary contents. `None` if there is no such memory.
    pub fn new(device: &wgpu::Device, size: u64) -> Option<Self> {
        // MAP_READ is cached host memory everywhere. MAP_WRITE may be the device's, which refuses direct reads.
        let usage = BufferUses::MAP_READ | BufferUses::STORAGE_READ_WRITE | BufferUses::COPY_SRC | BufferUses::COPY_DST;
        let wanted = hal::BufferDescriptor { label: None, size, usage, memory_flags: hal::MemoryFlags::empty() };
        assert!(size > 0);
        // SAFETY: the buffer is this device's, is not empty, can be mapped and serves for weights. Both of wgpu's
        // back ends keep such a buffer mapped for its whole life, and `map_buffer` only gives the address.
        unsafe {
            let hal = device.as_hal::<Api>()?;
            let raw = ManuallyDrop::new(hal.create_buffer(&wanted).ok()?.0);
            let owned = Arc::new(Owned { raw, device: device.clone() });
            let mapping = hal.map_buffer(&owned.raw, 0..size).ok().filter(|mapping| mapping.is_coherent)?;
            Some(Self::at(mapping.ptr, SharedBuffer::lend(device, owned.raw.raw_handle(), size, owned.clone())))
        }
    }

    /// The memory from its first page boundary on, and that boundary's offset, if kernels can start there.
    pub fn pages(self) -> Option<(HostMemory, usize)> {
        let origin = self.start.align_offset(BLOCK);
        let len = self.len().checked_sub(origin)?;
        // SAFETY: the range is inside the memory, which its owner holds, and only kernels and copies use it besides.
        let memory = unsafe { HostMemory::adopt(self.start.add(origin), len, Box::new(self.shared)) };
        origin.is_multiple_of(16).then_some((memory, origin))
    }

    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.shared.buffer.size() as usize)
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is held, and the host has no other way to it. A read-back waits for the GPU's writes.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { self.bytes().as_mut() }
    }
}

struct Owned {
    raw: ManuallyDrop<<Api as hal::Api>::Buffer>,
    device: wgpu::Device,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the buffer is this device's and is taken once. Work that uses it has another handle, which keeps it.
        unsafe {
            if let Some(hal) = self.device.as_hal::<Api>() {
                hal.destroy_buffer(ManuallyDrop::take(&mut self.raw));
            }
        }
    }
}
