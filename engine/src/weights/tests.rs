//! The memory plan, for machines that are only described.

use std::sync::Arc;

use moonwell_storage::Folder;

use super::streamer::room_for;
use super::{Machine, Owner};
use crate::backend::{Info, Memory, Tier};
use crate::{Model, Settings, support};

const GB: u64 = 1_000_000_000;

fn machine(gib: u64, memory: Memory) -> Machine {
    let (name, matching_cpu) = ("a device".into(), Some("CPU".into()));
    let device =
        Info { name, largest_buffer: (1 << 31) - 8192, alignment: 16, memory, matching_cpu, ..Info::default() };
    Machine { ram: gib << 30, available: None, cgroup: None, in_use: GB / 5, threads: 8, device }
}

fn tiny() -> Model {
    Model::open(Arc::new(Folder::open(support::fixture("k3-tiny")).unwrap())).unwrap()
}

#[test]
fn macs_stay_under_their_safe_ceilings_and_warn_above_them() {
    let model = tiny();
    for (gib, working_set, ceiling) in
        [(48, 38 * GB, 35..37), (64, 55 * GB, 46..49), (128, 115 * GB, 102..110), (64, 40 * GB, 40..41)]
    {
        let mac = machine(gib, Memory::Unified(Some(working_set)));
        let chosen = model.plan(&mac, &Settings::default()).unwrap();
        assert!(
            ceiling.contains(&(chosen.host_budget / GB)) && chosen.warnings.is_empty(),
            "{gib} GiB: {}",
            chosen.host_budget
        );
        let asked = model.plan(&mac, &Settings { memory: Some(ceiling.end * GB), ..Settings::default() }).unwrap();
        assert_eq!((asked.host_budget, asked.warnings.len()), (ceiling.end * GB, 1));
    }
}

#[test]
fn a_containers_limit_is_the_budget() {
    let contained = Machine { cgroup: Some(2 * GB), available: Some(100 * GB), ..machine(128, Memory::Host) };
    assert_eq!(tiny().plan(&contained, &Settings::default()).unwrap().host_budget, 2 * GB);
}

#[test]
fn the_hosts_budget_is_no_more_than_a_device_can_map() {
    let half = machine(128, Memory::Discrete { free: 24 * GB, mappable: Some(60 * GB) });
    assert_eq!(tiny().plan(&half, &Settings::default()).unwrap().host_budget, 57 * GB);
}

#[test]
fn pinned_layers_are_the_first_ones() {
    let (model, settings) = (tiny(), Settings { pinned_layers: Some(3), ..Settings::default() });
    for tile in model.plan(&machine(16, Memory::Host), &settings).unwrap().tiles {
        assert_eq!(tile.tier.is_some(), tile.owner == Owner::Spine && model.catalog.matrices[tile.matrix].layer < 3);
    }
}

#[test]
fn k3_fits_each_budget_with_its_spine_first_and_spread_out() {
    let Some(data) = support::k3_data() else { return };
    let (_folder, model) = crate::checkpoint::tests::published(&data);
    let (expert, spine) = (room_for(model.catalog.expert_bytes) as u64, 111 * GB);
    let machines = [
        (12, Memory::Host),
        (64, Memory::Unified(None)),
        (128, Memory::Discrete { free: 24 * GB, mappable: None }),
        (512, Memory::Discrete { free: 80 * GB, mappable: None }),
    ];
    for (gib, memory) in machines {
        let plan = model.plan(&machine(gib, memory), &Settings::default()).unwrap();
        let staging = (plan.spine_staging.host * plan.tile_bytes) as u64 + plan.expert_staging.host as u64 * expert;
        let host = plan.spine_in(Some(Tier::Host)) + plan.experts_on_host as u64 * expert;
        let device = plan.spine_in(Some(Tier::Device)) + plan.experts_on_device as u64 * expert;
        assert!(host + staging < plan.host_budget && device <= plan.device_budget.unwrap_or(0), "{gib} GiB");
        let requests = (plan.requests.held + plan.requests.decoding) as u64;
        assert!(
            host + device + requests > (plan.host_budget + plan.device_budget.unwrap_or(0)) / 10 * 6,
            "{gib} GiB goes unused"
        );
        assert!(
            plan.tile_bytes <= 64 << 20 && plan.workspace.context >= 4000 && plan.workspace.batch_tokens >= 256,
            "{gib} GiB"
        );
        assert_eq!(plan.experts_on_host > 4, plan.spine_in(None) == 0, "{gib} GiB");

        let streamed = plan.spine_in(None) as f64 / spine as f64;
        let tiles: Vec<_> = plan.tiles.iter().filter(|tile| tile.owner == Owner::Spine).collect();
        for tenth in tiles.chunks(tiles.len().div_ceil(10)) {
            let bytes = |all: bool| {
                tenth.iter().filter(|t| all || t.tier.is_none()).map(|t| t.row_block.span.len as f64).sum::<f64>()
            };
            assert!((bytes(false) / bytes(true) - streamed).abs() < 0.03, "{gib} GiB is not spread evenly");
        }
    }
    let small = Settings { memory: Some(GB / 2), ..Settings::default() };
    assert!(model.plan(&machine(64, Memory::Host), &small).unwrap_err().to_string().contains("raise --memory"));
}

#[test]
fn a_card_lends_a_tenth_of_its_spine_at_most_and_only_if_wide_batches_prefetch() {
    let model = Model::open(crate::registry().open(crate::SYNTHETIC_K3).unwrap()).unwrap();
    let card = |ram, free| machine(ram, Memory::Discrete { free: free * GB, mappable: None });
    let long = Settings::default().expecting(4096, 1000, 1);
    for (ram, free) in [(256, 24), (128, 80), (128, 140)] {
        let plan = model.plan(&card(ram, free), &long).unwrap();
        let most = (plan.spine_in(Some(Tier::Device)) / 10).min(448 * room_for(model.catalog.expert_bytes) as u64);
        assert!((most / 5 * 4..=most).contains(&(plan.lent_bytes() as u64)), "{free} GB lend {}", plan.lent_bytes());
    }
    let lent = |machine, settings: &Settings| model.plan(&machine, settings).unwrap().lent_bytes();
    assert_eq!(lent(card(128, 80), &Settings { guesses: false, ..long.clone() }), 0);
    assert_eq!(lent(card(128, 80), &long.expecting(100, 1000, 1)), 0);
    assert_eq!([card(32, 24), machine(256, Memory::Unified(None))].map(|machine| lent(machine, &long)), [0, 0]);
}

#[test]
fn k3s_drafter_and_head_are_resident_on_a_laptop_and_left_out_where_they_would_lose() {
    let location = crate::Location { spine: super::SpineForm::Packed, ..crate::Location::new(crate::SYNTHETIC_K3) };
    let model = crate::Install::open(&crate::registry(), &location).unwrap().model().unwrap();
    let laptop = machine(64, Memory::Unified(None));
    let plan = model.plan(&laptop, &Settings::default()).unwrap();
    assert_eq!(plan.bytes_in(Owner::Drafter, Some(Tier::Host)) / (GB / 10), 24);
    assert!(plan.tiles.iter().all(|tile| tile.matrix < model.catalog.head() || tile.tier.is_some()));

    // Hundreds of replies at once leave no room for drafts.
    let mut batch = Settings { sequences: None, ..Settings::default() };
    batch.expect_batch(500);
    let plan = model.plan(&machine(512, Memory::Unified(None)), &batch).unwrap();
    assert!(model.drafter.unwrap().summary(&plan).starts_with("leaving out"));
}
