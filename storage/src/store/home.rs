//! The folder that holds each model's store, and what the user has chosen.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::disk::{self, FOR_ALL, FOR_OWNER, TempFile};
use super::{BlobStore, Model, Store};
use crate::remote::without_query;
use crate::{Error, Result, Source, hexadecimal};

const DEFAULT: &str = "default.json";
pub const MODELS: &str = "models";

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// A model and its mirrors, by their addresses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub model: String,
    pub mirrors: Vec<String>,
    /// The form of the spine to take when none is named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spine: Option<String>,
    /// The drafter's address, or `none`, if it is not to have its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drafter: Option<String>,
    /// The options of those names, for commands that are not given them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_size: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_free: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit_rate: Option<u64>,
}

impl Choice {
    pub fn of(model: &str) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        [&self.model].into_iter().chain(&self.mirrors).map(String::as_str)
    }
}

/// A folder's name: the end of an identity for people to read, and a hash of it all.
pub fn key(identity: &str) -> String {
    let name = identity.split(['@', ' ']).next().and_then(|address| address.rsplit('/').next()).unwrap_or_default();
    let name: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40).collect();
    let hash = hexadecimal(&Sha256::digest(identity)[..8]);
    format!("{name}-{hash}")
}

impl Home {
    /// Nothing is created until something is to be kept.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Its parent must exist, or an unplugged drive's data would land on the system's.
    pub(super) fn create(&self) -> Result<()> {
        match fs::create_dir(&self.0) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(Error::writing(&self.0)(cause)),
            _ => Ok(()),
        }
    }

    /// The path for a file of the caller's own.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.create().map(|()| self.0.join(name))
    }

    /// A folder for what is made here and not downloaded.
    pub fn blob_store(&self, name: &str) -> BlobStore {
        BlobStore::new(self.clone(), self.0.join(name))
    }

    /// The blob store for one model, among those of a kind.
    pub fn blob_store_for(&self, kind: &str, identity: &str) -> BlobStore {
        BlobStore::new(self.clone(), self.folder_for(kind, identity))
    }

    fn folder_for(&self, kind: &str, identity: &str) -> PathBuf {
        disk::unindexed(self.0.join(kind).join(key(identity)), cfg!(target_vendor = "apple"))
    }

    pub fn blob_stores(&self, kind: &str) -> Vec<BlobStore> {
        self.folders(kind).into_iter().map(|folder| BlobStore::new(self.clone(), folder)).collect()
    }

    pub(super) fn folders(&self, kind: &str) -> Vec<PathBuf> {
        let mut folders: Vec<_> = disk::entries(&self.0.join(kind)).map(|entry| entry.path()).collect();
        folders.sort();
        folders
    }

    pub fn default_choice(&self) -> Result<Option<Choice>> {
        disk::read_json(&self.0.join(DEFAULT))
    }

    pub fn set_default(&self, choice: Option<&Choice>) -> Result<()> {
        let path = self.0.join(DEFAULT);
        let Some(choice) = choice else { return fs::remove_file(&path).map_err(Error::writing(&path)) };
        self.create()?;
        // An address may hold a password.
        disk::write_json(&self.0, &path, FOR_OWNER, choice)
    }

    pub fn stores(&self) -> Result<Vec<Store>> {
        self.folders(MODELS).into_iter().filter_map(|folder| Store::open(folder).transpose()).collect()
    }

    /// The store that a source's address has led to before.
    pub fn find(&self, source: &dyn Source) -> Result<Option<Store>> {
        let address = source.key();
        Ok(self.stores()?.into_iter().find(|store| store.answers_to(&address)))
    }

    /// Like [`find`](Self::find), for a source that has one of a choice's addresses. The first release left queries out
    /// of what it stored, so only the default choice can say that such a store is this source's.
    pub fn find_stored(&self, source: &dyn Source, choice: &Choice) -> Result<Option<Store>> {
        let default = self.default_choice().ok().flatten();
        let is_default = default
            .is_some_and(|default| choice.addresses().all(|own| default.addresses().any(|known| known == own.trim())));
        let is_unqualified = |store: &Store| store.addresses().iter().all(|known| known == without_query(known));
        let adopted = || Ok(self.twins(source)?.into_iter().find(|store| is_default && is_unqualified(store)));
        self.find(source)?.map_or_else(adopted, |store| Ok(Some(store)))
    }

    /// The stores whose addresses differ from a source's in their queries at most.
    fn twins(&self, source: &dyn Source) -> Result<Vec<Store>> {
        let is_twin = |store: &Store| without_query(&store.identity()) == without_query(&source.key());
        Ok(self.stores()?.into_iter().filter(is_twin).collect())
    }

    /// For the source at an address. Only the first time does this use the network, to pin the source unless `pinned`
    /// does, and to compare it with its twins: a signature that is renewed must not cost a second download.
    pub fn store_for(&self, source: &dyn Source, address: &str, pinned: Option<String>) -> Result<Arc<Store>> {
        let mut found = self.find_stored(source, &Choice::of(address))?;
        for twin in self.twins(source)? {
            if found.is_none() && twin.is_served_by(source)? {
                found = Some(twin);
            }
        }
        if let Some(store) = found {
            if !store.answers_to(&source.key()) {
                store.add_address(source.key())?;
            }
            return Ok(store.into());
        }
        let address = source.key();
        let pinned = if pinned.is_some() { pinned } else { source.pinned()? };
        let model =
            Model { is_pinned: pinned.is_some(), identity: pinned.unwrap_or(address.clone()), ..Model::default() };
        let folder = self.folder_for(MODELS, &model.identity);
        self.create()?;
        disk::create_unindexed(&folder)?;
        // If another address has led here, the update starts from the description that it left.
        let store = Store::new(folder, model);
        store.add_address(address)?;
        Ok(store.into())
    }

    fn consent_path(&self, identity: &str) -> PathBuf {
        self.0.join("allowed").join(key(identity))
    }

    /// Whether the user has agreed to large downloads of a model.
    pub fn allows(&self, identity: &str) -> bool {
        self.consent_path(identity).exists()
    }

    pub fn allow(&self, identity: &str, is_allowed: bool) -> Result<()> {
        let path = self.consent_path(identity);
        match (self.allows(identity), is_allowed) {
            (false, true) => self.create().and_then(|()| TempFile::new(&self.0, FOR_ALL)?.publish(&path)),
            (true, false) => fs::remove_file(&path).map_err(Error::writing(&path)),
            _ => Ok(()),
        }
    }
}
