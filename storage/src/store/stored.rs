//! The store as a source: what it lacks is fetched, and kept if there is room.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use super::cache::{Cache, Limits};
use super::checksums::Kind;
use super::identity::IdentityCheck;
use super::records::Record;
use super::{CACHE, CHECKPOINT, Checked, DRIVES, Ledger, Store, checksums, disk};
use crate::drives::Drive;
use crate::ranges::{self, part};
use crate::{Error, FileInfo, Mirrors, Result, Source, lock, parallel, retrying, uncached};

/// Several times the headers and small files of K3.
const LARGEST_OPENING: u64 = 500_000_000;

pub struct Stored {
    pub store: Arc<Store>,
    remote: Arc<dyn Source>,
    /// The same with retries, and held to no checksums, for fetching a whole file that those have failed to protect.
    pub(super) patient: Arc<dyn Source>,
    pub(super) ledger: Arc<Ledger>,
    pub cache: Cache,
    /// By file, in order.
    experts: OnceLock<HashMap<String, Vec<Range<u64>>>>,
    pub(super) is_pulling: AtomicBool,
    method: uncached::Method,
    warning: Once,
}

impl Stored {
    pub fn new(
        store: Arc<Store>,
        copies: Vec<Arc<dyn Source>>,
        ledger: &Arc<Ledger>,
        limits: Limits,
        first_pause: Duration,
    ) -> Result<Self> {
        store.roots().iter().for_each(|root| disk::sweep(root));
        ledger.add_store(&store);
        let identity = |source| Arc::new(IdentityCheck { source, store: store.clone() }) as Arc<dyn Source>;
        let copies: Vec<_> = copies.into_iter().map(identity).collect();
        let checked = copies.iter().map(|copy| Arc::new(Checked::new(ledger, copy.clone(), false)) as _);
        Ok(Self {
            remote: Mirrors::of(checked.collect()),
            patient: retrying(Mirrors::of(copies), first_pause),
            ledger: ledger.clone(),
            cache: Cache::new(store.folder.clone(), limits),
            store,
            experts: OnceLock::new(),
            is_pulling: false.into(),
            method: Default::default(),
            warning: Once::new(),
        })
    }

    /// Once the model has opened, says which ranges may be evicted. All else that is fetched is kept as if pulled.
    pub fn set_experts(&self, experts: HashMap<String, Vec<Range<u64>>>) -> Result<()> {
        let _ = self.experts.set(experts);
        if lock(&self.store.model).has_opened { Ok(()) } else { self.store.update(|model| model.has_opened = true) }
    }

    /// After the model has failed to open, so that mending its source is enough to make it work.
    pub fn retract(&self) -> Result<()> {
        let model = self.store.latest_model()?;
        // Only ever what opening fetches: never anything that a pull has made.
        let has_more = self
            .store
            .roots()
            .iter()
            .any(|root| [CHECKPOINT, CACHE, DRIVES].iter().any(|name| root.join(name).exists()));
        let has_more = has_more || self.store.usage()?.pulled > LARGEST_OPENING;
        if has_more || model.is_none_or(|model| model.has_opened) {
            self.forget_absences()
        } else {
            self.ledger.forget_all()?;
            self.store.lock()?.remove()
        }
    }

    /// Asks the sources again about the files that they lacked, if they answer: moving what is stored needs none.
    pub fn refresh(&self) -> Result<()> {
        let known = self.store.files()?.into_iter().next();
        if known.is_some_and(|(file, _)| self.remote.describe(&file).is_err()) {
            Ok(())
        } else {
            self.forget_absences()
        }
    }

    fn forget_absences(&self) -> Result<()> {
        self.store.drop_absent_records()?;
        self.store.update(|model| model.listing = None)
    }

