//! Shares out memory: what a sweep needs to run at all, then the spine, then experts. Pure logic.

use moonwell_storage::BLOCK;

use super::catalog::{Band, Catalog, Role};
use super::machine::Machine;
use super::pool::Pool;
use super::supply::room_for;
use super::work::{Footprint, Work};
use crate::backend::{Memory, Tier};
use crate::error::{Error, Result, size};
use crate::settings::Settings;

/// For what the plan does not count one by one: the allocator's slack, the driver, a thread's stack and scratch.
const HOST_MARGIN: u64 = 64 << 20;
const THREAD_MARGIN: u64 = 3 << 20;
const DEVICE_MARGIN: u64 = 256 << 20;
/// A card's driver keeps records of the host's memory that it maps: up to a part in so many.
const DRIVER_SHARE: u64 = 500;
/// The fewest slots that let a read overlap with arithmetic, and the most that are of any use.
const SPINE_SLOTS: (u64, u64) = (2, 8);
const EXPERT_SLOTS: (u64, u64) = (2, 32);
/// A sweep of this many rows spends so long on attention that slots for the experts that come next pay.
const WIDE_SWEEP: usize = 1024;
/// Once the host has this many times the card's experts, a few more would spare storage next to nothing.
const HOST_TO_CARD: usize = 5;

/// Requests get a part in so many of the host's memory, within these bounds, and so does decoding images.
const REQUEST_SHARE: u64 = 64;
const REQUEST_BYTES: (u64, u64) = (24 << 20, 512 << 20);

/// What is set aside on the host for requests, beside their state.
#[derive(Clone, Copy, Debug)]
pub struct RequestMemory {
    /// For their bodies, tokens, grammars and replies.
    pub held: usize,
    /// For decoding one image.
    pub decoding: usize,
}

impl RequestMemory {
    fn reserve(host: &mut Pool, footprint: &Footprint, settings: &Settings) -> Self {
        let usual = (host.budget / REQUEST_SHARE).clamp(REQUEST_BYTES.0, REQUEST_BYTES.1) as usize;
        let with_grammars = usual + 2 * footprint.grammar;
        let memory = match settings.workload {
            Some(workload) => {
                Self { held: if workload.is_guided { with_grammars } else { 0 }, decoding: workload.decoding_bytes }
            }
            None if settings.is_typed => Self { held: 0, decoding: 0 },
            None => Self { held: with_grammars, decoding: if footprint.image_token > 0 { usual } else { 0 } },
        };
        host.taken += (memory.held + memory.decoding) as u64;
        memory
    }

    /// With what the weights have left, less a quarter for what the allocator keeps of it.
    fn with_spare(self, spare: u64) -> Self {
        let spare = spare as usize / 4 * 3;
        let for_images = if self.decoding > 0 { spare / 2 } else { 0 };
        Self { held: self.held + spare - for_images, decoding: self.decoding + for_images }
    }
}

/// Whole rows of one matrix of the spine.
#[derive(Clone, Debug)]
pub struct SpineTile {
    pub matrix: usize,
    pub band: Band,
    /// The vision tower's tiles come the same way, but are no part of the spine.
    pub is_spine: bool,
    /// `None` if it is read for every sweep.
    pub home: Option<Tier>,
}

/// How many tiles can be on their way at once. The card's slots are for a discrete GPU.
#[derive(Clone, Copy, Debug)]
pub struct SlotCounts {
    pub host: usize,
    pub card: usize,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub host_budget: u64,
    pub device_budget: Option<u64>,
    pub warnings: Vec<String>,
    pub footprint: Footprint,
    pub work: Work,
    pub requests: RequestMemory,
    /// What a second row adds to a sweep's time, as a share of it.
    pub row_cost: f32,

    pub tiles: Vec<SpineTile>,
    pub tile_bytes: usize,
    /// With one slot, nothing is read ahead.
    pub spine_slots: SlotCounts,
    pub expert_slots: SlotCounts,
    pub experts_on_device: usize,
    pub experts_on_host: usize,
    /// Whether the card keeps the most used of the host's experts, which spares the link, rather than further ones.
    pub card_repeats_host: bool,
    /// Whether the next layer's experts are guessed, and read while storage has nothing else to do.
    pub guesses: bool,
}

