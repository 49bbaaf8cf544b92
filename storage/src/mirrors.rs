use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::fingerprint::agree;
use crate::health::Health;
use crate::{Error, FileInfo, Result, Source, check_name, lock};

const MOST_READERS: usize = 64;

/// Whole or partial copies of one set of files, as one source.
///
/// Each read goes to the copy that is expected to finish it first. A copy that fails is set aside for a while, and one
/// whose file differs from the first copy's is refused with [`Error::OtherModel`].
pub struct Mirrors {
    copies: Vec<Arc<dyn Source>>,
    order: Order,
    health: Mutex<Vec<Health>>,
    files: Mutex<HashMap<String, Known>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Fastest,
    FastestLocal,
    FirstLocal,
}

#[derive(Default)]
struct Known {
    first: Option<First>,
    /// Whether each copy that has answered has the file.
    is_in: HashMap<usize, bool>,
}

/// A file as the first copy that had it described it.
#[derive(Clone)]
struct First {
    copy: usize,
    info: FileInfo,
    fingerprint: u64,
}

impl Mirrors {
    /// There must be at least one copy. The first one names the whole.
    pub fn of(copies: Vec<Arc<dyn Source>>) -> Arc<dyn Source> {
        Self::build(copies, Order::Fastest)
    }

    /// Like [`of`](Self::of), but what a copy [holds](Source::holds) is not asked of the network while that copy works.
    pub fn local_first(copies: Vec<Arc<dyn Source>>) -> Arc<dyn Source> {
        Self::build(copies, Order::FastestLocal)
    }

    /// Like [`local_first`](Self::local_first), but a copy gives only what those before it cannot.
    pub fn in_order(copies: Vec<Arc<dyn Source>>) -> Arc<dyn Source> {
        Self::build(copies, Order::FirstLocal)
    }

    fn build(mut copies: Vec<Arc<dyn Source>>, order: Order) -> Arc<dyn Source> {
        if copies.len() < 2 {
            return copies.pop().expect("there is a copy");
        }
        let health = Mutex::new(copies.iter().map(|_| Health::new(Instant::now())).collect());
        Arc::new(Self { copies, order, health, files: Mutex::default() })
    }

    fn is_in(&self, copy: usize, file: &str) -> Option<bool> {
        lock(&self.files).get(file)?.is_in.get(&copy).copied()
    }

    fn first(&self, file: &str) -> Option<First> {
        lock(&self.files).get(file)?.first.clone()
    }

    /// Whether a copy has a file. The first time, it is matched with the others'.
    fn admit(&self, copy: usize, file: &str) -> Result<bool> {
        if let Some(known) = self.is_in(copy, file) {
            return Ok(known);
        }
        let source = &self.copies[copy];
        let found = match source.describe(file) {
            Err(Error::NotFound { .. }) => None,
            info => Some((info?, source.fingerprint(file)?)),
        };
        let mut files = lock(&self.files);
        let known = files.entry(file.into()).or_default();
        let has_it = found.is_some();
        if let Some((info, fingerprint)) = found {
            let first = known.first.get_or_insert(First { copy, info: info.clone(), fingerprint });
            if !agree(&info, &first.info) || fingerprint != first.fingerprint {
                let place = source.to_string();
                let other = self.copies[first.copy].to_string();
                return Err(Error::OtherModel { place, file: file.into(), other });
            }
            first.info.sha256 = first.info.sha256.take().or(info.sha256);
        }
        known.is_in.insert(copy, has_it);
        Ok(has_it)
    }

    /// Sets a copy aside and keeps the most hopeful failure so far, unless this one must end the call.
    fn note(&self, copy: usize, error: Error, failure: &mut Option<Error>) -> Result<()> {
        let wait = match error {
            Error::OtherModel { .. } | Error::CopiesDiffer { .. } => return Err(error),
            Error::Unavailable { wait, .. } => wait,
            _ => None,
        };
        if lock(&self.health)[copy].fail(wait, Instant::now()) {
            log::warn!("setting {} aside for now: {error}", self.copies[copy]);
        }
        if !matches!(failure, Some(Error::Unavailable { .. })) {
            *failure = Some(error);
        }
        Ok(())
    }

