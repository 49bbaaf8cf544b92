//! Snapshots on disk, shared by every process and kept across restarts. `docs/storage.md` has the format.

use std::io::{self, BufReader, Read};

use bytemuck::{cast_slice, cast_slice_mut};
use moonwell_storage::store::{Home, Shelf};
use moonwell_storage::{Source, hexadecimal};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Generation;
use super::kept::{Score, Snapshot};
use super::policy::MANY_TOKENS;
use super::states::{States, owner};
use crate::error::{Error, Result};
use crate::model::{Pass, Sequence};
use crate::open::Model;

const VERSION: u32 = 1;
/// Raise this with any change to the order of a sum, which makes earlier snapshots give other bits than a cold run.
const ARITHMETIC: u32 = 1;
const MOST_FILES: usize = 1000;
const READ_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    has_logits: bool,
    /// Which model's it is, so that it can be removed with it.
    pub model: Option<String>,
    scores: Option<Vec<ScoreBits>>,
}

/// A [`Score`] with each f32 as its bits.
type ScoreBits = (u32, Vec<(u32, u32)>);

fn to_bits((logprob, top): &Score) -> ScoreBits {
    (logprob.to_bits(), top.iter().map(|&(id, logprob)| (id, logprob.to_bits())).collect())
}

fn from_bits((logprob, top): &ScoreBits) -> Score {
    (f32::from_bits(*logprob), top.iter().map(|&(id, bits)| (id, f32::from_bits(bits))).collect())
}

pub struct Saved {
    shelf: Shelf,
    /// Has taken in all that a state depends on, but for its tokens.
    key: Sha256,
    owner: String,
    most_bytes: u64,
    has_warned: bool,
}

fn name(hash: &Sha256, len: usize) -> String {
    format!("{len}-{}", hexadecimal(&hash.clone().finalize()[..16]))
}

impl Saved {
    pub fn open(home: &Home, most_bytes: u64, model: &Model, pass: &Pass) -> Result<Self> {
        let (spine, arithmetic) = (model.spine.name(), &pass.backend.info().arithmetic);
        let key = format!("{VERSION} {ARITHMETIC} {} {spine} {} {arithmetic}\n", model.identity()?, pass.page);
        // Until its blocks have been read from another copy too, a mirror may be damaged with nobody the wiser.
        let key = key + &model.mirrors;
        Ok(Self {
            shelf: States::of(home).shelf,
            key: Sha256::new_with_prefix(key),
            owner: owner(&model.anchor),
            most_bytes,
            has_warned: false,
        })
    }

