//! Routed experts: those in memory are ready at once, and the rest are read in parallel and handed over as they come.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::catalog::{Catalog, ExpertSet};
use super::movers::Urgency;
use super::plan::Plan;
use super::shelves::Shelves;
use super::supply::{Arriving, Slots, Supply, Tile, room_for};
use crate::backend::{Memory, Slab, Tier};
use crate::error::Result;

/// An expert that is guessed for this many rows is as good as certain.
const CERTAIN: usize = 3;
/// It takes this many experts at once to occupy a large GPU.
const FULL_BATCH: usize = 32;

pub struct Experts {
    supply: Rc<Supply>,
    catalog: Arc<Catalog>,
    slots: Slots,
    layers: Vec<Shelves>,
    /// How many experts in slots are worth waiting for, to run together.
    batch: usize,
    takes_guesses: bool,
    /// What the next layer will probably want.
    guessed: Delivery,
    /// Their slots are taken until their journeys end.
    wrong: Vec<Arriving>,
}

/// The experts that one layer of one sweep is waiting for, by how far they have come.
#[derive(Default)]
pub struct Delivery {
    set: usize,
    unread: VecDeque<(usize, Urgency)>,
    /// On the host, but wanted on the card.
    unsent: VecDeque<(usize, Tile)>,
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
            let card = supply.areas(share(plan.experts_on_device, index), room_for(bytes), Tier::Device)?;
            let host = supply.areas(share(plan.experts_on_host, count - 1 - index), room_for(bytes), Tier::Host)?;
            let homes = if plan.card_repeats_host { vec![card, host] } else { vec![[card, host].concat()] };
            Ok(Shelves::new(homes, experts.len()))
        });
        let (layers, slots) = (layers.collect::<Result<_>>()?, supply.slots(plan.expert_slots, bytes)?);
        let batch = match supply.backend.info().memory {
            Memory::Host => 1,
            Memory::Unified(_) => FULL_BATCH.min(plan.expert_slots.host / 2),
            Memory::Discrete { .. } => FULL_BATCH.min(plan.expert_slots.card / 2),
        };
        let (guessed, wrong) = Default::default();
        Ok(Self { supply, catalog, slots, layers, batch, takes_guesses: plan.guesses, guessed, wrong })
    }

    /// Starts reading. `wanted` has each expert's share of the rows.
    ///
    /// The routes that name these experts were read back, so no kernel can still be using a home. A wrong guess may
    /// still be on its way from one to the card, but nothing reads that copy.
    pub fn request(&mut self, set: ExpertSet, wanted: &[(usize, f32)]) -> Delivery {
        self.layers[set.0].admit(wanted);
        let (mut delivery, mut guessed) = (Delivery::of(set), std::mem::take(&mut self.guessed));
        for &(expert, _) in wanted {
            match guessed.arriving.iter().position(|(guess, _)| (guessed.set, *guess) == (set.0, expert)) {
                Some(index) => delivery.arriving.push(guessed.arriving.swap_remove(index)),
                None => self.add(expert, Urgency::Now, &mut delivery),
            }
        }
        self.wrong.extend(guessed.arriving.drain(..).map(|(_, wrong)| wrong).filter(|wrong| wrong.ticket.cancel()));
        delivery.arriving.iter().for_each(|(_, arriving)| arriving.ticket.hasten());
        self.start(&mut delivery);
        delivery
    }

    /// Of the layer with so many sets of experts before it.
    pub fn in_memory(&self, set: usize) -> Vec<usize> {
        self.layers[set].tenants()
    }

    pub fn takes_guesses(&self) -> bool {
        self.takes_guesses
    }

    /// Has experts fetched once those that were requested are under way: the likeliest first, each with the number of
    /// rows that may want it.
    pub fn guess(&mut self, set: ExpertSet, likeliest: &[(usize, usize)], delivery: &mut Delivery) {
        let mut guessed = Delivery::of(set);
        for &(expert, rows) in likeliest {
            self.add(expert, if rows >= CERTAIN { Urgency::Ahead } else { Urgency::Guess }, &mut guessed);
        }
        // A wrong guess is not worth a download.
        guessed.unread.retain(|(expert, _)| self.catalog.experts[set.0][*expert][0].is_held_by(&*self.supply.source));
        self.guessed = guessed;
        self.start(delivery);
    }

    fn add(&self, expert: usize, urgency: Urgency, delivery: &mut Delivery) {
        match self.layers[delivery.set].content(expert) {
            Some(place) => delivery.take(expert, Tile::at_home(place.clone(), self.catalog.expert_bytes), &self.supply),
            None => delivery.unread.push_back((expert, urgency)),
        }
    }

    /// Calls `use_batch` until it has had each requested expert once, in whatever order they arrive.
    pub fn deliver(&mut self, mut delivery: Delivery, mut use_batch: impl FnMut(Batch)) -> Result<()> {
        loop {
            self.collect(&mut delivery)?;
            self.start(&mut delivery);
            // Batches shrink towards the end, so that little is left to do once the last expert is in.
            let is_enough = delivery.ready.len() >= self.batch.min(delivery.arriving.len());
            if let Some((_, last)) = delivery.ready.last().filter(|(_, last)| is_enough || !last.holds_a_slot()) {
                let slab = last.place.slab.clone();
                let tiles: Vec<_> =
                    delivery.ready.extract_if(.., |(_, tile)| Rc::ptr_eq(&tile.place.slab, &slab)).collect();
                use_batch(Batch { slab, experts: tiles.iter().map(|(id, tile)| (*id, tile.place.offset)).collect() });
            } else if !delivery.arriving.is_empty() {
                // The device gets on with what is recorded while we wait.
                self.supply.backend.fence();
                self.supply.movers.wait_for_any(delivery.arriving.iter().map(|(_, arriving)| &arriving.ticket));
            } else if delivery.unread.is_empty() && delivery.unsent.is_empty() {
                return Ok(());
            } else {
                assert!(self.wrong.pop().is_some(), "with nothing under way, only wrong guesses hold slots");
            }
        }
    }

    /// Starts all that there are slots for. Guesses get only those that the delivery cannot come to need.
    fn start(&mut self, delivery: &mut Delivery) {
        self.wrong.retain(|wrong| wrong.ticket.cancel());
        self.start_each(delivery, Urgency::Now, true);
        if delivery.unread.is_empty() {
            let is_sent = |(_, arriving): &(_, Arriving)| arriving.reaches_the_card();
            let onward = delivery.unsent.is_empty() && delivery.arriving.iter().all(is_sent);
            let mut guessed = std::mem::take(&mut self.guessed);
            self.start_each(&mut guessed, Urgency::Guess, onward);
            self.guessed = guessed;
        }
    }

    fn start_each(&self, delivery: &mut Delivery, urgency: Urgency, onward: bool) {
        while onward
            && self.slots.has_one_on_the_card()
            && let Some((expert, tile)) = delivery.unsent.pop_front()
        {
            delivery.arriving.push((expert, self.supply.send(tile, &self.slots, urgency)));
        }
        while let Some(&(expert, own_urgency)) = delivery.unread.front() {
            // A guess has no home of its own: one that it had could be given away while it is read.
            let home = self.layers[delivery.set].home_on_the_host(expert).filter(|_| urgency == Urgency::Now);
            let spans = &self.catalog.experts[delivery.set][expert];
            let Some(arriving) = self.supply.fetch(spans, home, &self.slots, own_urgency, onward) else { return };
            delivery.arriving.push((expert, arriving));
            delivery.unread.pop_front();
        }
    }

    fn collect(&mut self, delivery: &mut Delivery) -> Result<()> {
        let is_over = |(_, arriving): &mut (_, Arriving)| arriving.ticket.outcome().is_some();
        for (expert, arriving) in delivery.arriving.extract_if(.., is_over).collect::<Vec<_>>() {
            let mut copies = self.supply.receive(arriving)?;
            self.layers[delivery.set].keep(expert, &mut copies, &self.supply);
            delivery.take(expert, copies.furthest(), &self.supply);
        }
        Ok(())
    }
}

impl Delivery {
    fn of(set: ExpertSet) -> Self {
        let (unread, unsent, arriving, ready) = Default::default();
        Self { set: set.0, unread, unsent, arriving, ready }
    }

    fn take(&mut self, expert: usize, tile: Tile, supply: &Supply) {
        match supply.is_usable(&tile.place) {
            true => self.ready.push((expert, tile)),
            false => self.unsent.push_back((expert, tile)),
        }
    }
}

impl Drop for Delivery {
    /// All at once, or each journey would start in turn while we wait for the one before it.
    fn drop(&mut self) {
        self.arriving.iter().for_each(|(_, arriving)| _ = arriving.ticket.cancel());
    }
}
