//! What a batch reads, and what comes of a read that fails.

use super::*;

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
fn a_batch_reads_each_weight_once_and_an_expert_in_one_read() {
    for preset in ["k3-tiny", "linear-tiny"] {
        let (model, meddler) = open(&support::fixture(preset));
        // Over 50 go through the head in parts.
        for (weight_memory, count) in [(Some(0), 50), (Some(0), 120), (None, 50)] {
            let tokens = Vec::from_iter(0..count);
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
