//! Routed experts: those in memory are ready at once, and the rest are read in parallel and handed over as they come.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::catalog::{Catalog, ExpertSet};
use super::expert_cache::ExpertCache;
use super::io::Priority;
use super::plan::Plan;
use super::streamer::{PendingTile, StagingBuffers, Streamer, Tile, room_for};
use crate::backend::{Memory, Tier, WeightBuffer};
use crate::error::Result;

/// An expert that is predicted for this many rows is as good as certain.
const CERTAIN: usize = 3;
/// It takes this many experts at once to occupy a large GPU.
const FULL_GROUP: usize = 32;

pub struct Experts {
    streamer: Rc<Streamer>,
    catalog: Arc<Catalog>,
    staging: StagingBuffers,
    layers: Vec<ExpertCache>,
    /// How many experts in staging buffers are worth waiting for, to run together.
    group: usize,
    prefetches: bool,
    /// What the next layer will probably want.
    prefetched: PendingExperts,
    /// Their staging buffers are taken until their transfers end.
    unwanted: Vec<PendingTile>,
}

/// The experts that one layer of one batch is waiting for, by how far they have come.
#[derive(Default)]
pub struct PendingExperts {
    set: usize,
    unread: VecDeque<(usize, Priority)>,
    /// On the host, but wanted on the device.
    unsent: VecDeque<(usize, Tile)>,
    in_flight: Vec<(usize, PendingTile)>,
    ready: Vec<(usize, Tile)>,
}

/// Experts that lie in one buffer, each with its byte offset.
pub struct ExpertGroup {
    pub buffer: Rc<WeightBuffer>,
    pub experts: Vec<(usize, usize)>,
}

impl Experts {
    pub fn new(streamer: Rc<Streamer>, catalog: Arc<Catalog>, plan: &Plan) -> Result<Self> {
        let bytes = catalog.expert_bytes;
        let count = catalog.experts.len();
        // Dealt out as evenly as can be, the device's slots and the host's from opposite ends.
        let share = |total: usize, index: usize| total / count + usize::from(index < total % count);
        let layers = catalog.experts.iter().enumerate().map(|(index, experts)| {
            // Buffers of its own, because only experts that share a buffer can share a dispatch.
            let device = streamer.areas(share(plan.experts_on_device, index), room_for(bytes), Tier::Device)?;
            let host = streamer.areas(share(plan.experts_on_host, count - 1 - index), room_for(bytes), Tier::Host)?;
            let slots = if plan.device_repeats_host { vec![device, host] } else { vec![[device, host].concat()] };
            Ok(ExpertCache::new(slots, experts.len()))
        });
        let layers = layers.collect::<Result<_>>()?;
        let staging = streamer.staging(plan.expert_staging, bytes)?;
        let group = match streamer.backend.info().memory {
            Memory::Host => 1,
            Memory::Unified(_) => FULL_GROUP.min(plan.expert_staging.host / 2),
            Memory::Discrete { .. } => FULL_GROUP.min(plan.expert_staging.device / 2),
        };
        let (prefetched, unwanted) = Default::default();
        Ok(Self { streamer, catalog, staging, layers, group, prefetches: plan.prefetches, prefetched, unwanted })
    }

    /// Starts reading. `wanted` has each expert's share of the rows.
    ///
    /// The routes that name these experts were read back, so no kernel can still be using a slot. A wrong prefetch may
    /// still be on its way from one to the device, but nothing reads that copy.
    pub fn request(&mut self, set: ExpertSet, wanted: &[(usize, f32)]) -> PendingExperts {
        self.layers[set.0].admit(wanted);
        let mut pending = PendingExperts::of(set);
        let mut prefetched = std::mem::take(&mut self.prefetched);
        for &(expert, _) in wanted {
            match prefetched.in_flight.iter().position(|(prefetch, _)| (prefetched.set, *prefetch) == (set.0, expert)) {
                Some(index) => pending.in_flight.push(prefetched.in_flight.swap_remove(index)),
                None => self.add(expert, Priority::Now, &mut pending),
            }
        }
        self.unwanted.extend(
            prefetched.in_flight.drain(..).map(|(_, unwanted)| unwanted).filter(|unwanted| unwanted.handle.cancel()),
        );
        pending.in_flight.iter().for_each(|(_, in_flight)| in_flight.handle.promote());
        self.start(&mut pending);
        pending
    }

    /// Of the layer with so many sets of experts before it.
    pub fn in_memory(&self, set: usize) -> Vec<usize> {
        self.layers[set].cached()
    }

    pub fn prefetches(&self) -> bool {
        self.prefetches
    }

    /// Has experts fetched once those that were requested are under way: the likeliest first, each with the number of
    /// rows that may want it.
    pub fn prefetch(&mut self, set: ExpertSet, likeliest: &[(usize, usize)], pending: &mut PendingExperts) {
        let mut prefetched = PendingExperts::of(set);
        for &(expert, rows) in likeliest {
            self.add(expert, if rows >= CERTAIN { Priority::Ahead } else { Priority::Prefetch }, &mut prefetched);
        }
        // A wrong prefetch is not worth a download.
        prefetched
            .unread
            .retain(|(expert, _)| self.catalog.experts[set.0][*expert][0].is_held_by(&*self.streamer.source));
        self.prefetched = prefetched;
        self.start(pending);
    }

