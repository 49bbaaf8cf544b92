//! How a tile gets from storage to where a kernel can read it. The spine and the experts both come this way.
//!
//! A read lands in the tile's slot if that is host memory, and otherwise in a staging buffer. For a discrete GPU, a
//! copy then takes it on to a staging buffer there, while kernels work on the tiles before it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use moonwell_storage::{BLOCK, Source, Throttle};

use super::helper::{Helper, MOST_HELPED_TOKENS};
use super::io::{IoThreads, Priority, Queue, Step, TransferHandle};
use super::plan::{Plan, StagingCounts};
use crate::backend::cpu::vectorized;
use crate::backend::formats::packed;
use crate::backend::{Backend, Fence, Format, Memory, Tier, WeightSlice};
use crate::checkpoint::Span;
use crate::error::Result;

/// Copies between buffers need this alignment, and a GPU reads its own memory fastest with that one.
const COPY_ALIGNMENT: usize = 4;
const DEVICE_ALIGNMENT: usize = 256;

/// The memory to set aside for a tile that may start anywhere in a block.
pub fn room_for(bytes: usize) -> usize {
    bytes.next_multiple_of(BLOCK) + BLOCK
}

pub struct Streamer {
    pub backend: Rc<dyn Backend>,
    pub source: Arc<dyn Source>,
    pub io: IoThreads,
    pub helper: Option<Helper>,
    link: Option<Arc<Throttle>>,
    is_discrete: bool,
}

/// A tile that kernels or copies may read. If it lies in a staging buffer, dropping it frees that.
pub struct Tile {
    pub slice: WeightSlice,
    bytes: usize,
    staging: Option<Staging>,
}

impl Tile {
    pub fn resident(slice: WeightSlice, bytes: usize) -> Self {
        Self { slice, bytes, staging: None }
    }

    pub fn is_staged(&self) -> bool {
        self.staging.is_some()
    }
}

/// Where a tile is once its transfer is over.
pub struct TileCopies {
    host: Tile,
    device: Option<Tile>,
}

impl TileCopies {
    pub fn furthest(self) -> Tile {
        self.device.unwrap_or(self.host)
    }
}

pub struct PendingTile {
    // First, so that the transfer is over before its staging buffers are freed.
    pub handle: TransferHandle,
    copies: TileCopies,
    /// For a tile that is packed as it loads: where it was read to, and then its format if that has changed.
    packing: Option<(Tile, Arc<OnceLock<Format>>)>,
}

impl PendingTile {
    pub fn packed_as(&self) -> Option<Arc<OnceLock<Format>>> {
        self.packing.as_ref().map(|(_, format)| format.clone())
    }

    pub fn reaches_the_device(&self) -> bool {
        self.copies.device.is_some()
    }
}

/// The free staging buffers for tiles of one size.
pub struct StagingBuffers {
    host: Ring,
    device: Ring,
    borrowed: Vec<WeightSlice>,
}

impl StagingBuffers {
    pub fn has_one_on_the_device(&self) -> bool {
        !self.device.free.borrow().is_empty()
    }

    /// Replaces those that it has borrowed on the device, which must all be free.
    pub fn set_borrowed(&mut self, areas: Vec<WeightSlice>) {
        let is_borrowed = |area: &WeightSlice| self.borrowed.iter().any(|own| Rc::ptr_eq(&own.buffer, &area.buffer));
        let free = self.device.free.take();
        assert_eq!(free.iter().filter(|(area, _)| is_borrowed(area)).count(), self.borrowed.len());
        self.device.free.replace(free.into_iter().filter(|(area, _)| !is_borrowed(area)).collect());
        areas.iter().for_each(|area| self.device.put(area));
        self.borrowed = areas;
    }
}

impl Streamer {
    pub fn new(backend: Rc<dyn Backend>, source: Arc<dyn Source>, plan: &Plan) -> Result<Self> {
        let is_discrete = backend.info().memory.kernels_tier() == Tier::Device;
        let helper = backend.info().matching_cpu.as_ref().zip(plan.helper);
        let helper = helper.map(|(arithmetic, help)| Helper::new(arithmetic, plan.threads, help)).transpose()?;
        let link = plan.link_rate.map(|rate| Throttle::new(rate).into());
        Ok(Self { io: IoThreads::start(&*source, is_discrete)?, backend, source, helper, link, is_discrete })
    }

