//! Running a trained drafter. One that fails is dropped, which costs only speed.

use std::sync::Arc;

use super::head::finite;
use super::{BatchId, CacheId, ModelRunner};
use crate::error::{Error, Result};
use crate::model::{Anchor, DSpark, Draft};

#[derive(Clone)]
pub struct TrainedDrafter {
    pub network: Arc<DSpark>,
    /// Its address, with no secret in it.
    pub name: String,
    /// A hash that changes when its weights do.
    pub identity: String,
}

impl TrainedDrafter {
    pub fn warn_of(&self, error: &Error) {
        log::warn!("going on without the drafter {}, which changes only the speed: {error}", self.name);
    }
}

impl ModelRunner {
    /// After a batch's last layer: shows its tokens to the drafter, if there is one.
    pub fn extend_drafter(&mut self, batch: &BatchId) {
        let batch = self.batches.get(&batch.0);
        if let Some((drafter, (_, taps))) = self.drafter.as_ref().zip(batch.taps.take()) {
            let outcome = drafter.network.extend(&mut self.ex, &taps, &mut batch.chunks);
            self.end_drafting(outcome);
        }
    }

    /// A block after each cache and the token that follows it, or nothing if there is no drafter. `choose` is given an
    /// anchor's index, its drafts so far, and the next one's logits.
    pub fn draft(
        &mut self,
        anchors: &[(&CacheId, u32)],
        mut choose: impl FnMut(usize, &[u32], &[f32]) -> u32,
    ) -> Vec<Vec<Draft>> {
        let Some(drafter) = self.drafter.clone().filter(|_| !anchors.is_empty()) else { return Vec::new() };
        let anchors: Vec<_> =
            anchors.iter().map(|&(cache, token)| Anchor { cache: self.cache(cache), token }).collect();
        let blocks = drafter.network.draft(&mut self.ex, &self.network, &anchors, |index, drafts, logits| {
            finite(logits).map(|()| choose(index, drafts, logits))
        });
        self.end_drafting(blocks.and_then(|blocks| {
            let confidences: Vec<_> = blocks.iter().flatten().map(|(_, confidence)| *confidence).collect();
            finite(&confidences).map(|()| blocks)
        }))
    }

    fn end_drafting<T: Default>(&mut self, outcome: Result<T>) -> T {
        outcome.and_then(|done| self.ex.end_span("drafter").map(|()| done)).unwrap_or_else(|error| {
            self.drafter.take().inspect(|drafter| drafter.warn_of(&error));
            T::default()
        })
    }
}

#[cfg(test)]
pub mod tests {
    use std::path::Path;
    use std::rc::Rc;

    use super::*;
    use crate::backend::tests::{gpu, peak_of_rows};
    use crate::backend::{Backend, Memory, cpu};
    use crate::runner::tests::{both_back_ends, largest_gap};
    use crate::runner::{Chunk, first_highest};
    use crate::support::{self, Case, TOLERANCE};
    use crate::{Drafter, Install, Location, Model, Settings};

    /// With the store that its checksums go to.
    pub fn with_drafter(preset: &str, drafter: &Path) -> (Arc<Model>, tempfile::TempDir) {
        let home = tempfile::tempdir().unwrap();
        let [model, drafter] = [&*support::fixture(preset), drafter].map(|path| path.to_str().unwrap().to_owned());
        let location = Location { home: home.path().into(), drafter: Drafter::At(drafter), ..Location::new(model) };
        (Install::open(&crate::registry(), &location).unwrap().model().unwrap().into(), home)
    }

    fn runner(model: &Model, backend: Rc<dyn Backend>, settings: &Settings) -> ModelRunner {
        let (ex, plan) = model.load(backend, &Settings { context: Some(1024), ..settings.clone() }).unwrap();
        let drafter = model.drafter_in(&plan).map(|drafter| drafter.trained.clone());
        ModelRunner { drafter, ..ModelRunner::new(ex, &plan, model.network.clone(), model.tower.clone()) }
    }

    /// After the tokens come so many drafts, which are rejected. Another chunk leaves half-way.
    fn feed(runner: &mut ModelRunner, cache: CacheId, tokens: &[u32], drafts: usize) -> CacheId {
        let chunk = |cache, tokens, drafts| Chunk {
            request: 0,
            cache,
            tokens,
            drafts,
            snapshots: Vec::new(),
            images: Vec::new(),
        };
        let own = chunk(cache, [tokens, &vec![9; drafts]].concat(), drafts);
        let batch = runner.start(vec![chunk(CacheId::default(), vec![1], 0), own]).unwrap();
        for layer in 0..runner.network.layers.len() {
            runner.step(&batch).unwrap();
            (layer == 3).then(|| runner.split(&batch, 0));
        }
        runner.extend_drafter(&batch);
        runner.commit(batch, &[0]).remove(0).0
    }

