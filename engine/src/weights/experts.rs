//! Routed experts: those in memory are ready at once, and the rest are read in parallel and handed over as they come.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::catalog::{Catalog, ExpertSet};
use super::expert_cache::ExpertCache;
use super::helper::{Work, may_be_tiny};
use super::io::Priority;
use super::plan::Plan;
use super::streamer::{PendingTile, StagingBuffers, Streamer, Tile, room_for};
use crate::backend::{Format, Memory, Tier, WeightBuffer, WeightSlice};
use crate::error::Result;

/// An expert that is predicted for this many rows is as good as certain.
const CERTAIN: usize = 3;
/// It takes this many experts at once to occupy a large GPU.
const FULL_GROUP: usize = 32;
/// The CPU takes no more at once, as nothing else is started meanwhile.
const CPU_GROUP: usize = 4;

pub struct Experts {
    streamer: Rc<Streamer>,
    catalog: Arc<Catalog>,
    staging: StagingBuffers,
    layers: Vec<ExpertCache>,
    /// For each expert of each layer, once it has been looked at.
    may_be_tiny: Vec<Vec<Cell<Option<bool>>>>,
    /// How many experts in staging buffers are worth waiting for, to run together.
    group: usize,
    prefetches: bool,
    /// Whether each has a slot where kernels can read it.
    pub all_stay: bool,
    /// Whether that is on a GPU, each layer's in one buffer, and none would have to be downloaded.
    pub all_fit: bool,
    /// What the next layer will probably want.
    prefetched: PendingExperts,
    /// Their staging buffers are taken until their transfers end.
    unwanted: Vec<PendingTile>,
}

