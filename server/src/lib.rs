//! OpenAI's API over an engine: wire types in, engine requests out. `docs/server.md` describes it.
//!
//! The command line is its only caller, and this is not a stable interface.

mod chat;
mod choice;
mod completions;
mod error;
mod fields;
mod guard;
mod job;
mod metrics;
mod responses;
mod tickets;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use moonwell_engine::Engine;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use self::error::ApiError;
use self::metrics::Metrics;
use self::tickets::Tickets;

pub struct Options {
    pub api_key: Option<String>,
    /// Web origins, and names in `Host`, to accept beside our own. `*` stands for any.
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    /// For requests that do not say.
    pub effort: &'static str,
    pub temperature: f32,
    /// No reply is longer.
    pub max_tokens: Option<usize>,
    /// How many requests the engine runs at once, and how many more may wait.
    pub parallel: usize,
    pub queue: usize,
    pub keep_alive: Duration,
    /// How long a shutdown waits for the replies under way.
    pub grace: Duration,
}

struct Server {
    engine: Arc<Engine>,
    options: Options,
    tickets: Tickets,
    room_for_bodies: Arc<Semaphore>,
    metrics: Metrics,
    started: u64,
    /// Set once a shutdown will wait no longer.
    is_closing: watch::Sender<bool>,
}

type Shared = State<Arc<Server>>;

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Serves until `shutdown` comes, and the requests under way have ended or been told why they will not.
pub async fn serve(engine: Arc<Engine>, listener: TcpListener, options: Options, shutdown: impl Future<Output = ()>) {
    let (tickets, is_closing) = (Tickets::new(options.parallel + options.queue), watch::Sender::new(false));
    let room_for_bodies = Semaphore::new(job::ALL_BODIES).into();
    let server = Arc::new(Server {
        engine,
        options,
        tickets,
        room_for_bodies,
        metrics: Metrics::default(),
        started: now(),
        is_closing,
    });
    let router = Router::new()
        .route("/v1/chat/completions", post(job::handle::<chat::Chat>))
        .route("/v1/completions", post(job::handle::<completions::Completions>))
        .route("/v1/responses", post(job::handle::<responses::Responses>))
        .route("/v1/models", get(async |state: Shared| Json(json!({"object": "list", "data": [model(&state)]}))))
        .route("/v1/models/{*name}", get(async |state: Shared| Json(model(&state))))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics::page))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route; the base URL ends in /v1"))
        .layer(middleware::from_fn_with_state(server.clone(), guard::guard))
        .with_state(server.clone());

    let (stop_listening, stopped) = tokio::sync::oneshot::channel::<()>();
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    let serving = axum::serve(listener, router).with_graceful_shutdown(async { _ = stopped.await });
    let deadline = async {
        shutdown.await;
        drop(stop_listening);
        tokio::time::sleep(server.options.grace).await;
        server.is_closing.send_replace(true);
        // Long enough to send that news to any client that is reading.
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    tokio::select! {
        _ = serving => {}
        () = deadline => {}
    }
}

/// Clients look for the context's length under several names.
fn model(server: &Server) -> Value {
    let context = server.engine.setup().context;
    json!({
        "id": server.engine.model().name(), "object": "model", "created": server.started, "owned_by": "moonwell",
        "context_length": context, "max_model_len": context,
    })
}