impl Plan {
    pub fn new(catalog: &Catalog, footprint: &Footprint, machine: &Machine, settings: &Settings) -> Result<Self> {
        let (host_budget, device_budget, warnings) = budgets(machine, settings);
        let mut tiles = cut(catalog, settings.tile_bytes);
        let tile_bytes = tiles.iter().map(|tile| tile.band.span.len).max().unwrap_or(0);
        let (tile_room, expert_room) = (room_for(tile_bytes), room_for(catalog.expert_bytes));
        let largest = tile_room.max(expert_room);
        if largest > machine.device.largest_buffer {
            let name = &machine.device.name;
            return Err(Error::Device(format!("{name} cannot bind a tile of {}", size(largest as u64))));
        }

        // The least that works is set aside first, so that extras can never be why the budget fails.
        let least_slots = SPINE_SLOTS.0 * tile_room as u64 + EXPERT_SLOTS.0 * expert_room as u64;
        let margin = HOST_MARGIN + machine.threads as u64 * THREAD_MARGIN + (tiles.len() * BLOCK) as u64;
        let mut host = Pool { budget: host_budget, taken: machine.in_use + margin + least_slots };
        // The checksums of blocks, should they have to be kept in memory.
        host.taken += catalog.bytes() as u64 >> 15;
        let requests = RequestMemory::reserve(&mut host, footprint, settings);
        let mut device = device_budget.map(|budget| Pool { budget, taken: DEVICE_MARGIN + least_slots });
        let work = Work::reserve(device.as_mut().unwrap_or(&mut host), catalog, footprint, machine, settings);
        if device.is_some() {
            let passing_through = work.sweep_rows * footprint.embedded_row + work.sequences * footprint.logits;
            host.taken += passing_through as u64 + host_budget / DRIVER_SHARE;
        }
        host.check("memory", "--memory")?;
        device.iter().try_for_each(|device| device.check("GPU memory", "--gpu-memory"))?;

        let mut slots = |each, (least, most): (u64, u64), on_card: u64| {
            let more = host.take(each, 16, (0, most - least));
            let most_on_card = on_card * (least + more as u64);
            let card = device.as_mut().map(|device| device.take(each, 16, (0, most_on_card - least)));
            SlotCounts { host: least as usize + more, card: card.map_or(0, |more| least as usize + more) }
        };
        let is_wide = work.sweep_rows >= WIDE_SWEEP;
        let mut expert_slots = slots(expert_room, EXPERT_SLOTS, if is_wide { 3 } else { 1 });
        let spine_slots = slots(tile_room, if settings.read_ahead { SPINE_SLOTS } else { (1, 1) }, 1);

        let mut allowed = settings.weight_memory.unwrap_or(u64::MAX);
        let mut pools = [(Tier::Device, device.map_or(0, |device| device.left())), (Tier::Host, host.left())];
        let is_candidate = |tile: &SpineTile| {
            tile.is_spine && settings.pinned_layers.is_none_or(|n| catalog.matrices[tile.matrix].layer < n)
        };
        for (tier, left) in &mut pools {
            // Guessing uses routers out of turn, and so needs them on the card.
            for only_routers in [true, false].into_iter().skip(usize::from(*tier == Tier::Host)) {
                let is_due = |tile: &SpineTile| !only_routers || catalog.matrices[tile.matrix].role == Role::Router;
                let homeless =
                    tiles.iter_mut().filter(|tile| tile.home.is_none() && is_candidate(tile) && is_due(tile));
                let placed = spread(homeless.collect(), *tier, allowed.min(*left));
                (*left, allowed) = (*left - placed, allowed - placed);
            }
        }
        let mut homeless_experts = catalog.expert_count() as u64;
        // Until the spine is resident, reading it ahead keeps storage busy.
        let room = allowed.min(pools[0].1 + pools[1].1) / expert_room as u64;
        let guesses = settings.guesses
            && tiles.iter().all(|tile| tile.home.is_some() || !tile.is_spine)
            && room < homeless_experts;
        if guesses && is_wide {
            let half_a_layer = homeless_experts / catalog.experts.len() as u64 / 2;
            let more = half_a_layer.min(pools[1].1 / 10 / expert_room as u64);
            (expert_slots.host, pools[1].1) =
                (expert_slots.host + more as usize, pools[1].1 - more * expert_room as u64);
        }
        let [experts_on_device, experts_on_host] = pools.map(|(_, left)| {
            let count = homeless_experts.min(allowed.min(left) / expert_room as u64);
            (homeless_experts, allowed) = (homeless_experts - count, allowed - count * expert_room as u64);
            count as usize
        });

        let plan = Self {
            host_budget,
            device_budget,
            warnings,
            footprint: *footprint,
            work,
            requests: requests.with_spare(pools[1].1 - (experts_on_host * expert_room) as u64),
            row_cost: 0.0,
            tiles,
            tile_bytes,
            spine_slots,
            expert_slots,
            experts_on_device,
            experts_on_host,
            card_repeats_host: homeless_experts > 0 && experts_on_host > HOST_TO_CARD * experts_on_device,
            guesses,
        };
        Ok(Self { row_cost: plan.row_cost(catalog, machine), ..plan })
    }

