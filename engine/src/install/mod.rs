//! From addresses to a model: its copies, and the store for those that are remote.

mod copies;
mod deltafin;
mod demo;
mod drafter;
mod embedding;
mod layout;
mod management;
mod open;
mod pulling;
mod rates;
mod sharing;
mod spine_drives;
mod spines;
mod synthetic;
mod with_drafter;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub use deltafin::key as deltafin_key;
pub use demo::{DEMO, registry};
pub use drafter::{DraftModel, Drafter, PUBLISHED, Published};
pub use management::{Coverage, Selection};
use moonwell_storage::store::Home;
use moonwell_storage::{Registry, Source, drives, retrying, throttled};
pub use open::Model;
pub use pulling::Offer;
pub use sharing::Shareable;
pub use spines::Spines;
pub use synthetic::{K3 as SYNTHETIC_K3, K3_1 as SYNTHETIC_K3_1};

use self::copies::Copies;
use self::deltafin::Deltafin;
use self::embedding::WholeEmbedding;
use self::layout::Layout;
use crate::checkpoint::{Span, files};
use crate::error::{Error, Result};
use crate::text::Tokenizer;
use crate::weights::SpineForm;

/// A table that is read by token, and the bytes of its rows.
type Embedding<'a> = (&'a Span, usize);

/// Where a model is, and how its downloads are kept. Sizes are bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Location {
    /// An address that a [`Registry`] knows.
    pub model: String,
    /// More copies, whole or partial.
    pub mirrors: Vec<String>,
    /// The store's folder. By default, `~/.moonwell`.
    pub home: PathBuf,
    /// A cap on the experts cached on disk.
    pub cache_size: Option<u64>,
    /// What fetching on demand leaves free. By default, a tenth of the drive.
    pub keep_free: Option<u64>,
    /// A cap on all reading, a second.
    pub limit_rate: Option<u64>,
    /// Deltafin's folder, whose downloads stand in for a remote model's.
    pub deltafin: Option<PathBuf>,
    pub spine: SpineForm,
    pub drafter: Drafter,
}

impl Location {
    pub fn new(model: impl Into<String>) -> Self {
        let model = model.into();
        let home = std::env::home_dir().unwrap_or_default().join(".moonwell");
        Self {
            model,
            mirrors: Vec::new(),
            home,
            cache_size: None,
            keep_free: None,
            limit_rate: None,
            deltafin: None,
            spine: SpineForm::Auto,
            drafter: Drafter::Auto,
        }
    }
}

/// A model's copies as one source. Nothing here asks before it downloads.
pub struct Install {
    registry: Registry,
    location: Location,
    /// The files beside its shards that it cannot do without.
    needed: &'static [&'static str],
    home: Home,
    first_pause: std::time::Duration,
    copies: Copies,
    /// All the copies, before any is stood in for, retried or slowed.
    pool: Arc<dyn Source>,
    /// Known once a model that is not built in has opened.
    layout: OnceLock<Layout>,
}

impl Install {
    pub fn open(registry: &Registry, location: &Location) -> Result<Self> {
        Self::open_needing(registry, location, &files::NEEDED)
    }

