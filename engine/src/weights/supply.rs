//! How a tile gets from storage to where a kernel can read it. The spine and the experts both come this way.
//!
//! A read lands in the tile's home if that is host memory, and otherwise in a slot. For a discrete GPU, a copy then
//! takes it on to a slot on the card, while kernels work on the tiles before it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use moonwell_storage::{BLOCK, Source};

use super::movers::{Leg, Movers, Pipe, Ticket, Urgency};
use super::plan::SlotCounts;
use crate::backend::{Backend, Fence, Memory, Place, Tier};
use crate::checkpoint::Span;
use crate::error::Result;

/// Copies between slabs need this alignment, and a GPU reads its own memory fastest with that one.
const COPY_ALIGNMENT: usize = 4;
const DEVICE_ALIGNMENT: usize = 256;

/// The memory to set aside for a tile that may start anywhere in a block.
pub fn room_for(bytes: usize) -> usize {
    bytes.next_multiple_of(BLOCK) + BLOCK
}

pub struct Supply {
    pub backend: Rc<dyn Backend>,
    pub source: Arc<dyn Source>,
    pub movers: Movers,
    has_card: bool,
}

/// A tile that kernels or copies may read. If it lies in a slot, dropping it frees the slot.
pub struct Tile {
    pub place: Place,
    bytes: usize,
    slot: Option<Slot>,
}

impl Tile {
    pub fn at_home(place: Place, bytes: usize) -> Self {
        Self { place, bytes, slot: None }
    }

    pub fn holds_a_slot(&self) -> bool {
        self.slot.is_some()
    }
}

/// Where a tile is once its journey is over.
pub struct Copies {
    host: Tile,
    card: Option<Tile>,
}

impl Copies {
    pub fn furthest(self) -> Tile {
        self.card.unwrap_or(self.host)
    }
}

pub struct Arriving {
    // First, so that the journey is over before its slots are freed.
    pub ticket: Ticket,
    copies: Copies,
}

impl Arriving {
    pub fn reaches_the_card(&self) -> bool {
        self.copies.card.is_some()
    }
}

/// The free slots for tiles of one size.
pub struct Slots {
    host: Ring,
    card: Ring,
}

impl Slots {
    pub fn has_one_on_the_card(&self) -> bool {
        !self.card.free.borrow().is_empty()
    }
}

impl Supply {
    pub fn new(backend: Rc<dyn Backend>, source: Arc<dyn Source>) -> Result<Self> {
        let has_card = backend.info().memory.kernels_tier() == Tier::Device;
        Ok(Self { movers: Movers::start(source.parallelism(), has_card)?, backend, source, has_card })
    }

    pub fn has_card(&self) -> bool {
        self.has_card
    }

    /// Whether kernels can read what lies there.
    pub fn is_usable(&self, place: &Place) -> bool {
        !self.has_card || place.tier() == Tier::Device
    }

    /// Equal areas, in as few slabs as possible.
    pub fn areas(&self, count: usize, bytes: usize, tier: Tier) -> Result<Vec<Place>> {
        let mut areas = Vec::new();
        while areas.len() < count {
            let together = (self.backend.info().largest_buffer / bytes).clamp(1, count - areas.len());
            let slab = Rc::new(self.backend.slab(together * bytes, tier)?);
            areas.extend((0..together).map(|index| Place { slab: slab.clone(), offset: index * bytes }));
        }
        Ok(areas)
    }

    pub fn slots(&self, counts: SlotCounts, bytes: usize) -> Result<Slots> {
        let ring = |count, tier| {
            let free = self.areas(count, room_for(bytes), tier)?.into_iter().map(|area| (area, None)).collect();
            let reader = (tier == self.backend.info().memory.kernels_tier()).then(|| self.backend.clone());
            Result::Ok(Ring { free: Rc::new(RefCell::new(free)), reader })
        };
        Ok(Slots { host: ring(counts.host, Tier::Host)?, card: ring(counts.card, Tier::Device)? })
    }

    /// The first offset from `free` on that suits a span. In host memory that is the span's own place in a block, so
    /// that a direct read needs no copy, unless kernels need a coarser alignment.
    pub fn align(&self, free: usize, span: &Span, tier: Tier) -> usize {
        let alignment = match tier {
            Tier::Device => return free.next_multiple_of(DEVICE_ALIGNMENT),
            Tier::Host if self.has_card => COPY_ALIGNMENT,
            Tier::Host => self.backend.info().alignment,
        };
        let wanted = span.offset as usize % BLOCK / alignment * alignment;
        free + wanted.wrapping_sub(free) % BLOCK
    }

