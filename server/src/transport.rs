//! A job over HTTP: reading its body within limits, and sending its answer whole or as a stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use moonwell_engine::{Allowance, Journal, Lease, Reply};
use tokio::time::MissedTickBehavior;

use crate::adapter::{Adapter, Caller};
use crate::connections::Connection;
use crate::error::{ApiError, Result};
use crate::job::{Job, Whole};
use crate::outbox::{Outbox, Sink};
use crate::{LARGEST_BODY, Server, Shared, guard, memory};

const SLOWEST_BODY: Duration = Duration::from_secs(120);
/// When memory is short, an upload may not hold so much for so long.
const SLOW_UPLOAD: (usize, Duration) = (256 << 10, Duration::from_secs(5));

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
    let (bytes, lease) = read_body(body, server.engine.allowance()).await?;
    let permit = server.permits.take()?;
    let channel = Outbox::open(connection);
    let caller = Caller { owner: guard::owner(headers), resumed: None };
    // Parsing and tokenizing a large body would hold up every other connection.
    let started = tokio::task::spawn_blocking(move || {
        let text =
            moonwell_storage::decode_file(&bytes).map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause))?;
        let (job, requests) = Job::<D>::prepare(server.clone(), permit, lease, &text, &caller)?;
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

/// It takes memory only as it arrives. One that is refused is still read to its end, or its client would not listen.
pub async fn read_body(body: Body, allowance: &Allowance) -> Result<(Vec<u8>, Lease)> {
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 32 MB; shorten it");
    if body.size_hint().lower() > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let began = Instant::now();
    let mut len = 0;
    let mut kept = Ok((Vec::new(), allowance.lease()));
    while began.elapsed() < SLOWEST_BODY {
        let chunk = match tokio::time::timeout(Duration::from_secs(1), chunks.next()).await {
            Ok(None) => return Ok(kept?),
            Ok(Some(chunk)) => chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body broke off"))?,
            Err(_) => Default::default(),
        };
        len += chunk.len();
        if len > LARGEST_BODY {
            return Err(too_large());
        }
        kept = kept.and_then(|(mut bytes, mut lease)| {
            if allowance.is_short() && len > SLOW_UPLOAD.0 && began.elapsed() > SLOW_UPLOAD.1 {
                return Err(moonwell_engine::Error::Busy);
            }
            allowance.check(memory::BODY_BYTE * len)?;
            lease.resize(2 * len)?;
            bytes.extend_from_slice(&chunk);
            Ok((bytes, lease))
        });
    }
    Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took over two minutes to arrive"))
}
