//! One member's view of the others. The first failure of any is final: the leader then sets them all up again.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::thread::JoinHandle;

use super::{Connection, Envelope, Floats, Message, decode, encode};
use crate::backend::{Backend, Tensor};
use crate::error::{Error, Result};
use crate::progress::Duty;

/// The most values in a message.
const PIECE: usize = 1 << 20;

/// The way to a member.
#[derive(Clone)]
pub enum Outbox {
    Here(Sender<Envelope>),
    /// From one worker to another, that leads through the leader.
    Remote(SyncSender<Vec<u8>>),
}

impl Outbox {
    /// A member that has gone is reported in another way.
    pub fn send(&self, envelope: Envelope) -> Result<()> {
        match self {
            Self::Here(sender) => _ = sender.send(envelope),
            Self::Remote(sender) => {
                let bytes = encode(&envelope)?;
                let _waiting = Duty::pause();
                let _ = sender.send(bytes);
            }
        }
        Ok(())
    }
}

/// Passes on what comes over a connection, up to the leader's last word.
pub fn forward(connection: &Connection, outboxes: &[Outbox]) -> Result<()> {
    loop {
        let envelope = decode::<Envelope>(&connection.receive()?).filter(|it| it.from.max(it.to) < outboxes.len());
        match envelope.ok_or_else(|| Error::Device(format!("{} sent what is not a message", connection.name())))? {
            Envelope { message: Message::End, .. } => return Ok(()),
            envelope => outboxes[envelope.to].send(envelope)?,
        }
    }
}

pub struct Peers {
    pub me: usize,
    outboxes: Vec<Outbox>,
    inbox: Receiver<Envelope>,
    /// What has come before it was wanted.
    early: RefCell<VecDeque<Envelope>>,
    failure: OnceCell<Error>,
    /// What each member has read from storage, as last heard.
    read: Vec<Cell<u64>>,
    /// For the leader: those of its machine's other members.
    pub threads: Vec<JoinHandle<()>>,
}

impl Peers {
    pub fn new(me: usize, outboxes: Vec<Outbox>, inbox: Receiver<Envelope>) -> Self {
        let (early, failure, threads) = Default::default();
        Self { me, read: vec![0.into(); outboxes.len()], outboxes, inbox, early, failure, threads }
    }

    pub fn leader(&self) -> usize {
        self.outboxes.len() - 1
    }

    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.outboxes.len()).filter(|&member| member != self.me)
    }

    pub fn read_by_others(&self) -> u64 {
        self.read.iter().map(Cell::get).sum()
    }

    /// A failure shows at the next wait.
    pub fn send(&self, to: usize, message: Message) {
        if let Err(error) = self.outboxes[to].send(Envelope { from: self.me, to, message }) {
            self.fail(error);
        }
    }

    pub fn send_to_all(&self, message: &Message) {
        self.others().for_each(|member| self.send(member, message.clone()));
    }

    /// Returns the first failure.
    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    fn take_in(&self, envelope: Envelope) {
        match envelope.message {
            Message::Failed { cause, is_transient: true } => _ = self.fail(Error::Device(cause)),
            Message::Failed { cause, .. } => _ = self.fail(Error::Checkpoint(cause)),
            Message::End => _ = self.fail(Error::Device("the leader has ended".into())),
            _ => {
                if let Message::Stepped { read, .. } | Message::Outputs { read, .. } = envelope.message {
                    self.read[envelope.from].set(read);
                }
                self.early.borrow_mut().push_back(envelope);
            }
        }
    }

    pub fn check(&self) -> Result<()> {
        self.inbox.try_iter().for_each(|envelope| self.take_in(envelope));
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The first such message, if one has come.
    pub fn try_receive(&self, is_wanted: impl Fn(&Envelope) -> bool) -> Result<Option<Envelope>> {
        self.check()?;
        let mut early = self.early.borrow_mut();
        Ok(early.iter().position(is_wanted).and_then(|index| early.remove(index)))
    }

    pub fn receive(&self, is_wanted: impl Fn(&Envelope) -> bool) -> Result<Envelope> {
        loop {
            if let Some(envelope) = self.try_receive(&is_wanted)? {
                return Ok(envelope);
            }
            let _waiting = Duty::pause();
            self.take_in(self.inbox.recv().expect("it has its own outbox"));
        }
    }

    pub fn send_values(&self, to: &[usize], values: &[f32]) {
        for piece in values.chunks(PIECE) {
            to.iter().for_each(|&member| self.send(member, Message::Values(Floats(piece.into()))));
        }
    }

    pub fn receive_values(&self, from: usize, count: usize) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(count);
        while values.len() < count {
            let envelope = self.receive(|it| it.from == from && matches!(it.message, Message::Values(_)))?;
            if let Message::Values(Floats(piece)) = envelope.message {
                values.extend(piece);
            }
        }
        Ok(values)
    }

    /// How many rows of this width make a piece.
    pub fn rows_of_a_piece(width: usize) -> usize {
        (PIECE / width).max(1)
    }

    pub fn send_rows(&self, backend: &dyn Backend, to: &[usize], rows: &Tensor) -> Result<()> {
        pieces(rows).try_for_each(|piece| backend.read_any(&piece).map(|values| self.send_values(to, &values)))
    }

    pub fn receive_rows(&self, backend: &dyn Backend, from: usize, rows: &Tensor) -> Result<()> {
        pieces(rows).enumerate().try_for_each(|(index, piece)| {
            // A GPU keeps a copy on the host of all that has been written, until that has run.
            if index > 0 {
                backend.finish()?;
            }
            self.receive_values(from, piece.count * piece.width).map(|values| backend.write(&values, &piece))
        })
    }
}

fn pieces(rows: &Tensor) -> impl Iterator<Item = Tensor> {
    let height = Peers::rows_of_a_piece(rows.width);
    (0..rows.count).step_by(height).map(move |first| rows.rows(first..rows.count.min(first + height)))
}

impl Drop for Peers {
    fn drop(&mut self) {
        if self.me == self.leader() {
            self.send_to_all(&Message::End);
        }
        // A driver may crash if the process exits while one is still closing its device.
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
