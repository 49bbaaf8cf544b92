//! The leader's side of the other members' stages. One stage works at a time, and the rest run its experts.

use std::rc::Rc;

use super::{BatchId, ModelRunner};
use crate::cluster::{Envelope, Message, Peers};
use crate::error::Result;
use crate::weights::{Partition, Routes};

impl ModelRunner {
    /// Does nothing if it is alone.
    pub(super) fn tell_the_others(&self, message: impl FnOnce() -> Message) {
        if let Some(peers) = &self.ex.peers {
            peers.send_to_all(&message());
        }
    }

    /// Runs a batch's next layer on whichever stage has it.
    pub(super) fn step_in_its_stage(&mut self, id: &BatchId) -> Result<Option<Routes>> {
        let Some((peers, partition)) = self.ex.peers.clone().zip(self.partition.clone()) else {
            return self.batches.get(&id.0).step(&mut self.ex, &self.network);
        };
        // The others may be anywhere in the layer, so none can go on from a failure.
        self.step_together(id, &peers, &partition).map_err(|error| peers.fail(error))
    }

    fn step_together(&mut self, id: &BatchId, peers: &Rc<Peers>, partition: &Partition) -> Result<Option<Routes>> {
        let layer = self.batches.get(&id.0).next_layer;
        let stage = partition.stage_of(layer);
        if layer == 0 {
            self.pass(id, peers, layer, [peers.me, stage])?;
        }
        let routes = if stage == peers.me {
            self.batches.get(&id.0).step(&mut self.ex, &self.network)?
        } else {
            peers.send(stage, Message::Step { batch: id.0.key() });
            self.batches.get(&id.0).next_layer += 1;
            self.serve_until_stepped(peers)?
        };
        self.pass(id, peers, layer + 1, [stage, partition.stage_of(layer + 1)]).map(|()| routes)
    }

    fn serve_until_stepped(&mut self, peers: &Peers) -> Result<Option<Routes>> {
        loop {
            let Envelope { from, message, .. } = peers.receive(|it| !matches!(it.message, Message::Values(_)))?;
            match message {
                Message::Experts { set, chosen, predicted } => self.ex.serve(from, set, chosen, predicted)?,
                Message::Stepped { routes, .. } => {
                    let top_k = self.ex.config.num_experts_per_token;
                    let routes = routes.map(|(ids, weights)| Routes { ids, weights, top_k });
                    return self.ex.end_span("other stages").map(|()| routes);
                }
                _ => unreachable!("the leader is told nothing else"),
            }
        }
    }

    fn pass(&mut self, id: &BatchId, peers: &Peers, layer: usize, [from, to]: [usize; 2]) -> Result<()> {
        for member in [from, to].into_iter().filter(|&member| from != to && member != peers.me) {
            peers.send(member, Message::Pass { batch: id.0.key(), layer, from, to });
        }
        if (from == peers.me) == (to == peers.me) {
            return Ok(());
        }
        self.batches.get(&id.0).pass(&self.ex, peers, layer, [from, to])
    }
}
