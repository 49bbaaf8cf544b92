//! The way of results from the GPU to the host.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use wgpu::{Buffer, BufferUsages, BufferView, PollType, SubmissionIndex};

use super::device::Device;
use crate::error::Result;

/// Waking from a sleep takes longer than a layer of a fast GPU, so short waits spin.
const SPIN: Duration = Duration::from_millis(2);
/// Each waking notes the progress that has been made.
const SLEEP: Duration = Duration::from_secs(1);

/// The buffers of the last read-backs, for the next. No more are kept than have been under way at once.
pub type Spare = Rc<RefCell<Vec<Buffer>>>;

/// Some f32, followed by the GPU's own count of the passes that it has finished.
pub struct ReadBack {
    device: Device,
    pub buffer: Buffer,
    bytes: u64,
    spare: Spare,
}

impl ReadBack {
    pub fn new(device: &Device, spare: &Spare, len: usize) -> Self {
        let bytes = 4 * (len + 1);
        let mut spares = spare.borrow_mut();
        spares.sort_by_key(Buffer::size);
        let fitting = spares.iter().position(|buffer| buffer.size() >= bytes as u64);
        let buffer = fitting.map(|index| spares.remove(index));
        if buffer.is_none() {
            spares.pop();
        }
        let buffer = buffer.unwrap_or_else(|| device.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST));
        Self { device: device.clone(), buffer, bytes: bytes as u64, spare: spare.clone() }
    }

    /// Once the copies into the buffer are submitted: a function that waits for them. Of the last two submissions, it
    /// can sleep through the first, and still spin for the second.
    pub fn expect(self, submissions: [Option<SubmissionIndex>; 2], count: u32) -> impl FnOnce() -> Result<Mapped> {
        let is_mapped = Arc::new(AtomicBool::new(false));
        let signal = is_mapped.clone();
        self.buffer.map_async(wgpu::MapMode::Read, ..self.bytes, move |_| signal.store(true, Ordering::Release));
        move || {
            let [mut earlier, last] = submissions;
            let mut started = Instant::now();
            let sleep = |submission_index| PollType::Wait { submission_index, timeout: Some(SLEEP) };
            while !is_mapped.load(Ordering::Acquire) {
                self.device.check()?;
                if started.elapsed() < SPIN {
                    self.device.poll(PollType::Poll);
                } else if earlier.is_some() {
                    self.device.poll(sleep(earlier.take()));
                    started = Instant::now();
                } else {
                    self.device.poll(sleep(last.clone()));
                }
            }
            let mapped = Mapped { view: self.buffer.get_mapped_range(..self.bytes).ok(), from: self };
            let device = &mapped.from.device;
            if mapped.with_count().last().map(|last| last.to_bits()) != Some(count) {
                device.fail("it abandoned some of its work, for lack of memory or to free the screen; close other programs, or lower --memory");
            }
            device.check().map(|()| mapped)
        }
    }
}

/// The f32 where they have landed. Dropping it frees the buffer for another read-back.
pub struct Mapped {
    view: Option<BufferView>,
    from: ReadBack,
}

impl Mapped {
    fn with_count(&self) -> &[f32] {
        self.view.as_ref().map_or(&[], |view| bytemuck::cast_slice(view))
    }
}

impl Deref for Mapped {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.with_count()[..self.from.bytes as usize / 4 - 1]
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.view = None;
        self.from.buffer.unmap();
        self.from.spare.borrow_mut().push(self.from.buffer.clone());
    }
}
