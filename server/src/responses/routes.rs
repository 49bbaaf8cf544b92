//! `/v1/responses`: making a response, and retrieving, streaming, cancelling or deleting it by its id.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use moonwell_engine::Lease;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::Responses;
use super::background::{self, Background, Running, is_whole};
use super::stored::{self, DONE, Found, OPEN, Record};
use crate::connections::Connection;
use crate::error::{ApiError, Result};
use crate::outbox::Outbox;
use crate::{Server, Shared, guard, transport};

type Connected = Extension<Arc<Connection>>;

#[derive(Deserialize)]
struct Retrieval {
    #[serde(default)]
    stream: bool,
    starting_after: Option<usize>,
}

pub async fn create(
    State(server): Shared,
    Extension(connection): Connected,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (job, replies, channel) = transport::start::<Responses>(server.clone(), connection, &headers, body).await?;
    if job.adapter.response["background"] != true {
        return transport::answer(job, replies, channel).await;
    }
    let wants_stream = job.wants_stream;
    let running = background::start(&server, (job, replies), None);
    Ok(if wants_stream { stream(server, running, channel, 0, None) } else { Json(so_far(&running)).into_response() })
}

fn so_far(running: &Running) -> Value {
    running.progress.borrow().response.clone()
}

fn stream(
    server: Arc<Server>,
    running: Arc<Running>,
    (outbox, body): (Outbox, Body),
    first: usize,
    lease: Option<Lease>,
) -> Response {
    tokio::spawn(async move {
        running.follow(&server, outbox, first).await;
        drop(lease);
    });
    transport::events(body)
}

enum Located {
    Running(Arc<Running>),
    Done(Found),
    /// It waits for a server with its settings, or another is running it.
    Elsewhere(Found),
}

async fn locate(server: &Arc<Server>, headers: &HeaderMap, id: &str) -> Result<Located> {
    let server = server.clone();
    let name = stored::name(&guard::owner(headers), id);
    let located = spawn_blocking(move || -> Result<_> {
        if let Some(running) = Background::find(&server, &name)? {
            return Ok(Some(Located::Running(running)));
        } else if let Some(found) = stored::find(&server, &format!("{DONE}{name}"))? {
            return Ok(Some(Located::Done(found)));
        }
        Ok(stored::find(&server, &format!("{OPEN}{name}"))?.map(Located::Elsewhere))
    });
    located.await??.ok_or_else(|| stored::not_found(id))
}

fn elsewhere() -> ApiError {
    let message =
        "this response is another running server's, or began with another spine, a larger --context or other defaults";
    ApiError::new(StatusCode::CONFLICT, message)
}

pub async fn retrieve(
    State(server): Shared,
    Extension(connection): Connected,
    Path(id): Path<String>,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Response> {
    let query = Query::try_from_uri(&uri).map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause.body_text()));
    let Query(Retrieval { stream: wants_stream, starting_after }) = query?;
    let (running, lease) = match locate(&server, &headers, &id).await? {
        Located::Running(running) if wants_stream => (running, None),
        Located::Running(running) => return Ok(Json(so_far(&running)).into_response()),
        Located::Done(found) | Located::Elsewhere(found) if !wants_stream => {
            return Ok(Json(found.record.response).into_response());
        }
        Located::Done(Found { frames, lease, .. }) if is_whole(&frames) => {
            (Running::of(Value::Null, frames, true), Some(lease))
        }
        Located::Done(_) => return Err(ApiError::field("stream", "needs a response that was made with `background`")),
        Located::Elsewhere(_) => return Err(elsewhere()),
    };
    let first = starting_after.map_or(0, |last| last.saturating_add(1));
    Ok(stream(server, running, Outbox::open(connection), first, lease))
}

pub async fn cancel(State(server): Shared, Path(id): Path<String>, headers: HeaderMap) -> Result<Json<Value>> {
    match locate(&server, &headers, &id).await? {
        Located::Running(running) => {
            running.cancel(&server).await;
            Ok(Json(so_far(&running)))
        }
        Located::Done(found) if found.record.response["background"] == true => Ok(Json(found.record.response)),
        Located::Done(_) => Err(ApiError::new(StatusCode::BAD_REQUEST, "only a background response can be cancelled")),
        Located::Elsewhere(_) => Err(elsewhere()),
    }
}

pub async fn delete(State(server): Shared, Path(id): Path<String>, headers: HeaderMap) -> Result<Json<Value>> {
    // One that cannot be taken up, or is too large to read, can still be deleted.
    if let Ok(Located::Running(running)) = locate(&server, &headers, &id).await {
        running.cancel(&server).await;
    }
    let name = stored::name(&guard::owner(&headers), &id);
    let mut was_there = false;
    for name in [OPEN, DONE].map(|state| format!("{state}{name}")) {
        if let Some((logs, _)) = stored::place(&server, &name) {
            let claimed = logs.claim(&name).map_err(moonwell_engine::Error::from)?;
            let (mut log, found) = claimed.ok_or_else(elsewhere)?;
            let journal = found.lines.first().and_then(|line| Record::parse(line)?.journal);
            journal.inspect(|(key, seed)| server.engine.forget_journal(key, *seed));
            log.clear();
            was_there = true;
        }
    }
    if !was_there {
        return Err(stored::not_found(&id));
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
