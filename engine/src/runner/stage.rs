//! A member that is not the leader. It keeps its own layers' part of each cache and batch, and does as it is told.

use std::collections::HashMap;
use std::rc::Rc;

use super::batch::Batch;
use super::saved;
use crate::cluster::{ChunkOutline, Envelope, Key, Message, Peers};
use crate::error::Result;
use crate::model::{Chunk, KvCache, Network};
use crate::progress::Duty;
use crate::weights::Executor;

pub struct Stage<'a> {
    ex: Executor,
    network: &'a Network,
    peers: Rc<Peers>,
    caches: HashMap<Key, KvCache>,
    batches: HashMap<Key, Batch>,
}

impl<'a> Stage<'a> {
    pub fn new(ex: Executor, network: &'a Network) -> Self {
        let peers = ex.peers.clone().expect("it has joined the others");
        Self { ex, network, peers, caches: HashMap::new(), batches: HashMap::new() }
    }

    /// Until any member fails, or the leader ends.
    pub fn serve(&mut self) -> Result<()> {
        let _duty = Duty::begin();
        loop {
            // Values may overtake the command that they go with, as they come from another member.
            let Envelope { from, message, .. } = self.peers.receive(|it| !matches!(it.message, Message::Values(_)))?;
            self.obey(from, message)?;
        }
    }

    fn obey(&mut self, sender: usize, message: Message) -> Result<()> {
        let Self { ex, network, peers, caches, batches } = self;
        let known = "the leader names only what it has started";
        match message {
            Message::Start { batch: key, chunks, taps } => {
                let running = ex.backend.tensor(chunks.iter().map(|chunk| chunk.tokens).sum(), ex.config.hidden_size);
                let chunks = chunks.into_iter().map(|ChunkOutline { cache, tokens, drafts, snapshots }| {
                    Chunk::new(
                        cache.map(|key| caches[&key].clone()).unwrap_or_default(),
                        vec![0; tokens],
                        drafts,
                        &snapshots,
                    )
                });
                let mut batch = Batch::new(ex, chunks.collect(), running);
                batch.tap(ex, &taps);
                batches.insert(key, batch);
            }
            Message::Pass { batch, layer, from, to } => {
                batches.get_mut(&batch).expect(known).pass(ex, peers, layer, [from, to])?;
            }
            Message::Step { batch } => {
                let routes = batches.get_mut(&batch).expect(known).step(ex, network)?;
                let routes = routes.map(|routes| (routes.ids, routes.weights));
                peers.send(sender, Message::Stepped { routes, read: ex.bytes_read() });
            }
            Message::Split { batch, chunk, alone } => {
                let batch = batches.get_mut(&batch).expect(known).split(ex, chunk);
                batches.insert(alone, batch);
            }
            Message::Commit { batch, chunks: ends } => {
                for (chunk, (accepted, key, keys)) in batches.remove(&batch).expect(known).chunks.into_iter().zip(ends)
                {
                    let (cache, snapshots) = network.commit(ex, chunk, accepted);
                    caches.extend(keys.into_iter().zip(snapshots).chain([(key, cache)]));
                }
            }
            Message::Free(keys) => keys.iter().for_each(|key| drop((caches.remove(key), batches.remove(key)))),
            Message::Save { cache, layer } => {
                let KvCache { layers, len, .. } = &caches[&cache];
                for part in saved::tensors(&layers[layer..=layer], *len, ex.page) {
                    peers.send_values(&[sender], &ex.backend.read(&part)?);
                }
            }
            Message::Create { cache, len } => _ = caches.insert(cache, KvCache::empty(&ex.config, len, ex.page)),
            Message::Load { cache, layer } => {
                let KvCache { layers, len, .. } = caches.get_mut(&cache).expect(known);
                let mut values = peers.receive_values(sender, saved::floats(&ex.config, layer, *len))?.into_iter();
                layers[layer] =
                    saved::restore(ex, layer, *len, &mut |count| Ok(values.by_ref().take(count).collect()))?;
            }
            Message::Experts { set, chosen, predicted } => ex.serve(sender, set, chosen, predicted)?,
            _ => unreachable!("only the leader and the stage at work are answered"),
        }
        Ok(())
    }
}
