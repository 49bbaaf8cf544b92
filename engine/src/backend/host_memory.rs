//! Memory that reader threads fill while kernels read other parts of it.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::error::{Error, Result, size};

/// A `RefCell` by byte range: a slot that is reused too early panics instead of racing.
pub struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    /// The ranges in use, each with whether it is being written.
    loans: Mutex<Vec<(Range<usize>, bool)>>,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the memory is reached only through loans, which keep writers apart from everyone else.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Page-aligned, and taken from the system only as it is touched.
    pub fn allocate(len: usize) -> Result<Self> {
        let mut map = memmap2::MmapMut::map_anon(len.max(1))
            .map_err(|cause| Error::Memory(format!("cannot allocate {}: {cause}; lower --memory", size(len as u64))))?;
        // Fewer TLB misses in kernels, and fewer pages to pin for a direct read. Only advice.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = NonNull::from(&mut map[..]).cast();
        // SAFETY: the mapping does not move with its handle, and nobody else has it.
        Ok(unsafe { Self::adopt(start, len, Box::new(map)) })
    }

    /// # Safety
    /// `start` points to `len` initialised bytes that live as long as `owner`, and that no other host code touches.
    pub unsafe fn adopt(start: NonNull<u8>, len: usize, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self { start, len, loans: Mutex::default(), _owner: owner }
    }

    /// With something else that is to last as long as it does.
    #[cfg(target_vendor = "apple")]
    pub fn keeping(self, more: impl Any + Send + Sync) -> Self {
        Self { _owner: Box::new((more, self._owner)), ..self }
    }

    pub fn read<T>(&self, ranges: &[Range<usize>], reader: impl FnOnce(&[&[u8]]) -> T) -> T {
        let _loans: Vec<_> = ranges.iter().map(|range| self.lend(range.clone(), false)).collect();
        // SAFETY: each range is inside the memory, and its loan keeps writers out until we return.
        let bytes = |range: &Range<usize>| unsafe { self.raw(range).as_ref() };
        reader(&ranges.iter().map(bytes).collect::<Vec<_>>())
    }

    pub fn write<T>(&self, range: Range<usize>, writer: impl FnOnce(&mut [u8]) -> T) -> T {
        let _loan = self.lend(range.clone(), true);
        // SAFETY: the range is inside the memory, and its loan keeps everyone else out until we return.
        writer(unsafe { self.raw(&range).as_mut() })
    }

    fn raw(&self, range: &Range<usize>) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start.map_addr(|start| start.saturating_add(range.start)), range.len())
    }

    fn lend(&self, range: Range<usize>, writes: bool) -> Loan<'_> {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {} bytes", self.len);
        let mut loans = moonwell_storage::lock(&self.loans);
        let clashes = |(other, written): &(Range<usize>, bool)| {
            (writes || *written) && other.start < range.end && range.start < other.end
        };
        assert!(!loans.iter().any(clashes), "{range:?} is written while in use");
        loans.push((range.clone(), writes));
        Loan { memory: self, entry: (range, writes) }
    }
}

struct Loan<'a> {
    memory: &'a HostMemory,
    entry: (Range<usize>, bool),
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut loans = moonwell_storage::lock(&self.memory.loans);
        if let Some(index) = loans.iter().position(|entry| *entry == self.entry) {
            loans.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "written while in use")]
    fn a_range_cannot_be_written_while_it_is_read() {
        let memory = HostMemory::allocate(100).unwrap();
        memory.read(&[0..10, 40..50], |_| {
            memory.write(10..40, |bytes| bytes.fill(1));
            memory.write(49..60, |bytes| bytes.fill(1));
        });
    }
}
