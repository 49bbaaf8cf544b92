//! A model's drafter: which it is, and opening it beside the model.

use std::sync::Arc;

use moonwell_storage::Source;

use super::layout::Layout;
use super::open::identity;
use super::with_drafter::{PREFIX, WithDrafter};
use super::{DEMO, Install, Location, Model, demo, synthetic};
use crate::backend::Tier;
use crate::checkpoint::{Config, DrafterConfig, Tensors, files, refuse_drafter};
use crate::error::{Error, Result, size};
use crate::model::DSpark;
use crate::runner::TrainedDrafter;
use crate::weights::{Catalog, Loader, Owner, Plan, SpineForm};

/// Which trained drafter a model is given. It changes only the speed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drafter {
    /// The model's own, if that is built in or has been pulled, and is likely to pay.
    #[default]
    Auto,
    None,
    /// An address that a [`Registry`](moonwell_storage::Registry) knows.
    At(String),
}

pub struct Published {
    pub model: &'static str,
    pub has_indexer: bool,
    /// At a commit, as some drafters' weights have been replaced.
    pub drafter: &'static str,
    /// All that tells a copy of one drafter from the other's, as the two models have the same sizes.
    pub(super) taps: [usize; 5],
}

pub const PUBLISHED: [Published; 2] = [
    Published {
        model: "hf://moonshotai/Kimi-K3",
        has_indexer: false,
        drafter: "hf://Inferact/Kimi-K3-DSpark@cf6b8244620e7ea4b0651d214f28e89eac75bed6",
        taps: [2, 23, 47, 71, 89],
    },
    Published {
        model: "hf://moonshotai/Kimi-K3.1-Pro",
        has_indexer: true,
        drafter: "hf://Inferact/Kimi-K3.1-Pro-DSpark-preview@6a2ef20a05efe88aabbf9ecaa12d020c3b0edf94",
        taps: [75, 79, 83, 87, 91],
    },
];

impl Published {
    /// The one of a model's kind.
    pub(super) fn for_config(config: &Config) -> &'static Self {
        &PUBLISHED[usize::from(config.indexer.is_some())]
    }

    /// For an address on the hub, at any revision.
    pub fn named(address: &str) -> Option<&'static Self> {
        PUBLISHED.iter().find(|published| address.split('@').next() == Some(published.model))
    }
}

pub struct DraftModel {
    pub trained: TrainedDrafter,
    /// Whether it was asked for, and so is used even where it seems not to pay.
    pub is_named: bool,
    /// Its own entries, which follow the target's.
    catalog: Catalog,
}

impl DraftModel {
    /// The catalog of the two together.
    pub fn after(&self, target: &Catalog, form: SpineForm) -> Catalog {
        let mut both = target.clone();
        both.vectors.extend_from_slice(&self.catalog.vectors);
        for mut matrix in self.catalog.matrices.iter().cloned() {
            matrix.converted = form.usual_row_blocks(&matrix);
            both.matrices.push(matrix);
        }
        both
    }

    /// Of its matrices, as published.
    pub fn bytes(&self) -> u64 {
        self.catalog.matrices.iter().map(|matrix| matrix.span.len as u64).sum()
    }

    /// What a plan does with it, for people.
    pub fn summary(&self, plan: &Plan) -> String {
        let name = &self.trained.name;
        let [device, host, streamed] =
            [Some(Tier::Device), Some(Tier::Host), None].map(|tier| plan.bytes_in(Owner::Drafter, tier));
        match device + host + streamed {
            0 => format!("leaving out the drafter {name}, which would cost more here than it saves"),
            all => format!("drafting with {name} ({} of {} resident)", size(device + host), size(all)),
        }
    }
}

impl Install {
    /// The address of the drafter that a model is to have, whether or not it is at hand.
    #[doc(hidden)]
    pub fn drafter_address(&self, model: &Model, wanted: &Drafter) -> Option<String> {
        let name = self.identity();
        let original = model.config.has_published_size().then(|| Published::for_config(&model.config));
        match wanted {
            Drafter::None => None,
            Drafter::At(address) => Some(address.clone()),
            Drafter::Auto if name == DEMO => Some(demo::DRAFTER.into()),
            Drafter::Auto if self.is_synthetic() => Some(synthetic::drafter_address(&self.location.model)),
            Drafter::Auto => Published::named(&name).or(original).map(|own| own.drafter.into()),
        }
    }