/// The experts that one layer of one batch is waiting for, by how far they have come.
#[derive(Default)]
pub struct PendingExperts {
    set: usize,
    /// Of the batch. None, once the CPU has turned its experts down.
    tokens: usize,
    unread: VecDeque<(usize, Priority)>,
    /// On the host, but wanted on the device.
    unsent: VecDeque<(usize, Tile)>,
    in_flight: Vec<(usize, PendingTile)>,
    ready: Vec<(usize, Tile)>,
    for_cpu: Vec<(usize, Tile)>,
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
        let may_be_tiny = catalog.experts.iter().map(|experts| vec![Cell::default(); experts.len()]).collect();
        let prefetches = plan.prefetches;
        let info = streamer.backend.info();
        let at_hand = if plan.device_budget.is_some() { plan.experts_on_device } else { plan.experts_on_host };
        let all_stay = at_hand == catalog.expert_count();
        let all_fit = all_stay
            && info.memory != Memory::Host
            && catalog.expert_format == Format::Mxfp4
            && catalog.experts.first().is_some_and(|all| all.len() * room_for(bytes) <= info.largest_buffer)
            && catalog.experts.iter().flatten().flatten().all(|span| span.is_held_by(&*streamer.source));
        Ok(Self {
            streamer,
            catalog,
            staging,
            layers,
            may_be_tiny,
            group,
            prefetches,
            all_stay,
            all_fit,
            prefetched,
            unwanted,
        })
    }

    /// Where each of a layer's then lies, if [all fit](Self::all_fit). Only empty slots are written, so kernels may be running.
    pub fn load_all(&mut self, set: ExpertSet) -> Result<Vec<WeightSlice>> {
        let all = 0..self.catalog.experts[set.0].len();
        let mut pending = self.request(set, &all.clone().map(|expert| (expert, 0.0)).collect::<Vec<_>>(), 1);
        self.for_each_group(&mut pending, true, |_| Ok(true))?;
        Ok(all.map(|expert| self.layers[set.0].content(expert).expect("it has a slot").clone()).collect())
    }

    /// Starts reading. `wanted` has each expert's share of the rows.
    ///
    /// The routes that name these experts were read back, so no kernel can still be using a slot. A wrong prefetch may
    /// still be on its way from one to the device, but nothing reads that copy.
    pub fn request(&mut self, set: ExpertSet, wanted: &[(usize, f32)], tokens: usize) -> PendingExperts {
        self.layers[set.0].admit(wanted);
        let mut pending = PendingExperts::of(set, tokens);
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

    /// Between layers. What was prefetched is given up, as it may lie in the areas that these replace.
    pub fn set_borrowed_staging(&mut self, areas: Vec<WeightSlice>) {
        (self.prefetched, self.unwanted) = Default::default();
        self.staging.set_borrowed(areas);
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
        let mut prefetched = PendingExperts::of(set, pending.tokens);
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

    /// Calls `use_group` until it has had each requested expert once, in whatever order they arrive. Those that are left to
    /// the CPU are given where they lie, and are given again on the device if it then says that they were not done.
    /// Unless it `waits`, it leaves those, and any that have yet to come, for another call.
    pub fn for_each_group(
        &mut self,
        pending: &mut PendingExperts,
        waits: bool,
        mut use_group: impl FnMut(ExpertGroup) -> Result<bool>,
    ) -> Result<()> {
        loop {
            self.collect(pending)?;
            self.start(pending);
            // Groups shrink towards the end, so that little is left to do once the last expert is in.
            let is_enough = pending.ready.len() >= self.group.min(pending.in_flight.len());
            if pending.ready.last().is_some_and(|(_, last)| is_enough || !last.is_staged()) {
                use_group(ExpertGroup::of(&take_group(&mut pending.ready, usize::MAX)))?;
            } else if !waits {
                return Ok(());
            } else if !pending.for_cpu.is_empty() {
                self.streamer.backend.fence();
                let tiles = take_group(&mut pending.for_cpu, CPU_GROUP);
                if !use_group(ExpertGroup::of(&tiles))? {
                    pending.tokens = 0;
                    pending.unsent.extend(tiles.into_iter().chain(pending.for_cpu.drain(..)));
                }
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
        let cache = &self.layers[pending.set];
        // Where the CPU may take an expert, that is decided when it is wanted and on the host.
        let is_helped = self.streamer.helper_for(pending.tokens).is_some();
        let is_for_the_device = |expert| !is_helped || cache.has_slot_on_the_device(expert);
        while onward
            && (priority == Priority::Now || !is_helped)
            && let Some((expert, tile)) = pending.unsent.pop_front()
        {
            if !is_for_the_device(expert) && self.is_for_the_cpu(expert, &tile, pending) {
                pending.for_cpu.push((expert, tile));
            } else if self.staging.has_one_on_the_device() {
                pending.in_flight.push((expert, self.streamer.send(tile, &self.staging, priority)));
            } else {
                pending.unsent.push_front((expert, tile));
                break;
            }
        }
        while let Some(&(expert, own_priority)) = pending.unread.front() {
            // A prefetch has no slot of its own: one that it had could be given away while it is read.
            let slot = cache.slot_on_the_host(expert).filter(|_| priority == Priority::Now);
            let spans = &self.catalog.experts[pending.set][expert];
            let onward = onward && is_for_the_device(expert);
            let Some(in_flight) = self.streamer.fetch(spans, slot, &self.staging, own_priority, onward) else { return };
            pending.in_flight.push((expert, in_flight));
            pending.unread.pop_front();
        }
    }

    fn is_for_the_cpu(&self, expert: usize, tile: &Tile, pending: &PendingExperts) -> bool {
        let Catalog { expert_bytes: bytes, expert_weights: weights, expert_format: format, .. } = *self.catalog;
        let Some(helper) = self.streamer.helper_for(pending.tokens) else { return false };
        let own = helper.seconds(Work::Experts, (pending.for_cpu.len() + 1) * bytes, pending.tokens);
        let look = || (0..3).any(|matrix| may_be_tiny(&tile.slice.after(matrix * bytes / 3), format, weights / 3));
        let known = &self.may_be_tiny[pending.set][expert];
        helper.takes(Work::Experts, pending.tokens, [own, self.streamer.io.seconds_to_send(bytes)]) && {
            known.set(known.get().or_else(|| Some(look())));
            known.get() == Some(false)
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

/// The last of some experts, with up to so many in all that share its buffer.
fn take_group(tiles: &mut Vec<(usize, Tile)>, most: usize) -> Vec<(usize, Tile)> {
    let buffer = tiles[tiles.len() - 1].1.slice.buffer.clone();
    tiles.extract_if(.., |(_, tile)| Rc::ptr_eq(&tile.slice.buffer, &buffer)).take(most).collect()
}

impl ExpertGroup {
    fn of(tiles: &[(usize, Tile)]) -> Self {
        let experts = tiles.iter().map(|(id, tile)| (*id, tile.slice.offset)).collect();
        Self { buffer: tiles[0].1.slice.buffer.clone(), experts }
    }
}

impl PendingExperts {
    fn of(set: ExpertSet, tokens: usize) -> Self {
        let (unread, unsent, in_flight, ready, for_cpu) = Default::default();
        Self { set: set.0, tokens, unread, unsent, in_flight, ready, for_cpu }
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
