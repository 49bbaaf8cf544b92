//! An answer on its way to its client. The job goes at the engine's pace, so a slow client keeps only this waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use axum::body::Body;
use futures_util::stream;
use moonwell_engine::Lease;
use serde_json::Value;
use tokio::sync::mpsc::{self, UnboundedSender};

use crate::connections::{BUFFER, Connection, Phase};

/// Where a stream's frames go.
pub trait Sink: Sync {
    fn send_frame(&self, frame: &Value);

    /// While there is no other frame. They are asked for only if they are to be sent.
    fn send_idle(&self, comment: &str, frames: &mut dyn FnMut() -> Vec<Value>);

    /// The bytes that it holds.
    fn unsent(&self) -> usize;
}

/// As a server-sent event: an object under its `type`, or a string bare.
pub fn event(frame: &Value) -> String {
    let kind = frame["type"].as_str().map(|kind| format!("event: {kind}\n")).unwrap_or_default();
    format!("{kind}data: {}\n\n", frame.as_str().map_or_else(|| frame.to_string(), String::from))
}

enum Item {
    Bytes(Vec<u8>),
    /// Pays for all that is before it.
    End(#[expect(dead_code, reason = "it is there to be dropped")] Lease),
    Break,
}

pub struct Outbox {
    items: UnboundedSender<Item>,
    connection: Arc<Connection>,
}

impl Outbox {
    pub fn open(connection: Arc<Connection>) -> (Self, Body) {
        connection.enter(Phase::Answering);
        connection.set_waiting(false);
        let (items, mut receiver) = mpsc::unbounded_channel();
        let outbox = Self { items, connection: connection.clone() };
        // This is asked for more only once the client has taken what came before.
        let chunks = stream::poll_fn(move |context| {
            connection.set_waiting(false);
            let bytes = match ready!(receiver.poll_recv(context)) {
                Some(Item::Bytes(bytes)) => bytes,
                Some(Item::Break) => return Poll::Ready(Some(Err("broken off"))),
                _ => return Poll::Ready(None),
            };
            connection
                .set_waiting(connection.unsent.fetch_sub(bytes.len(), Relaxed) > bytes.len() || !receiver.is_closed());
            Poll::Ready(Some(Ok(bytes)))
        });
        (outbox, Body::from_stream(chunks))
    }

    pub fn send(&self, bytes: &[u8]) {
        self.connection.unsent.fetch_add(bytes.len(), Relaxed);
        bytes.chunks(BUFFER).for_each(|chunk| _ = self.items.send(Item::Bytes(chunk.into())));
    }

    /// Comes once the client has left.
    pub async fn closed(&self) {
        self.items.closed().await;
    }

    pub fn end(self, mut lease: Lease) {
        lease.shrink_to(self.unsent());
        let _ = self.items.send(Item::End(lease));
    }

    /// Closes the connection in the middle of the body, which is what makes clients retry.
    pub fn break_off(&self) {
        let _ = self.items.send(Item::Break);
    }
}

impl Sink for Outbox {
    fn send_frame(&self, frame: &Value) {
        self.send(event(frame).as_bytes());
    }

    fn send_idle(&self, comment: &str, frames: &mut dyn FnMut() -> Vec<Value>) {
        if self.unsent() == 0 {
            self.send(comment.as_bytes());
            frames().iter().for_each(|frame| self.send_frame(frame));
        }
    }

    fn unsent(&self) -> usize {
        self.connection.unsent.load(Relaxed)
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.connection.enter(Phase::Between);
    }
}