    /// A drafter's copies, in the same store.
    #[doc(hidden)]
    pub fn of_drafter(&self, address: &str) -> Result<Self> {
        let location = Location { model: address.into(), mirrors: Vec::new(), ..self.location.clone() };
        Self::open_needing(&self.registry, &location, &files::NEEDED_BY_DRAFTER)
    }

    /// Whether opening it would download nothing that the user has not asked for.
    #[doc(hidden)]
    pub fn has_begun(&self, address: &str) -> bool {
        let source = self.registry.open(address);
        let is_stored = |source: &dyn Source| self.home.find(source).is_ok_and(|store| store.is_some());
        source.is_ok_and(|source| source.is_local() || is_stored(&*source)) || self.registry.snapshot(address).is_some()
    }

    /// Only a drafter that was named and is of the wrong kind is an error.
    pub(super) fn with_drafter(&self, model: Model) -> Result<Model> {
        let Some(address) = self.drafter_address(&model, &self.location.drafter) else { return Ok(model) };
        let is_named = self.location.drafter != Drafter::Auto;
        let open = || {
            let install = self.of_drafter(&address)?;
            let (drafter, source) = install.drafter(&model)?;
            Ok(Some((drafter, source)).filter(|_| is_named || install.is_local()))
        };
        match if is_named || self.has_begun(&address) { open() } else { Ok(None) } {
            Ok(Some((drafter, source))) => {
                let source = Arc::new(WithDrafter { model: model.source.clone(), drafter: source });
                return Ok(Model { drafter: Some(DraftModel { is_named, ..drafter }.into()), source, ..model });
            }
            Ok(None) => log::info!("`moonwell pull` gets this model's drafter, which can make replies quicker"),
            Err(error @ Error::Unsupported(_)) if is_named => return Err(error),
            Err(error) => log::warn!("going on without a drafter, which changes only the speed: {error}"),
        }
        Ok(model)
    }

    /// Whether all the weights that are used can be read with no network.
    fn is_local(&self) -> bool {
        let parts = self.layout.get().into_iter().flat_map(Layout::parts);
        parts.filter(|(_, part)| part.is_used()).all(|(file, part)| self.pool.holds(file, part.range.clone()))
    }

    /// For the copies of a drafter: reads its config and its header. Returns it with the source of its weights.
    #[doc(hidden)]
    pub fn drafter(&self, target: &Model) -> Result<(DraftModel, Arc<dyn Source>)> {
        let source = self.patient(self.pool.clone());
        let read = || {
            let config = DrafterConfig::read(&*source, &target.config)?;
            check_target(&config, &target.config).map_err(|cause| refuse_drafter(&*source, cause))?;
            Ok((config, Tensors::read(&*source)?))
        };
        let (config, mut tensors) = self.retract_on_failure(read())?;
        let identity = identity(&*source, &tensors.shards())?;
        let mut weights = self.pool.clone();
        if !self.is_built_in() {
            let layout = self.layout.get_or_init(|| Layout::of(&tensors));
            let table = (&tensors.get("markov_head.markov_w1.weight")?.span, 2 * config.markov_rank);
            self.hold_to_checksums(&*source, layout, table)?;
            weights = self.with_whole_embedding(weights, &*source, table)?;
        }

        tensors.prefix_shards(PREFIX);
        let Catalog { matrices, vectors, .. } = &*target.catalog;
        let mut catalog = Catalog { matrices: matrices.clone(), vectors: vectors.clone(), ..Catalog::default() };
        let network =
            DSpark::load(Loader::new(&target.config, &tensors, &mut catalog).owned_by(Owner::Drafter), config)?;
        catalog.matrices.drain(..matrices.len());
        catalog.vectors.drain(..vectors.len());
        let trained = TrainedDrafter { network: network.into(), name: self.identity(), identity };
        Ok((DraftModel { trained, is_named: false, catalog }, weights))
    }
}

fn check_target(drafter: &DrafterConfig, target: &Config) -> std::result::Result<(), String> {
    match PUBLISHED.iter().find(|published| published.taps[..] == drafter.target_layer_ids) {
        Some(published) if published.has_indexer != target.indexer.is_some() => {
            Err(format!("it was made for another target, {}", published.model))
        }
        _ => Ok(()),
    }
}