    fn add(&self, expert: usize, priority: Priority, pending: &mut PendingExperts) {
        match self.layers[pending.set].content(expert) {
            Some(slice) => {
                pending.take(expert, Tile::resident(slice.clone(), self.catalog.expert_bytes), &self.streamer)
            }
            None => pending.unread.push_back((expert, priority)),
        }
    }

    /// Calls `use_group` until it has had each requested expert once, in whatever order they arrive.
    pub fn for_each_group(
        &mut self,
        mut pending: PendingExperts,
        mut use_group: impl FnMut(ExpertGroup),
    ) -> Result<()> {
        loop {
            self.collect(&mut pending)?;
            self.start(&mut pending);
            // Groups shrink towards the end, so that little is left to do once the last expert is in.
            let is_enough = pending.ready.len() >= self.group.min(pending.in_flight.len());
            if let Some((_, last)) = pending.ready.last().filter(|(_, last)| is_enough || !last.is_staged()) {
                let buffer = last.slice.buffer.clone();
                let tiles: Vec<_> =
                    pending.ready.extract_if(.., |(_, tile)| Rc::ptr_eq(&tile.slice.buffer, &buffer)).collect();
                use_group(ExpertGroup {
                    buffer,
                    experts: tiles.iter().map(|(id, tile)| (*id, tile.slice.offset)).collect(),
                });
            } else if !pending.in_flight.is_empty() {
                // The device gets on with what is recorded while we wait.
                self.streamer.backend.fence();
                self.streamer.io.wait_for_any(pending.in_flight.iter().map(|(_, in_flight)| &in_flight.handle));
            } else if pending.unread.is_empty() && pending.unsent.is_empty() {
                return Ok(());
            } else {
                assert!(
                    self.unwanted.pop().is_some(),
                    "with nothing under way, only unwanted prefetches hold staging buffers"
                );
            }
        }
    }

    /// Starts all that there are staging buffers for. Prefetches get only those that the layer cannot come to need.
    fn start(&mut self, pending: &mut PendingExperts) {
        self.unwanted.retain(|unwanted| unwanted.handle.cancel());
        self.start_each(pending, Priority::Now, true);
        if pending.unread.is_empty() {
            let is_sent = |(_, in_flight): &(_, PendingTile)| in_flight.reaches_the_device();
            let onward = pending.unsent.is_empty() && pending.in_flight.iter().all(is_sent);
            let mut prefetched = std::mem::take(&mut self.prefetched);
            self.start_each(&mut prefetched, Priority::Prefetch, onward);
            self.prefetched = prefetched;
        }
    }

    fn start_each(&self, pending: &mut PendingExperts, priority: Priority, onward: bool) {
        while onward
            && self.staging.has_one_on_the_device()
            && let Some((expert, tile)) = pending.unsent.pop_front()
        {
            pending.in_flight.push((expert, self.streamer.send(tile, &self.staging, priority)));
        }
        while let Some(&(expert, own_priority)) = pending.unread.front() {
            // A prefetch has no slot of its own: one that it had could be given away while it is read.
            let slot = self.layers[pending.set].slot_on_the_host(expert).filter(|_| priority == Priority::Now);
            let spans = &self.catalog.experts[pending.set][expert];
            let Some(in_flight) = self.streamer.fetch(spans, slot, &self.staging, own_priority, onward) else { return };
            pending.in_flight.push((expert, in_flight));
            pending.unread.pop_front();
        }
    }

    fn collect(&mut self, pending: &mut PendingExperts) -> Result<()> {
        let is_over = |(_, in_flight): &mut (_, PendingTile)| in_flight.handle.outcome().is_some();
        for (expert, in_flight) in pending.in_flight.extract_if(.., is_over).collect::<Vec<_>>() {
            let mut copies = self.streamer.receive(in_flight)?;
            self.layers[pending.set].keep(expert, &mut copies, &self.streamer);
            pending.take(expert, copies.furthest(), &self.streamer);
        }
        Ok(())
    }
}

impl PendingExperts {
    fn of(set: ExpertSet) -> Self {
        let (unread, unsent, in_flight, ready) = Default::default();
        Self { set: set.0, unread, unsent, in_flight, ready }
    }

    fn take(&mut self, expert: usize, tile: Tile, streamer: &Streamer) {
        match streamer.is_usable(&tile.slice) {
            true => self.ready.push((expert, tile)),
            false => self.unsent.push_back((expert, tile)),
        }
    }
}

impl Drop for PendingExperts {
    /// All at once, or each transfer would start in turn while we wait for the one before it.
    fn drop(&mut self) {
        self.in_flight.iter().for_each(|(_, in_flight)| _ = in_flight.handle.cancel());
    }
}
