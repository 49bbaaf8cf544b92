//! An answer on its way to its client. The job goes at the engine's pace, so a slow client keeps only this waiting.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use axum::body::Body;
use futures_util::stream;
use moonwell_engine::Lease;
use serde_json::Value;
use tokio::sync::mpsc::{self, UnboundedSender};

use crate::connections::{BUFFER, Connection, Phase};

enum Item {
    Bytes(Vec<u8>),
    /// Pays for all that is before it.
    End(#[expect(dead_code, reason = "it is there to be dropped")] Lease),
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
            let Some(Item::Bytes(bytes)) = ready!(receiver.poll_recv(context)) else { return Poll::Ready(None) };
            connection
                .set_waiting(connection.unsent.fetch_sub(bytes.len(), Relaxed) > bytes.len() || !receiver.is_closed());
            Poll::Ready(Some(Ok::<_, Infallible>(bytes)))
        });
        (outbox, Body::from_stream(chunks))
    }

    pub fn send(&self, bytes: &[u8]) {
        self.connection.unsent.fetch_add(bytes.len(), Relaxed);
        bytes.chunks(BUFFER).for_each(|chunk| _ = self.items.send(Item::Bytes(chunk.into())));
    }

    /// As a server-sent event: an object under its `type`, or a string bare.
    pub fn send_frame(&self, frame: &Value) {
        let kind = frame["type"].as_str().map(|kind| format!("event: {kind}\n")).unwrap_or_default();
        self.send(
            format!("{kind}data: {}\n\n", frame.as_str().map_or_else(|| frame.to_string(), String::from)).as_bytes(),
        );
    }

    pub fn unsent(&self) -> usize {
        self.connection.unsent.load(Relaxed)
    }

    /// Comes once the client has left.
    pub async fn closed(&self) {
        self.items.closed().await;
    }

    pub fn end(self, mut lease: Lease) {
        lease.shrink_to(self.unsent());
        let _ = self.items.send(Item::End(lease));
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.connection.enter(Phase::Between);
    }
}
