//! One copy of a model, whose reads fail unless they give the model's bytes.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::blocks::Blocks;
use super::ledger::{Ledger, Member, is_shard};
use super::seen::Subject;
use super::{Recorded, zeros};
use crate::{Error, FileInfo, Read, Result, Source, lock, parallel};

/// How often a read is made again because its file was touched meanwhile.
const MOST_TRIES: usize = 4;

pub struct Checked {
    source: Arc<dyn Source>,
    ledger: Arc<Ledger>,
    member: Arc<Member>,
    /// Present for a user's own folder.
    pub folder: Option<Recorded>,
    /// Whether it is the copy that the user has named as the model, so that its files say what the model is.
    is_model: bool,
    /// Each file as it was first seen, with its fingerprint.
    pins: Mutex<HashMap<String, (FileInfo, u64)>>,
    /// Held while a file is hashed, which takes a while and need not be done twice.
    proving: Mutex<()>,
}

impl Checked {
    pub fn new(ledger: &Arc<Ledger>, source: Arc<dyn Source>, is_model: bool) -> Self {
        let key = source.key();
        Self::under(&key, ledger, source, is_model)
    }

    pub fn of_folder(ledger: &Arc<Ledger>, path: &Path, is_model: bool) -> Result<Self> {
        let source = super::open_folder(path)?;
        let folder = Recorded::of(&ledger.home, path)?;
        ledger.add_folder(&folder);
        let checked = Self::under(&folder.to_string(), ledger, source, is_model);
        Ok(Self { folder: Some(folder), ..checked })
    }

    fn under(key: &str, ledger: &Arc<Ledger>, source: Arc<dyn Source>, is_model: bool) -> Self {
        let member = ledger.add_copy(source.to_string(), key);
        let ledger = ledger.clone();
        Self { source, ledger, member, folder: None, is_model, pins: Mutex::default(), proving: Mutex::default() }
    }

    fn pin(&self, file: &str) -> Result<(FileInfo, u64)> {
        if let Some(pin) = lock(&self.pins).get(file) {
            return Ok(pin.clone());
        }
        let info = self.source.describe(file)?;
        let fingerprint = self.source.fingerprint(file)?;
        if self.is_model {
            // A file that was changed between two runs makes another model.
            self.member.seen.keep_only(file, info.version.as_deref());
        }
        self.ledger.note_published(file, &info);
        Ok(lock(&self.pins).entry(file.into()).or_insert((info, fingerprint)).clone())
    }

    /// Reads from the file as it was first seen. A remote source sees to that itself.
    fn read_pinned(&self, read: Read, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        if !self.source.is_local() {
            return read(&*self.source, file, offset, into);
        }
        for _ in 0..MOST_TRIES {
            let (pinned, fingerprint) = self.pin(file)?;
            let outcome = read(&*self.source, file, offset, into);
            let now = self.source.describe(file)?;
            if now == pinned {
                return outcome;
            }
            // A backup or a change of permissions touches a file too, but leaves its version and its bytes.
            if (now.size, &now.version) != (pinned.size, &pinned.version)
                || self.source.fingerprint(file)? != fingerprint
            {
                break;
            }
            lock(&self.pins).insert(file.into(), (now, fingerprint));
        }
        Err(Error::changed_in_use(file, self))
    }

    fn read_checked(&self, read: Read, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let (info, fingerprint) = self.pin(file)?;
        info.range(file, offset, into.len())?;
        if let Some(whole) = self.ledger.whole(file) {
            let blocks = Blocks::even(0..info.size);
            return blocks.read(offset, into, |offset, bytes| {
                read(&*self.source, file, offset, bytes)?;
                if whole.has(blocks.at(offset).0, &blocks.sums(file, offset, bytes)) {
                    return Ok(());
                }
                let reason = format!(
                    "does not match the checksums taken from {} (a failing drive, or changed since?); copy or \
                     download it again, or run `moonwell verify`, with --record if it is meant to differ",
                    whole.taken_from
                );
                Err(Error::unsound(file, self, reason))
            });
        }
        let is_all = !is_shard(file) && into.len() as u64 == info.size;
        let blocks = if is_all { Some(Blocks::even(0..info.size).into()) } else { self.ledger.blocks(file) };
        let Some(blocks) = blocks else { return self.read_pinned(read, file, offset, into) };
        blocks.read(offset, into, |offset, bytes| {
            self.read_pinned(read, file, offset, bytes)?;
            if self.may_have_holes(file, &info) && zeros::touches_hole(info.size, offset, bytes, self.reader(file))? {
                self.overrule_zeros(file, &info)?;
                return self.read_checked(read, file, offset, bytes);
            }
            let block = blocks.at(offset).0;
            let sums = blocks.sums(file, offset, bytes);
            self.ledger.compare(&self.member, Subject { file, fingerprint }, info.version.as_deref(), block, &sums)
        })
    }

    fn reader(&self, file: &str) -> impl Fn(u64, &mut [u8]) -> Result<()> {
        move |offset, into| self.source.read(file, offset, into)
    }

    /// Whoever publishes a file's hash has the whole file.
    fn may_have_holes(&self, file: &str, info: &FileInfo) -> bool {
        info.sha256.is_none() && is_shard(file)
    }

    /// Fails unless the file has a published sha256. It then has the sums of a whole file.
    fn overrule_zeros(&self, file: &str, info: &FileInfo) -> Result<()> {
        let _turn = lock(&self.proving);
        if self.ledger.whole(file).is_some() {
            return Ok(());
        }
        if let Some(folder) = &self.folder {
            let sha256 = self.ledger.published(file).or_else(|| super::linked_sha256(&folder.path().join(file)));
            if sha256.is_some() && folder.record(file, &FileInfo { sha256, ..info.clone() }, |_| ())?.is_some() {
                return Ok(());
            }
        }
        let reason = "has a long run of zeros, as an unfinished download does; finish it, or if these really are the \
                      weights, run `moonwell verify --record` on a folder that has them";
        Err(Error::unsound(file, self, reason))
    }

    /// Whether samples of a file find one.
    pub(super) fn has_hole(&self, file: &str) -> Result<bool> {
        let (info, _) = self.pin(file)?;
        Ok(self.may_have_holes(file, &info) && zeros::has_hole(info.size, self.reader(file))?)
    }

    /// Looks for holes in those of some files that it has, so that a run fails before it begins and not an hour in.
    pub fn refuse_holes(&self, files: &[&str]) -> Result<()> {
        let outcomes = parallel::map(self.parallelism(), files, |file| match self.pin(file) {
            Ok((info, _)) if self.ledger.whole(file).is_none() && self.has_hole(file)? => {
                self.overrule_zeros(file, &info)
            }
            _ => Ok(()),
        });
        outcomes.map(drop)
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl Source for Checked {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        Ok(self.pin(file)?.0)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_checked(Source::read, file, offset, into)
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_checked(Source::read_hot, file, offset, into)
    }

    fn method(&self) -> Option<String> {
        let is_recorded = self.folder.as_ref().is_some_and(Recorded::exists);
        self.source.method().map(|method| if is_recorded { format!("checked {method}") } else { method })
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.source)
    }

    fn fingerprint(&self, file: &str) -> Result<u64> {
        Ok(self.pin(file)?.1)
    }
}
