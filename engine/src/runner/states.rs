//! The saved states, journals and stored responses in a store, for counting and removing.

use moonwell_storage::store::{Blob, BlobStore, Home, Logs};
use moonwell_storage::{Source, hexadecimal};
use sha2::{Digest, Sha256};

use super::saved::read_header;

/// Each model has a folder in it.
const LOGS: &str = "states/logs";

pub struct States {
    pub(super) blob_store: BlobStore,
    /// Their names, and their sizes on disk.
    files: Vec<(String, u64)>,
    logs: Logs,
    entries: Vec<Blob>,
}

/// What a state says of the model with this anchor.
pub(super) fn owner(anchor: &str) -> String {
    hexadecimal(&Sha256::digest(anchor)[..8])
}

impl States {
    pub fn of(home: &Home) -> Self {
        let blob_store = home.blob_store("states");
        let files = blob_store.entries().into_iter().map(|file| (file.name, file.size)).collect();
        let logs = Logs::on_disk(home, LOGS);
        Self { blob_store, files, entries: logs.entries(), logs }
    }

    pub(crate) fn logs(home: &Home, anchor: &str, kind: &str) -> Logs {
        Logs::on_disk(home, &format!("{LOGS}/{}/{kind}", owner(anchor)))
    }

    /// Leaves out those that are known to be of no model with one of these addresses.
    pub fn of_model(mut self, anchors: &[String]) -> Self {
        let owners: Vec<_> = anchors.iter().map(|anchor| owner(anchor)).collect();
        let owner_of = |name: &str| {
            read_header(&self.blob_store, name, self.blob_store.describe(name).ok()?.size, 1 << 18)?.0.model
        };
        self.files.retain(|(name, _)| owner_of(name).is_none_or(|owner| owners.contains(&owner)));
        self.entries.retain(|entry| owners.iter().any(|owner| entry.name.starts_with(owner)));
        self
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, size)| size).chain(self.entries.iter().map(|entry| &entry.size)).sum()
    }

    /// With what killed writers have left.
    pub fn remove(&self) -> crate::error::Result<()> {
        self.entries.iter().try_for_each(|entry| self.logs.remove(&entry.name))?;
        Ok(self.blob_store.remove_some(|name| self.files.iter().any(|(file, _)| file == name))?)
    }
}
