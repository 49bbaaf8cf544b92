//! A job over HTTP: starting it, and sending its answer whole or as a stream.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use moonwell_engine::{Journal, Lease, Reply};
use tokio::time::MissedTickBehavior;

use crate::adapter::{Adapter, Caller};
use crate::connections::Connection;
use crate::error::{ApiError, Result};
use crate::job::{Job, Whole};
use crate::outbox::{Outbox, Sink};
use crate::{Server, Shared, guard};

/// For nginx, which would hold back what is sent to keep a client waiting.
const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");
const JSON: (&str, &str) = ("content-type", "application/json");

pub async fn handle<D: Adapter>(
    State(server): Shared,
    Extension(connection): Extension<Arc<Connection>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (job, replies, channel) = start::<D>(server, connection, &headers, body).await?;
    answer(job, replies, channel).await
}

/// Reads a request and submits it.
pub async fn start<D: Adapter>(
    server: Arc<Server>,
    connection: Arc<Connection>,
    headers: &HeaderMap,
    body: Body,
) -> Result<(Job<D>, Vec<Reply>, (Outbox, Body))> {
    let mut received = crate::body::receive(headers, body, server.engine.allowance()).await?;
    let permit = server.permits.take()?;
    let channel = Outbox::open(connection);
    let caller = Caller { owner: guard::owner(headers), resumed: None };
    // Parsing and tokenizing a large body would hold up every other connection.
    let started = tokio::task::spawn_blocking(move || {
        let text = received.text()?;
        let (job, requests) = Job::<D>::prepare(server.clone(), permit, received.lease, &text, &caller)?;
        Ok((job, server.engine.submit_together(requests)?, channel))
    });
    started.await?
}

pub fn events(body: Body) -> Response {
    ([("content-type", "text/event-stream"), ("cache-control", "no-cache"), UNBUFFERED], body).into_response()
}

pub async fn answer<D: Adapter>(job: Job<D>, replies: Vec<Reply>, (outbox, body): (Outbox, Body)) -> Result<Response> {
    if job.wants_stream {
        tokio::spawn(job.stream(replies, outbox));
        return Ok(events(body));
    }
    let server = job.server.clone();
    let key = job.journal.key.clone();
    let mut whole = Box::pin(async {
        let Whole { body, lease, journal } = job.whole(replies).await?;
        Ok::<_, ApiError>((tokio::task::spawn_blocking(move || body.to_string()).await?, lease, journal))
    });
    if let Ok(outcome) = tokio::time::timeout(server.options.keep_alive, &mut whole).await {
        let len = deliver(outcome?, outbox);
        return Ok(([JSON], [(header::CONTENT_LENGTH, len)], body).into_response());
    }
    // JSON may start with any amount of white space, and a client that keeps getting some keeps waiting.
    tokio::spawn(async move {
        let mut quiet = tokio::time::interval(server.options.keep_alive);
        quiet.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let outcome = loop {
            tokio::select! {
                biased;
                () = outbox.closed() => return,
                outcome = &mut whole => break outcome,
                _ = quiet.tick() => outbox.send_idle("\n", &mut Vec::new),
            }
        };
        match outcome {
            Ok(whole) => _ = deliver(whole, outbox),
            Err(error) => {
                if error.is_lasting {
                    server.failures.keep(key, error);
                }
                outbox.break_off();
            }
        }
    });
    Ok(([JSON, UNBUFFERED], body).into_response())
}

/// Returns its length.
fn deliver((text, lease, journal): (String, Lease, Arc<Journal>), outbox: Outbox) -> usize {
    journal.finish();
    outbox.send(text.as_bytes());
    outbox.end(lease);
    text.len()
}
