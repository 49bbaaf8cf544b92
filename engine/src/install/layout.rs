//! Where each shard's pieces begin and end, which storage cannot know by itself.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use moonwell_storage::store::Blocks;

use crate::checkpoint::{Span, Tensors};
use crate::weights::{Catalog, Owner};

/// By shard, in order.
pub struct Layout(BTreeMap<Arc<str>, Vec<Part>>);

pub struct Part {
    pub range: Range<u64>,
    /// The embedding, the head and the vision tower have none.
    pub layer: Option<u32>,
    pub content: Content,
}

#[derive(PartialEq)]
pub enum Content {
    /// Of the spine, by its name.
    TensorInfo(Box<str>),
    /// Those of an expert's tensors that lie together: as published, all of them.
    Expert(u32),
}

impl Part {
    pub fn is_expert(&self) -> bool {
        matches!(self.content, Content::Expert(_))
    }

    /// A drafter's copy of its target's embedding is not.
    pub fn is_used(&self) -> bool {
        !matches!(&self.content, Content::TensorInfo(name) if **name == *"embed_tokens.weight")
    }

    pub fn is_in(&self, catalog: &Catalog) -> bool {
        match (self.layer, &self.content) {
            (Some(_), Content::Expert(id)) => catalog.owns(*id as usize),
            (Some(layer), _) => catalog.holds(Owner::Spine, layer as usize),
            (None, _) => catalog.has_head(),
        }
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl Layout {
    pub fn of(tensors: &Tensors) -> Self {
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (name, expert, tensor) in tensors.iter() {
            let layer = name.split_once("model.layers.").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
            let content = expert.map_or_else(|| Content::TensorInfo(name.into()), Content::Expert);
            let range = tensor.span.range();
            shards.entry(tensor.span.file.clone()).or_default().push(Part { range, layer, content });
        }
        for parts in shards.values_mut() {
            parts.sort_unstable_by_key(|part| (part.range.start, part.range.end));
            parts.dedup_by(|next, last| {
                let is_same = (next.layer, &next.content) == (last.layer, &last.content);
                if is_same {
                    last.range.end = next.range.end;
                }
                is_same
            });
            parts.shrink_to_fit();
        }
        Self(shards)
    }

    pub fn shards(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|shard| &shard[..])
    }

    /// `None` if the file is not a shard.
    pub fn parts_of(&self, file: &str) -> Option<&[Part]> {
        self.0.get(file).map(Vec::as_slice)
    }

    pub fn parts(&self) -> impl Iterator<Item = (&str, &Part)> {
        self.0.iter().flat_map(|(file, parts)| parts.iter().map(move |part| (&file[..], part)))
    }

    /// A shard's blocks begin where its parts do, and each row of the embedding is one, so reads seldom straddle them.
    pub fn blocks<'a>(&'a self, embedding: &'a Span, row: u64) -> impl Iterator<Item = (&'a str, Blocks)> {
        self.0.iter().map(move |(file, parts)| {
            let is_embedding = |part: &Part| *file == embedding.file && part.range == embedding.range();
            let runs = parts.iter().map(|part| (part.range.clone(), is_embedding(part).then_some(row)));
            (&file[..], Blocks::of_runs([(0..parts[0].range.start, None)].into_iter().chain(runs)))
        })
    }

    pub fn experts(&self) -> HashMap<String, Vec<Range<u64>>> {
        let ranges =
            |parts: &[Part]| parts.iter().filter(|part| part.is_expert()).map(|part| part.range.clone()).collect();
        self.0.iter().map(|(file, parts)| (file.to_string(), ranges(parts))).collect()
    }
}