    /// Starts reading a tile, and sends it `onward` if the card has a slot. `None` if it needs one on the host, and
    /// none is free.
    pub fn fetch(
        &self,
        spans: &[Span],
        home: Option<&Place>,
        slots: &Slots,
        urgency: Urgency,
        onward: bool,
    ) -> Option<Arriving> {
        let bytes = spans.iter().map(|span| span.len).sum();
        let (mut host, after) = match home.filter(|home| home.tier() == Tier::Host) {
            Some(home) => (Tile::at_home(home.clone(), bytes), None),
            None => slots.host.take(bytes)?,
        };
        host.place.offset = self.align(host.place.offset, &spans[0], Tier::Host);
        let (source, spans, mut at) = (self.source.clone(), spans.to_vec(), host.place.offset);
        let memory = host.place.slab.host.clone().expect("reads land in host memory");
        let errand = Box::new(move || {
            spans.iter().try_for_each(|span| {
                at += span.len;
                Ok(memory.write(at - span.len..at, |bytes| source.read(&span.file, span.offset, bytes))?)
            })
        });
        let read = Leg { pipe: Pipe::Storage, bytes, after, errand };
        Some(self.start(Some(read), host, Some(slots).filter(|_| onward), urgency))
    }

    /// Starts copying a tile from the host to the card, which must have a slot.
    pub fn send(&self, host: Tile, slots: &Slots, urgency: Urgency) -> Arriving {
        self.start(None, host, Some(slots), urgency)
    }

    fn start(&self, read: Option<Leg>, host: Tile, onward: Option<&Slots>, urgency: Urgency) -> Arriving {
        let (card, after) = onward.and_then(|slots| slots.card.take(host.bytes)).unzip();
        let copy = card.as_ref().map(|card| {
            let errand = self.backend.send(&host.place, &card.place, host.bytes);
            Leg { pipe: Pipe::Link, bytes: host.bytes, after: after.flatten(), errand }
        });
        let ticket = self.movers.submit(read.into_iter().chain(copy).collect(), urgency);
        Arriving { ticket, copies: Copies { host, card } }
    }

    pub fn receive(&self, arriving: Arriving) -> Result<Copies> {
        self.movers.wait_for_any([&arriving.ticket].into_iter());
        arriving.ticket.outcome().expect("the journey is over").map(|()| arriving.copies)
    }

    /// Leaves a tile in its home, and returns where in that it lies. `None` if it has not got so far.
    pub fn keep(&self, copies: &mut Copies, home: &mut Place) -> Option<Place> {
        let tile = if home.tier() == Tier::Host { &mut copies.host } else { copies.card.as_mut()? };
        let Some(slot) = &mut tile.slot else { return Some(tile.place.clone()) };
        // A GPU copies cheaply inside its own memory, and needs a layer's experts to stay in few slabs.
        if home.tier() == Tier::Device || matches!(self.backend.info().memory, Memory::Unified(_)) {
            let place = home.after(tile.place.offset - slot.area.offset);
            self.backend.transfer(&tile.place, &place, tile.bytes);
            return Some(place);
        }
        std::mem::swap(&mut slot.area, home);
        tile.slot = None;
        Some(tile.place.clone())
    }
}

#[derive(Clone)]
struct Ring {
    /// Each with the work that must finish before it is written again. The longest free comes first.
    free: Rc<RefCell<VecDeque<(Place, Fence)>>>,
    /// If kernels read these slots.
    reader: Option<Rc<dyn Backend>>,
}

impl Ring {
    fn take(&self, bytes: usize) -> Option<(Tile, Fence)> {
        let (area, after) = self.free.borrow_mut().pop_front()?;
        Some((Tile { place: area.clone(), bytes, slot: Some(Slot { area, ring: self.clone() }) }, after))
    }
}

struct Slot {
    area: Place,
    ring: Ring,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let after = self.ring.reader.as_ref().and_then(|backend| backend.fence());
        self.ring.free.borrow_mut().push_back((self.area.clone(), after));
    }
}
