//! The config and the shards' headers: what the model is, and where each tensor lies.

mod checks;
mod config;
mod drafter;
pub mod files;
pub mod foreign;
mod indexer;
mod shards;
#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use config::{Config, KdaConfig, MlaConfig, VisionConfig};
pub use drafter::{DrafterConfig, refuse as refuse_drafter};
pub use indexer::IndexerConfig;
use moonwell_storage::{Source, lock, parallel};
pub use safetensors::Dtype;

use crate::error::{Error, Result};

/// Bytes of a shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub file: Arc<str>,
    pub offset: u64,
    pub len: usize,
}

impl Span {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len as u64
    }

    pub fn part(&self, range: Range<usize>) -> Self {
        Self { file: self.file.clone(), offset: self.offset + range.start as u64, len: range.len() }
    }

    /// Whether it can be read with no network.
    pub fn is_held_by(&self, source: &dyn Source) -> bool {
        source.holds(&self.file, self.range())
    }

    pub fn is_followed_by(&self, next: &Self) -> bool {
        self.file == next.file && self.range().end == next.offset
    }
}

#[derive(Debug)]
pub struct TensorInfo {
    pub span: Span,
    pub dtype: Dtype,
    pub shape: Box<[usize]>,
}

/// Half a million of K3's tensors are experts', so their names are kept once and not once for each expert.
#[derive(Default)]
pub struct Tensors(HashMap<String, BTreeMap<Option<u32>, TensorInfo>>);

/// A name without its expert's number, and that number.
fn split(name: &str) -> (String, Option<u32>) {
    if let Some((layer, rest)) = name.split_once(".experts.")
        && let Some((number, part)) = rest.split_once('.')
        && let Ok(number) = number.parse()
    {
        return ([layer, ".experts..", part].concat(), Some(number));
    }
    (name.into(), None)
}

/// Whether it has all its shards, and these other files.
pub fn is_whole(source: &dyn Source, needed: &[&str]) -> bool {
    needed.iter().all(|file| source.describe(file).is_ok()) && shards::find(source).is_ok()
}

impl Tensors {
    /// A model's, which must be of the kind that its config says.
    pub fn of_model(source: &dyn Source, config: &Config) -> Result<Self> {
        let all = Self::read(source)?;
        all.0.keys().try_for_each(|name| foreign::check_tensor(name, config.indexer.is_some()))?;
        let embedding = format!("{}model.embed_tokens.weight", config.prefix);
        if all.get(&embedding).is_err() && all.shards().iter().all(|shard| **shard == *shards::SINGLE) {
            foreign::refuse_draft()?;
        }
        Ok(all)
    }

    pub fn read(source: &dyn Source) -> Result<Self> {
        let all = Mutex::new(Self::default());
        parallel::map(source.parallelism(), &shards::find(source)?, |shard| {
            let own = Self::of_shard(source, shard)?;
            lock(&all).absorb(own)
        })?;
        Ok(std::mem::take(&mut lock(&all)))
    }

    fn of_shard(source: &dyn Source, shard: &shards::Shard) -> Result<Self> {
        let (header, data_start) = shard.header(source)?;
        let file = Arc::<str>::from(&shard.name[..]);
        let mut own = Self::default();
        for (name, info) in header.tensors() {
            let (start, end) = info.data_offsets;
            let span = Span { file: file.clone(), offset: data_start + start as u64, len: end - start };
            let (key, expert) = split(&name);
            let tensor = TensorInfo { span, dtype: info.dtype, shape: info.shape[..].into() };
            own.0.entry(key).or_default().insert(expert, tensor);
        }
        Ok(own)
    }

    fn absorb(&mut self, other: Self) -> Result<()> {
        for (key, mut tensors) in other.0 {
            let known = self.0.entry(key.clone()).or_default();
            if let Some((a, b)) = tensors.iter().find_map(|(expert, tensor)| Some((known.get(expert)?, tensor))) {
                let a = &a.span.file;
                let b = &b.span.file;
                return Err(Error::Checkpoint(format!("{a} and {b} both hold {key}; download both again")));
            }
            known.append(&mut tensors);
        }
        Ok(())
    }

    pub fn prefix_shards(&mut self, prefix: &str) {
        let tensors = self.0.values_mut().flat_map(BTreeMap::values_mut);
        tensors.for_each(|tensor| tensor.span.file = format!("{prefix}{}", tensor.span.file).into());
    }

    /// Each tensor with its name, and its expert's number if that has been taken out of the name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<u32>, &TensorInfo)> {
        self.0
            .iter()
            .flat_map(|(name, tensors)| tensors.iter().map(move |(expert, tensor)| (&name[..], *expert, tensor)))
    }

    /// In the order of their names.
    pub fn shards(&self) -> Vec<Arc<str>> {
        let mut shards: Vec<_> = self.iter().map(|(.., tensor)| &tensor.span.file).collect();
        shards.dedup_by(|a, b| Arc::ptr_eq(a, b));
        BTreeSet::from_iter(shards).into_iter().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Result<&TensorInfo> {
        let (key, expert) = split(name);
        self.0.get(&key).and_then(|tensors| tensors.get(&expert)).ok_or_else(|| {
            Error::Checkpoint(format!("no shard holds {name}; check that config.json and the shards are one model's"))
        })
    }

    /// A tensor that must have one of these types and shapes.
    pub fn expect(&self, name: &str, dtypes: &[Dtype], shapes: &[&[usize]]) -> Result<&TensorInfo> {
        let tensor @ TensorInfo { span, dtype, shape } = self.get(name)?;
        if dtypes.contains(dtype) && shapes.contains(&&shape[..]) {
            return Ok(tensor);
        }
        Err(Error::Checkpoint(format!(
            "{name} in {} is {dtype} {shape:?}, but config.json calls for {} {:?}; check that they are one model's",
            span.file, dtypes[0], shapes[0],
        )))
    }
}
