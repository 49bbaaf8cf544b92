//! Buffers for weights, made beneath wgpu. Those on the host are ordinary memory that the GPU is given: a driver's own
//! is a third of what an AMD APU can use, and refuses direct reads.
#![allow(unsafe_code)]

use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use ash::ext::external_memory_host;
use ash::prelude::VkResult;
use ash::vk::{self, MemoryPropertyFlags as Flags};
use wgpu::hal::api::Vulkan;

use super::copy_queue::CopyQueue;
use super::mapping::{Mapping, SharedBuffer};
use crate::backend::Tier;

const HOST_ALLOCATION: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;
/// No driver asks more of imported memory's address or length.
const IMPORT_ALIGNMENT: usize = 64 << 10;

pub struct Native {
    raw: ash::Device,
    device: wgpu::Device,
    kinds: Vec<Flags>,
    importer: Option<external_memory_host::Device>,
    pub copy_queue: Option<CopyQueue>,
}

impl Native {
    /// Opens a device that imports memory, or has a queue for copies, or both. `None` if it can do neither.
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
        let kinds: Vec<_> = memory.memory_types_as_slice().iter().map(|kind| kind.property_flags).collect();
        let has_card = adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        let family = CopyQueue::family(&families).filter(|_| has_card && kinds.contains(&Flags::DEVICE_LOCAL));
        let imports =
            has_vulkan_1_1(&hal) && hal.physical_device_capabilities().supports_extension(external_memory_host::NAME);
        let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = wanted;
        if !adapter.features().contains(*required_features) || (family.is_none() && !imports) {
            return None;
        }
        let add: Box<wgpu::hal::vulkan::CreateDeviceCallback> = Box::new(move |arguments| {
            let queue =
                |family| vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0]);
            arguments.queue_create_infos.extend(family.map(queue));
            if imports && !arguments.extensions.contains(&external_memory_host::NAME) {
                arguments.extensions.push(external_memory_host::NAME);
            }
        });
        // SAFETY: the adapter has these features and limits, the callback only adds a queue and an extension that it
        // has, and the device that it opens is handed straight back to it.
        let (raw, (device, queue)) = unsafe {
            let open = hal.open_with_callback(*required_features, required_limits, memory_hints, Some(add)).ok()?;
            (open.device.raw_device().clone(), adapter.create_device_from_hal(open, wanted).ok()?)
        };
        // SAFETY: the callback asked for that queue, and wgpu uses only the first.
        let copy_queue = family.map(|family| unsafe { CopyQueue::new(raw.clone(), device.clone(), family) });
        let importer = imports.then(|| external_memory_host::Device::new(instance, &raw));
        let mut native = Self { raw, device: device.clone(), kinds, importer, copy_queue };
        if native.imports() && native.buffer(1, Tier::Host).is_err() {
            native.importer = None;
        }
        Some((device, queue, native))
    }

    pub fn imports(&self) -> bool {
        self.importer.is_some()
    }

    /// The first type of memory, among those that have a bit set, that has these flags.
    fn kind(&self, bits: u32, flags: Flags) -> VkResult<u32> {
        let fitting = self.kinds.iter().zip(0..).filter(|(kind, index)| kind.contains(flags) && bits >> index & 1 == 1);
        let plainest = fitting.min_by_key(|(kind, _)| kind.as_raw().count_ones());
        plainest.map(|(_, index)| index).ok_or(vk::Result::ERROR_FEATURE_NOT_PRESENT)
    }

    /// A buffer that every queue may use, with its mapping if it is on the host. Those that wgpu makes belong to one
    /// family of queues at a time, and Vulkan does not define what another reads from them.
    pub fn buffer(&self, size: u64, tier: Tier) -> VkResult<(SharedBuffer, Option<Mapping>)> {
        let importer = self.importer.as_ref().filter(|_| tier == Tier::Host);
        let families = [0, self.copy_queue.as_ref().map_or(0, |queue| queue.family)];
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_ALLOCATION);
        let mut info = vk::BufferCreateInfo::default().size(size).usage(usage);
        if self.copy_queue.is_some() {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        if importer.is_some() {
            info = info.push_next(&mut external);
        }
        let mut owned = Owned {
            raw: self.raw.clone(),
            // SAFETY: the device is alive, and has the extension if it is named.
            buffer: unsafe { self.raw.create_buffer(&info, None)? },
            memory: None,
            pages: None,
        };
        // SAFETY: the buffer is this device's.
        let needs = unsafe { self.raw.get_buffer_memory_requirements(owned.buffer) };
        let start = match importer {
            Some(importer) => Some(self.import(importer, needs, &mut owned)?),
            None => self.allocate(needs, tier, &mut owned)?,
        };
        // SAFETY: the buffer is this device's, with that size and usage. Its memory meets its needs, is coherent if it is
        // the host's, and lasts, as does its address, as long as `owned`.
        unsafe {
            self.raw.bind_buffer_memory(owned.buffer, owned.memory.unwrap_or_default(), 0)?;
            let shared = SharedBuffer::lend(&self.device, owned.buffer, size, Arc::new(owned));
            Ok((shared.clone(), start.map(|start| Mapping::at(start, shared))))
        }
    }

    fn allocate(&self, needs: vk::MemoryRequirements, tier: Tier, owned: &mut Owned) -> VkResult<Option<NonNull<u8>>> {
        let host = Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
        let kind = self.kind(needs.memory_type_bits, if tier == Tier::Host { host } else { Flags::DEVICE_LOCAL })?;
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
        // SAFETY: the type of memory is this device's, and can be mapped if it is the host's.
        unsafe {
            let memory = *owned.memory.insert(self.raw.allocate_memory(&info, None)?);
            let map = || self.raw.map_memory(memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty());
            Ok((tier == Tier::Host).then(map).transpose()?.and_then(|start| NonNull::new(start.cast())))
        }
    }

    fn import(
        &self,
        importer: &external_memory_host::Device,
        needs: vk::MemoryRequirements,
        owned: &mut Owned,
    ) -> VkResult<NonNull<u8>> {
        let len = (needs.size as usize).next_multiple_of(IMPORT_ALIGNMENT);
        let pages =
            memmap2::MmapMut::map_anon(len + IMPORT_ALIGNMENT).map_err(|_| vk::Result::ERROR_OUT_OF_HOST_MEMORY)?;
        let pages = owned.pages.insert(pages);
        // Only advice. A fork would have the driver take every page anew.
        #[cfg(target_os = "linux")]
        let _ = [memmap2::Advice::HugePage, memmap2::Advice::DontFork].map(|advice| pages.advise(advice));
        let aligned = pages.as_ptr().align_offset(IMPORT_ALIGNMENT);
        let start = NonNull::from(&mut pages[aligned..]).cast::<u8>();
        let mut properties = vk::MemoryHostPointerPropertiesEXT::default();
        let mut imported = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(HOST_ALLOCATION)
            .host_pointer(start.as_ptr().cast());
        // SAFETY: the pages are private, anonymous and aligned, and outlive the memory that is made of them.
        unsafe {
            let query = importer.fp().get_memory_host_pointer_properties_ext;
            query(self.raw.handle(), HOST_ALLOCATION, start.as_ptr().cast(), &mut properties).result()?;
            let kind = self.kind(needs.memory_type_bits & properties.memory_type_bits, Flags::HOST_COHERENT)?;
            let info = vk::MemoryAllocateInfo::default().allocation_size(len as u64).memory_type_index(kind);
            owned.memory = Some(self.raw.allocate_memory(&info.push_next(&mut imported), None)?);
        }
        Ok(start)
    }
}

