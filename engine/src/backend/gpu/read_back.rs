//! The way of results from the GPU to the host.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use wgpu::{PollType, SubmissionIndex};

use super::device::Device;
use super::mapping::Mapping;
use crate::error::Result;

/// Waking from a sleep takes longer than a layer of a fast GPU, so short waits spin.
const SPIN: Duration = Duration::from_millis(2);
/// Each waking notes the progress that has been made.
const SLEEP: Duration = Duration::from_secs(1);

/// The buffers of the last read-backs, for the next. No more are kept than have been under way at once.
#[derive(Clone, Default)]
pub struct Spare(Rc<RefCell<Vec<Mapping>>>);

impl Spare {
    pub fn take(&self, device: &Device, bytes: usize) -> Result<Mapping> {
        let mut spares = self.0.borrow_mut();
        spares.sort_by_key(|mapping| mapping.len());
        if let Some(index) = spares.iter().position(|mapping| mapping.len() >= bytes) {
            return Ok(spares.remove(index));
        }
        spares.pop();
        device.host_buffer(bytes)
    }
}

/// A submitted copy of `len` f32, followed by the GPU's own count of the passes that it has finished.
pub struct ReadBack {
    pub device: Device,
    pub spare: Spare,
    pub mapping: Mapping,
    pub len: usize,
    pub passes: u32,
    /// The last two. A wait can sleep through the first, and still spin for the second.
    pub submissions: [Option<SubmissionIndex>; 2],
    pub is_done: Arc<AtomicBool>,
}

impl ReadBack {
    pub fn wait(self) -> Result<Mapped> {
        let Self { device, spare, mapping, len, passes, submissions: [mut earlier, last], is_done } = self;
        let mut started = Instant::now();
        let sleep = |submission_index| PollType::Wait { submission_index, timeout: Some(SLEEP) };
        while !is_done.load(Ordering::Acquire) {
            device.check()?;
            if started.elapsed() < SPIN {
                device.poll(PollType::Poll);
            } else if earlier.is_some() {
                device.poll(sleep(earlier.take()));
                started = Instant::now();
            } else {
                device.poll(sleep(last.clone()));
            }
        }
        if cast_slice::<u8, u32>(&mapping)[len] != passes {
            device.fail("it abandoned some of its work, for lack of memory or to free the screen; close other programs, or lower --memory");
        }
        device.check().map(|()| Mapped { mapping: Some(mapping), len, spare })
    }
}

/// The f32 where they have landed. Dropping it frees the buffer for another read-back.
pub struct Mapped {
    mapping: Option<Mapping>,
    len: usize,
    spare: Spare,
}

impl Deref for Mapped {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.mapping.as_ref().map_or(&[], |mapping| &cast_slice(mapping)[..self.len])
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.spare.0.borrow_mut().extend(self.mapping.take());
    }
}
