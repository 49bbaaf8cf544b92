use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use moonwell_storage::{FileInfo, Folder, Source};

use super::*;
use crate::backend::gpu::Gpu;
use crate::backend::seeded::Seeded;
use crate::backend::tests::{gpu, peak_of_rows};
use crate::backend::{Backend, Memory, Tier, cpu};
use crate::image::Pixels;
use crate::model::Chunk;
use crate::random::noise;
use crate::support::deadline::block_on;
use crate::support::{self, Case, TOLERANCE};
use crate::weights::{Help, Machine};
use crate::{Engine, Event, Finish, Model, Prompt, Reply, Request, Settings};

/// A folder whose reads are logged, and can be slowed, so that they end out of order, or made to fail.
struct Meddler {
    folder: Folder,
    reads: Mutex<Vec<(String, u64, usize)>>,
    longest_delay: AtomicU64,
    /// The number of the read that fails.
    failing: AtomicU64,
    is_local: OnceLock<()>,
}

impl std::fmt::Display for Meddler {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.folder.fmt(f)
    }
}

impl Source for Meddler {
    fn describe(&self, file: &str) -> moonwell_storage::Result<FileInfo> {
        self.folder.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> moonwell_storage::Result<()> {
        let number = {
            let mut reads = self.reads.lock().unwrap();
            reads.push((file.into(), offset, into.len()));
            reads.len() as u64
        };
        // Whatever used this memory too early, or still uses it, meets NaNs.
        into.fill(0xff);
        std::thread::sleep(Duration::from_micros(noise(9, number) % (self.longest_delay.load(Relaxed) + 1)));
        self.folder.read_hot(if number == self.failing.load(Relaxed) { "unplugged" } else { file }, offset, into)
    }

    fn is_local(&self) -> bool {
        self.is_local.get().is_some()
    }
}

fn open(folder: &Path) -> (Arc<Model>, Arc<Meddler>) {
    let (folder, reads) = (Folder::open(folder).unwrap(), Mutex::default());
    let meddler =
        Arc::new(Meddler { folder, reads, longest_delay: 0.into(), failing: 0.into(), is_local: OnceLock::new() });
    (Arc::new(Model::open(meddler.clone()).unwrap()), meddler)
}

fn cpu(threads: usize) -> Rc<dyn Backend> {
    cpu::open(threads).unwrap().into()
}

fn chunk(cache: KvCache, tokens: &[u32]) -> Chunk {
    Chunk::new(cache, tokens.into(), 0, &[])
}

/// Each chunk's cache, and the logits of up to so many of its last tokens.
fn complete(ex: &mut Executor, model: &Model, mut batch: Batch, most: usize) -> Result<Vec<(KvCache, Vec<f32>)>> {
    let network = &model.network;
    while batch.next_layer < network.layers.len() {
        batch.step(ex, network)?;
    }
    let counts: Vec<_> = batch.chunks.iter().map(|chunk| chunk.tokens.len().min(most)).collect();
    let x = batch.head_input(ex, network, &counts).unwrap();
    let mut outputs =
        head::run(ex, network.lm_head, &x, &vec![Wanted::Logits; x.count], 50, &|_, _, _| ())?.into_iter();
    let chunks = batch.chunks.into_iter().zip(counts).map(|(chunk, count)| {
        let logits = outputs.by_ref().take(count).flat_map(|output| match output {
            HeadOutput::Logits(logits) => logits.to_vec(),
            HeadOutput::Score(_) => unreachable!(),
        });
        (network.commit(ex, chunk, 0).0, logits.collect())
    });
    Ok(chunks.collect())
}

/// The logits of every row, from one batch.
pub fn alone(ex: &mut Executor, model: &Model, tokens: &[u32]) -> Result<Vec<u32>> {
    let batch = Batch::start(ex, &model.network, vec![chunk(KvCache::default(), tokens)], Vec::new())?;
    Ok(bits(&complete(ex, model, batch, usize::MAX)?[0].1))
}

pub fn last_logits(ex: &mut Executor, model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    let batch = Batch::start(ex, &model.network, vec![chunk(KvCache::default(), tokens)], Vec::new())?;
    Ok(complete(ex, model, batch, 1)?.remove(0).1)
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn largest_gap(ours: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(ours.len(), expected.len());
    ours.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

pub fn matches_the_reference(preset: &str, backend: Rc<dyn Backend>, page: usize) {
    let Some(folder) = support::checkpoint(preset) else { return };
    let model = Model::open(Arc::new(Folder::open(folder).unwrap())).unwrap();
    let settings = Settings { page, context: Some(512), weight_memory: Some(1 << 30), ..Settings::default() };
    let (ex, _) = &mut model.load(backend.clone(), &settings).unwrap();
    for case in Case::all(preset).into_iter().chain(Case::image(preset)) {
        let (mut tokens, name) = (case.rows(), format!("{preset} {} on {}", case.name, backend.info().name));
        let mut images = Vec::new();
        if case.name == "image" {
            let ([height, width, _], rgb) = case.pixels();
            let seen = model.tower().unwrap().encode(ex, &Pixels { width, height, rgb }, || true).unwrap().unwrap();
            let (ours, expected) = (backend.read(&seen).unwrap(), case.expected("image_embeddings"));
            let gap = largest_gap(&ours, &expected) / largest_gap(&vec![0.0; ours.len()], &expected);
            assert!(gap < TOLERANCE / 10.0, "{name}: the embeddings are off by {gap} of their size");
            tokens.splice(3..4, vec![tokens[3]; seen.count]);
            images.push((3, seen));
        }
        let chunks = vec![chunk(KvCache::default(), &tokens)];
        let mut batch = Batch::start(ex, &model.network, chunks, images).unwrap();
        let mut experts = Vec::new();
        for (layer, expected) in case.expected("hidden").chunks(model.config.hidden_size).enumerate() {
            experts.extend(batch.step(ex, &model.network).unwrap().into_iter().flat_map(|routes| routes.ids));
            let hidden = backend.read(&batch.residuals.running.rows(tokens.len() - 1..tokens.len())).unwrap();
            let gap = largest_gap(&hidden, expected) / largest_gap(&vec![0.0; hidden.len()], expected);
            assert!(gap < TOLERANCE, "{name}: layer {layer} is off by {gap} of its size");
        }
        assert!(experts.iter().map(|&id| id as f32).eq(case.expected("experts")), "{name}: other experts");

        let (_, logits) = complete(ex, &model, batch, usize::MAX).unwrap().remove(0);
        let (expected, argmax, highest) =
            (case.expected("logits"), case.expected("argmax"), case.expected("max_logit"));
        let mut worst = 0f32;
        for (row, expected) in expected.chunks(expected.len() / tokens.len()).enumerate() {
            let logits = &logits[row * model.config.vocab_size..][..model.config.vocab_size];
            let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
            assert_eq!(best as f32, argmax[row], "{name}, row {row}");
            worst =
                worst.max(largest_gap(&logits[..expected.len()], expected)).max((logits[best] - highest[row]).abs());
        }
        println!("{name}: logits within {worst:.1e}");
        assert!(worst <= TOLERANCE, "{name}: logits are off by {worst}");
    }
}

/// Short pages take the long cases through the merging of several.
const PAGES: [usize; 2] = [1024, 48];
const TINY: [&str; 3] = ["k3-tiny", "k31-tiny", "linear-tiny"];

#[test]
fn tiny_models_match_the_reference_on_the_cpu() {
    for (preset, page) in TINY.into_iter().flat_map(|preset| PAGES.map(|page| (preset, page))) {
        cpu::open_each(2).unwrap().into_iter().for_each(|backend| matches_the_reference(preset, backend.into(), page));
    }
}

#[test]
fn tiny_models_match_the_reference_on_the_gpu() {
    let Some(gpu) = gpu().map(Rc::new) else { return };
    for preset in TINY {
        PAGES.into_iter().for_each(|page| matches_the_reference(preset, gpu.clone(), page));
    }
}

#[test]
fn the_demo_matches_the_reference_on_both_back_ends() {
    both_back_ends().for_each(|backend| matches_the_reference("demo", backend, PAGES[0]));
}

#[test]
fn the_deep_model_matches_the_reference_on_the_cpu() {
    matches_the_reference("k3-deep", cpu(2), 1024);
}

#[test]
fn the_deep_model_matches_the_reference_on_the_gpu() {
    gpu().into_iter().for_each(|gpu| matches_the_reference("k3-deep", Rc::new(gpu), 1024));
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn the_wide_model_matches_the_reference_on_the_cpu() {
    matches_the_reference("k3-wide", cpu(Settings::default().thread_count()), 1024);
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn the_wide_model_matches_the_reference_on_the_gpu() {
    gpu().into_iter().for_each(|gpu| matches_the_reference("k3-wide", Rc::new(gpu), 1024));
}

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
    for _ in 0..2 {
        (0..4).for_each(|_| _ = batch.step(ex, network).unwrap());
        assert_eq!(lent_reads_of_a_narrow_batch(ex), lent.len());
    }
    assert!(bits(&complete(ex, &model, batch, 1).unwrap()[0].1) == expected[0]);
    // The tiles before the first router go by while the loan lasts, and so are read twice.
    let reads = [(); 3].map(|()| lent_reads_of_a_narrow_batch(ex));
    assert!(reads[0] == lent.len() && reads[1] < lent.len() / 3 && reads[2] == 0, "{reads:?}");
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

pub fn both_back_ends() -> impl Iterator<Item = Rc<dyn Backend>> {
    [cpu(2)].into_iter().chain(gpu().map(|gpu| Rc::new(gpu) as _))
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

/// Attention that read a NaN would pass it on, even with a weight of 0.
#[test]
fn attention_reads_only_the_chosen_latents() {
    let (model, page, len) = (open(&support::fixture("k31-tiny")).0, 16, 45);
    let width = model.config.mla.key_width();
    for backend in both_back_ends() {
        let (ex, _) = &mut model.load(backend.clone(), &Settings { page, ..Settings::default() }).unwrap();
        let mut run = |cache, tokens: &[u32]| {
            let batch = Batch::start(ex, &model.network, vec![chunk(cache, tokens)], Vec::new())?;
            complete(ex, &model, batch, 1).map(|mut chunks| chunks.remove(0))
        };
        let (cache, _) = run(KvCache::default(), &Vec::from_iter(0..len as u32)).unwrap();
        let (_, expected) = run(cache.clone(), &[99]).unwrap();
        for layer in model.config.mla_layers() {
            let mut is_unchanged = |positions: &[usize], value| {
                let mut spoilt = cache.clone();
                let rows = cache.layers[layer].up_to(len, page).into_iter().map(|rows| backend.read(&rows).unwrap());
                let mut rows = rows.collect::<Vec<_>>().concat();
                positions.iter().for_each(|at| rows[at * model.config.cached_width()..][..width].fill(value));
                spoilt.layers[layer].pages.clear();
                spoilt.layers[layer].append(&*backend, &backend.upload(&rows, model.config.cached_width()), 0, page);
                run(spoilt, &[99]).is_ok_and(|(_, logits)| bits(&logits) == bits(&expected))
            };
            let unread: Vec<_> = (0..len).filter(|&position| is_unchanged(&[position], 0.0)).collect();
            // The token may choose itself.
            assert!([18, 19].contains(&(len - unread.len())) && is_unchanged(&unread, f32::NAN), "{layer}: {unread:?}");
        }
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

#[test]
fn a_batch_reads_each_weight_once_and_an_expert_in_one_read() {
    for preset in ["k3-tiny", "linear-tiny"] {
        let (model, meddler) = open(&support::fixture(preset));
        // No more than go through the head at once.
        let tokens = Case::all(preset).remove(2).rows()[..50].to_vec();
        for weight_memory in [Some(0), None] {
            let (ex, plan) = &mut model.load(cpu(2), &Settings { weight_memory, ..Settings::default() }).unwrap();
            for turn in 0..2 {
                meddler.reads.lock().unwrap().clear();
                alone(ex, &model, &tokens).unwrap();
                let mut reads = meddler.reads.lock().unwrap().split_off(tokens.len());
                let experts = reads.iter().filter(|read| {
                    model.catalog.experts.iter().flatten().any(|spans| {
                        (&*spans[0].file, spans[0].offset, model.catalog.expert_bytes) == (&read.0, read.1, read.2)
                    })
                });
                let is_resident = turn == 1 && weight_memory.is_none();
                assert_eq!(
                    reads.len(),
                    if is_resident {
                        0
                    } else {
                        plan.tiles.iter().filter(|tile| tile.owner == crate::weights::Owner::Spine).count()
                            + experts.count()
                    }
                );
                reads.sort();
                assert!(reads.is_sorted_by(|a, b| a < b), "something was read twice");
            }
        }
    }
}

#[test]
fn a_failed_read_fails_its_batch_and_spoils_nothing() {
    let (model, meddler) = open(&support::fixture("k3-tiny"));
    let tokens = [3, 4, 5, 6];
    for weight_memory in [Some(0), Some(2_900_000), None] {
        let load = || model.load(cpu(2), &Settings { weight_memory, ..Settings::default() }).unwrap().0;
        let expected = alone(&mut load(), &model, &tokens).unwrap();
        for failing in (1..200).step_by(7) {
            let ex = &mut load();
            meddler.reads.lock().unwrap().clear();
            meddler.failing.store(failing, Relaxed);
            assert!(alone(ex, &model, &tokens).unwrap_err().to_string().contains("unplugged"));
            meddler.failing.store(0, Relaxed);
            assert!(alone(ex, &model, &tokens).unwrap() == expected);
        }
    }
}

#[test]
fn the_footprint_covers_what_a_batch_allocates() {
    for (preset, count) in
        [("k3-tiny", 1), ("k3-tiny", 900), ("k31-tiny", 900), ("linear-tiny", 40), ("linear-tiny", 900)]
    {
        let (model, page) = (open(&support::fixture(preset)).0, 64);
        let (ex, _) = &mut model.load(cpu(2), &Settings { page, ..Settings::default() }).unwrap();
        let mut run = || {
            let chunks = vec![chunk(KvCache::default(), &vec![7; count])];
            let batch = Batch::start(ex, &model.network, chunks, Vec::new()).unwrap();
            complete(ex, &model, batch, 1).unwrap();
        };
        // The most experts run together once they are all in memory. Until then, that depends on when reads end.
        let peak = peak_of_rows(&mut run).max(peak_of_rows(run));
        let need = footprint(&model.config, None, page);
        let planned = need.batch
            + need.sequence
            + count * (need.token + need.position)
            + count.min(need.query_block) * need.query;
        assert!((planned / 2..=planned).contains(&peak), "{preset}, {count} rows: {peak} of {planned}");
    }
}

#[test]
fn the_footprint_covers_what_the_vision_tower_allocates() {
    let (model, pixels) =
        (open(&support::fixture("k3-tiny")).0, Pixels { width: 560, height: 420, rgb: vec![9; 3 * 560 * 420] });
    let (ex, plan) = &mut model.load(cpu(2), &Settings::default()).unwrap();
    let (peak, planned) =
        (peak_of_rows(|| drop(model.tower().unwrap().encode(ex, &pixels, || true))), 300 * plan.footprint.image_token);
    assert!((planned / 2..=planned).contains(&peak), "{peak} of {planned}");
}

fn collect(mut reply: Reply) -> (Vec<(u32, u32)>, Finish, usize, crate::Stats) {
    let (mut tokens, mut layers) = (Vec::new(), 0);
    loop {
        match block_on(reply.next()).unwrap() {
            Event::Token(token) | Event::PromptToken(token) => tokens.push((token.id, token.logprob.to_bits())),
            Event::Progress(_) => layers += 1,
            Event::Finished(finish, stats) => return (tokens, finish, layers, stats),
            Event::Piece(_) => {}
        }
    }
}

#[test]
fn requests_that_share_batches_get_what_they_would_alone() {
    let (model, meddler) = open(&support::fixture("k3-tiny"));
    let start = |sequences, sweep_rows| {
        let settings = Settings { device: crate::Device::Cpu, weight_memory: Some(0), ..Settings::default() };
        Engine::start(model.clone(), &Settings { sequences: Some(sequences), sweep_rows, ..settings }).unwrap()
    };
    let requests = Case::all("k3-tiny").into_iter().map(|case| {
        let mut request = Request::new(Prompt::raw(case.prompt));
        (request.max_tokens, request.sampling.temperature) = (Some(6), 1.0);
        request
    });
    let requests: Vec<_> = requests.collect();
    let engine = start(1, None);
    let expected: Vec<_> = requests.iter().map(|request| collect(engine.submit(request.clone()).unwrap()).0).collect();

    meddler.longest_delay.store(2000, Relaxed);
    let engine = start(4, Some(100));
    let mut leaver = engine.submit(Request::new(Prompt::raw(vec![1]))).unwrap();
    let replies: Vec<_> = requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
    while !matches!(block_on(leaver.next()).unwrap(), Event::Progress(at) if at.positions.start == 2 && at.layer == 2) {
    }
    // While this is held no read can begin, so the engine cannot get far ahead of us.
    let stall = meddler.reads.lock().unwrap();
    while leaver.events.try_recv().is_ok() {}
    leaver.cancel();
    drop(stall);
    assert!(matches!(collect(leaver), (_, Finish::Cancelled, 0 | 1, _)), "it must stop within a layer");
    assert_eq!(replies.into_iter().map(|reply| collect(reply).0).collect::<Vec<_>>(), expected);
}

#[test]
fn a_prompts_scores_are_the_bits_that_generating_it_gave() {
    let (model, _) = open(&support::fixture("k3-tiny"));
    let engine = Engine::start(model, &Settings { sweep_rows: Some(9), ..Settings::default() }).unwrap();
    let ask = |tokens: Vec<u32>, max_tokens, scores_prompt| {
        let request = Request {
            max_tokens: Some(max_tokens),
            scores_prompt,
            is_endless: true,
            ..Request::new(Prompt::raw(tokens))
        };
        collect(engine.submit(request).unwrap()).0
    };
    let generated = ask(vec![267], 30, false);
    let text = |len| [267].into_iter().chain(generated.iter().map(|(token, _)| *token)).take(len).collect();
    assert_eq!(ask(text(31), 0, true), generated);
    assert_eq!(ask(text(19), 12, true), generated);
    assert_eq!(ask(text(1), 0, true), []);
}