    pub fn helper_for(&self, tokens: usize) -> Option<&Helper> {
        self.helper.as_ref().filter(|_| (1..=MOST_HELPED_TOKENS).contains(&tokens))
    }

    pub fn is_discrete(&self) -> bool {
        self.is_discrete
    }

    /// Whether kernels can read what lies there.
    pub fn is_usable(&self, slice: &WeightSlice) -> bool {
        !self.is_discrete || slice.tier() == Tier::Device
    }

    /// Equal areas, in as few buffers as possible.
    pub fn areas(&self, count: usize, bytes: usize, tier: Tier) -> Result<Vec<WeightSlice>> {
        let mut areas = Vec::new();
        while areas.len() < count {
            let together = (self.backend.info().largest_buffer / bytes).clamp(1, count - areas.len());
            let buffer = Rc::new(self.backend.weight_buffer(together * bytes, tier)?);
            areas.extend((0..together).map(|index| WeightSlice { buffer: buffer.clone(), offset: index * bytes }));
        }
        Ok(areas)
    }

    pub fn staging(&self, counts: StagingCounts, bytes: usize) -> Result<StagingBuffers> {
        let ring = |count, tier| {
            let free = self.areas(count, room_for(bytes), tier)?.into_iter().map(|area| (area, None)).collect();
            let reader = (tier == self.backend.info().memory.kernels_tier()).then(|| self.backend.clone());
            Result::Ok(Ring { free: Rc::new(RefCell::new(free)), reader })
        };
        Ok(StagingBuffers {
            host: ring(counts.host, Tier::Host)?,
            device: ring(counts.device, Tier::Device)?,
            borrowed: Vec::new(),
        })
    }

    /// So that the source can say how it reads: a driver's memory, or another drive, may refuse what worked so far.
    pub fn try_reading(&self, span: &Span, staging: &StagingBuffers) {
        let start = span.part(0..span.len.min(1 << 20));
        if start.is_held_by(&*self.source) {
            // A failure shows when the weights are needed.
            let _ = self.fetch(&[start], None, staging, Priority::Now, false).map(|pending| self.receive(pending));
        }
    }

    /// The first offset from `free` on that suits a span. In host memory that is the span's own place in a block, so
    /// that a direct read needs no copy, unless kernels need a coarser alignment.
    pub fn align(&self, free: usize, span: &Span, tier: Tier) -> usize {
        let alignment = match tier {
            Tier::Device => return free.next_multiple_of(DEVICE_ALIGNMENT),
            Tier::Host if self.is_discrete => COPY_ALIGNMENT,
            Tier::Host => self.backend.info().alignment,
        };
        let wanted = span.offset as usize % BLOCK / alignment * alignment;
        free + wanted.wrapping_sub(free) % BLOCK
    }

    /// Starts reading a tile, and sends it `onward` if the device has a staging buffer. `None` if it needs one on the
    /// host, and none is free.
    pub fn fetch(
        &self,
        spans: &[Span],
        slot: Option<&WeightSlice>,
        staging: &StagingBuffers,
        priority: Priority,
        onward: bool,
    ) -> Option<PendingTile> {
        let bytes = spans.iter().map(|span| span.len).sum();
        let (mut host, after) = match slot.filter(|slot| slot.tier() == Tier::Host) {
            Some(slot) => (Tile::resident(slot.clone(), bytes), None),
            None => staging.host.take(bytes)?,
        };
        let read = self.read(spans, &mut host, after);
        Some(self.start(Some(read), host, Some(staging).filter(|_| onward), priority))
    }

    fn read(&self, spans: &[Span], into: &mut Tile, after: Fence) -> Step {
        into.slice.offset = self.align(into.slice.offset, &spans[0], Tier::Host);
        let source = self.source.clone();
        let spans = spans.to_vec();
        let mut at = into.slice.offset;
        let memory = into.slice.buffer.host.clone().expect("reads land in host memory");
        let task = Box::new(move || {
            spans.iter().try_for_each(|span| {
                at += span.len;
                Ok(memory.write(at - span.len..at, |bytes| source.read(&span.file, span.offset, bytes))?)
            })
        });
        Step { queue: Queue::Storage, bytes: into.bytes, after, task }
    }

