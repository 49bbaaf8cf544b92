//! Snapshots on disk, shared by every process and kept across restarts. `docs/storage.md` has the format.

use std::io::{self, BufReader, Read};

use bytemuck::{cast_slice, cast_slice_mut};
use moonwell_storage::store::{BlobStore, Home};
use moonwell_storage::{Source, hexadecimal};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::ids::Table;
use super::states::{States, owner};
use super::{CacheId, Lookup, ScoreBits, Snapshot, TrainedDrafter, from_bits, to_bits};
use crate::backend::Tensor;
use crate::checkpoint::Config;
use crate::cluster::{Message, Peers};
use crate::error::{Error, Result};
use crate::model::{DrafterCache, KdaState, KvCache, LayerCache};
use crate::weights::{Executor, Partition};

/// Fewer tokens are not worth a file.
pub const LEAST_SAVED: usize = 32;
const VERSION: u32 = 1;
/// Raise this with any change to the order of a sum, which makes earlier snapshots give other bits than a cold run.
pub const ARITHMETIC: u32 = 6;
const MOST_FILES: usize = 1000;
const READ_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    has_logits: bool,
    /// Which model's it is, so that it can be removed with it.
    pub model: Option<String>,
    scores: Option<Vec<ScoreBits>>,
    /// The identity of the drafter whose cache ends the file, and its first position.
    #[serde(skip_serializing_if = "Option::is_none")]
    drafter: Option<(String, usize)>,
}

pub struct Saved {
    blob_store: BlobStore,
    /// Has taken in all that a state depends on, but for its tokens.
    key: Sha256,
    owner: String,
    most_bytes: u64,
    has_warned: bool,
}

/// Who has the parts of a cache. A file has them all, so that it counts only when every stage has its own.
#[derive(Clone, Copy)]
pub(super) struct Holders<'a> {
    pub ex: &'a Executor,
    pub partition: Option<&'a Partition>,
    pub drafter: Option<&'a TrainedDrafter>,
}

impl Holders<'_> {
    /// The layers before the leader's, each with its stage.
    fn earlier(&self) -> impl Iterator<Item = (usize, usize, &Peers)> {
        let both = self.partition.zip(self.ex.peers.as_deref());
        (0..self.ex.layers().start)
            .filter_map(move |layer| both.map(|(all, peers)| (layer, all.stage_of(layer), peers)))
    }
}

fn name(hash: &Sha256, len: usize) -> String {
    format!("{len}-{}", hexadecimal(&hash.clone().finalize()[..16]))
}

impl Saved {
    /// `weights` is the model's identity and its spine. Until a mirror's blocks have been read from another copy too, it
    /// may be damaged with nobody the wiser, so the `mirrors` count as well.
    pub fn open(home: &Home, most_bytes: u64, page: usize, [anchor, weights, arithmetic, mirrors]: [&str; 4]) -> Self {
        let key = format!("{VERSION} {ARITHMETIC} {weights} {page} {arithmetic}\n{mirrors}");
        let blob_store = States::of(home).blob_store;
        Self { blob_store, key: Sha256::new_with_prefix(key), owner: owner(anchor), most_bytes, has_warned: false }
    }

