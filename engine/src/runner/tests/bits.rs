//! A token's bits depend on neither its company nor where the weights lie.

use super::*;
use crate::backend::gpu::Gpu;
use crate::backend::seeded::Seeded;
use crate::backend::{Memory, Tier};
use crate::weights::{Help, Machine};

/// Feeds texts in random chunks and company, with two batches under way at a time, forks of the sequences going on
/// with other tokens, and chunks dropped half-way. Returns each text's logits.
fn in_turmoil(ex: &mut Executor, model: &Model, texts: &[Vec<u32>], dice: &mut Seeded) -> Vec<Vec<u32>> {
    let network = &model.network;
    let mut caches = vec![KvCache::default(); texts.len()];
    let mut logits = vec![Vec::new(); texts.len()];
    while caches.iter().zip(texts).any(|(cache, text)| cache.len < text.len()) {
        let members: Vec<_> =
            (0..texts.len()).filter(|&i| caches[i].len < texts[i].len() && dice.below(3) > 0).collect();
        let Some(&first) = members.first() else { continue };
        let fork = |tokens: &[u32]| chunk(caches[first].clone(), tokens);
        let (leaver, rival) = (fork(&[5, 6]), fork(&[7, 8, 9]));
        let mut chunks = vec![leaver];
        for &i in &members {
            let (rest, most) = (&texts[i][caches[i].len..], [1, 3, 12, 70][dice.below(4)]);
            chunks.push(chunk(std::mem::take(&mut caches[i]), &rest[..rest.len().min(1 + dice.below(most))]));
        }

        let mut batch = Batch::start(ex, network, chunks, Vec::new()).unwrap();
        let mut other = Batch::start(ex, network, vec![rival], Vec::new()).unwrap();
        for _ in 0..dice.below(network.layers.len()) {
            batch.step(ex, network).unwrap();
            if dice.below(2) == 0 {
                other.step(ex, network).unwrap();
            }
        }
        batch.split(ex, 0);
        for (i, (cache, rows)) in members.into_iter().zip(complete(ex, model, batch, usize::MAX).unwrap()) {
            caches[i] = cache;
            logits[i].extend(bits(&rows));
        }
    }
    logits
}

/// `backends` are one back end set up in different ways.
fn bits_never_change(backends: &[Rc<dyn Backend>]) {
    let mut dice = Seeded::new(11);
    for (preset, some) in [("k3-tiny", [700_000, 2_900_000]), ("linear-tiny", [400_000, 1_200_000])] {
        let (model, meddler) = open(&support::fixture(preset));
        let texts = [110, 37, 5].map(|len| (0..len).map(|_| dice.below(768) as u32).collect::<Vec<_>>());
        let plain = Settings { page: 48, context: Some(512), ..Settings::default() };
        let (ex, _) = &mut model.load(backends[0].clone(), &plain).unwrap();
        let expected: Vec<_> = texts.iter().map(|text| alone(ex, &model, text).unwrap()).collect();

        for (turn, weight_memory) in [Some(0), Some(some[0]), Some(some[1]), None].into_iter().enumerate() {
            for (index, backend) in backends.iter().enumerate() {
                let (tile_bytes, read_ahead) = ([9000, 64 << 20][(turn + index) % 2], dice.below(4) > 0);
                let settings = Settings { weight_memory, tile_bytes, read_ahead, ..plain.clone() };
                let (ex, plan) = &mut model.load(backend.clone(), &settings).unwrap();
                let is_cached = plan.experts_on_device + plan.experts_on_host > 0;
                assert_eq!((plan.spine_in(None) == 0, is_cached), (turn >= 2, turn >= 2), "{preset} {weight_memory:?}");
                meddler.longest_delay.store([0, 400][dice.below(2) | usize::from(turn == 0)], Relaxed);
                let logits = in_turmoil(ex, &model, &texts, &mut dice);
                assert!(logits == expected, "{preset} on {} with {settings:?}", backend.info().name);
            }
        }
    }
}

#[test]
fn bits_never_change_on_the_cpu() {
    bits_never_change(&[cpu(1), cpu(2), cpu(5)]);
}

