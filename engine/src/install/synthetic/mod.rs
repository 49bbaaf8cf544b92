//! `synthetic:k3` and `synthetic:k3.1`: the whole checkpoint, in its true layout, out of a small pool of seeded weights.
//!
//! Caches must find its routes as hard as the real model's. So the embedding is loud enough to decide the routes, and
//! a token's embedding is the head's row for the *next* id, plus fading shares of the rows before that, plus a part
//! that all have in common. The model thus counts upwards, and each token shares experts with the last few.

mod drives;
mod layout;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, OnceLock};

use base64::Engine as _;
use moonwell_storage::drives::Drive;
use moonwell_storage::{Error, FileInfo, Result, Source, throttled};
use serde_json::{Value, json};

use self::drives::Emulated;
use self::layout::{Header, Kind, Tensors};
use self::pool::{Plane, Pool};
use crate::backend::formats::{bf16_at, packed};
use crate::checkpoint::Config;
use crate::random::noise;
use crate::weights::SpineForm;

pub const SCHEME: &str = "synthetic";
/// The address of a checkpoint with K3's size and layout, and seeded weights.
pub const K3: &str = "synthetic:k3";
pub const K3_1: &str = "synthetic:k3.1";

/// Fitted to the real model's traces: the share of the last row, how it fades, and the common part's.
const ECHO: f32 = 0.53;
const FADING: f32 = 0.7;
const ECHOES: usize = 12;
const COMMON: f32 = 0.85;
const LOUDNESS: f32 = 8192.0;
/// Stands for a digit of the layer's number, so that layers of one kind can share a header.
const DIGIT: u8 = b'#';
const CONTROL_TOKENS: [(usize, &str); 8] = [
    (2, "<|end_of_msg|>"),
    (3, "<|open|>"),
    (4, "<|close|>"),
    (5, "<|sep|>"),
    (18, "<|media_begin|>"),
    (19, "<|media_content|>"),
    (20, "<|media_end|>"),
    (21, "<|media_pad|>"),
];

/// What follows a model's name in its drafter's.
const DRAFTER: &str = "-drafter";

pub fn is_model(name: &str) -> bool {
    [K3, K3_1].contains(&name)
}

/// A name, and emulated drives or a folder on a real one.
fn split(address: &str) -> (String, &str) {
    let (name, place) = address.trim().split_once('@').unwrap_or((address.trim(), ""));
    (name.to_lowercase(), place)
}

/// None, if it is a folder.
fn emulated(place: &str) -> Vec<Drive> {
    let drives = place.split([',', '+']).map(|drive| Drive::described(drive).filter(|_| drive.contains("/s")));
    drives.collect::<Option<_>>().unwrap_or_default()
}

/// It is read once: from memory, at the rate of the model's emulated drives if it has any.
pub fn drafter_address(model: &str) -> String {
    let (name, place) = split(model);
    let rate = emulated(place).iter().map(|drive| drive.rate).reduce(u64::saturating_add);
    format!("{name}{DRAFTER}@{}", rate.map_or(String::new(), |rate| format!("{rate}/s")))
}

pub fn open(address: &str) -> Result<Arc<dyn Source>> {
    let (name, place) = split(address);
    let root = match name.trim_end_matches(DRAFTER) {
        K3 => layout::k3(),
        K3_1 => layout::k31(),
        _ => {
            let reason = format!("write {K3}, {K3}@7GB/s or {K3}@FOLDER, or the same with {K3_1}");
            return Err(Error::BadAddress { address: name, reason });
        }
    };
    let drives = emulated(place);
    let folder = Some(place).filter(|place| !place.is_empty() && drives.is_empty());
    let source = Arc::new(Synthetic::new(&name, &root, folder.map(moonwell_storage::expand_home))?);
    if drives.len() < 2 {
        return Ok(drives.iter().map(|drive| drive.rate).fold(source, throttled));
    }
    let fills = source.files.values().flatten();
    let matrices: u64 =
        fills.clone().filter(|(fill, _)| matches!(fill, Fill::Window(Plane::Bf16, _))).map(|(_, len)| len).sum();
    let shards = fills.map(|(_, len)| len).sum();
    let weights = matrices as usize / 2;
    let spine = SpineForm::Packed.usual_format(weights).bytes(weights) as u64;
    let reason = format!("its drives need {} together", moonwell_storage::size(shards + spine));
    Ok(Arc::new(Emulated::new(source, drives, shards, spine).ok_or(Error::BadAddress { address: name, reason })?))
}

/// Each is a run of fills, with their lengths.
type Files = BTreeMap<String, Vec<(Fill, u64)>>;

struct Synthetic {
    name: String,
    config: Config,
    files: Files,
    pool: Pool,
    ranks: OnceLock<Arc<[u8]>>,
}

#[derive(Clone)]
enum Fill {
    Bytes(Arc<[u8]>),
    Header(Arc<Header>, String),
    /// From so many grains on.
    Window(Plane, u64),
    Embedding,
    Zeros,
}