    /// A failure costs only time later, so it is a warning.
    pub fn save(&mut self, pass: &Pass, snapshot: &Snapshot) {
        if let Err(error) = self.write(pass, snapshot)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!("going on without saving state: {error}");
        }
    }

    fn name_for(&self, marks: &[u64]) -> String {
        name(&self.key.clone().chain_update(cast_slice(marks)), marks.len())
    }

    /// Marks a snapshot as just used, if it is on disk. Returns whether it is.
    pub fn touch(&self, marks: &[u64]) -> bool {
        self.shelf.touch(&self.name_for(marks))
    }

    fn write(&self, pass: &Pass, Snapshot { marks, sequence, logits, scores }: &Snapshot) -> Result<()> {
        if marks.len() < MANY_TOKENS || (logits.is_none() && self.touch(marks)) {
            return Ok(());
        }
        let header = Header {
            has_logits: logits.is_some(),
            model: Some(self.owner.clone()),
            scores: scores.as_ref().map(|scores| scores.iter().map(to_bits).collect()),
        };
        let header = serde_json::to_vec(&header).expect("it is plain data");
        let logits = logits.as_deref().unwrap_or_default();
        let floats = logits.len() + sequence.parts(pass.page).map(|rows| rows.count * rows.width).sum::<usize>();
        // With its checksums.
        if !self.make_room((header.len() + 4 * floats + floats / 4096 + 16) as u64)? {
            return Ok(());
        }
        self.shelf.put(&self.name_for(marks), 0o600, |append| {
            [cast_slice(&[VERSION, header.len() as u32]), &header[..], cast_slice(logits)]
                .into_iter()
                .try_for_each(&mut *append)?;
            sequence.parts(pass.page).try_for_each(|rows| Ok(append(cast_slice(&pass.backend.read(&rows)?))?))
        })
    }

    /// Drops the longest unused, to keep under the cap and to leave a twentieth of the drive free.
    fn make_room(&self, bytes: u64) -> Result<bool> {
        let mut files = self.shelf.entries();
        let (free, size) = self.shelf.space()?;
        let mut taken: u64 = files.iter().map(|file| file.size).sum();
        let Some(allowed) = self.most_bytes.min((taken + free).saturating_sub(size / 20)).checked_sub(bytes) else {
            return Ok(false);
        };
        files.sort_by_key(|file| std::cmp::Reverse(file.used));
        while (taken > allowed || files.len() >= MOST_FILES)
            && let Some(oldest) = files.pop()
        {
            self.shelf.discard(&oldest.name);
            taken -= oldest.size;
        }
        Ok(true)
    }

    /// The deepest that a request can go on from, if that is deeper than it has reached.
    pub fn find(&self, pass: &Pass, generation: &Generation, reached: usize) -> Option<Snapshot> {
        for (len, name) in self.starts_of(&generation.marks, reached).iter().rev() {
            match self.load(pass, generation, name, *len) {
                Ok(Some(snapshot)) => {
                    if !generation.is_private() {
                        self.shelf.touch(name);
                    }
                    return Some(snapshot);
                }
                Ok(None) => {}
                Err(cause) => {
                    log::warn!("dropping a saved state that cannot be used ({cause})");
                    self.shelf.discard(name);
                }
            }
        }
        None
    }

    /// The length and name of each file that holds a start of these marks longer than `reached`, the shortest first.
    fn starts_of(&self, marks: &[u64], reached: usize) -> Vec<(usize, String)> {
        if marks.len() < MANY_TOKENS || marks.len() <= reached {
            return Vec::new();
        }
        let with_length = |name: String| Some((name.split_once('-')?.0.parse().ok()?, name));
        let mut files: Vec<(usize, String)> = self.shelf.names().into_iter().filter_map(with_length).collect();
        files.retain(|(len, _)| (reached + 1..=marks.len()).contains(len));
        files.sort();
        // In that order, each mark is hashed only once.
        let (mut hash, mut hashed) = (self.key.clone(), 0);
        files.retain(|(len, found)| {
            hash.update(cast_slice(&marks[hashed..*len]));
            hashed = *len;
            *found == name(&hash, *len)
        });
        files
    }

    fn load(&self, pass: &Pass, generation: &Generation, name: &str, len: usize) -> Result<Option<Snapshot>> {
        let Some(size) = crate::checkpoint::files::optional(self.shelf.describe(name))?.map(|info| info.size) else {
            return Ok(None);
        };
        let damaged = || Error::Checkpoint(format!("{name} is damaged"));
        let (header, mut file) = read_header(&self.shelf, name, size, READ_BYTES).ok_or_else(damaged)?;
        let mut floats = |count: usize| {
            let mut values = vec![0f32; count];
            file.read_exact(cast_slice_mut(&mut values)).map_or_else(|_| Err(damaged()), |()| Ok(values))
        };
        let scores = header.scores.filter(|scores| scores.len() + 1 == len);
        let mut snapshot = Snapshot {
            marks: generation.marks[..len].into(),
            sequence: Sequence::default(),
            logits: header.has_logits.then(|| floats(pass.config.vocab_size)).transpose()?.map(Into::into),
            scores: scores.map(|scores| scores.iter().map(from_bits).collect()),
        };
        if !generation.can_resume(&snapshot) {
            return Ok(None);
        }
        snapshot.sequence = Sequence::restore(pass, len, floats)?;
        // Another process may meanwhile have put one with logits or scores in its place, and moved all that follows.
        Ok(self.shelf.describe(name).is_ok_and(|info| info.size == size).then_some(snapshot))
    }
}

/// With the rest of the file, which is read so many bytes at a time.
pub fn read_header<'a>(shelf: &'a Shelf, name: &'a str, size: u64, buffer: usize) -> Option<(Header, impl Read + 'a)> {
    let mut file = BufReader::with_capacity(buffer.min(size as usize), Stream { shelf, name, left: 0..size });
    let mut start = [0u32; 2];
    file.read_exact(cast_slice_mut(&mut start)).ok().filter(|()| start[0] == VERSION)?;
    Some((serde_json::from_reader(file.by_ref().take(start[1].into())).ok()?, file))
}

struct Stream<'a> {
    shelf: &'a Shelf,
    name: &'a str,
    left: std::ops::Range<u64>,
}

impl Read for Stream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min((self.left.end - self.left.start) as usize);
        self.shelf.read(self.name, self.left.start, &mut into[..len]).map_err(io::Error::other)?;
        self.left.start += len as u64;
        Ok(len)
    }
}