    /// A failure costs only time later, so it is a warning.
    pub(super) fn save(&mut self, holders: Holders, snapshot: &Snapshot, cache: &KvCache) {
        if let Err(error) = self.write(holders, snapshot, cache)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!("going on without saving state: {error}");
        }
    }

    fn name_for(&self, keys: &[u64]) -> String {
        name(&self.key.clone().chain_update(cast_slice(keys)), keys.len())
    }

    /// Marks a snapshot as just used, if it is on disk. Returns whether it is.
    pub fn touch(&self, keys: &[u64]) -> bool {
        self.blob_store.touch(&self.name_for(keys))
    }

    fn write(
        &self,
        holders @ Holders { ex, drafter, .. }: Holders,
        Snapshot { keys, logits, scores, cache: id }: &Snapshot,
        cache: &KvCache,
    ) -> Result<()> {
        if keys.len() < LEAST_SAVED || (logits.is_none() && self.touch(keys)) {
            return Ok(());
        }
        let drafter = drafter.filter(|_| !cache.drafter.layers.is_empty());
        let mut parts: Vec<_> = tensors(&cache.layers, cache.len, ex.page).collect();
        if drafter.is_some() {
            parts.extend(tensors(&cache.drafter.layers, cache.len - cache.drafter.first, ex.page));
        }
        let header = Header {
            drafter: drafter.map(|drafter| (drafter.identity.clone(), cache.drafter.first)),
            has_logits: logits.is_some(),
            model: Some(self.owner.clone()),
            scores: scores.as_ref().map(|scores| scores.iter().map(to_bits).collect()),
        };
        let header = serde_json::to_vec(&header).expect("it is plain data");
        let logits = logits.as_deref().unwrap_or_default();
        let earlier: usize = holders.earlier().map(|(layer, ..)| floats(&ex.config, layer, cache.len)).sum();
        let count = logits.len() + earlier + parts.iter().map(|part| part.count * part.width).sum::<usize>();
        // With its checksums.
        if !self.make_room((header.len() + 4 * count + count / 4096 + 16) as u64)? {
            return Ok(());
        }
        self.blob_store.put(&self.name_for(keys), 0o600, |append| {
            [cast_slice(&[VERSION, header.len() as u32]), &header[..], cast_slice(logits)]
                .into_iter()
                .try_for_each(&mut *append)?;
            for (layer, stage, peers) in holders.earlier() {
                peers.send(stage, Message::Save { cache: id.key(), layer });
                append(cast_slice(&peers.receive_values(stage, floats(&ex.config, layer, cache.len))?))?;
            }
            parts.iter().try_for_each(|part| Ok(append(cast_slice(&ex.backend.read(part)?))?))
        })
    }

    /// Drops the longest unused, to keep under the cap and to leave a twentieth of the drive free.
    fn make_room(&self, bytes: u64) -> Result<bool> {
        let mut files = self.blob_store.entries();
        let (free, size) = self.blob_store.space()?;
        let mut taken: u64 = files.iter().map(|file| file.size).sum();
        let Some(allowed) = self.most_bytes.min((taken + free).saturating_sub(size / 20)).checked_sub(bytes) else {
            return Ok(false);
        };
        files.sort_by_key(|file| std::cmp::Reverse(file.used));
        while (taken > allowed || files.len() >= MOST_FILES)
            && let Some(oldest) = files.pop()
        {
            self.blob_store.discard(&oldest.name);
            taken -= oldest.size;
        }
        Ok(true)
    }

    /// The deepest that a sequence can go on from, if that is deeper than it has reached.
    pub(super) fn find(
        &self,
        holders: Holders,
        caches: &mut Table<KvCache>,
        lookup: &Lookup,
        reached: usize,
    ) -> Option<Snapshot> {
        for (len, name) in self.starts_of(lookup.keys, reached).iter().rev() {
            match self.load(holders, caches, lookup, name, *len) {
                Ok(Some(snapshot)) => {
                    if !lookup.is_private {
                        self.blob_store.touch(name);
                    }
                    return Some(snapshot);
                }
                Ok(None) => {}
                Err(cause) => {
                    log::warn!("dropping a saved state that cannot be used ({cause})");
                    self.blob_store.discard(name);
                }
            }
        }
        None
    }

    /// The length and name of each file that holds a start of these keys longer than `reached`, the shortest first.
    fn starts_of(&self, keys: &[u64], reached: usize) -> Vec<(usize, String)> {
        if keys.len() < LEAST_SAVED || keys.len() <= reached {
            return Vec::new();
        }
        let with_length = |name: String| Some((name.split_once('-')?.0.parse().ok()?, name));
        let mut files: Vec<(usize, String)> = self.blob_store.names().into_iter().filter_map(with_length).collect();
        files.retain(|(len, _)| (reached + 1..=keys.len()).contains(len));
        files.sort();
        // In that order, each key is hashed only once.
        let mut hash = self.key.clone();
        let mut hashed = 0;
        files.retain(|(len, found)| {
            hash.update(cast_slice(&keys[hashed..*len]));
            hashed = *len;
            *found == name(&hash, *len)
        });
        files
    }

    fn load(
        &self,
        holders @ Holders { ex, drafter, .. }: Holders,
        caches: &mut Table<KvCache>,
        lookup: &Lookup,
        name: &str,
        len: usize,
    ) -> Result<Option<Snapshot>> {
        let Some(size) = crate::checkpoint::files::optional(self.blob_store.describe(name))?.map(|info| info.size)
        else {
            return Ok(None);
        };
        let damaged = || Error::Checkpoint(format!("{name} is damaged"));
        let (header, mut file) = read_header(&self.blob_store, name, size, READ_BYTES).ok_or_else(damaged)?;
        let mut next = |count: usize| {
            let mut values = vec![0f32; count];
            file.read_exact(cast_slice_mut(&mut values)).map_or_else(|_| Err(damaged()), |()| Ok(values))
        };
        let scores = header.scores.filter(|scores| scores.len() + 1 == len);
        let snapshot = Snapshot {
            keys: lookup.keys[..len].into(),
            cache: Default::default(),
            logits: header.has_logits.then(|| next(ex.config.vocab_size)).transpose()?.map(Into::into),
            scores: scores.map(|scores| scores.iter().map(from_bits).collect()),
        };
        if !lookup.accepts(&snapshot) {
            return Ok(None);
        }
        let id = caches.insert(KvCache::empty(&ex.config, len, ex.page));
        let cache = caches.get(&id);
        ex.peers.iter().for_each(|peers| peers.send_to_all(&Message::Create { cache: id.key(), len }));
        for (layer, stage, peers) in holders.earlier() {
            let values = next(floats(&ex.config, layer, len))?;
            peers.send(stage, Message::Load { cache: id.key(), layer });
            peers.send_values(&[stage], &values);
        }
        for layer in ex.layers() {
            cache.layers[layer] = restore(ex, layer, len, &mut next)?;
        }
        if let Some((drafter, (identity, first))) = drafter.zip(header.drafter)
            && identity == drafter.identity
        {
            let config = &drafter.network.config;
            let shape = [len.checked_sub(first).ok_or_else(damaged)?, config.mla.key_width()];
            let layers = (0..config.num_hidden_layers).map(|_| restore_pages(ex, shape, &mut next));
            cache.drafter = DrafterCache { first, layers: layers.collect::<Result<_>>()? };
        }
        let cache = CacheId { pages: cache.page_numbers.clone(), len, id: Some(id) };
        // Another process may meanwhile have put one with logits or scores in its place, and moved all that follows.
        Ok(self.blob_store.describe(name).is_ok_and(|info| info.size == size).then_some(Snapshot { cache, ..snapshot }))
    }
}