fn bytes(bytes: impl Into<Arc<[u8]>>) -> (Fill, u64) {
    let bytes = bytes.into();
    (Fill::Bytes(bytes.clone()), bytes.len() as u64)
}

impl Synthetic {
    fn new(name: &str, root: &Value, folder: Option<std::path::PathBuf>) -> Result<Self> {
        let config = Config::parse(root).expect("the config is our own");
        let files = if name.ends_with(DRAFTER) { Self::drafter(&config) } else { Self::model(root, &config) };
        Ok(Self { name: name.into(), pool: Pool::new(&config, folder)?, config, files, ranks: OnceLock::new() })
    }

    fn drafter(target: &Config) -> Files {
        let root = layout::drafter(target);
        let config = serde_json::from_value(root.clone()).expect("the config is our own");
        let weights = shard(&Tensors::drafter(&config, target).header("").into(), "", 0);
        [("config.json".into(), vec![bytes(root.to_string().into_bytes())]), ("model.safetensors".into(), weights)]
            .into()
    }

    fn model(root: &Value, config: &Config) -> Files {
        let mut shared = HashMap::new();
        let layers = (0..config.num_hidden_layers).map(|layer| {
            let number = layer.to_string();
            let is_dense = layer < config.first_k_dense_replace;
            let header = shared.entry((config.is_kda(layer), is_dense, number.len())).or_insert_with(|| {
                let digits = char::from(DIGIT).to_string().repeat(number.len());
                Arc::new(Tensors::layer(config, layer).header(&format!("{}model.layers.{digits}.", config.prefix)))
            });
            (header.clone(), number)
        });
        let [projector, tower] = Tensors::vision(&root["vision_config"], config.hidden_size);
        let others = [(Tensors::ends(config), config.prefix), (projector, "mm_projector."), (tower, "vision_tower.")];
        let others = others.map(|(tensors, prefix)| (Arc::new(tensors.header(prefix)), String::new()));
        let shards: Vec<_> = layers.chain(others).collect();
        let mut files = BTreeMap::new();
        for ((header, layer), number) in shards.iter().zip(1..) {
            let name = format!("model-{number:05}-of-{:06}.safetensors", shards.len());
            files.insert(name, shard(header, layer, number));
        }
        let first_control = config.vocab_size - 256;
        let added = CONTROL_TOKENS.map(|(id, name)| ((first_control + id).to_string(), json!({"content": name})));
        let tokenizer = json!({"added_tokens_decoder": Value::from_iter(added)});
        for (name, json) in [("config.json", root), ("tokenizer_config.json", &tokenizer)] {
            files.insert(name.into(), vec![bytes(json.to_string().into_bytes())]);
        }
        files
    }

    /// All the bytes, then ever longer runs of letters.
    fn ranks(&self) -> Arc<[u8]> {
        const LETTERS: &[u8] = b" abcdefghijklmnopqrstuvwxyz";
        let runs = (2..).flat_map(|len| {
            let letter = move |run: usize, place| LETTERS[run / LETTERS.len().pow(place) % LETTERS.len()];
            (0..LETTERS.len().pow(len)).map(move |run| (0..len).map(|place| letter(run, place)).collect())
        });
        let tokens = (0..=255).map(|byte| vec![byte]).chain(runs).take(self.config.vocab_size - 256);
        let line = |(rank, token)| format!("{} {rank}\n", base64::prelude::BASE64_STANDARD.encode(token));
        self.ranks.get_or_init(|| tokens.enumerate().map(line).collect::<String>().into_bytes().into()).clone()
    }

    fn with_fills<T>(&self, file: &str, action: impl FnOnce(&[(Fill, u64)]) -> Result<T>) -> Result<T> {
        match self.files.get(file) {
            Some(fills) => action(fills),
            None if file == "tiktoken.model" => action(&[bytes(self.ranks())]),
            None => {
                action(&self.row_block(file).ok_or(Error::NotFound { file: file.into(), place: self.to_string() })?)
            }
        }
    }

    /// A row block of a converted spine: the same window on other planes.
    fn row_block(&self, file: &str) -> Option<Vec<(Fill, u64)>> {
        let (form, shard, range) = SpineForm::parse_row_block_name(file)?;
        let (&Fill::Window(Plane::Bf16, first), skipped, _) = walk(self.files.get(shard)?, range.start).next()? else {
            return None;
        };
        let grain = self.pool.grain(Plane::Bf16);
        let len = range.end.checked_sub(range.start)?;
        let window = |plane| (Fill::Window(plane, first + skipped / grain), len / grain * self.pool.grain(plane));
        let mut fills = match form {
            SpineForm::Int8 => vec![window(Plane::Codes), window(Plane::Scales)],
            _ => vec![bytes(&self.pool.packed()[..packed::HEADER]), window(Plane::Mantissas), window(Plane::Offsets)],
        };
        // Nothing escapes here, but the bytes that real escapes take are read.
        let weights = len as usize / 2;
        fills.push((Fill::Zeros, form.usual_format(weights).bytes(weights) as u64 - length(&fills)));
        Some(fills)
    }

