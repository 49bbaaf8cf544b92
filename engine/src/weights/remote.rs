//! Experts that other members own. Their input goes to the owners, and each output comes back unsummed, so that the
//! order of the sum stays the same.

use std::ops::Range;
use std::rc::Rc;

use super::routes::Permutation;
use super::{Executor, ExpertSet, Routes};
use crate::backend::{Backend, Pick, Tensor};
use crate::cluster::{Envelope, Floats, Message, Peers};
use crate::error::Result;

/// The outputs that have yet to come back.
pub struct Awaited {
    backend: Rc<dyn Backend>,
    peers: Option<Rc<Peers>>,
    rows: usize,
}

impl Awaited {
    /// Puts those that have come in their places, or waits for them all.
    pub fn take_in(&mut self, permuted: &Tensor, waits: bool) -> Result<()> {
        let is_output = |envelope: &Envelope| matches!(envelope.message, Message::Outputs { .. });
        while let Some(peers) = self.peers.as_ref().filter(|_| self.rows > 0) {
            let envelope = if waits { Some(peers.receive(is_output)?) } else { peers.try_receive(is_output)? };
            let Some(Message::Outputs { rows, values, .. }) = envelope.map(|envelope| envelope.message) else { break };
            let mut values = &values.0[..];
            for rows in rows {
                self.rows -= rows.len();
                let own = values.split_off(..rows.len() * permuted.width).expect("there are values for each row");
                self.backend.write(own, &permuted.rows(rows));
            }
        }
        Ok(())
    }
}

impl Executor {
    /// To the other members that have any of the chosen experts.
    pub(super) fn send_input(&self, x: &Tensor, permutation: &Permutation) -> Result<Awaited> {
        let mut awaited = Awaited { backend: self.backend.clone(), peers: self.peers.clone(), rows: 0 };
        if let Some(peers) = &self.peers {
            let owners: Vec<_> = peers.others().filter(|&member| self.rows_of(member, permutation) > 0).collect();
            awaited.rows = owners.iter().map(|&member| self.rows_of(member, permutation)).sum();
            if !owners.is_empty() {
                peers.send_rows(&*self.backend, &owners, x)?;
            }
        }
        Ok(awaited)
    }

    fn rows_of(&self, member: usize, permutation: &Permutation) -> usize {
        let own = permutation.by_expert.iter().zip(&self.owners).filter(|(_, owner)| **owner == member);
        own.map(|(rows, _)| rows.len()).sum()
    }

    /// Runs this member's part of the experts that another's layer has chosen.
    pub fn serve(
        &mut self,
        asker: usize,
        set: usize,
        chosen: Vec<usize>,
        predicted: Vec<(usize, usize)>,
    ) -> Result<()> {
        let (peers, backend) = (self.peers.clone().expect("another member asks"), self.backend.clone());
        let streamer = self.streamer.clone();
        let tokens = chosen.len() / self.catalog.top_k;
        let permutation = Routes::unweighted(chosen, self.catalog.top_k).permutation(self.config.num_experts);
        let mut experts = self.request_own(ExpertSet(set), &permutation, predicted);
        if self.rows_of(peers.me, &permutation) == 0 {
            return Ok(());
        }
        let x = backend.tensor(tokens, self.config.expert_width());
        peers.receive_rows(&*backend, asker, &x)?;
        let permuted = &permutation.apply(&*backend, &x);
        let answer = |experts: &[(usize, Range<usize>)]| {
            let rows: Vec<_> = experts.iter().flat_map(|(_, rows)| rows.clone()).collect();
            for piece in rows.chunks(Peers::rows_of_a_piece(permuted.width).min(permuted.count)) {
                let together = backend.tensor(piece.len(), permuted.width);
                backend.gather(permuted, &Pick::all(piece.iter().copied()), &together);
                let rows = piece.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
                let values = Floats(backend.read(&together)?);
                peers.send(asker, Message::Outputs { rows, values, read: streamer.io.counters().bytes });
            }
            peers.check()
        };
        self.run(&x, &permutation, permuted, &mut experts, true, answer)
    }
}
