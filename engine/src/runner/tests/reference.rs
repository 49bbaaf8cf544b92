//! Each model's layers and logits, against the reference's.

use super::*;
use crate::image::Pixels;
use crate::support::TOLERANCE;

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
