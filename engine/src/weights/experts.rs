//! Routed experts: those in memory are ready at once, and the rest are read in parallel and handed over as they come.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::cache::Cache;
use super::catalog::{Catalog, ExpertSet};
use super::plan::Plan;
use super::readers::Urgency;
use super::supply::{Arriving, Ring, Supply, Tile, room_for};
use crate::backend::{Place, Slab, Tier};
use crate::error::Result;

pub struct Experts {
    supply: Rc<Supply>,
    catalog: Arc<Catalog>,
    ring: Ring,
    layers: Vec<Layer>,
}

struct Layer {
    cache: Cache,
    homes: Vec<Place>,
    /// Where in each home its expert lies, once it has arrived.
    contents: Vec<Option<Place>>,
}

/// The experts that one layer of one sweep is waiting for.
pub struct Delivery {
    set: usize,
    unread: VecDeque<usize>,
    arriving: Vec<(usize, Arriving)>,
    ready: Vec<(usize, Tile)>,
}

/// Experts that lie in one slab, each with its byte offset.
pub struct Batch {
    pub slab: Rc<Slab>,
    pub experts: Vec<(usize, usize)>,
}

impl Experts {
    pub fn new(supply: Rc<Supply>, catalog: Arc<Catalog>, plan: &Plan) -> Result<Self> {
        let (bytes, count) = (catalog.expert_bytes, catalog.experts.len());
        // Dealt out as evenly as can be, the card's homes and the host's from opposite ends.
        let share = |total: usize, index: usize| total / count + usize::from(index < total % count);
        let layers = catalog.experts.iter().enumerate().map(|(index, experts)| {
            // Slabs of its own, because only experts that share a slab can share a dispatch.
            let mut homes = supply.areas(share(plan.experts_on_device, index), room_for(bytes), Tier::Device)?;
            homes.extend(supply.areas(share(plan.experts_on_host, count - 1 - index), room_for(bytes), Tier::Host)?);
            Ok(Layer { cache: Cache::new(homes.len(), experts.len()), contents: vec![None; homes.len()], homes })
        });
        let (layers, ring) = (layers.collect::<Result<_>>()?, supply.ring(plan.expert_slots, bytes)?);
        Ok(Self { supply, catalog, ring, layers })
    }

    /// Starts reading. `wanted` has each expert's share of the rows.
    ///
    /// The routes that name these experts were read back, so no earlier work can still be using a home.
    pub fn request(&mut self, set: ExpertSet, wanted: &[(usize, f32)]) -> Delivery {
        let layer = &mut self.layers[set.0];
        for home in layer.cache.admit(wanted) {
            layer.contents[home] = None;
        }
        let mut delivery = Delivery { set: set.0, unread: VecDeque::new(), arriving: Vec::new(), ready: Vec::new() };
        for &(expert, _) in wanted {
            match layer.cache.home_of(expert).and_then(|home| layer.contents[home].clone()) {
                Some(place) => delivery.ready.push((expert, Tile::at_home(place, self.catalog.expert_bytes))),
                None => delivery.unread.push_back(expert),
            }
        }
        self.read(&mut delivery);
        delivery
    }

    /// Calls `use_batch` until it has had each requested expert once, in whatever order they arrive.
    pub fn deliver(&mut self, mut delivery: Delivery, mut use_batch: impl FnMut(Batch)) -> Result<()> {
        loop {
            self.collect(&mut delivery)?;
            self.read(&mut delivery);
            // The latest arrivals first: they may be holding slots.
            if let Some((_, last)) = delivery.ready.last() {
                let (slab, most) = (last.place.slab.clone(), self.supply.most_together(last));
                let neighbours = delivery.ready.extract_if(.., |(_, tile)| Rc::ptr_eq(&tile.place.slab, &slab));
                let tiles: Vec<_> = neighbours.take(most).collect();
                let places: Vec<_> =
                    tiles.iter().enumerate().map(|(i, (_, tile))| self.supply.usable(tile, i)).collect();
                let experts = tiles.iter().zip(&places).map(|((expert, _), place)| (*expert, place.offset)).collect();
                use_batch(Batch { slab: places[0].slab.clone(), experts });
            } else if delivery.arriving.is_empty() {
                assert!(delivery.unread.is_empty(), "with nothing under way, a slot is free");
                return Ok(());
            } else {
                // The device gets on with what is recorded while we wait.
                self.supply.backend.fence();
                self.supply.readers.wait_for_any(delivery.arriving.iter().map(|(_, arriving)| &arriving.ticket));
            }
        }
    }

    fn read(&self, delivery: &mut Delivery) {
        let layer = &self.layers[delivery.set];
        while let Some(&expert) = delivery.unread.front() {
            let spans = &self.catalog.experts[delivery.set][expert];
            let home = layer.cache.home_of(expert).map(|home| &layer.homes[home]);
            let Some(arriving) = self.supply.fetch(spans, home, &self.ring, Urgency::Now) else { return };
            delivery.arriving.push((expert, arriving));
            delivery.unread.pop_front();
        }
    }

    fn collect(&mut self, delivery: &mut Delivery) -> Result<()> {
        let layer = &mut self.layers[delivery.set];
        for (expert, arriving) in delivery.arriving.extract_if(.., |(_, arriving)| arriving.ticket.outcome().is_some())
        {
            let tile = self.supply.receive(arriving)?;
            if let Some(home) = layer.cache.home_of(expert) {
                layer.contents[home] = Some(tile.place.clone());
            }
            delivery.ready.push((expert, tile));
        }
        Ok(())
    }
}

impl Drop for Delivery {
    /// The last reads first, or each would start in turn while we wait for the one before it.
    fn drop(&mut self) {
        while self.arriving.pop().is_some() {}
    }
}
