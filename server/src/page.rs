//! The page at `/`, and what it shows of the engine.

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::Shared;
use crate::error::Result;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
    ("/page/api.js", SCRIPT, include_str!("../page/api.js")),
    ("/page/chat.js", SCRIPT, include_str!("../page/chat.js")),
    ("/page/dom.js", SCRIPT, include_str!("../page/dom.js")),
    ("/page/draft.js", SCRIPT, include_str!("../page/draft.js")),
    ("/page/live.js", SCRIPT, include_str!("../page/live.js")),
    ("/page/message.js", SCRIPT, include_str!("../page/message.js")),
    ("/page/notices.js", SCRIPT, include_str!("../page/notices.js")),
    ("/page/replies.js", SCRIPT, include_str!("../page/replies.js")),
    ("/page/saved.js", SCRIPT, include_str!("../page/saved.js")),
];

/// Nothing but our own files can run or be loaded, should text ever be taken for markup.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// These hold no secret, so they need no key.
pub fn file(path: &str) -> Option<Response> {
    let (_, kind, text) = FILES.iter().find(|(known, ..)| *known == path)?;
    let headers =
        [(header::CONTENT_TYPE, *kind), (header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-cache")];
    Some((headers, *text).into_response())
}

pub async fn status(State(server): Shared) -> Result<Json<Value>> {
    let describe = move || {
        let engine = &server.engine;
        let mut status = json!(server.engine.activity(true));
        status["model"] = engine.model().public_name().into();
        status["spine"] = engine.model().spine().name().into();
        status["approx"] = engine.setup().is_approximate.into();
        status["device"] = json!(engine.setup().device);
        status["seconds"] = server.began.elapsed().as_secs_f64().into();
        status["generated_tokens"] = json!(server.metrics.generated_tokens.get());
        Json(status)
    };
    Ok(tokio::task::spawn_blocking(describe).await?)
}