/// All that some layers hold of so many positions, in the order in which it is restored.
pub(super) fn tensors(layers: &[LayerCache], len: usize, page: usize) -> impl Iterator<Item = Tensor> {
    layers.iter().flat_map(move |layer| {
        layer.kda.iter().flat_map(|kda| [kda.conv.clone(), kda.recurrent.clone()]).chain(layer.up_to(len, page))
    })
}

/// Gives the next so many values.
type Next<'a> = &'a mut dyn FnMut(usize) -> Result<Vec<f32>>;

/// How many values a layer holds of so many positions.
pub(super) fn floats(config: &Config, layer: usize, len: usize) -> usize {
    let state = KdaState::shapes(config).iter().map(|[count, width]| count * width).sum();
    if config.is_kda(layer) { state } else { len * config.cached_width() }
}

pub(super) fn restore(ex: &Executor, layer: usize, len: usize, next: Next) -> Result<LayerCache> {
    if !ex.config.is_kda(layer) {
        return restore_pages(ex, [len, ex.config.cached_width()], next);
    }
    let mut read = |[count, width]: [usize; 2]| next(count * width).map(|values| ex.backend.upload(&values, width));
    let [conv, recurrent] = KdaState::shapes(&ex.config);
    Ok(LayerCache { kda: Some(KdaState { conv: read(conv)?, recurrent: read(recurrent)? }), pages: Vec::new() })
}

fn restore_pages(ex: &Executor, [len, width]: [usize; 2], next: Next) -> Result<LayerCache> {
    let mut layer = LayerCache::default();
    for first in (0..len).step_by(ex.page) {
        let rows = ex.backend.upload(&next(ex.page.min(len - first) * width)?, width);
        layer.append(&*ex.backend, &rows, first, ex.page);
    }
    Ok(layer)
}

/// With the rest of the file, which is read so many bytes at a time.
pub fn read_header<'a>(
    blob_store: &'a BlobStore,
    name: &'a str,
    size: u64,
    buffer: usize,
) -> Option<(Header, impl Read + 'a)> {
    let mut file = BufReader::with_capacity(buffer.min(size as usize), Stream { blob_store, name, left: 0..size });
    let mut start = [0u32; 2];
    file.read_exact(cast_slice_mut(&mut start)).ok().filter(|()| start[0] == VERSION)?;
    Some((serde_json::from_reader(file.by_ref().take(start[1].into())).ok()?, file))
}

struct Stream<'a> {
    blob_store: &'a BlobStore,
    name: &'a str,
    left: std::ops::Range<u64>,
}

impl Read for Stream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min((self.left.end - self.left.start) as usize);
        self.blob_store.read(self.name, self.left.start, &mut into[..len]).map_err(io::Error::other)?;
        self.left.start += len as u64;
        Ok(len)
    }
}