    /// Matches all the copies of a file.
    fn survey(&self, file: &str) -> Result<First> {
        check_name(file)?;
        let is_resting = |copy: usize| lock(&self.health)[copy].is_resting(Instant::now());
        let (resting, well): (Vec<_>, Vec<_>) = (0..self.copies.len()).partition(|&copy| is_resting(copy));
        // These are asked only for as long as no copy has been found to have it.
        let resting = resting.into_iter().filter(|_| self.first(file).is_none());
        let mut failure = None;
        for copy in well.into_iter().chain(resting) {
            if let Err(error) = self.admit(copy, file) {
                self.note(copy, error, &mut failure)?;
            }
        }
        self.first(file).ok_or_else(|| failure.unwrap_or_else(|| self.absent(file)))
    }

    fn absent(&self, file: &str) -> Error {
        Error::not_found(file, format!("{self} or its mirrors"))
    }

    fn serve(
        &self,
        file: &str,
        offset: u64,
        len: usize,
        mut read: impl FnMut(&dyn Source) -> Result<()>,
    ) -> Result<()> {
        let first = self.first(file).map_or_else(|| self.survey(file), Ok)?;
        let range = first.info.range(file, offset, len)?;
        let is_last_resort =
            |copy: usize| self.order != Order::Fastest && !self.copies[copy].holds(file, range.clone());
        let candidates = (0..self.copies.len()).filter(|&copy| self.is_in(copy, file) != Some(false));
        let mut untried: Vec<_> = candidates.map(|copy| (copy, is_last_resort(copy))).collect();
        let mut failure = None;
        while !untried.is_empty() {
            let mut health = lock(&self.health);
            let now = Instant::now();
            untried.sort_by_key(|&(copy, is_last_resort)| {
                // Sorting the bits of a float that is not negative sorts its value.
                let forecast = (self.order != Order::FirstLocal).then(|| health[copy].forecast(len, now).to_bits());
                (health[copy].is_resting(now), is_last_resort, forecast)
            });
            let (copy, is_last_resort) = untried.remove(0);
            // A download says nothing of how fast the copy gives what it holds.
            let measured = if is_last_resort { 0 } else { len };
            health[copy].begin(measured, now);
            drop(health);
            let outcome = self.admit(copy, file).and_then(|has| has.then(|| read(&*self.copies[copy])).transpose());
            lock(&self.health)[copy].end(measured, matches!(outcome, Ok(Some(()))), Instant::now());
            match outcome {
                Ok(Some(())) => return Ok(()),
                Ok(None) => {}
                Err(error) => self.note(copy, error, &mut failure)?,
            }
        }
        Err(failure.unwrap_or_else(|| self.absent(file)))
    }
}

impl fmt::Display for Mirrors {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.copies[0].fmt(f)
    }
}

impl Source for Mirrors {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        Ok(self.survey(file)?.info)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.serve(file, offset, into.len(), |copy| copy.read(file, offset, into))
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.serve(file, offset, into.len(), |copy| copy.read_hot(file, offset, into))
    }

    /// A mirror may hold anything beside the model, so only the first copy that can list is asked.
    fn list(&self) -> Result<Vec<String>> {
        let mut failure = None;
        for (copy, source) in self.copies.iter().enumerate() {
            match source.list() {
                Ok(names) if names.is_empty() => {}
                Ok(names) => return Ok(names),
                Err(error) => self.note(copy, error, &mut failure)?,
            }
        }
        failure.map_or(Ok(Vec::new()), Err)
    }

    fn parallelism(&self) -> usize {
        self.copies.iter().map(|copy| copy.parallelism()).sum::<usize>().min(MOST_READERS)
    }

    fn method(&self) -> Option<String> {
        let methods: BTreeSet<_> = self.copies.iter().filter_map(|copy| copy.method()).collect();
        Some([format!("{} copies", self.copies.len())].into_iter().chain(methods).collect::<Vec<_>>().join(", "))
    }

    fn is_local(&self) -> bool {
        self.copies.iter().all(|copy| copy.is_local())
    }

    fn holds(&self, file: &str, range: Range<u64>) -> bool {
        let mut copies = self.copies.iter().enumerate();
        copies.any(|(copy, source)| self.is_in(copy, file) == Some(true) && source.holds(file, range.clone()))
    }

    fn fingerprint(&self, file: &str) -> Result<u64> {
        Ok(self.survey(file)?.fingerprint)
    }
}
