//! What the command line does with an install beside running it: counting, pulling and verifying.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use moonwell_storage::store::{FolderFiles, Home, Report, Stored, Want};
use moonwell_storage::{FileInfo, Source, parallel};

use super::Install;
use super::layout::Part;
use crate::checkpoint::files;
use crate::error::{Error, Result};
use crate::install::Model;
use crate::weights::Catalog;

/// Not worth more than one request, and one file.
const TINY: u64 = 1 << 20;

type Files = Vec<(String, FileInfo)>;

/// Bytes of weights.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub total: u64,
    pub missing: u64,
    /// How much of what is missing the first token needs, whatever its experts.
    pub missing_spine: u64,
    /// What a token's experts can be expected to download, for now.
    pub each_token: u64,
}

/// What to pull. The small files, and the weights outside the layers, are always part of it.
#[derive(Clone, Default)]
pub struct Selection {
    pub has_experts: bool,
    /// All of them, if this is empty.
    pub layers: Vec<RangeInclusive<u32>>,
}

impl Selection {
    fn takes(&self, part: &Part) -> bool {
        let has_layer = |layer| self.layers.is_empty() || self.layers.iter().any(|layers| layers.contains(&layer));
        part.is_used() && part.layer.is_none_or(has_layer) && (self.has_experts || !part.is_expert())
    }

    /// The header, then an expert to a range unless they are tiny, with the spine between them joined.
    fn ranges(&self, parts: &[Part], catalog: &Catalog) -> Vec<Range<u64>> {
        let mut ranges = vec![(0..parts[0].range.start, false)];
        for part in parts.iter().filter(|part| self.takes(part) && part.is_in(catalog)) {
            match ranges.last_mut() {
                Some((last, is_expert))
                    if last.end == part.range.start
                        && *is_expert == part.is_expert()
                        && (!*is_expert || part.range.end - last.start <= TINY) =>
                {
                    last.end = part.range.end
                }
                _ => ranges.push((part.range.clone(), part.is_expert())),
            }
        }
        ranges.into_iter().map(|(range, _)| range).collect()
    }
}

/// These take the model that [`Install::model`] gave.
#[doc(hidden)]
impl Install {
    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn stored(&self) -> Option<&Stored> {
        self.copies.stored.as_deref()
    }

    /// What the user's leave to download is remembered under.
    pub fn identity(&self) -> String {
        self.stored().map_or_else(|| self.pool.to_string(), Stored::to_string)
    }

    /// `None` if no copy is remote.
    pub fn coverage(&self, model: &Model) -> Option<Coverage> {
        let mut coverage = Coverage::default();
        for (file, part) in
            self.layout.get().filter(|_| !self.pool.is_local())?.parts().filter(|(_, part)| part.is_in(&model.catalog))
        {
            let missing = if model.source.holds(file, part.range.clone()) { 0 } else { part.len() };
            coverage.total += part.len();
            coverage.missing += missing;
            coverage.missing_spine += if part.is_expert() { 0 } else { missing };
        }
        let experts = coverage.missing - coverage.missing_spine;
        coverage.each_token = experts / model.config.num_experts as u64 * model.config.num_experts_per_token as u64;
        Some(coverage)
    }

    pub fn source<'a>(&self, model: &'a Model) -> &'a dyn Source {
        &*model.source
    }

    /// Opening asks the remote copies nothing that the store knows, so a new one has not yet been matched.
    pub fn check_mirrors(&self) -> Result<()> {
        if let (Some(stored), Some(layout)) = (self.stored(), self.layout.get())
            && !self.location.mirrors.is_empty()
        {
            stored.check_copies(&Vec::from_iter(files::NEEDED.into_iter().chain(layout.shards())))?;
        }
        Ok(())
    }

    /// The parts of a selection that a remote copy has.
    pub(super) fn wants(&self, model: &Model, selection: &Selection) -> Result<Vec<Want>> {
        let layers = model.config.num_hidden_layers as u32;
        if selection.layers.iter().any(|range| *range.end() >= layers) {
            return Err(Error::Request(format!("this model's layers go from 0 to {}; name some of those", layers - 1)));
        }
        let Some((stored, layout)) = self.copies.stored.clone().zip(self.layout.get()) else { return Ok(Vec::new()) };
        let patient = self.patient(stored.clone());
        let mut names: BTreeSet<_> = patient.list()?.into_iter().filter(|name| !name.starts_with("._")).collect();
        if names.is_empty() {
            // These are guesses, and a mirror that cannot say whether it has one must not stop us.
            for name in files::USUAL {
                match files::optional(stored.describe(name)) {
                    Ok(_) => _ = names.insert(name.into()),
                    Err(error) => log::warn!("leaving out {name}, if there is one: {error}"),
                }
            }
        }
        names.extend(self.needed.iter().copied().chain(layout.shards()).map(String::from));
        let mut names = Vec::from_iter(names);
        // The small files first.
        names.sort_by_key(|name| layout.parts_of(name).is_some());
        let wants = describe(&*patient, names)?.into_iter().filter_map(|(file, info)| {
            let ranges = match layout.parts_of(&file) {
                Some(parts) => selection.ranges(parts, &model.catalog),
                None if info.size <= files::LARGEST => std::iter::once(0..info.size).collect(),
                None => return None,
            };
            Some(Want { file, info, ranges })
        });
        Ok(wants.collect())
    }

    /// A user's folders, each with its files, and their sha256 if another copy publishes it.
    fn folders(&self) -> Result<Vec<FolderFiles<'_>>> {
        let is_weights = |name: &String| name.ends_with(".safetensors") && !name.starts_with('.');
        let folders = self.copies.local.iter().filter(|copy| copy.folder.is_some()).map(|folder| {
            let usual = files::NEEDED.iter().chain(&files::USUAL).map(|name| name.to_string());
            let own = describe(&**folder, folder.list()?.into_iter().filter(is_weights).chain(usual).collect())?;
            Ok((&**folder, describe(&*self.pool, own.into_iter().map(|(name, _)| name).collect())?))
        });
        folders.collect()
    }

    /// Checks the store and the user's folders. `on_progress` hears of bytes checked, and of how many there are in all.
    pub fn verify(&self, records: bool, on_progress: impl Fn(u64, u64) + Sync) -> Result<Report> {
        let folders = self.folders()?;
        let usage = self.stored().map(|stored| stored.store.usage()).transpose()?;
        let in_folders: u64 = folders.iter().flat_map(|(_, files)| files).map(|(_, info)| info.size).sum();
        let total = in_folders + usage.map_or(0, |usage| usage.pulled + usage.cached);
        let on_progress = |bytes| on_progress(bytes, total);
        let mut report = Report::default();
        if let Some(stored) = self.stored() {
            report.add(stored.verify(&*self.patient(self.pool.clone()), on_progress)?);
        }
        let ledger = &self.copies.ledger;
        report.add(if records {
            ledger.record(&folders, on_progress)?
        } else {
            ledger.verify(&folders, on_progress)?
        });
        Ok(report)
    }
}

/// Those of some files that are there.
fn describe(source: &dyn Source, names: Vec<String>) -> Result<Files> {
    let found = parallel::map(source.parallelism(), &names, |name| files::optional(source.describe(name)))?;
    Ok(names.into_iter().zip(found).filter_map(|(name, info)| Some((name, info?))).collect())
}