    fn embedding(&self, token: usize) -> Vec<u8> {
        let Config { vocab_size: vocabulary, hidden_size: hidden, .. } = self.config;
        let echoes = (0..ECHOES).map(|back| (token + vocabulary - back, ECHO * FADING.powi(back as i32)));
        let rows = echoes.chain([(token + 1, 1.0)]).map(|(row, share)| (row % vocabulary, share));
        let mut sums = vec![0.0; hidden];
        let mut bytes = vec![0; 2 * hidden];
        for (row, share) in rows.chain([(vocabulary, COMMON)]) {
            self.pool.read_from_memory(Plane::Bf16, (2 * row * hidden) as u64, &mut bytes);
            sums.iter_mut().enumerate().for_each(|(column, sum)| *sum += share * bf16_at(&bytes, column));
        }
        sums.into_iter().flat_map(|sum| half::bf16::from_f32(LOUDNESS * sum).to_le_bytes()).collect()
    }

    fn fill(&self, fill: &Fill, offset: u64, into: &mut [u8]) -> Result<()> {
        let start = offset as usize;
        let row_bytes = 2 * self.config.hidden_size;
        match fill {
            Fill::Window(plane, first) => {
                return self.pool.read(*plane, first * self.pool.grain(*plane) + offset, into);
            }
            Fill::Bytes(bytes) => into.copy_from_slice(&bytes[start..][..into.len()]),
            Fill::Zeros => into.fill(0),
            Fill::Header(header, layer) => {
                // Eight bytes of length come first.
                let is_digit = |at: usize| at >= 8 && header.bytes[at] == DIGIT;
                into.copy_from_slice(&header.bytes[start..][..into.len()]);
                for (byte, at) in into.iter_mut().zip(start..).filter(|(_, at)| is_digit(*at)) {
                    *byte = layer.as_bytes()[(1..).take_while(|back| is_digit(at - back)).count()];
                }
            }
            Fill::Embedding => {
                let bytes = (start / row_bytes..).flat_map(|token| self.embedding(token)).skip(start % row_bytes);
                into.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte);
            }
        }
        Ok(())
    }
}

fn shard(header: &Arc<Header>, layer: &str, seed: u64) -> Vec<(Fill, u64)> {
    let mut fills = vec![(Fill::Header(header.clone(), layer.into()), header.bytes.len() as u64)];
    for (&(kind, len), index) in header.tensors.iter().zip(0..) {
        let window = |plane| Fill::Window(plane, noise(noise(seed, 0), index) >> 32);
        let fill = match kind {
            Kind::Matrix => window(Plane::Bf16),
            Kind::Norm => window(Plane::Norms),
            Kind::Floats => window(Plane::Floats),
            Kind::Expert => window(Plane::Experts),
            Kind::Head => Fill::Window(Plane::Bf16, 0),
            Kind::Embedding => Fill::Embedding,
            Kind::Zeros => Fill::Zeros,
            Kind::MoreOfExpert => {
                fills.last_mut().into_iter().for_each(|(_, before)| *before += len as u64);
                continue;
            }
        };
        fills.push((fill, len as u64));
    }
    fills
}

fn length(fills: &[(Fill, u64)]) -> u64 {
    fills.iter().map(|(_, len)| len).sum()
}

/// The fills from an offset on, each with how much of it lies before the offset, and how much after.
fn walk(fills: &[(Fill, u64)], mut offset: u64) -> impl Iterator<Item = (&Fill, u64, u64)> {
    fills.iter().filter_map(move |(fill, len)| {
        let skipped = offset.min(*len);
        offset -= skipped;
        (skipped < *len).then_some((fill, skipped, len - skipped))
    })
}

impl fmt::Display for Synthetic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl Source for Synthetic {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.with_fills(file, |fills| Ok(FileInfo::new(length(fills))))
    }

    fn read(&self, file: &str, offset: u64, mut into: &mut [u8]) -> Result<()> {
        self.with_fills(file, |fills| {
            FileInfo::new(length(fills)).range(file, offset, into.len())?;
            for (fill, skipped, len) in walk(fills, offset) {
                match into.split_off_mut(..into.len().min(len as usize)) {
                    Some(part) if !part.is_empty() => self.fill(fill, skipped, part)?,
                    _ => break,
                }
            }
            Ok(())
        })
    }

    fn list(&self) -> Result<Vec<String>> {
        Ok(self.files.keys().cloned().collect())
    }

    /// As for one drive.
    fn parallelism(&self) -> usize {
        self.pool.drive().map_or(4, Source::parallelism)
    }

    fn method(&self) -> Option<String> {
        self.pool.drive().map_or(Some("reads from memory".into()), Source::method)
    }

    fn is_local(&self) -> bool {
        true
    }
}
