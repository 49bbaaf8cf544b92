//! What members say to each other while a model runs. Weights are never among it.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Of a message, in bytes. Activations go in far smaller pieces, so only a batch's routes could come near it.
pub const LARGEST: usize = 64 << 20;

/// The leader's name for a batch or a cache.
pub type Key = usize;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub from: usize,
    pub to: usize,
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// With the layers that the leader's drafter reads.
    Start {
        batch: Key,
        chunks: Vec<ChunkOutline>,
        taps: Vec<usize>,
    },
    /// A batch's residuals before a layer go from one stage to another, as values. Both are told.
    Pass {
        batch: Key,
        layer: usize,
        from: usize,
        to: usize,
    },
    Step {
        batch: Key,
    },
    /// The layer's experts and their weights. `read` is all that the sender has read from storage.
    Stepped {
        routes: Option<(Vec<usize>, Vec<f32>)>,
        read: u64,
    },
    Split {
        batch: Key,
        chunk: usize,
        alone: Key,
    },
    /// For each chunk: the drafts that were accepted, and names for its cache and its snapshots.
    Commit {
        batch: Key,
        chunks: Vec<(usize, Key, Vec<Key>)>,
    },
    Free(Vec<Key>),
    /// Answered with values.
    Save {
        cache: Key,
        layer: usize,
    },
    /// A cache to load into.
    Create {
        cache: Key,
        len: usize,
    },
    /// Followed by values.
    Load {
        cache: Key,
        layer: usize,
    },
    /// Each token's experts, and those that the next layer may want. A member that has any of the first is then sent
    /// their input as values, and answers with outputs.
    Experts {
        set: usize,
        chosen: Vec<usize>,
        predicted: Vec<(usize, usize)>,
    },
    /// For some rows of the permutation.
    Outputs {
        rows: Vec<Range<usize>>,
        values: Floats,
        read: u64,
    },
    Values(Floats),
    Failed {
        cause: String,
        is_transient: bool,
    },
    End,
}

/// A chunk without its tokens, which only the leader needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChunkOutline {
    pub cache: Option<Key>,
    pub tokens: usize,
    pub drafts: usize,
    pub snapshots: Vec<usize>,
}

/// Encoded as one run of bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Floats(pub Vec<f32>);

impl Serialize for Floats {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(&self.0))
    }
}

impl<'a> Deserialize<'a> for Floats {
    fn deserialize<D: serde::Deserializer<'a>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        match <&[u8]>::deserialize(deserializer)?.as_chunks() {
            (floats, []) => Ok(Self(floats.iter().copied().map(f32::from_le_bytes).collect())),
            _ => Err(serde::de::Error::custom("a part of a number")),
        }
    }
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = postcard::to_stdvec(message).ok().filter(|bytes| bytes.len() <= LARGEST);
    bytes.ok_or_else(|| Error::Request("a batch is too large to send to a worker; lower --sweep-rows".into()))
}

/// `None` unless it is all one message.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (message, rest) = postcard::take_from_bytes(Some(bytes).filter(|bytes| bytes.len() <= LARGEST)?).ok()?;
    rest.is_empty().then_some(message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::seeded::Seeded;

    #[test]
    fn any_bytes_are_a_message_or_are_refused() {
        let chunks = vec![ChunkOutline { cache: Some(1 << 40), tokens: 300, drafts: 2, snapshots: vec![7, 9] }];
        let samples = [
            Message::Start { batch: 5, chunks, taps: vec![1, 2] },
            Message::Stepped { routes: Some((vec![1, 800], vec![0.5, 0.25])), read: 1 << 50 },
            Message::Commit { batch: 9, chunks: vec![(1, 2, vec![3])] },
            Message::Experts { set: 3, chosen: vec![4, 500], predicted: vec![(1, 2)] },
            Message::Outputs { rows: vec![0..2, 5..6], values: Floats(vec![1.0; 9]), read: 0 },
            Message::Failed { cause: "é".into(), is_transient: true },
        ];
        let (mut dice, mut refused) = (Seeded::new(1), 0);
        for message in samples {
            let envelope = Envelope { from: 1, to: 0, message };
            let sound = encode(&envelope).unwrap();
            assert_eq!(decode(&sound), Some(envelope));
            for _ in 0..20_000 {
                let (mut bytes, at) = (sound.clone(), dice.below(sound.len()));
                let new: Vec<_> = (0..dice.below(11)).map(|_| [255, dice.below(256) as u8][dice.below(2)]).collect();
                bytes.splice(at..sound.len().min(at + dice.below(4)), new);
                // What is accepted holds no more than its bytes do, whatever lengths they claim.
                match decode::<Envelope>(&bytes) {
                    Some(envelope) => assert!(encode(&envelope).unwrap().len() <= bytes.len()),
                    None => refused += 1,
                }
            }
        }
        assert!((60_000..120_000).contains(&refused), "{refused}");
        assert!(encode(&Floats(vec![0.0; LARGEST / 4])).is_err());
    }
}