#[test]
fn bits_never_change_on_the_gpu() {
    let (Some(a), Some(b)) = (gpu(), gpu()) else { return };
    bits_never_change(&[
        Rc::new(a.pretend(Memory::Unified(None))),
        Rc::new(b.pretend(Memory::Discrete { free: 1 << 32, mappable: None })),
    ]);
}

#[test]
fn slots_that_a_wide_batch_borrows_change_no_bits_and_are_filled_again() {
    let Some(gpu) = gpu().map(|gpu| Rc::new(gpu.pretend(Memory::Discrete { free: 1 << 32, mappable: None }))) else {
        return;
    };
    let ((model, meddler), mut dice) = (open(&support::fixture("k3-tiny")), Seeded::new(5));
    let network = &model.network;
    let [wide, narrow] = [1024, 2].map(|len| Vec::from_iter((0..len).map(|_| dice.below(768) as u32)));
    let plain = Settings { context: Some(1100), tile_bytes: 9000, ..Settings::default() };
    let (ex, _) = &mut model.load(gpu.clone(), &plain).unwrap();
    let expected = [&wide, &narrow].map(|tokens| bits(&last_logits(ex, &model, tokens).unwrap()));

    let (ex, plan) = &mut model.load(gpu, &Settings { weight_memory: Some(2_900_000), ..plain }).unwrap();
    let lent = Vec::from_iter(plan.tiles.iter().filter(|tile| tile.is_lent).map(|tile| &tile.row_block.span));
    assert!(plan.lent_bytes() > 8 * crate::weights::room_for(model.catalog.expert_bytes));
    let lent_reads_of_a_narrow_batch = |ex: &mut Executor| {
        meddler.reads.lock().unwrap().clear();
        assert!(bits(&last_logits(ex, &model, &narrow).unwrap()) == expected[1]);
        let reads = meddler.reads.lock().unwrap();
        lent.iter()
            .filter(|span| reads.iter().any(|(file, at, _)| (&file[..], *at) == (&span.file[..], span.offset)))
            .count()
    };
    assert_eq!([(); 2].map(|()| lent_reads_of_a_narrow_batch(ex)), [lent.len(), 0]);

    meddler.longest_delay.store(400, Relaxed);
    let mut batch = Batch::start(ex, network, vec![chunk(KvCache::default(), &wide)], Vec::new()).unwrap();
    // The tiles before the first router go by while the loan lasts, and so are read twice.
    let is_refill = |reads: [usize; 3]| reads[0] == lent.len() && reads[1] < lent.len() / 3 && reads[2] == 0;
    let in_turns = [(); 3].map(|()| {
        (0..3).for_each(|_| _ = batch.step(ex, network).unwrap());
        lent_reads_of_a_narrow_batch(ex)
    });
    assert!(is_refill(in_turns), "{in_turns:?}");
    assert!(bits(&complete(ex, &model, batch, 1).unwrap()[0].1) == expected[0]);

    assert!(bits(&last_logits(ex, &model, &wide).unwrap()) == expected[0]);
    // Half-way through its layers, another fails.
    let middle = lent[lent.len() / 2];
    *meddler.broken.lock().unwrap() = Some((middle.file.to_string(), middle.offset));
    assert!(last_logits(ex, &model, &wide).unwrap_err().to_string().contains("unplugged"));
    *meddler.broken.lock().unwrap() = None;
    let afterwards = [(); 3].map(|()| lent_reads_of_a_narrow_batch(ex));
    assert!(is_refill(afterwards), "{afterwards:?}");
}

