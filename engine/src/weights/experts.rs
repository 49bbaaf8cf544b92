//! Routed experts: those in memory are ready at once, and the rest are read in parallel and handed over as they come.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use moonwell_storage::Source;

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
    source: Arc<dyn Source>,
    ring: Ring,
    layers: Vec<Layer>,
    /// `None` if the plan has no guessing.
    guesses: Option<Guesses>,
}

/// What the next layer will probably want.
#[derive(Default)]
struct Guesses {
    set: usize,
    unread: VecDeque<(usize, Urgency)>,
    arriving: Vec<(usize, Arriving)>,
    /// Their slots are taken until their reads end.
    wrong: Vec<Arriving>,
}

/// An expert that is guessed for this many rows is as good as certain.
const CERTAIN: usize = 3;

struct Layer {
    cache: Cache,
    homes: Vec<Place>,
    /// Where in each home its expert lies, once it has arrived.
    contents: Vec<Option<Place>>,
}

impl Layer {
    fn home(&self, expert: usize) -> Option<&Place> {
        Some(&self.homes[self.cache.home_of(expert)?])
    }

    fn content(&self, expert: usize) -> Option<&Place> {
        self.contents[self.cache.home_of(expert)?].as_ref()
    }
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
    pub fn new(supply: Rc<Supply>, source: Arc<dyn Source>, catalog: Arc<Catalog>, plan: &Plan) -> Result<Self> {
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
        Ok(Self { supply, catalog, source, ring, layers, guesses: plan.guesses.then(Guesses::default) })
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
            match layer.content(expert).cloned() {
                Some(place) => delivery.ready.push((expert, Tile::at_home(place, self.catalog.expert_bytes))),
                None => delivery.unread.push_back(expert),
            }
        }
        self.settle_guesses(&mut delivery);
        self.read(&mut delivery);
        delivery
    }

    /// Of the layer with so many sets of experts before it.
    pub fn in_memory(&self, set: usize) -> Vec<usize> {
        self.layers[set].cache.tenants().collect()
    }

    pub fn takes_guesses(&self) -> bool {
        self.guesses.is_some()
    }

    /// Has experts read once those that were requested are under way. `ids` names one for each row that may want it.
    pub fn guess(&mut self, set: ExpertSet, mut ids: Vec<usize>, delivery: &mut Delivery) {
        let (Some(guesses), layer) = (&mut self.guesses, &self.layers[set.0]) else { return };
        ids.sort_unstable();
        let mut runs: Vec<_> = ids.chunk_by(|a, b| a == b).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
        // A wrong guess is not worth a download.
        let entries = &self.catalog.experts[set.0];
        let is_worth_reading =
            |expert: usize| layer.content(expert).is_none() && entries[expert][0].is_held_by(&*self.source);
        let worthwhile = runs.into_iter().filter(|run| is_worth_reading(run[0]));
        let urgency = |rows| if rows >= CERTAIN { Urgency::Ahead } else { Urgency::Guess };
        (guesses.set, guesses.unread) = (set.0, worthwhile.map(|run| (run[0], urgency(run.len()))).collect());
        self.read(delivery);
    }

    fn settle_guesses(&mut self, delivery: &mut Delivery) {
        let (Some(guesses), layer) = (&mut self.guesses, &self.layers[delivery.set]) else { return };
        guesses.unread.clear();
        for (expert, mut arriving) in guesses.arriving.drain(..).rev() {
            let index = delivery.unread.iter().position(|&wanted| (delivery.set, wanted) == (guesses.set, expert));
            if index.and_then(|index| delivery.unread.remove(index)).is_some() {
                self.supply.confirm(&mut arriving, &self.catalog.experts[delivery.set][expert][0], layer.home(expert));
                delivery.arriving.push((expert, arriving));
            } else if arriving.ticket.is_under_way() {
                guesses.wrong.push(arriving);
            }
        }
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
                if delivery.unread.is_empty() {
                    return Ok(());
                }
                // Only wrong guesses can have held every slot, and they may have ended since.
                self.guesses.iter_mut().for_each(|guesses| guesses.wrong.clear());
                self.read(&mut delivery);
                assert!(!delivery.arriving.is_empty(), "with nothing under way, a slot is free");
            } else {
                // The device gets on with what is recorded while we wait.
                self.supply.backend.fence();
                self.supply.readers.wait_for_any(delivery.arriving.iter().map(|(_, arriving)| &arriving.ticket));
            }
        }
    }

    fn read(&mut self, delivery: &mut Delivery) {
        let (layer, entries) = (&self.layers[delivery.set], &self.catalog.experts);
        self.guesses.iter_mut().for_each(|guesses| guesses.wrong.retain(|wrong| wrong.ticket.is_under_way()));
        while let Some(&expert) = delivery.unread.front() {
            let spans = &entries[delivery.set][expert];
            let Some(arriving) = self.supply.fetch(spans, layer.home(expert), &self.ring, Urgency::Now) else { return };
            delivery.arriving.push((expert, arriving));
            delivery.unread.pop_front();
        }
        while let Some(guesses) = &mut self.guesses
            && let Some(&(expert, urgency)) = guesses.unread.front()
            && let Some(arriving) = self.supply.fetch(&entries[guesses.set][expert], None, &self.ring, urgency)
        {
            guesses.arriving.push((expert, arriving));
            guesses.unread.pop_front();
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