    /// At typical rates, as only the ratio matters.
    fn row_cost(&self, catalog: &Catalog, machine: &Machine) -> f32 {
        let (storage, cores) = (7e9, machine.threads as f32);
        let (memory, peak) =
            if machine.device.memory == Memory::Host { ((1e10 * cores).min(1e11), 3e10 * cores) } else { (4e11, 5e12) };
        let missed = 1.0 - self.experts() as f32 / catalog.expert_count().max(1) as f32;
        let experts =
            (catalog.experts.len() * catalog.chosen * catalog.expert_bytes) as f32 * (missed / storage + 1.0 / memory);
        let spine = self.spine_in(None) as f32 / storage + catalog.spine_bytes() as f32 / memory;
        let arithmetic = 2.0 * catalog.weights_of_a_row() as f32 / peak;
        // The next token shares a third of its experts with this one.
        (experts * 2.0 / 3.0 + arithmetic) / (spine + experts + arithmetic)
    }

    /// How many different ones have homes.
    pub fn experts(&self) -> usize {
        self.experts_on_host + if self.card_repeats_host { 0 } else { self.experts_on_device }
    }

    /// The bytes of the spine that have this home.
    pub fn spine_in(&self, home: Option<Tier>) -> u64 {
        self.tiles.iter().filter(|tile| tile.is_spine && tile.home == home).map(|tile| tile.band.span.len as u64).sum()
    }
}

/// The host's budget, a discrete GPU's, and what is risky about them.
fn budgets(machine: &Machine, settings: &Settings) -> (u64, Option<u64>, Vec<String>) {
    let mut warnings = Vec::new();
    let mut choose = |asked: Option<u64>, safe: u64, flag: &str| {
        if let Some(asked) = asked.filter(|&asked| asked > safe) {
            let (asked, safe) = (size(asked), size(safe));
            warnings
                .push(format!("{flag} {asked} is over the {safe} that is safe here, and may be far slower or fail"));
        }
        asked.unwrap_or(safe)
    };
    let safe = machine.safe_ceiling();
    let (host, device) = match machine.device.memory {
        Memory::Host => (choose(settings.memory, safe, "--memory"), None),
        Memory::Unified(limit) => {
            let host = choose(settings.memory, safe.min(limit.unwrap_or(safe)), "--memory");
            (host.min(settings.gpu_memory.unwrap_or(host)), None)
        }
        Memory::Discrete { free, mappable } => (
            choose(settings.memory, mappable.map_or(safe, |bytes| safe.min(bytes / 20 * 19)), "--memory"),
            Some(choose(settings.gpu_memory, free / 20 * 19, "--gpu-memory")),
        ),
    };
    (host, device, warnings)
}

fn cut(catalog: &Catalog, tile_bytes: usize) -> Vec<SpineTile> {
    let tiles = catalog.matrices.iter().enumerate().flat_map(|(matrix, entry)| {
        let bands = if entry.converted.is_empty() { entry.cut(tile_bytes) } else { entry.converted.clone() };
        bands.into_iter().map(move |band| SpineTile { matrix, band, is_spine: entry.role != Role::Vision, home: None })
    });
    tiles.collect()
}

/// Gives homes to tiles evenly along the sweep, so that there is always something to read ahead, and returns the
/// bytes placed.
fn spread(mut tiles: Vec<&mut SpineTile>, tier: Tier, room: u64) -> u64 {
    let total: u128 = tiles.iter().map(|tile| tile.band.span.len as u128).sum();
    let (mut seen, mut placed) = (0, 0);
    // The second round fills what the first left over.
    for is_even in [true, false] {
        for tile in tiles.iter_mut().filter(|tile| tile.home.is_none()) {
            let len = tile.band.span.len as u64;
            seen += u128::from(len);
            if placed + len <= if is_even { (seen * u128::from(room) / total) as u64 } else { room } {
                (tile.home, placed) = (Some(tier), placed + len);
            }
        }
    }
    placed
}