#[test]
fn a_gpu_that_has_every_expert_needs_no_routes_back_and_gives_the_same_bits() {
    let (model, meddler) = open(&support::fixture("k3-tiny"));
    meddler.is_local.set(()).unwrap();
    let (network, text) = (&model.network, [5, 300, 41, 700]);
    let settings = Settings { context: Some(512), ..Settings::default() };
    for memory in [Memory::Unified(None), Memory::Discrete { free: 1 << 32, mappable: None }] {
        let Some(gpu) = gpu().map(|gpu| Rc::new(gpu.pretend(memory))) else { return };
        let (ex, _) = &mut model.load(gpu.clone(), &settings).unwrap();
        let calls = (1..99).find(|_| ex.room_for_routes(1).is_some());
        assert!(calls == Some(model.catalog.experts.len()) && ex.room_for_routes(2).is_none());
        let [waiting, late] = [false, true].map(|is_late| {
            let (mut cache, mut ids, mut logits) = (KvCache::default(), Vec::new(), Vec::new());
            for token in text {
                let mut batch = Batch::start(ex, network, vec![chunk(cache, &[token])], Vec::new()).unwrap();
                batch.unread_routes = is_late.then(|| ex.room_for_routes(1).unwrap());
                let early: Vec<_> = network.layers.iter().filter_map(|_| batch.step(ex, network).unwrap()).collect();
                assert_eq!(early.is_empty(), is_late);
                let late = batch.unread_routes.as_ref().map_or(Vec::new(), |routes| gpu.read(routes).unwrap());
                let late = Routes::parse(&late, model.catalog.top_k, model.config.num_experts).unwrap();
                ids.extend(early.into_iter().chain([late]).flat_map(|routes| routes.ids));
                let (next, row) = complete(ex, &model, batch, 1).unwrap().remove(0);
                cache = next;
                logits.extend(bits(&row));
            }
            (ids, logits)
        });
        assert!(waiting == late && late.1 == alone(ex, &model, &text).unwrap());

        // With too little room, or after a failed read, it goes on waiting.
        for weight_memory in [Some(2_900_000), None] {
            let (ex, _) = &mut model.load(gpu.clone(), &Settings { weight_memory, ..settings.clone() }).unwrap();
            let reads = meddler.reads.lock().unwrap().len() as u64;
            meddler.failing.store(weight_memory.map_or(reads + 20, |_| 0), Relaxed);
            assert!((0..99).all(|_| ex.room_for_routes(1).is_none()));
            assert!(late.1 == alone(ex, &model, &text).unwrap());
        }
    }
}

#[test]
fn the_indexer_gives_the_same_bits_in_any_batch() {
    let (model, mut dice) = (open(&support::fixture("k31-tiny")).0, Seeded::new(13));
    let texts = [110, 37, 20].map(|len| (0..len).map(|_| dice.below(768) as u32).collect::<Vec<_>>());
    for backend in both_back_ends() {
        let (ex, _) =
            &mut model.load(backend, &Settings { page: 16, context: Some(512), ..Settings::default() }).unwrap();
        let expected: Vec<_> = texts.iter().map(|text| alone(ex, &model, text).unwrap()).collect();
        assert!(in_turmoil(ex, &model, &texts, &mut dice) == expected);
    }
}

#[test]
fn weights_shared_between_a_card_and_the_host_give_the_same_bits() {
    let Some(gpu) = gpu().map(|gpu| Rc::new(gpu.pretend(Memory::Discrete { free: 1 << 32, mappable: None }))) else {
        return;
    };
    let (model, _) = open(&support::fixture("k3-tiny"));
    let tokens = Case::all("k3-tiny").remove(1).rows();
    let load = |gpu_memory| {
        let settings = Settings { gpu_memory, context: Some(64), sweep_rows: Some(1), ..Settings::default() };
        model.load(gpu.clone(), &settings)
    };
    let expected = alone(&mut load(None).unwrap().0, &model, &tokens).unwrap();
    // Cards that hold a part of the spine, and all of it and a part of the experts.
    let loads = (0..40).filter_map(|step| load(Some((256 << 20) + step * 500_000)).ok());
    let mut splits = Vec::new();
    for (mut ex, plan) in loads.take_while(|(_, plan)| plan.experts_on_host > 0) {
        splits.push((plan.spine_in(Some(Tier::Host)) > 0, plan.experts_on_device > 0));
        for _ in 0..2 {
            assert!(alone(&mut ex, &model, &tokens).unwrap() == expected);
        }
    }
    assert!(splits.contains(&(true, false)) && splits.contains(&(false, true)), "{splits:?}");
}

