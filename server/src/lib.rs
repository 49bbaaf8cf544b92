//! OpenAI's and Anthropic's APIs over an engine: wire types in, engine requests out. `docs/server.md` describes it.
//!
//! The command line is its only caller, and this is not a stable interface.

mod adapter;
mod body;
mod chat;
mod choice;
mod completions;
mod connections;
mod envelope;
mod error;
mod failures;
mod fields;
mod guard;
mod job;
mod markdown;
mod memory;
mod messages;
mod metrics;
mod models;
mod offline;
mod outbox;
mod page;
mod permits;
mod random;
mod requests;
mod responses;
mod share;
mod transport;
mod unsupported;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use moonwell_engine::Engine;
use moonwell_engine::conversation::Effort;
pub use offline::{Answer, Offline};
use serde_json::json;
pub use share::share;
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::adapter::Adapter;
use self::chat::Chat;
use self::completions::Completions;
use self::error::ApiError;
use self::failures::Failures;
use self::messages::Messages;
use self::metrics::Metrics;
use self::permits::Permits;
use self::responses::{Background, Responses, routes};

/// Several times the text of K3's million tokens.
pub const LARGEST_BODY: usize = 32_000_000;

/// For requests that do not say.
#[derive(Debug, Default)]
pub struct Defaults {
    pub thinking: Option<Effort>,
    pub temperature: f32,
    pub thinking_budget: Option<usize>,
    /// No reply is longer, whatever its request says.
    pub max_tokens: Option<usize>,
}

#[derive(Default)]
pub struct Options {
    pub api_key: Option<String>,
    /// Web origins, and names in `Host`, to accept beside our own. `*` stands for any.
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    pub defaults: Defaults,
    /// How many requests may wait, beside those that the engine runs at once.
    pub queue: usize,
    pub keep_alive: Duration,
    /// How long a shutdown waits for the replies under way.
    pub grace: Duration,
}

struct Server {
    engine: Arc<Engine>,
    options: Options,
    permits: Permits,
    metrics: Metrics,
    failures: Failures,
    background: Background,
    /// In a batch, nothing is stored by id.
    is_offline: bool,
    started: u64,
    began: Instant,
    /// Of the line for each request.
    log_level: log::Level,
    /// Set once a shutdown begins, and once it will wait no longer.
    is_stopping: watch::Sender<bool>,
    is_closing: watch::Sender<bool>,
}

impl Server {
    fn new(engine: Arc<Engine>, options: Options) -> Self {
        Self {
            permits: Permits::new(engine.setup().sequences + options.queue),
            metrics: Metrics::default(),
            failures: Failures::default(),
            background: Background::default(),
            is_offline: false,
            started: now(),
            began: Instant::now(),
            log_level: log::Level::Info,
            is_stopping: watch::Sender::new(false),
            is_closing: watch::Sender::new(false),
            engine,
            options,
        }
    }

    async fn stopping(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
    }
}

type Shared = State<Arc<Server>>;

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Serves until `shutdown` comes, and the requests under way have ended or been told why they will not.
pub async fn serve(engine: Arc<Engine>, listener: TcpListener, options: Options, shutdown: impl Future<Output = ()>) {
    let server = Arc::new(Server::new(engine, options));
    let router = Router::new()
        .route(Chat::ROUTE, post(transport::handle::<Chat>))
        .route(Completions::ROUTE, post(transport::handle::<Completions>))
        .route(Responses::ROUTE, post(routes::create))
        .route("/v1/responses/{id}", get(routes::retrieve).delete(routes::delete))
        .route("/v1/responses/{id}/cancel", post(routes::cancel))
        .route(Messages::ROUTE, post(transport::handle::<Messages>))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/status", get(page::status))
        .route("/markdown", post(markdown::handle))
        .route("/metrics", get(metrics::page))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .fallback(async || {
            ApiError::new(
                StatusCode::NOT_FOUND,
                "there is no such route; the base URL ends in /v1 for OpenAI's clients, and not for Anthropic's",
            )
        })
        .layer(middleware::from_fn_with_state(server.clone(), guard::key))
        .layer(guard::cors())
        .layer(middleware::from_fn_with_state(server.clone(), guard::place))
        .layer(middleware::from_fn(error::in_anthropics_shape))
        .with_state(server.clone());

    tokio::task::spawn_blocking({
        let server = server.clone();
        move || Background::resume_all(&server)
    });
    let stopped = server.is_stopping.subscribe();
    let requests = server.engine.setup().sequences + server.options.queue;
    let serving = connections::accept(listener, router, requests, server.engine.allowance(), stopped);
    let deadline = async {
        shutdown.await;
        server.is_stopping.send_replace(true);
        tokio::time::sleep(server.options.grace).await;
        server.is_closing.send_replace(true);
        // Long enough to send that news to any client that is reading.
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    tokio::select! {
        () = serving => {}
        () = deadline => {}
    }
}
