//! What Deltafin has downloaded, as a partial copy. It keeps each tensor of the spine, and each expert, as a file of
//! the shard's own bytes.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Once};

use moonwell_storage::store::{Checked, Ledger};
use moonwell_storage::{Error, FileInfo, Folder, Read, Result, Source, parallel, ranges};

use super::layout::{Content, Layout, Part};

/// Its files carry no mark of their model, so this many tensors, and a few experts, are compared with the source's.
const TENSOR_SAMPLES: usize = 64;
const EXPERT_SAMPLES: usize = 4;

/// A range of a shard, and Deltafin's file for it.
type Held = (Range<u64>, String);

/// A model that reads Deltafin's files for what it would otherwise download.
pub struct Deltafin {
    files: Arc<Files>,
    /// The same, held to the model's checksums.
    checked: Checked,
    has_warned: Once,
}

/// Deltafin's files as shards. The gaps between them are the model's.
struct Files {
    folder: Folder,
    held: HashMap<String, Vec<Held>>,
    rest: Arc<dyn Source>,
}

/// What the checksums of its files are kept under.
pub fn key(root: &Path) -> String {
    format!("Deltafin's files in {}", root.display())
}

fn name_of(part: &Part) -> String {
    match &part.content {
        Content::TensorInfo(name) => format!("k3-resident/tensors/{name}"),
        Content::Expert(expert) => format!("k3-experts/L{}-E{expert}.bin", part.layer.unwrap_or_default()),
    }
}

/// From the largest down, as fine-tuning may leave the small ones alone.
fn sample<'a>(mut parts: Vec<(&'a str, &'a Part)>, count: usize) -> Vec<(&'a str, &'a Part)> {
    parts.sort_by_key(|(_, part)| std::cmp::Reverse(part.len()));
    let step = (parts.len() / 2 / count).max(1);
    parts.into_iter().step_by(step).take(count).collect()
}

impl Deltafin {
    /// `rest`, with what is under `root` standing in for it if that agrees with samples from `reference`.
    pub fn over(
        rest: Arc<dyn Source>,
        reference: &dyn Source,
        root: &Path,
        layout: &Layout,
        ledger: &Arc<Ledger>,
    ) -> Result<Arc<dyn Source>> {
        let folder = Folder::open(root)?;
        let is_there =
            |(_, part): &(&str, &Part)| folder.describe(&name_of(part)).is_ok_and(|info| info.size == part.len());
        let found: Vec<_> = layout.parts().filter(is_there).collect();
        let (experts, tensors) = found.iter().copied().partition(|(_, part)| part.is_expert());
        let samples = [sample(tensors, TENSOR_SAMPLES), sample(experts, EXPERT_SAMPLES)].concat();
        let agreements = parallel::map(reference.parallelism(), &samples, |(file, part)| {
            let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; part.len().min(1024) as usize]);
            reference.read(file, part.range.start, &mut ours)?;
            folder.read(&name_of(part), 0, &mut theirs).map(|()| ours == theirs)
        })?;
        if agreements.contains(&false) {
            log::warn!("leaving out Deltafin's files in {folder}: they are of another model than {rest}, or damaged");
            return Ok(rest);
        }
        let mut held = HashMap::<_, Vec<_>>::new();
        for (file, part) in found {
            held.entry(file.into()).or_default().push((part.range.clone(), name_of(part)));
        }
        let files = Arc::new(Files { folder, held, rest });
        Ok(Arc::new(Self { checked: Checked::new(ledger, files.clone(), false), files, has_warned: Once::new() }))
    }

    fn read_with(&self, read: Read, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let rest = &*self.files.rest;
        for (stretch, held) in self.files.stretches(file, self.describe(file)?.range(file, offset, into.len())?) {
            let into = ranges::part(into, offset, &stretch);
            if held.is_some() && !rest.holds(file, stretch.clone()) {
                match self.checked.read(file, stretch.start, into) {
                    Ok(()) => continue,
                    Err(error @ Error::CopiesDiffer { .. }) => return Err(error),
                    Err(error) => self.has_warned.call_once(|| log::warn!("{error}; reading those bytes from {rest}")),
                }
            }
            read(rest, file, stretch.start, into)?;
        }
        Ok(())
    }
}

impl Files {
    /// A range cut into stretches, each with the file that has it, if one does.
    fn stretches(&self, file: &str, range: Range<u64>) -> Vec<(Range<u64>, Option<&Held>)> {
        let held = self.held.get(file).map_or(&[][..], Vec::as_slice);
        let from = held.partition_point(|(part, _)| part.end <= range.start);
        let touching = held[from..].iter().take_while(|(part, _)| part.start < range.end);
        ranges::cover(range.clone(), touching.map(|held| (&held.0, held)))
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        key(self.folder.to_string().as_ref()).fmt(f)
    }
}

impl Source for Files {
    /// With no sha256, which they are not known to have.
    fn describe(&self, file: &str) -> Result<FileInfo> {
        Ok(FileInfo::new(self.rest.describe(file)?.size))
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        for (stretch, held) in self.stretches(file, offset..offset + into.len() as u64) {
            let into = ranges::part(into, offset, &stretch);
            match held {
                Some((part, name)) => self.folder.read(name, stretch.start - part.start, into)?,
                None => self.rest.read(file, stretch.start, into)?,
            }
        }
        Ok(())
    }

    fn fingerprint(&self, file: &str) -> Result<u64> {
        self.rest.fingerprint(file)
    }
}

impl fmt::Display for Deltafin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.files.rest.fmt(f)
    }
}

impl Source for Deltafin {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.files.rest.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_with(Source::read, file, offset, into)
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_with(Source::read_hot, file, offset, into)
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.files.rest)
    }

    fn method(&self) -> Option<String> {
        let own = (!self.files.held.is_empty()).then(|| "with Deltafin's files".to_owned());
        self.files.rest.method().into_iter().chain(own).reduce(|method, own| format!("{method}, {own}"))
    }

    fn holds(&self, file: &str, range: Range<u64>) -> bool {
        let mut stretches = self.files.stretches(file, range).into_iter();
        stretches.all(|(stretch, held)| held.is_some() || self.files.rest.holds(file, stretch))
    }
}