struct Owned {
    raw: ash::Device,
    buffer: vk::Buffer,
    memory: Option<vk::DeviceMemory>,
    pages: Option<memmap2::MmapMut>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: no work uses them any more, and whoever drops this holds the device. A null handle is ignored.
        unsafe {
            self.raw.destroy_buffer(self.buffer, None);
            self.raw.free_memory(self.memory.unwrap_or_default(), None);
        }
    }
}

fn has_vulkan_1_1(adapter: &wgpu::hal::vulkan::Adapter) -> bool {
    let device = adapter.physical_device_capabilities().properties().api_version;
    adapter.shared_instance().instance_api_version().min(device) >= vk::API_VERSION_1_1
}

/// How much is free in the heap that the driver's own memory for a tier comes from.
pub fn heap_budget(adapter: &wgpu::Adapter, tier: Tier) -> Option<u64> {
    // SAFETY: the handle is only queried.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
    let instance = raw.shared_instance().raw_instance();
    let physical = raw.raw_physical_device();
    // SAFETY: the physical device belongs to the instance.
    let memory = unsafe { instance.get_physical_device_memory_properties(physical) };
    let wanted = if tier == Tier::Host { Flags::HOST_VISIBLE | Flags::HOST_CACHED } else { Flags::DEVICE_LOCAL };
    let heap =
        memory.memory_types_as_slice().iter().find(|kind| kind.property_flags.contains(wanted))?.heap_index as usize;
    if !has_vulkan_1_1(&raw) || !raw.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME) {
        return Some(memory.memory_heaps[heap].size);
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: Vulkan 1.1 has this call, and the device has the extension that the chained structure belongs to.
    unsafe { instance.get_physical_device_memory_properties2(physical, &mut properties) };
    Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
}

/// How much more of the host's memory AMD's kernel driver will map for a GPU, imported or not. Others state no limit.
pub fn import_limit(cards: &Path, [vendor, device]: [u32; 2]) -> Option<u64> {
    std::fs::read_dir(cards).ok()?.flatten().find_map(|card| {
        let read = |name: &str| std::fs::read_to_string(card.path().join("device").join(name)).ok();
        let is = |name, id: u32| read(name).is_some_and(|text| text.trim() == format!("{id:#06x}"));
        let bytes =
            |name| read(name)?.trim().parse::<u64>().ok().filter(|_| is("vendor", vendor) && is("device", device));
        Some(bytes("mem_info_gtt_total")?.saturating_sub(bytes("mem_info_gtt_used")?))
    })
}