#[test]
fn a_card_that_repeats_some_of_the_hosts_experts_gives_the_same_bits() {
    let Some(gpu) = gpu().map(|gpu| Rc::new(gpu.pretend(Memory::Discrete { free: 1 << 32, mappable: None }))) else {
        return;
    };
    let ((model, meddler), mut dice) = (open(&support::fixture("k3-tiny")), Seeded::new(12));
    let texts = [40, 23].map(|len| (0..len).map(|_| dice.below(768) as u32).collect::<Vec<_>>());
    let plain = Settings { context: Some(64), sweep_rows: Some(1), ..Settings::default() };
    let (ex, whole) = &mut model.load(gpu.clone(), &plain).unwrap();
    let expected: Vec<_> = texts.iter().map(|text| alone(ex, &model, text).unwrap()).collect();

    let experts = model.catalog.expert_count() * crate::weights::room_for(model.catalog.expert_bytes);
    let weight_memory = Some(whole.spine_in(Some(Tier::Device)) + experts as u64 * 3 / 4);
    let load = |bytes| model.load(gpu.clone(), &Settings { gpu_memory: Some(bytes), weight_memory, ..plain.clone() });
    let loads = (0..400).filter_map(|step| load((256 << 20) + step * 50_000).ok());
    let (ex, plan) = &mut { loads }.find(|(_, plan)| plan.experts_on_device >= model.catalog.experts.len()).unwrap();
    assert!(plan.device_repeats_host && plan.prefetches, "{} and {}", plan.experts_on_device, plan.experts_on_host);
    for delay in [0, 400] {
        meddler.longest_delay.store(delay, Relaxed);
        assert!(in_turmoil(ex, &model, &texts, &mut dice) == expected);
    }
}

/// On texts of up to so many tokens.
fn the_cpu_changes_no_bit(preset: &str, most: usize) {
    let card = |gpu: Gpu| Rc::new(gpu.pretend(Memory::Discrete { free: 1 << 32, mappable: None }));
    let Some((gpu, folder)) = gpu().map(card).zip(support::checkpoint(preset)) else { return };
    let model = Model::open(Arc::new(Folder::open(folder).unwrap())).unwrap();
    let tile_bytes = (model.catalog.spine_bytes() / 100).clamp(20_000, 64 << 20);
    let plain = Settings { context: Some(512), sweep_rows: Some(1), tile_bytes, ..Settings::default() };
    let texts: Vec<_> = Case::all(preset).iter().map(|case| case.rows().into_iter().take(most).collect()).collect();
    let (ex, _) = &mut model.load(gpu.clone(), &Settings { cpu_helps: false, ..plain.clone() }).unwrap();
    let expected: Vec<_> = texts.iter().map(|text: &Vec<_>| alone(ex, &model, text).unwrap()).collect();
    // The smallest card that will do, behind a slow link.
    let on = |bytes| Settings { gpu_memory: Some(bytes), link_rate: Some(10_000 * tile_bytes as u64), ..plain.clone() };
    let sizes = (0..).map(|step| (256 << 20) + step * 5 * tile_bytes as u64);
    let smallest = sizes.map(on).find(|it| model.plan(&Machine::here(gpu.info(), 1), it).is_ok()).unwrap();
    for help in [Help::Off, Help::WhereQuicker, Help::AtRandom(1)] {
        let (ex, plan) = &mut model.load(gpu.clone(), &Settings { help, ..smallest.clone() }).unwrap();
        assert!(plan.spine_in(Some(Tier::Host)) > 0 && plan.experts_on_host > 0 && plan.packs);
        assert!(in_turmoil(ex, &model, &texts, &mut Seeded::new(14)) == expected, "{preset}, {help:?}");
        println!("{preset}, {help:?}: the CPU multiplied {} bytes", ex.now().counters.helped);
        assert_eq!(ex.now().counters.helped > 0, help != Help::Off, "{preset}, {help:?}");
    }
}

#[test]
fn the_cpu_beside_a_card_changes_no_bit() {
    the_cpu_changes_no_bit("k3-tiny", 30);
}

#[test]
#[ignore = "needs the 16 GB k3-wide, and a real GPU to be quick"]
fn the_cpu_beside_a_card_changes_no_bit_of_any_case() {
    TINY.into_iter().chain(["demo", "k3-wide"]).for_each(|preset| the_cpu_changes_no_bit(preset, usize::MAX));
}