    /// Each anchor's block, and its logits.
    fn greedy(runner: &mut ModelRunner, anchors: &[(&CacheId, u32)]) -> Vec<(Vec<Draft>, Vec<f32>)> {
        let mut all = vec![Vec::new(); anchors.len()];
        let blocks = runner.draft(anchors, |index, _, logits| {
            all[index].extend(logits);
            first_highest(logits).0 as u32
        });
        blocks.into_iter().zip(all).collect()
    }

    #[test]
    fn both_tiny_drafters_match_the_reference_on_both_back_ends() {
        let reference = support::tests_folder().join("reference/dspark-tiny");
        let expected = std::fs::read(reference.join("expected.safetensors")).unwrap();
        let card = gpu().map(|gpu| Rc::new(gpu.pretend(Memory::Discrete { free: 1 << 32, mappable: None })) as _);
        for (backend, config) in both_back_ends()
            .chain(card)
            .flat_map(|backend| ["config", "causal"].map(|config| (backend.clone(), config)))
        {
            let drafter = support::copy_of(&support::fixture("dspark-tiny"));
            std::fs::copy(reference.join(format!("{config}.json")), drafter.path().join("config.json")).unwrap();
            let (model, _home) = with_drafter("k3-tiny", drafter.path());
            let streamed = Settings { page: 16, weight_memory: Some(0), tile_bytes: 9000, ..Settings::default() };
            for settings in [Settings::default(), streamed] {
                let (runner, cases) = (&mut runner(&model, backend.clone(), &settings), Case::all("k3-tiny"));
                let fed = |case: &Case| {
                    case.prompt.chunks(70).fold(CacheId::default(), |cache, part| feed(runner, cache, part, 5))
                };
                let caches: Vec<_> = cases.iter().map(fed).collect();
                let anchors: Vec<_> = caches.iter().zip(cases.iter().map(|case| case.greedy[0])).collect();
                let blocks = greedy(runner, &anchors);
                assert_eq!(blocks.len(), cases.len());
                for (case, (block, logits)) in cases.iter().zip(blocks) {
                    let name = format!("{config}.{}", case.name);
                    let expected = |field| support::tensor(&expected, &format!("{name}.{field}"));
                    let (drafts, confidences): (Vec<_>, Vec<_>) =
                        block.into_iter().map(|(id, own)| (id as f32, own)).unzip();
                    assert_eq!(drafts, expected("drafts"), "{name}");
                    let gaps =
                        [largest_gap(&logits, &expected("logits")), largest_gap(&confidences, &expected("confidence"))];
                    println!("{name} on {}: logits and confidences within {gaps:?}", backend.info().name);
                    assert!(gaps.iter().all(|gap| *gap <= TOLERANCE), "{name}: {gaps:?}");
                }
            }
        }
    }

    #[test]
    fn a_drafter_is_narrowed_only_where_memory_is_short_and_then_says_nearly_the_same() {
        let (model, _home) = with_drafter("k3-tiny", &support::fixture("dspark-tiny"));
        let [published, narrowed, streamed] = [None, Some(2_000_000), Some(0)].map(|weight_memory| {
            let runner =
                &mut runner(&model, cpu::open(1).unwrap().into(), &Settings { weight_memory, ..Settings::default() });
            let cache = feed(runner, CacheId::default(), &[72, 266, 106, 90], 0);
            greedy(runner, &[(&cache, 236)]).remove(0).1[..768].to_vec()
        });
        let gap = largest_gap(&narrowed, &published);
        assert!(streamed == published && gap > 0.0 && gap < 0.5, "{gap}");
    }

    #[test]
    fn the_footprint_covers_what_a_drafter_allocates() {
        let ((model, _home), page, count) = (with_drafter("k3-tiny", &support::fixture("dspark-tiny")), 64, 900);
        let runner = &mut runner(&model, cpu::open(1).unwrap().into(), &Settings { page, ..Settings::default() });
        let need =
            crate::runner::footprint(&model.config, Some(&runner.drafter.as_ref().unwrap().network.config), page);
        let mut cache = CacheId::default();
        let peak = peak_of_rows(|| cache = feed(runner, CacheId::default(), &vec![7; count], 0));
        let planned =
            need.batch + 2 * need.sequence + count * (need.token + need.position) + need.query_block * need.query;
        assert!((planned / 2..=planned).contains(&peak), "{peak} of {planned}");
        let peak = peak_of_rows(|| drop(greedy(runner, &[(&cache, 1); 4])));
        assert!(peak <= need.batch + 3 * need.block * need.draft_token, "{peak}");
    }
}
