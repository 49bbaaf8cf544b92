//! The calls to Metal that wgpu does not make.
#![allow(unsafe_code)]

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2::{Message, available};
use objc2_metal::{MTLAllocation, MTLDevice, MTLGPUFamily, MTLResidencySet, MTLResidencySetDescriptor};
use wgpu::hal::api::Metal;

use super::residency::{KEEP_ALIVE, Residency, Set};

pub struct MetalSet(Retained<ProtocolObject<dyn MTLResidencySet>>);
pub struct Allocation(Retained<ProtocolObject<dyn MTLAllocation>>);

// SAFETY: a set belongs to no thread. It must not be called from two at once, and it is not `Sync`.
unsafe impl Send for MetalSet {}
// SAFETY: the handle is only passed to a set, retained and released, which any thread may do.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Set for MetalSet {
    type Buffer = Allocation;

    fn add(&self, buffer: &Allocation) {
        autoreleasepool(|_| (self.0.addAllocation(&buffer.0), self.0.commit()));
    }

    fn remove(&self, buffer: &Allocation) {
        autoreleasepool(|_| (self.0.removeAllocation(&buffer.0), self.0.commit()));
    }

    fn request(&self) {
        autoreleasepool(|_| self.0.requestResidency());
    }
}

impl Drop for MetalSet {
    fn drop(&mut self) {
        autoreleasepool(|_| self.0.endResidency());
    }
}

/// How much memory the GPU should be given.
pub fn working_set(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the handle is only queried.
    Some(unsafe { adapter.as_hal::<Metal>() }?.raw_device().recommendedMaxWorkingSetSize())
}

pub fn residency(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Residency<MetalSet> {
    // SAFETY: the handle is retained, and never destroyed.
    let raw = unsafe { device.as_hal::<Metal>() }.map(|device| device.raw_device().clone());
    // They came with macOS 15, and a virtual machine's GPU has none.
    let has_sets = |raw: &Retained<ProtocolObject<dyn MTLDevice>>| {
        available!(macos = 15.0) && raw.supportsFamily(MTLGPUFamily::Apple6)
    };
    let raw = raw.filter(has_sets);
    Residency::new(working_set(adapter).unwrap_or(0), KEEP_ALIVE, move || {
        raw.as_ref()?.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()).ok().map(MetalSet)
    })
}

pub fn allocation(buffer: &wgpu::Buffer) -> Option<Allocation> {
    // SAFETY: the handle is retained, and never destroyed.
    let hal = unsafe { buffer.as_hal::<Metal>() }?;
    Some(Allocation(ProtocolObject::from_retained(hal.raw_handle().retain())))
}
