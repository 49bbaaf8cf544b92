//! How a tile gets from storage to where a kernel can read it. The spine and the experts both come this way.
//!
//! A read lands in the tile's home if that is host memory, and otherwise in a slot. On a discrete GPU a copy then
//! takes it to its home on the card, or to the stage just before each use.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use moonwell_storage::BLOCK;

use super::readers::{Read, Readers, Ticket, Urgency};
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
    pub readers: Readers,
    /// Only on a discrete GPU. One is enough, as the queue runs copies and kernels in order.
    stage: Option<Place>,
    stage_bytes: usize,
}

/// A tile that kernels or copies may read. If it lies in a slot, dropping it frees the slot.
pub struct Tile {
    pub place: Place,
    bytes: usize,
    _slot: Option<Slot>,
}

impl Tile {
    pub fn at_home(place: Place, bytes: usize) -> Self {
        Self { place, bytes, _slot: None }
    }
}

pub struct Arriving {
    // First, so that the read is over before its slot is freed.
    pub ticket: Ticket,
    landing: Tile,
    /// If that is not where it lands.
    home: Option<Place>,
}

impl Supply {
    pub fn new(backend: Rc<dyn Backend>, readers: Readers, stage_bytes: usize) -> Result<Self> {
        let mut supply = Self { backend, readers, stage: None, stage_bytes };
        if matches!(supply.backend.info().memory, Memory::Discrete { .. }) {
            supply.stage = supply.areas(1, stage_bytes, Tier::Device)?.pop();
        }
        Ok(supply)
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

    pub fn ring(&self, slots: usize, bytes: usize) -> Result<Ring> {
        let areas = self.areas(slots, room_for(bytes), Tier::Host)?;
        Ok(Ring(Rc::new(RefCell::new(areas.into_iter().map(|area| (area, None)).collect()))))
    }

    /// The first offset from `free` on that suits a span. In host memory that is the span's own place in a block, so
    /// that a direct read needs no copy, unless kernels need a coarser alignment.
    pub fn align(&self, free: usize, span: &Span, tier: Tier) -> usize {
        let alignment = match (tier, &self.stage) {
            (Tier::Device, _) => return free.next_multiple_of(DEVICE_ALIGNMENT),
            (Tier::Host, Some(_)) => COPY_ALIGNMENT,
            (Tier::Host, None) => self.backend.info().alignment,
        };
        let wanted = span.offset as usize % BLOCK / alignment * alignment;
        free + wanted.wrapping_sub(free) % BLOCK
    }

    /// Starts reading a tile. `None` if it needs a slot and none is free.
    pub fn fetch(&self, spans: &[Span], home: Option<&Place>, ring: &Ring, urgency: Urgency) -> Option<Arriving> {
        let (area, after, slot) = match home {
            Some(home) if home.slab.host.is_some() => (home.clone(), None, None),
            _ => {
                let (area, after) = ring.0.borrow_mut().pop_front()?;
                (area.clone(), after, Some(Slot { area, ring: ring.clone(), backend: self.backend.clone() }))
            }
        };
        let place = Place { offset: self.align(area.offset, &spans[0], Tier::Host), ..area };
        let memory = place.slab.host.clone().expect("reads land in host memory");
        let ticket = self.readers.submit(Read { spans: spans.into(), memory, offset: place.offset, after }, urgency);
        let home = home.filter(|_| slot.is_some()).cloned();
        let landing = Tile { place, bytes: spans.iter().map(|span| span.len).sum(), _slot: slot };
        Some(Arriving { ticket, landing, home })
    }

    /// For a tile that was only a guess: it is needed now, and has a home if one is given.
    pub fn confirm(&self, arriving: &mut Arriving, span: &Span, home: Option<&Place>) {
        arriving.ticket.hasten();
        arriving.home = home.map(|home| {
            let tier = if home.slab.host.is_some() { Tier::Host } else { Tier::Device };
            Place { offset: self.align(home.offset, span, tier), ..home.clone() }
        });
    }

    pub fn receive(&self, arriving: Arriving) -> Result<Tile> {
        self.readers.wait_for_any([&arriving.ticket].into_iter());
        arriving.ticket.outcome().expect("the read has ended")?;
        let Some(home) = arriving.home else { return Ok(arriving.landing) };
        self.backend.transfer(&arriving.landing.place, &home, arriving.landing.bytes);
        Ok(Tile::at_home(home, arriving.landing.bytes))
    }

    pub fn needs_staging(&self, place: &Place) -> bool {
        self.stage.is_some() && place.slab.host.is_some()
    }

    /// How many tiles like this one can be given to [`usable`](Self::usable) together.
    pub fn most_together(&self, tile: &Tile) -> usize {
        if self.needs_staging(&tile.place) { self.stage_bytes / room_for(tile.bytes) } else { usize::MAX }
    }

    /// Where kernels read the `index`th of some tiles of one size, until the next such tiles are used.
    pub fn usable(&self, tile: &Tile, index: usize) -> Place {
        let Some(stage) = self.stage.as_ref().filter(|_| self.needs_staging(&tile.place)) else {
            return tile.place.clone();
        };
        let staged = stage.after(index * room_for(tile.bytes));
        self.backend.transfer(&tile.place, &staged, tile.bytes);
        staged
    }
}

/// The free slots, each with the work that must finish before it is written again. The longest free comes first.
#[derive(Clone)]
pub struct Ring(Rc<RefCell<VecDeque<(Place, Fence)>>>);

struct Slot {
    area: Place,
    ring: Ring,
    backend: Rc<dyn Backend>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ring.0.borrow_mut().push_back((self.area.clone(), self.backend.fence()));
    }
}
