//! A model's files by range, with their hashes, for another machine to pull. Nothing else is served.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};
use moonwell_engine::Allowance;
use moonwell_storage::{BLOCK, Source};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::connections::{self, Connection, Phase};
use crate::error::{ApiError, Result};
use crate::{Options, guard};

/// A connection holds two of these at a time: one that is being read, and one that is being sent.
const CHUNK: u64 = 2 << 20;

/// By name, with their sizes and sha256.
pub type Files = BTreeMap<String, (u64, [u8; 32])>;

struct Share {
    source: Arc<dyn Source>,
    files: Files,
    options: Options,
}

/// Until the process ends. A pull goes on from where it was cut off.
pub async fn share(source: Arc<dyn Source>, files: Files, listener: TcpListener, options: Options) {
    let share = Arc::new(Share { source, files, options });
    let router = Router::new()
        .route("/", get(list))
        .route("/{*file}", get(file))
        .layer(middleware::from_fn_with_state(share.clone(), admit))
        .with_state(share);
    let (_never, stopped) = watch::channel(false);
    connections::accept(listener, router, 0, &Allowance::new(0), stopped).await;
}

async fn admit(State(share): State<Arc<Share>>, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    guard::check_place(headers, &share.options)?;
    // An address can carry only this kind of login.
    let login = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
    let login = login.and_then(|login| BASE64_STANDARD.decode(login).ok()).unwrap_or_default();
    let is_given = |key: &String| {
        guard::has_key(headers, key) || login.splitn(2, |&byte| byte == b':').any(|given| guard::is_key(given, key))
    };
    if !share.options.api_key.as_ref().is_none_or(is_given) {
        let message = "the key is missing or wrong; put it in the address, as in http://key:KEY@HOST:PORT";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
    }
    Ok(([(header::SERVER, "moonwell")], next.run(request).await).into_response())
}

async fn list(State(share): State<Arc<Share>>) -> Response {
    let entry = |(path, (size, sha256)): (&String, &(u64, [u8; 32]))| json!({"path": path, "size": size, "sha256": moonwell_storage::hexadecimal(sha256)});
    Json(share.files.iter().map(entry).collect::<Vec<_>>()).into_response()
}

/// What is asked for, if that is one range. Any other request gets all of the file, as HTTP allows.
fn range_of(headers: &HeaderMap, size: u64) -> Option<Range<u64>> {
    let (first, last) = headers.get(header::RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
    let number = |text: &str| text.trim().parse::<u64>().ok();
    match (first.trim(), last.trim()) {
        ("", count) => Some(size.saturating_sub(number(count)?)..size),
        (first, "") => Some(number(first)?..size),
        (first, last) if number(first)? <= number(last)? => {
            Some(number(first)?..size.min(number(last)?.saturating_add(1)))
        }
        _ => None,
    }
}

async fn file(
    State(share): State<Arc<Share>>,
    Path(name): Path<String>,
    Extension(connection): Extension<Arc<Connection>>,
    headers: HeaderMap,
) -> Result<Response> {
    let absent = || ApiError::new(StatusCode::NOT_FOUND, "the model has no such file");
    let &(size, sha256) = share.files.get(&name).ok_or_else(absent)?;
    let tag = format!("\"{}\"", moonwell_storage::hexadecimal(&sha256));
    let asked = range_of(&headers, size).filter(|_| headers.get(header::IF_RANGE).is_none_or(|own| *own == tag));
    let response = Response::builder()
        .header(header::ACCEPT_RANGES, "bytes")
        .header(header::CONTENT_TYPE, "application/octet-stream")
        .header(header::ETAG, tag)
        .header("repr-digest", format!("sha-256=:{}:", BASE64_STANDARD.encode(sha256)));
    let (status, span, range) = match asked {
        None => (StatusCode::OK, None, 0..size),
        Some(range) if range.is_empty() => (StatusCode::RANGE_NOT_SATISFIABLE, Some("*".into()), 0..0),
        Some(range) => (StatusCode::PARTIAL_CONTENT, Some(format!("{}-{}", range.start, range.end - 1)), range),
    };
    let response =
        span.into_iter().fold(response, |own, span| own.header(header::CONTENT_RANGE, format!("bytes {span}/{size}")));
    let response = response.status(status).header(header::CONTENT_LENGTH, range.end - range.start);
    Ok(response.body(body(share, name, range, connection)).expect("its headers are valid"))
}

/// Keeps its connection from being closed for another's sake, for as long as the client reads.
struct Sending(Arc<Connection>);

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.set_waiting(false);
        self.0.enter(Phase::Between);
    }
}

fn body(share: Arc<Share>, name: String, range: Range<u64>, connection: Arc<Connection>) -> Body {
    connection.enter(Phase::Answering);
    let sending = Sending(connection);
    let starts = (range.start / CHUNK..range.end.div_ceil(CHUNK)).map(|index| index * CHUNK);
    let chunks = stream::iter(starts).map(move |start| {
        let (share, name, chunk) = (share.clone(), name.clone(), start.max(range.start)..range.end.min(start + CHUNK));
        async move { tokio::task::spawn_blocking(move || read(&*share.source, &name, chunk)).await? }
    });
    Body::from_stream(chunks.buffered(2).inspect(move |_| sending.0.set_waiting(true)))
}

/// A failure breaks the connection, so that no wrong byte is taken for a right one.
fn read(source: &dyn Source, name: &str, range: Range<u64>) -> std::io::Result<Bytes> {
    let len = (range.end - range.start) as usize;
    let mut memory = vec![0; len + BLOCK];
    let at = (range.start as usize).wrapping_sub(memory.as_ptr().addr()) % BLOCK;
    let outcome = source.read(name, range.start, &mut memory[at..at + len]);
    outcome.inspect_err(|error| log::warn!("{error}")).map_err(std::io::Error::other)?;
    Ok(Bytes::from(memory).slice(at..at + len))
}
