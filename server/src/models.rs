//! `/v1/models`, which both APIs have.

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use serde_json::{Value, json};

use crate::Shared;
use crate::error::ANTHROPIC_VERSION;

/// Clients look for the context's length under several names.
pub async fn one(State(server): Shared, headers: HeaderMap) -> Json<Value> {
    let id = server.engine.model().public_name();
    let context = server.engine.setup().context;
    Json(match headers.contains_key(ANTHROPIC_VERSION) {
        // That date is theirs for one that is not known.
        true => json!({
            "id": id, "type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
            "max_input_tokens": context,
        }),
        false => json!({
            "id": id, "object": "model", "created": server.started, "owned_by": "moonwell",
            "context_length": context, "max_model_len": context,
        }),
    })
}

pub async fn list(server: Shared, headers: HeaderMap) -> Json<Value> {
    let Json(model) = one(server, headers).await;
    Json(json!({"object": "list", "has_more": false, "first_id": model["id"], "last_id": model["id"], "data": [model]}))
}
