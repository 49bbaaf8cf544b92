//! Shares out memory: what a batch needs to run at all, then the spine, then experts. Pure logic.

use moonwell_storage::BLOCK;

use super::budget::{Budget, Help, Workload};
use super::catalog::{Catalog, MatrixEntry, Owner, Role, RowBlock};
use super::cost::SweepCost;
use super::machine::{Machine, Member};
use super::pool::Pool;
use super::streamer::room_for;
use super::workspace::{Footprint, Workspace};
use crate::backend::{Memory, Tier};
use crate::error::{Error, Result, size};

/// For what the plan does not count one by one: the allocator's slack, the driver, a thread's stack and scratch.
const HOST_MARGIN: u64 = 64 << 20;
/// With AVX-512, a thread decodes 4.3 MB of K3's deepest matrix at a time.
const THREAD_MARGIN: u64 = 5 << 20;
const DEVICE_MARGIN: u64 = 256 << 20;
/// A device's driver keeps records of the host's memory that it maps: up to a part in so many.
const DRIVER_SHARE: u64 = 500;
/// The fewest staging buffers that let a read overlap with arithmetic, and the most that are of any use.
const SPINE_STAGING: (u64, u64) = (2, 8);
const EXPERT_STAGING: (u64, u64) = (2, 32);
/// Unequal drives are all kept busy only if one can read a whole layer's spine while the others read experts.
const SPREAD_STAGING: (u64, u64) = (2, 16);
/// A batch of this many tokens spends so long on attention that staging buffers for the experts that come next pay.
pub const WIDE_BATCH: usize = 1024;
/// It reads again a part in so many of the device's spine at most, to have their slots for staging.
const LENT_SHARE: usize = 10;
/// Once the host has this many times the device's experts, a few more would spare storage next to nothing.
const HOST_TO_DEVICE: usize = 5;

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
    const NONE: Self = Self { held: 0, decoding: 0 };

    fn reserve(host: &mut Pool, footprint: &Footprint, workload: Workload) -> Self {
        let usual = (host.budget / REQUEST_SHARE).clamp(REQUEST_BYTES.0, REQUEST_BYTES.1) as usize;
        let with_grammars = usual + 2 * footprint.grammar;
        let decoding = if footprint.image_token > 0 { usual } else { 0 };
        let memory = match workload.only {
            Some(only) => {
                Self { held: if only.is_constrained { with_grammars } else { 0 }, decoding: only.decoding_bytes }
            }
            None if workload.is_typed => Self { held: 0, decoding: decoding.min(REQUEST_BYTES.1 as usize / 2) },
            None => Self { held: with_grammars, decoding },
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

/// Whole rows of one matrix. The vision tower's and a drafter's come the same way as the spine's.
#[derive(Clone, Debug)]
pub struct SpineTile {
    pub matrix: usize,
    pub row_block: RowBlock,
    pub weights: usize,
    pub role: Role,
    pub owner: Owner,
    /// `None` if it is read for every batch.
    pub tier: Option<Tier>,
    /// Whether its slot stages experts during a wide batch, which then reads it from storage.
    pub is_lent: bool,
}

/// How many tiles can be on their way at once. The device's staging buffers are for a discrete GPU.
#[derive(Clone, Copy, Debug)]
pub struct StagingCounts {
    pub host: usize,
    pub device: usize,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub host_budget: u64,
    pub device_budget: Option<u64>,
    pub warnings: Vec<String>,
    pub footprint: Footprint,
    pub workspace: Workspace,
    pub requests: RequestMemory,
    pub cost: SweepCost,

    pub tiles: Vec<SpineTile>,
    pub tile_bytes: usize,
    /// With one staging buffer, nothing is read ahead.
    pub spine_staging: StagingCounts,
    pub expert_staging: StagingCounts,
    pub experts_on_device: usize,
    pub experts_on_host: usize,
    /// Whether the device keeps the most used of the host's experts, which spares copies, rather than further ones.
    pub device_repeats_host: bool,
    /// Whether the next layer's experts are predicted, and read while storage has nothing else to do.
    pub prefetches: bool,
    /// Whether BF16 tiles that stay on the host are packed as they load.
    pub packs: bool,
    /// For arithmetic on the CPU.
    pub threads: usize,
    /// If the CPU works beside the GPU.
    pub helper: Option<Help>,
    pub link_rate: Option<u64>,
}

impl Plan {
    pub fn new(catalog: &Catalog, footprint: &Footprint, machine: &Machine, budget: &Budget) -> Result<Self> {
        let mut tiles = cut(catalog, budget.tile_bytes);
        let tile_bytes = tiles.iter().map(|tile| tile.row_block.span.len).max().unwrap_or(0);
        let [tile_room, expert_room] = [tile_bytes, catalog.expert_bytes].map(room_for);
        if tile_room.max(expert_room) > machine.device.largest_buffer {
            let largest = size(tile_room.max(expert_room) as u64);
            return Err(Error::Device(format!("{} cannot bind a tile of {largest}", machine.device.name)));
        }

        // The least that works is set aside first, so that extras can never be why the budget fails.
        let (mut pools, mut warnings) = Pools::new(machine, budget);
        let wants_help = pools.device.is_some() && budget.help != Help::Off;
        let helper = (wants_help && machine.device.matching_cpu.is_some()).then_some(budget.help);
        if wants_help && helper.is_none() {
            let name = &machine.device.name;
            warnings.push(format!("the CPU will not work beside {name}, as their sums differ in the last bits"));
        }
        let least_staging = SPINE_STAGING.0 * tile_room as u64 + EXPERT_STAGING.0 * expert_room as u64;
        pools.reserve_margins(catalog, machine, tiles.len(), least_staging);
        let requests = match catalog.has_head() {
            true => RequestMemory::reserve(&mut pools.host, footprint, budget.workload),
            false => RequestMemory::NONE,
        };
        let workspace = pools.reserve_workspace(catalog, footprint, machine, budget)?;

        let is_wide = workspace.batch_tokens >= WIDE_BATCH;
        let mut expert_staging = pools.take_staging(expert_room, EXPERT_STAGING, 16, if is_wide { 3 } else { 1 });
        // The link can carry the whole of the next layer while the CPU runs the experts, or many are read for drafts.
        let ahead = if footprint.block > 0 || helper.is_some() { 2 } else { 1 };
        let is_streamed = catalog.spine_bytes() as u64 > pools.left_for_weights();
        let spine_staging = match budget.read_ahead {
            true if is_streamed && catalog.has_unequal_drives => pools.take_staging(tile_room, SPREAD_STAGING, 2, 1),
            true => pools.take_staging(tile_room, SPINE_STAGING, 16, ahead),
            false => pools.take_staging(tile_room, (1, 1), 16, 1),
        };
        pools.place_spine(&mut tiles, catalog, budget.pinned_layers);

        // Until the spine is resident, reading it ahead keeps storage busy.
        let is_resident = tiles.iter().all(|tile| tile.tier.is_some() || tile.owner != Owner::Spine);
        let experts = catalog.expert_count();
        let prefetches =
            budget.prefetches && is_resident && pools.left_for_weights() / (expert_room as u64) < experts as u64;
        if prefetches && is_wide {
            // So that storage and the link both have work during attention.
            let half_a_layer = experts / catalog.experts.len() / 2;
            expert_staging.host += pools.host.take(expert_room, 10, (0, half_a_layer as u64));
            lend(&mut tiles, half_a_layer * expert_room);
        }
        let experts_on_device = pools.place_experts(Tier::Device, experts, expert_room);
        let experts_on_host = pools.place_experts(Tier::Host, experts - experts_on_device, expert_room);
        let all_fit = experts_on_device + experts_on_host == experts;

        let plan = Self {
            host_budget: pools.host.budget,
            device_budget: pools.device.map(|device| device.budget),
            warnings,
            footprint: *footprint,
            workspace,
            requests: requests.with_spare(pools.host.left()),
            cost: SweepCost::default(),
            tiles,
            tile_bytes,
            spine_staging,
            expert_staging,
            experts_on_device,
            experts_on_host,
            device_repeats_host: !all_fit && experts_on_host > HOST_TO_DEVICE * experts_on_device,
            prefetches,
            // A spine that fits a cache gains nothing by fewer bytes, and no GPU that shares memory has been timed.
            packs: catalog.spine_bytes() > 4 * budget.tile_bytes
                && !matches!(machine.device.memory, Memory::Unified(_)),
            threads: machine.threads,
            helper,
            link_rate: budget.link_rate,
        };
        Ok(Self { cost: SweepCost::new(&plan, catalog, machine), ..plan })
    }

    /// The bytes that a member may use on the host, and on a discrete GPU.
    pub fn budgets(machine: &Machine, budget: &Budget) -> (u64, Option<u64>) {
        let (pools, _) = Pools::new(machine, budget);
        (pools.host.budget, pools.device.map(|device| device.budget))
    }

    /// About what it has for weights, whatever its share.
    pub fn room(Member { machine, budget }: &Member) -> u64 {
        let (host, device) = Self::budgets(machine, budget);
        (host.saturating_sub(machine.in_use) + device.unwrap_or(0)).min(budget.weight_memory.unwrap_or(u64::MAX))
    }

    /// How many different ones have slots.
    pub fn experts(&self) -> usize {
        self.experts_on_host + if self.device_repeats_host { 0 } else { self.experts_on_device }
    }

    /// The bytes of a network that are resident there.
    pub fn bytes_in(&self, owner: Owner, tier: Option<Tier>) -> u64 {
        let tiles = self.tiles.iter().filter(|tile| tile.owner == owner && tile.tier == tier);
        tiles.map(|tile| tile.row_block.span.len as u64).sum()
    }

    pub fn spine_in(&self, tier: Option<Tier>) -> u64 {
        self.bytes_in(Owner::Spine, tier)
    }

    pub fn lent_bytes(&self) -> usize {
        self.tiles.iter().filter(|tile| tile.is_lent).map(|tile| tile.row_block.span.len).sum()
    }

    /// Whether nothing need be read twice.
    pub fn holds_all(&self, catalog: &Catalog) -> bool {
        self.spine_in(None) + self.bytes_in(Owner::Drafter, None) == 0 && self.experts() == catalog.expert_count()
    }
}

/// What is left of the host's memory, of a discrete GPU's, and of the cap on weights in the two together.
struct Pools {
    host: Pool,
    device: Option<Pool>,
    for_weights: u64,
}

impl Pools {
    /// With what is risky about the budget.
    fn new(machine: &Machine, budget: &Budget) -> (Self, Vec<String>) {
        let mut warnings = Vec::new();
        let mut choose = |asked: Option<u64>, safe: u64, flag: &str| {
            if let Some(asked) = asked.filter(|&asked| asked > safe) {
                let [asked, safe] = [asked, safe].map(size);
                warnings.push(format!(
                    "{flag} {asked} is over the {safe} that is safe here, and may be far slower or fail"
                ));
            }
            asked.unwrap_or(safe)
        };
        let safe = machine.safe_ceiling();
        let (host, device) = match machine.device.memory {
            Memory::Host => (choose(budget.memory, safe, "--memory"), None),
            Memory::Unified(limit) => {
                let host = choose(budget.memory, safe.min(limit.unwrap_or(safe)), "--memory");
                (host.min(budget.gpu_memory.unwrap_or(host)), None)
            }
            Memory::Discrete { free, mappable } => (
                choose(budget.memory, mappable.map_or(safe, |bytes| safe.min(bytes / 20 * 19)), "--memory"),
                Some(choose(budget.gpu_memory, free / 20 * 19, "--gpu-memory")),
            ),
        };
        let pool = |budget| Pool { budget, taken: 0 };
        let for_weights = budget.weight_memory.unwrap_or(u64::MAX);
        (Self { host: pool(host), device: device.map(pool), for_weights }, warnings)
    }

    fn reserve_margins(&mut self, catalog: &Catalog, machine: &Machine, tiles: usize, staging: u64) {
        let margin = HOST_MARGIN + machine.threads as u64 * THREAD_MARGIN + (tiles * BLOCK) as u64;
        // The checksums of blocks may have to be kept in memory.
        let checksums = catalog.bytes() as u64 >> 15;
        self.host.taken += machine.in_use + margin + staging + checksums;
        self.device.iter_mut().for_each(|device| device.taken += DEVICE_MARGIN + staging);
    }

    /// Fails if the budget has no room for it.
    fn reserve_workspace(
        &mut self,
        catalog: &Catalog,
        footprint: &Footprint,
        machine: &Machine,
        budget: &Budget,
    ) -> Result<Workspace> {
        let pool = self.device.as_mut().unwrap_or(&mut self.host);
        let workspace = Workspace::reserve(pool, catalog, footprint, machine, budget);
        if self.device.is_some() {
            // A draft's logits are only read back and copied, which is a quarter of what a sequence's need.
            let logits = (workspace.sequences + workspace.draft_tokens.div_ceil(4)) * footprint.logits;
            let passing = workspace.batch_tokens * footprint.embedded_token + logits;
            self.host.taken += passing as u64 + self.host.budget / DRIVER_SHARE;
        }
        self.host.check("memory", "--memory")?;
        self.device.iter().try_for_each(|device| device.check("GPU memory", "--gpu-memory"))?;
        Ok(workspace)
    }

    /// Beyond the least, which are reserved already, they get a `fraction` of the host's memory at most. The device gets
    /// up to so many times the host's.
    fn take_staging(&mut self, each: usize, (least, most): (u64, u64), fraction: u64, times: u64) -> StagingCounts {
        let host = least as usize + self.host.take(each, fraction, (0, most - least));
        let more = self.device.as_mut().map(|device| device.take(each, 16, (0, times * host as u64 - least)));
        StagingCounts { host, device: more.map_or(0, |more| least as usize + more) }
    }

    fn left_for_weights(&self) -> u64 {
        self.for_weights.min(self.host.left() + self.device.as_ref().map_or(0, Pool::left))
    }

    /// `place` is told the room for weights in a tier, and says how much of it was used.
    fn fill(&mut self, tier: Tier, place: impl FnOnce(u64) -> u64) -> u64 {
        let Some(pool) = (if tier == Tier::Host { Some(&mut self.host) } else { self.device.as_mut() }) else {
            return 0;
        };
        let placed = place(self.for_weights.min(pool.left()));
        pool.taken += placed;
        self.for_weights -= placed;
        placed
    }

    fn place_spine(&mut self, tiles: &mut [SpineTile], catalog: &Catalog, pinned_layers: Option<usize>) {
        let head = catalog.head();
        let has_drafter = head + 1 < catalog.matrices.len();
        let is_allowed = |tile: &SpineTile| match tile.owner {
            Owner::Vision => false,
            Owner::Spine => pinned_layers.is_none_or(|layers| catalog.matrices[tile.matrix].layer < layers),
            Owner::Drafter => true,
        };
        // Prefetching uses routers out of turn, and so needs them on the device.
        let is_router = |tile: &SpineTile| tile.role == Role::Router;
        // A drafter is smaller in memory than in storage, and reads the head a second time.
        let is_drafters = |tile: &SpineTile| tile.owner == Owner::Drafter;
        let is_head = |tile: &SpineTile| has_drafter && tile.matrix == head;
        let turns: [&dyn Fn(&SpineTile) -> bool; 4] = [&is_router, &is_drafters, &is_head, &|_| true];
        for (tier, turns) in [(Tier::Device, &turns[..]), (Tier::Host, &turns[1..])] {
            for is_due in turns {
                let due = tiles.iter_mut().filter(|tile| tile.tier.is_none() && is_allowed(tile) && is_due(tile));
                self.fill(tier, |room| spread(due.collect(), tier, room));
            }
        }
    }

    fn place_experts(&mut self, tier: Tier, most: usize, each: usize) -> usize {
        self.fill(tier, |room| (most.min(room as usize / each) * each) as u64) as usize / each
    }
}

fn cut(catalog: &Catalog, tile_bytes: usize) -> Vec<SpineTile> {
    let tiles = catalog.matrices.iter().enumerate().filter(|(_, it)| catalog.holds(it.owner, it.layer)).flat_map(
        |(matrix, entry)| {
            let row_blocks = if entry.converted.is_empty() { entry.cut(tile_bytes) } else { entry.converted.clone() };
            let MatrixEntry { role, owner, outputs, ref span, .. } = *entry;
            row_blocks.into_iter().map(move |row_block| {
                let weights = span.len / 2 / outputs * row_block.rows.len();
                SpineTile { matrix, row_block, weights, role, owner, tier: None, is_lent: false }
            })
        },
    );
    tiles.collect()
}

/// Chooses up to so many bytes of the device's tiles, evenly along the layers. Only a few tiles are read ahead, so a
/// small one would take the turn of a large one.
fn lend(tiles: &mut [SpineTile], most: usize) {
    let len = |tile: &SpineTile| tile.row_block.span.len;
    let kind = (Some(Tier::Device), Role::Plain, Owner::Spine);
    let tiles: Vec<_> = tiles.iter_mut().filter(|tile| (tile.tier, tile.role, tile.owner) == kind).collect();
    let largest = tiles.iter().map(|tile| len(tile)).max().unwrap_or(0);
    let share = tiles.iter().map(|tile| len(tile)).sum::<usize>().div_ceil(most.max(1)).max(LENT_SHARE);
    let (mut seen, mut lent) = (0, 0);
    for tile in tiles {
        seen += len(tile);
        tile.is_lent = 2 * len(tile) > largest && lent + len(tile) <= seen / share;
        lent += usize::from(tile.is_lent) * len(tile);
    }
}

/// Gives slots to tiles evenly along the layers, so that there is always something to read ahead, and returns the
/// bytes placed.
fn spread(mut tiles: Vec<&mut SpineTile>, tier: Tier, room: u64) -> u64 {
    let total: u128 = tiles.iter().map(|tile| tile.row_block.span.len as u128).sum();
    let mut seen = 0;
    let mut placed = 0;
    // The second round fills what the first left over.
    for is_even in [true, false] {
        for tile in tiles.iter_mut().filter(|tile| tile.tier.is_none()) {
            let len = tile.row_block.span.len as u64;
            seen += u128::from(len);
            if placed + len <= if is_even { (seen * u128::from(room) / total) as u64 } else { room } {
                tile.tier = Some(tier);
                placed += len;
            }
        }
    }
    placed
}
