//! A job over HTTP: reading its body within limits, and sending its answer whole or as a stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use moonwell_engine::{Allowance, Lease};

use crate::adapter::Adapter;
use crate::connections::Connection;
use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::outbox::Outbox;
use crate::{LARGEST_BODY, Shared, memory};

const SLOWEST_BODY: Duration = Duration::from_secs(120);
/// When memory is short, an upload may not hold so much for so long.
const SLOW_UPLOAD: (usize, Duration) = (256 << 10, Duration::from_secs(5));

pub async fn handle<D: Adapter>(
    State(server): Shared,
    Extension(connection): Extension<Arc<Connection>>,
    body: Body,
) -> Result<Response> {
    let (bytes, lease) = read_body(body, server.engine.allowance()).await?;
    let permit = server.permits.take()?;
    let (outbox, body) = Outbox::open(connection);
    // Parsing and tokenizing a large body would hold up every other connection.
    let started = tokio::task::spawn_blocking(move || -> Result<_> {
        let text =
            moonwell_storage::decode_file(&bytes).map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause))?;
        let (job, requests) = Job::<D>::prepare(server.clone(), permit, lease, &text)?;
        Ok((job, server.engine.submit_together(requests)?))
    });
    let (job, replies) = started.await??;
    if job.wants_stream {
        tokio::spawn(job.stream(replies, outbox));
        // The last is for nginx, which would hold the stream back.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        return Ok((headers, body).into_response());
    }
    let (whole, lease) = job.whole(replies).await?;
    let text = tokio::task::spawn_blocking(move || whole.to_string()).await?;
    outbox.send(text.as_bytes());
    outbox.end(lease);
    Ok(([(header::CONTENT_TYPE, "application/json".into()), (header::CONTENT_LENGTH, text.len().to_string())], body)
        .into_response())
}

/// It takes memory only as it arrives. One that is refused is still read to its end, or its client would not listen.
async fn read_body(body: Body, allowance: &Allowance) -> Result<(Vec<u8>, Lease)> {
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
