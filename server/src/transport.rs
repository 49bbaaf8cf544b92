//! A job over HTTP: reading its body within limits, and sending its answer whole or as a stream.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::stream::{self, StreamExt};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Shared;
use crate::dialect::Dialect;
use crate::error::{ApiError, Result};
use crate::job::Job;

/// Several times the text of K3's million tokens.
const LARGEST_BODY: usize = 32_000_000;
/// The bytes of all the bodies that are being read. More wait their turn.
pub const ALL_BODIES: usize = 8 * LARGEST_BODY;
const SLOWEST_BODY: Duration = Duration::from_secs(120);
const SLOWEST_READER: Duration = Duration::from_secs(600);

pub async fn handle<D: Dialect>(State(server): Shared, body: Body) -> Result<Response> {
    let (body, room) = read_body(body, &server.room_for_bodies).await?;
    let ticket = server.tickets.take()?;
    // Parsing and tokenizing a large body would hold up every other connection.
    let started = tokio::task::spawn_blocking(move || -> Result<_> {
        let (job, requests) = Job::<D>::prepare(server.clone(), ticket, &body)?;
        drop(room);
        Ok((job, server.engine.submit_together(requests)?))
    });
    let (job, replies) = started.await??;
    if !job.wants_stream {
        return Ok(Json(job.whole(replies).await?).into_response());
    }
    // The job goes at the engine's pace, so a client that reads slowly keeps nothing but its own text waiting.
    let (sender, backlog) = mpsc::unbounded_channel();
    let (to_client, mut frames) = mpsc::channel(64);
    tokio::spawn(forward(backlog, to_client));
    tokio::spawn(job.stream(replies, sender));
    let frames = stream::poll_fn(move |context| frames.poll_recv(context)).map(Ok::<_, Infallible>);
    // Or nginx would hold the stream back.
    Ok(([("x-accel-buffering", "no")], Sse::new(frames)).into_response())
}

/// Ends when the client leaves or has long stopped reading, which frees its backlog and ends its job.
async fn forward(mut backlog: UnboundedReceiver<sse::Event>, client: mpsc::Sender<sse::Event>) {
    loop {
        let frame = tokio::select! {
            frame = backlog.recv() => frame,
            () = client.closed() => None,
        };
        let Some(frame) = frame else { return };
        if client.send_timeout(frame, SLOWEST_READER).await.is_err() {
            return;
        }
    }
}

/// With the room that it takes, to be given back once it has been parsed.
async fn read_body(body: Body, room: &Arc<Semaphore>) -> Result<(String, OwnedSemaphorePermit)> {
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 32 MB; shorten it");
    let size = body.size_hint().exact().unwrap_or(LARGEST_BODY as u64);
    if size > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let room = room.clone().acquire_many_owned(size as u32).await.expect("it is never closed");
    let bytes = tokio::time::timeout(SLOWEST_BODY, axum::body::to_bytes(body, LARGEST_BODY)).await;
    let bytes =
        bytes.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took over two minutes to arrive"))?;
    Ok((moonwell_engine::decode_file(&bytes.map_err(|_| too_large())?)?, room))
}
