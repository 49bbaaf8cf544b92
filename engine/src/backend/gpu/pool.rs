//! Buffers for rows are reused, because creating one costs more than most kernels.
//!
//! A buffer can be handed out again while recorded work still reads it: the queue keeps the order. But a kernel that
//! writes to it must then wait for all those before it in the pass, so small ones are held back until the next pass.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use wgpu::BufferUsages;

use super::device::Device;

/// From this size on, any larger spare will do: a wide batch asks for more sizes than can be kept, and allocating stalls
/// the GPU. What sequences keep for long is smaller, and so ties up no more than it needs.
const LARGE: u64 = 8 << 20;
/// The largest that is held back, and the bytes of them all. As many more spares are kept, out of the plan's margin.
const SMALL: u64 = 512 << 10;
const HELD_BACK: u64 = 8 << 20;

#[derive(Clone, Default)]
pub struct Pool(Rc<RefCell<Spares>>);

#[derive(Default)]
struct Spares {
    /// The longest unused first.
    buffers: VecDeque<wgpu::Buffer>,
    /// With the excess of those that are in use.
    bytes: u64,
    limit: u64,
    has_dropped: bool,
    /// The pass that is being recorded, and the buffers that it is done with.
    pass: u32,
    held_back: Vec<wgpu::Buffer>,
    held_bytes: u64,
}

impl Spares {
    fn add(&mut self, bytes: u64, buffer: wgpu::Buffer) {
        self.bytes += bytes;
        self.buffers.push_back(buffer);
        while self.bytes > self.limit + HELD_BACK
            && let Some(oldest) = self.buffers.pop_front()
        {
            self.bytes -= oldest.size();
            self.has_dropped = true;
        }
    }
}

pub struct Pooled {
    pub buffer: wgpu::Buffer,
    /// How much of it was asked for.
    bytes: u64,
    pool: Pool,
}

impl Pool {
    pub fn set_limit(&self, bytes: usize) {
        self.0.borrow_mut().limit = bytes as u64;
    }

    pub fn note_pass(&self, pass: u32) {
        let mut spares = self.0.borrow_mut();
        if std::mem::replace(&mut spares.pass, pass) != pass {
            spares.held_bytes = 0;
            for buffer in std::mem::take(&mut spares.held_back) {
                spares.add(buffer.size(), buffer);
            }
        }
    }

    /// Whether a buffer has been dropped since the last call.
    pub fn has_dropped(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().has_dropped)
    }

    /// Sizes are rounded up by at most an eighth, and not past `largest`, so that similar requests match.
    pub fn take(&self, device: &Device, bytes: usize, largest: usize) -> Pooled {
        let step = (bytes.next_power_of_two() / 16).max(256);
        let bytes = bytes.max(1).next_multiple_of(step).min(largest.max(bytes)) as u64;
        let mut spares = self.0.borrow_mut();
        // Always the same one of several, so that each batch binds the buffers that the last one bound.
        let matches = spares
            .buffers
            .iter()
            .enumerate()
            .filter(|(_, buffer)| buffer.size() == bytes || (LARGE..buffer.size()).contains(&bytes));
        let found = matches.min_by_key(|(_, buffer)| (buffer.size(), *buffer)).map(|(index, _)| index);
        let buffer = match found.and_then(|index| spares.buffers.remove(index)) {
            Some(buffer) => {
                spares.bytes -= bytes;
                buffer
            }
            None => {
                device.buffer(bytes as usize, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
            }
        };
        Pooled { buffer, bytes, pool: self.clone() }
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let mut spares = self.pool.0.borrow_mut();
        if self.bytes <= SMALL && spares.held_bytes + self.bytes <= HELD_BACK {
            spares.held_bytes += self.bytes;
            spares.held_back.push(self.buffer.clone());
        } else {
            spares.add(self.bytes, self.buffer.clone());
        }
    }
}