    /// Holds every remote copy that answers to what is recorded of these files.
    pub fn check_copies(&self, files: &[&str]) -> Result<()> {
        let outcome = parallel::map(self.remote.parallelism(), files, |file| match self.remote.describe(file) {
            Err(Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map(drop),
        });
        match outcome {
            Err(error @ Error::OtherModel { .. }) => Err(error),
            _ => Ok(()),
        }
    }

    /// Reads, and calls `fetch` for each range that the store lacks.
    pub(super) fn fill(
        &self,
        file: &str,
        offset: u64,
        into: &mut [u8],
        fetch: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let gaps = self.store.read(file, offset, into, &self.method)?;
        gaps.iter().try_for_each(|gap| fetch(gap.start, part(into, offset, gap)))
    }

    fn keep(&self, file: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.is_pulling.load(Relaxed) || self.store.extents(file)?.is_assembled {
            return Ok(());
        }
        let put = |kind| self.store.put(&self.store.folder, kind, file, offset, bytes).map(|piece| piece.path);
        // What is read to open a model is small, and needed at every start.
        let Some(experts) = self.experts.get() else { return put(Kind::Range).map(drop) };
        let experts = experts.get(file).map_or(&[][..], Vec::as_slice);
        let next_expert = experts.get(experts.partition_point(|expert| expert.end <= offset));
        let is_expert = next_expert.is_some_and(|expert| expert.contains(&offset));
        let size = checksums::piece_size(&ranges::of(offset, bytes));
        let is_kept = self.cache.admit(size, is_expert, || put(if is_expert { Kind::Cached } else { Kind::Range }))?;
        if is_kept || is_expert {
            return Ok(());
        }
        Err(Error::Store("the drive is too full for the spine; free some space, or lower --keep-free".into()))
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.store.identity().fmt(f)
    }
}

impl Source for Stored {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        match self.store.record(file)? {
            Some(record) => {
                let info = record.info().ok_or_else(|| Error::not_found(file, self))?;
                self.ledger.note_published(file, &info);
                Ok(info)
            }
            None => self.remote.describe(file).inspect_err(|error| {
                if matches!(error, Error::NotFound { .. }) {
                    let _ = self.store.write_record(file, Record::default());
                }
            }),
        }
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.describe(file)?.range(file, offset, into.len())?;
        self.fill(file, offset, into, |offset, bytes| {
            self.remote.read(file, offset, bytes)?;
            if let Err(error) = self.keep(file, offset, bytes) {
                self.warning.call_once(|| log::warn!("going on without keeping what is downloaded: {error}"));
            }
            Ok(())
        })
    }

    /// Nothing is kept, as a piece's name would show which bytes were wanted.
    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.describe(file)?.range(file, offset, into.len())?;
        self.fill(file, offset, into, |offset, bytes| self.remote.read(file, offset, bytes))
    }

    fn list(&self) -> Result<Vec<String>> {
        if let Some(names) = lock(&self.store.model).listing.clone() {
            return Ok(names);
        }
        let names = self.remote.list()?;
        self.store.update(|model| model.listing = Some(names.clone()))?;
        Ok(names)
    }

    fn parallelism(&self) -> usize {
        let is_whole = |(file, _): &(String, FileInfo)| self.store.extents(file).is_ok_and(|held| held.is_assembled);
        match self.store.files() {
            Ok(files) if self.experts.get().is_some() && files.iter().all(is_whole) => {
                crate::drives::readers(self.drives().len())
            }
            _ => self.remote.parallelism(),
        }
    }

    fn method(&self) -> Option<String> {
        Some(crate::drives::method(self.method.name(), self.drives().len()))
    }

    fn drives(&self) -> Vec<Drive> {
        self.store.drives().unwrap_or_default()
    }

    fn holds(&self, file: &str, range: Range<u64>) -> bool {
        self.store.extents(file).is_ok_and(|extents| extents.gaps(range).is_empty())
    }

    fn fingerprint(&self, file: &str) -> Result<u64> {
        self.describe(file)?;
        self.store.fingerprint(file)
    }
}