    /// As [`fetch`](Self::fetch), for a BF16 tile with a slot on the host, which it is packed into if that pays.
    pub fn fetch_packed(&self, span: &Span, slot: &WeightSlice, staging: &StagingBuffers) -> Option<PendingTile> {
        let (mut published, after) = staging.host.take(span.len)?;
        let read = self.read(std::slice::from_ref(span), &mut published, after);
        let [(source, from), (target, to)] = [&published.slice, slot]
            .map(|slice| (slice.buffer.host.clone().expect("it is host memory"), slice.range(span.len)));
        let format = Arc::<OnceLock<Format>>::default();
        let outcome = format.clone();
        let pack = move |bf16: &[u8], slot: &mut [u8]| match vectorized(
            #[inline(always)]
            || packed::encode_into(bf16, &mut slot[..packed::worthwhile(bf16.len())]),
        ) {
            Some(escapes) => _ = outcome.set(Format::Packed { escapes }),
            None => slot.copy_from_slice(bf16),
        };
        let task = Box::new(move || {
            (read.task)().map(|()| source.read(&[from], |bf16| target.write(to, |slot| pack(bf16[0], slot))))
        });
        let host = Tile::resident(slot.clone(), span.len);
        let pending = self.start(Some(Step { task, ..read }), host, Some(staging), Priority::Ahead);
        Some(PendingTile { packing: Some((published, format)), ..pending })
    }

    /// Starts copying a tile from the host to the device, which must have a staging buffer.
    pub fn send(&self, host: Tile, staging: &StagingBuffers, priority: Priority) -> PendingTile {
        self.start(None, host, Some(staging), priority)
    }

    fn start(
        &self,
        read: Option<Step>,
        host: Tile,
        onward: Option<&StagingBuffers>,
        priority: Priority,
    ) -> PendingTile {
        let (device, after) = onward.and_then(|staging| staging.device.take(host.bytes)).unzip();
        let copy = device.as_ref().map(|device| {
            let mut task = self.backend.send(&host.slice, &device.slice, host.bytes);
            if let Some(link) = self.link.clone() {
                task = Box::new(move || link.hold(host.bytes, task));
            }
            Step { queue: Queue::Copy, bytes: host.bytes, after: after.flatten(), task }
        });
        let handle = self.io.submit(read.into_iter().chain(copy).collect(), priority);
        PendingTile { handle, copies: TileCopies { host, device }, packing: None }
    }

    pub fn receive(&self, in_flight: PendingTile) -> Result<TileCopies> {
        self.io.wait_for_any([&in_flight.handle].into_iter());
        in_flight.handle.outcome().expect("the transfer is over").map(|()| in_flight.copies)
    }

    /// Leaves a tile in its slot, and returns where in that it lies. `None` if it has not got so far.
    pub fn keep(&self, copies: &mut TileCopies, slot: &mut WeightSlice) -> Option<WeightSlice> {
        let tile = if slot.tier() == Tier::Host { &mut copies.host } else { copies.device.as_mut()? };
        let Some(staging) = &mut tile.staging else { return Some(tile.slice.clone()) };
        // A GPU copies cheaply inside its own memory, and needs a layer's experts to stay in few buffers.
        if slot.tier() == Tier::Device || matches!(self.backend.info().memory, Memory::Unified(_)) {
            let slice = slot.after(tile.slice.offset - staging.area.offset);
            self.backend.transfer(&tile.slice, &slice, tile.bytes);
            return Some(slice);
        }
        std::mem::swap(&mut staging.area, slot);
        tile.staging = None;
        Some(tile.slice.clone())
    }
}

#[derive(Clone)]
struct Ring {
    /// Each with the work that must finish before it is written again. The longest free comes first.
    free: Rc<RefCell<VecDeque<(WeightSlice, Fence)>>>,
    /// If kernels read these staging buffers.
    reader: Option<Rc<dyn Backend>>,
}

impl Ring {
    fn take(&self, bytes: usize) -> Option<(Tile, Fence)> {
        let (area, after) = self.free.borrow_mut().pop_front()?;
        Some((Tile { slice: area.clone(), bytes, staging: Some(Staging { area, ring: self.clone() }) }, after))
    }

    fn put(&self, area: &WeightSlice) {
        let after = self.reader.as_ref().and_then(|backend| backend.fence());
        self.free.borrow_mut().push_back((area.clone(), after));
    }
}

struct Staging {
    area: WeightSlice,
    ring: Ring,
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.ring.put(&self.area);
    }
}
