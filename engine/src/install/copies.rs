//! Sorting a model's addresses into local copies, remote ones, and the store in front of those.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use moonwell_storage::store::{Checked, Home, Ledger, Limits, Stored};
use moonwell_storage::{Mirrors, Registry, Source, retrying};

use super::Location;
use crate::checkpoint::{self, foreign};
use crate::error::Result;

pub struct Copies {
    pub ledger: Arc<Ledger>,
    /// The first names the whole.
    pub all: Vec<Arc<dyn Source>>,
    /// Those of them that are local and held to the ledger.
    pub local: Vec<Arc<Checked>>,
    /// Absent when local copies are whole.
    pub stored: Option<Arc<Stored>>,
    /// The keys of the remote mirrors.
    pub remote_mirrors: Vec<String>,
}

struct Sorter<'a> {
    registry: &'a Registry,
    needed: &'a [&'a str],
    home: &'a Home,
    ledger: Arc<Ledger>,
    local: Vec<Arc<Checked>>,
    remote: Vec<Arc<dyn Source>>,
    /// The first remote copy's address as it was given, and its pinned one if that is known with no network.
    first_remote: Option<(&'a str, Option<String>)>,
}

impl<'a> Sorter<'a> {
    fn add(&mut self, address: &'a str, is_model: bool) -> Result<()> {
        if !Path::new(address).is_dir() {
            foreign::check_address(address)?;
        }
        if let Some(path) = self.registry.folder(address) {
            self.local.push(Checked::of_folder(&self.ledger, &path, is_model)?.into());
            return Ok(());
        }
        let source = self.registry.open(address)?;
        if source.is_local() {
            self.local.push(Checked::new(&self.ledger, source, is_model).into());
            return Ok(());
        }
        let mut pinned = self.home.find(&*source)?.and_then(|store| store.pinned());
        if let Some((commit, snapshot)) = self.registry.snapshot(pinned.as_deref().unwrap_or(address)) {
            let snapshot = Arc::new(Checked::of_folder(&self.ledger, &snapshot, is_model)?);
            self.local.push(snapshot.clone());
            if checkpoint::is_whole(&*snapshot, self.needed) {
                return Ok(());
            }
            pinned = Some(commit);
        }
        self.first_remote.get_or_insert((address, pinned));
        self.remote.push(source);
        Ok(())
    }
}

impl Copies {
    pub fn open(
        registry: &Registry,
        location: &Location,
        needed: &[&str],
        home: &Home,
        first_pause: Duration,
    ) -> Result<Self> {
        let ledger = Ledger::new(home);
        if location.mirrors.is_empty() && super::demo::is_built_in(&location.model) {
            let all = vec![registry.open(&location.model)?];
            return Ok(Self { ledger, all, local: Vec::new(), stored: None, remote_mirrors: Vec::new() });
        }
        let mut sorter =
            Sorter { registry, needed, home, ledger, local: Vec::new(), remote: Vec::new(), first_remote: None };
        sorter.add(&location.model, true)?;
        let is_model_local = sorter.remote.is_empty();
        for mirror in &location.mirrors {
            // Its drive may be unplugged, and the other copies enough.
            match sorter.add(mirror, false) {
                Err(error) if registry.folder(mirror).is_some() => log::warn!("going on without a mirror: {error}"),
                outcome => outcome?,
            }
        }
        let Sorter { ledger, local, mut remote, first_remote, .. } = sorter;
        let remote_mirrors = remote.iter().skip(usize::from(!is_model_local)).map(|mirror| mirror.key()).collect();
        let mut all: Vec<_> = local.iter().map(|copy| copy.clone() as Arc<dyn Source>).collect();

        let is_whole = || is_model_local && checkpoint::is_whole(&*Mirrors::of(all.clone()), needed);
        let Some((address, pinned)) = first_remote.filter(|_| !is_whole()) else {
            all.extend(remote.into_iter().map(|mirror| Arc::new(Checked::new(&ledger, mirror, false)) as _));
            return Ok(Self { ledger, all, local, stored: None, remote_mirrors });
        };
        let store = home.store_for(&*retrying(remote[0].clone(), first_pause), address, pinned)?;
        if let Some(pinned) = store.pinned() {
            remote[0] = registry.open(&pinned)?;
        }
        let limits = Limits { cache_size: location.cache_size, keep_free: location.keep_free };
        let stored = Arc::new(Stored::new(store, remote, &ledger, limits, first_pause)?);
        all.insert(if is_model_local { all.len() } else { 0 }, stored.clone());
        Ok(Self { ledger, all, local, stored: Some(stored), remote_mirrors })
    }

    /// As one source, whose reads go to whichever copy is quickest.
    pub fn pool(&self) -> Arc<dyn Source> {
        if self.stored.is_some() { Mirrors::local_first(self.all.clone()) } else { Mirrors::of(self.all.clone()) }
    }

    /// Tells the mirrors apart, and the versions of their shards. Empty if there are none.
    pub fn mirrors_of(&self, shards: &[Arc<str>]) -> String {
        let model = self.all[0].key();
        let local = self.local.iter().filter(|copy| copy.key() != model).map(|copy| {
            let versions: Vec<_> = shards.iter().map(|shard| copy.describe(shard).ok()?.version).collect();
            format!("{versions:?}")
        });
        local.chain(self.remote_mirrors.iter().cloned()).collect()
    }
}
