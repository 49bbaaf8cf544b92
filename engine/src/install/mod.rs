//! From addresses to a model: its copies, and the store for those that are remote.

mod deltafin;
mod layout;
mod spines;
mod upkeep;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use moonwell_storage::store::{Home, Limits, Recorded, Stored};
use moonwell_storage::{Mirrors, Registry, Source, retrying, throttled};
pub use spines::Spines;
pub use upkeep::{Coverage, Selection};

use self::deltafin::Deltafin;
use self::layout::Layout;
use crate::checkpoint::{self, foreign};
use crate::error::{Error, Result};
use crate::open::Model;
use crate::settings::SpineForm;
use crate::text::Tokenizer;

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
}

impl Location {
    pub fn new(model: impl Into<String>) -> Self {
        let (model, home) = (model.into(), std::env::home_dir().unwrap_or_default().join(".moonwell"));
        Self {
            model,
            mirrors: Vec::new(),
            home,
            cache_size: None,
            keep_free: None,
            limit_rate: None,
            deltafin: None,
            spine: SpineForm::Auto,
        }
    }
}

/// A model's copies as one source. Nothing here asks before it downloads.
pub struct Install {
    location: Location,
    home: Home,
    first_pause: std::time::Duration,
    /// All the copies, before any is stood in for, retried or slowed.
    pool: Arc<dyn Source>,
    folders: Vec<Arc<Recorded>>,
    /// Absent when local copies are whole.
    stored: Option<Arc<Stored>>,
    /// Known once a model that is not all local has opened.
    layout: OnceLock<Layout>,
}

/// Copies as they are being sorted.
#[derive(Default)]
struct Copies {
    folders: Vec<Arc<Recorded>>,
    local: Vec<Arc<dyn Source>>,
    remote: Vec<Arc<dyn Source>>,
    /// The pinned address of the first remote copy, which names the store, if that is known with no network.
    pinned: Option<String>,
}

impl Copies {
    fn add(&mut self, address: &str, registry: &Registry, home: &Home) -> Result<()> {
        if !std::path::Path::new(address).is_dir() {
            foreign::check_address(address)?;
        }
        if let Some(path) = registry.folder(address) {
            return self.add_folder(path, home);
        }
        let source = registry.open(address)?;
        if source.is_local() {
            self.local.push(source);
            return Ok(());
        }
        let mut pinned = home.find(&*source)?.and_then(|store| store.pinned());
        if let Some((commit, snapshot)) = registry.snapshot(pinned.as_deref().unwrap_or(address)) {
            self.add_folder(snapshot, home)?;
            if self.local.last().is_some_and(|snapshot| checkpoint::is_whole(&**snapshot)) {
                return Ok(());
            }
            pinned = Some(commit);
        }
        if self.remote.is_empty() {
            self.pinned = pinned;
        }
        self.remote.push(source);
        Ok(())
    }

    fn add_folder(&mut self, path: PathBuf, home: &Home) -> Result<()> {
        let folder = Arc::new(Recorded::open(home, path)?);
        self.local.push(folder.clone());
        self.folders.push(folder);
        Ok(())
    }
}

impl Install {
    pub fn open(registry: &Registry, location: &Location) -> Result<Self> {
        let home = Home::at(location.home.clone());
        // So that all the pauses between retries add up to about three timeouts.
        let first_pause = registry.timeout()? / 40;
        let mut copies = Copies::default();
        copies.add(&location.model, registry, &home)?;
        let is_model_local = copies.remote.is_empty();
        for mirror in &location.mirrors {
            // Its drive may be unplugged, and the other copies enough.
            match copies.add(mirror, registry, &home) {
                Err(error) if registry.folder(mirror).is_some() => log::warn!("going on without a mirror: {error}"),
                outcome => outcome?,
            }
        }
        let Copies { folders, mut local, mut remote, pinned } = copies;

        let needs_no_store =
            remote.is_empty() || (is_model_local && checkpoint::is_whole(&*Mirrors::of(local.clone())));
        let (pool, stored) = if needs_no_store {
            (Mirrors::of([local, remote].concat()), None)
        } else {
            let store = home.store_for(&*retrying(remote[0].clone(), first_pause), pinned)?;
            if let Some(pinned) = store.pinned() {
                remote[0] = registry.open(&pinned)?;
            }
            let limits = Limits { cache_size: location.cache_size, keep_free: location.keep_free };
            let stored = Arc::new(Stored::new(store, remote, limits, first_pause)?);
            // The first copy names the whole.
            local.insert(if is_model_local { local.len() } else { 0 }, stored.clone());
            (Mirrors::local_first(local), Some(stored))
        };
        Ok(Self { location: location.clone(), home, first_pause, pool, folders, stored, layout: OnceLock::new() })
    }

    /// Reads the config, the tokenizer and the shards' headers.
    pub fn model(&self) -> Result<Model> {
        let mut layout = None;
        let model = Model::open_showing(self.patient(self.pool.clone()), |tensors| {
            layout = (!self.pool.is_local()).then(|| Layout::of(tensors));
        });
        let model = self.retract_on_failure(model)?;
        let mut source = self.pool.clone();
        if let Some(layout) = layout.map(|layout| self.layout.get_or_init(|| layout))
            && let Some(stored) = &self.stored
        {
            if let Some(root) = &self.location.deltafin {
                source = Deltafin::over(source, &*model.source, root, layout)?;
            }
            stored.set_experts(layout.experts())?;
        }
        let mut model = self.with_spine(Model { source, ..model })?;
        if let Some(rate) = self.location.limit_rate {
            model.source = throttled(model.source, rate);
        }
        Ok(Model { source: self.patient(model.source), ..model })
    }

    /// Needs only the tokenizer's files.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.retract_on_failure(Tokenizer::open(&*self.patient(self.pool.clone())))
    }

    fn patient(&self, source: Arc<dyn Source>) -> Arc<dyn Source> {
        retrying(source, self.first_pause)
    }

    fn retract_on_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        if let (Err(error), Some(stored)) = (&outcome, &self.stored)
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