    fn open_needing(registry: &Registry, location: &Location, needed: &'static [&'static str]) -> Result<Self> {
        let home = Home::at(location.home.clone());
        // So that all the pauses between retries add up to about three timeouts.
        let first_pause = registry.timeout()? / 40;
        let copies = Copies::open(registry, location, needed, &home, first_pause)?;
        let (registry, location) = (registry.clone(), location.clone());
        Ok(Self { registry, location, needed, home, first_pause, pool: copies.pool(), copies, layout: OnceLock::new() })
    }

    /// Reads the config, the tokenizer and the shards' headers.
    pub fn model(&self) -> Result<Model> {
        let mut layout = None;
        let model = Model::open_showing(self.patient(self.pool.clone()), |tensors| {
            layout = (!self.is_built_in()).then(|| Layout::of(tensors));
        });
        let mut model = self.retract_on_failure(model)?;
        model.anchor = self.anchor();
        model.home = Some(self.home.clone());
        Arc::make_mut(&mut model.catalog).has_unequal_drives = drives::are_unequal(&self.pool.drives());
        model.mirrors = self.copies.mirrors_of(&model.shards);
        let Some(layout) = layout.map(|layout| self.layout.get_or_init(|| layout)) else {
            let model = self.with_drafter(self.with_spine(model)?)?;
            return Ok(Model { source: self.limited(model.source), ..model });
        };
        let published = self.with_deltafin(self.pool.clone(), layout)?;
        let table = (&model.network.embed_tokens.clone(), 2 * model.config.hidden_size);
        self.hold_to_checksums(&*model.origin, layout, table)?;
        if let Some(stored) = self.stored() {
            stored.set_experts(layout.experts())?;
        }
        if self.stored().is_some() {
            Arc::make_mut(&mut model.catalog).count_remote(&*published);
        }
        let model = self.with_drafter(self.with_spine(Model { source: published, ..model })?)?;
        let source = self.patient(self.limited(model.source.clone()));
        Ok(Model { source: self.with_whole_embedding(source, &*model.origin, table)?, ..model })
    }

    #[doc(hidden)]
    pub fn is_built_in(&self) -> bool {
        self.copies.local.is_empty() && self.copies.stored.is_none()
    }

    fn with_deltafin(&self, source: Arc<dyn Source>, layout: &Layout) -> Result<Arc<dyn Source>> {
        let Some(root) = self.location.deltafin.as_ref().filter(|_| self.stored().is_some()) else { return Ok(source) };
        Ok(Deltafin::over(source, &*self.patient(self.pool.clone()), root, layout, &self.copies.ledger)?)
    }

    fn hold_to_checksums(&self, origin: &dyn Source, layout: &Layout, (table, row): Embedding) -> Result<()> {
        let ledger = &self.copies.ledger;
        let shards: Vec<_> = layout.shards().collect();
        for (shard, blocks) in layout.blocks(table, row as u64) {
            ledger.set_blocks(shard, blocks);
        }
        ledger.add_same_folders(origin, &shards)?;
        Ok(self.copies.local.iter().try_for_each(|copy| copy.refuse_holes(&shards))?)
    }

    fn with_whole_embedding(
        &self,
        source: Arc<dyn Source>,
        origin: &dyn Source,
        (table, row): Embedding,
    ) -> Result<Arc<dyn Source>> {
        let is_stored = self.stored().is_some_and(|stored| table.is_held_by(stored));
        let is_local = table.is_held_by(&*source);
        let has_sums = self.copies.ledger.covers(&table.file, origin.fingerprint(&table.file)?, table.range());
        if is_stored || (is_local && has_sums) {
            return Ok(source);
        }
        let is_in_a_folder = self.copies.local.iter().any(|copy| copy.describe(&table.file).is_ok());
        let reader = if is_in_a_folder { self.first_copy() } else { source.clone() };
        Ok(WholeEmbedding::over(source, reader, table, row))
    }

    /// For what is read once and then relied on: a mirror gives only what the model's own copy cannot.
    fn first_copy(&self) -> Arc<dyn Source> {
        self.patient(moonwell_storage::Mirrors::in_order(self.copies.all.clone()))
    }

    fn limited(&self, source: Arc<dyn Source>) -> Arc<dyn Source> {
        self.location.limit_rate.into_iter().fold(source, throttled)
    }

    /// Needs only the tokenizer's files.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.retract_on_failure(Tokenizer::open(&*self.patient(self.pool.clone())))
    }

    fn patient(&self, source: Arc<dyn Source>) -> Arc<dyn Source> {
        retrying(source, self.first_pause)
    }

    fn retract_on_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        if let (Err(error), Some(stored)) = (&outcome, self.stored())
            && (blames_the_files(error) || stored.store.files().is_ok_and(|files| files.is_empty()))
        {
            let _ = stored.retract();
        }
        outcome
    }
}

/// Whether the fault is in what was read, and not in the reading.
fn blames_the_files(error: &Error) -> bool {
    use moonwell_storage::Error::{OtherModel, TooLarge};
    match error {
        Error::Storage(error) => matches!(**error, OtherModel { .. } | TooLarge { .. }),
        _ => true,
    }
}
