//! The files of a model that another machine may be given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use moonwell_storage::store::{linked_sha256, sha256_of};
use moonwell_storage::{FileInfo, Source, address_of_copy, parallel};

use super::{Install, Model};
use crate::checkpoint::files;
use crate::error::{Error, Result};

pub struct Shareable {
    pub source: Arc<dyn Source>,
    /// Those that are wholly local, with their sizes and sha256.
    pub files: BTreeMap<String, (u64, [u8; 32])>,
    /// How many of its shards are not.
    pub left_out: usize,
}

fn digest(hexadecimal: &str) -> Option<[u8; 32]> {
    let bytes = (0..32).map(|index| u8::from_str_radix(hexadecimal.get(2 * index..2 * index + 2)?, 16).ok());
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}

impl Install {
    /// Hashes the files for which no sha256 is published. `on_progress` hears of bytes hashed, and of all there are.
    #[doc(hidden)]
    pub fn shareable(&self, model: &Model, on_progress: impl Fn(u64, u64) + Sync) -> Result<Shareable> {
        let source = model.source.clone();
        let usual = files::NEEDED.into_iter().chain(files::USUAL).chain(model.shards.iter().map(|shard| &**shard));
        let mut names: BTreeSet<_> = usual.map(String::from).collect();
        // A folder may have anything beside the model, and so may its copy.
        let published = self.stored().filter(|stored| !stored.to_string().starts_with(&address_of_copy("".as_ref())));
        names
            .extend(published.map_or(Ok(Vec::new()), |stored| stored.store.files())?.into_iter().map(|(name, _)| name));

        let mut local = Vec::new();
        for name in names {
            // Only a copy that is here is asked, so that the network is not.
            let in_store = self.stored().and_then(|stored| stored.store.known(&name));
            let own = self
                .copies
                .local
                .iter()
                .map(|copy| &**copy as &dyn Source)
                .chain(self.is_built_in().then_some(&*source));
            let info = in_store.or_else(|| own.into_iter().find_map(|copy| copy.describe(&name).ok()));
            local.extend(
                info.filter(|info| source.describe(&name).is_ok() && source.holds(&name, 0..info.size))
                    .map(|info| (name, info)),
            );
        }
        let known = |name: &str, info: &FileInfo| {
            let linked = || self.own_folders().iter().find_map(|folder| linked_sha256(&folder.join(name)));
            digest(&info.sha256.clone().or_else(linked)?)
        };
        let total = local.iter().filter(|(name, info)| known(name, info).is_none()).map(|(_, info)| info.size).sum();
        let files = parallel::map(source.parallelism().min(8), &local, |(name, info)| {
            let hashed = || sha256_of(&*source, name, info.size, |bytes| on_progress(bytes, total));
            let sha256 = known(name, info).map_or_else(|| hashed().map(|own| digest(&own).expect("it is one")), Ok)?;
            Ok::<_, Error>((name.clone(), (info.size, sha256)))
        })?;
        let files = BTreeMap::from_iter(files);
        let left_out = model.shards.iter().filter(|shard| !files.contains_key(&shard[..])).count();
        Ok(Shareable { source, files, left_out })
    }
}
