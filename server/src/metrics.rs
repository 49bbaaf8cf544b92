//! `/metrics`, in Prometheus's OpenMetrics format.

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::Shared;

#[derive(Default)]
pub struct Metrics {
    pub responses: Family<[(&'static str, u16); 1], Counter>,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub resumed_tokens: Counter,
    pub abandoned: Counter,
    pub failed: Counter,
}

pub async fn page(State(server): Shared) -> impl IntoResponse {
    let activity = server.engine.activity(false);
    let metrics = &server.metrics;
    let mut registry = Registry::with_prefix("moonwell");
    for (name, help, total) in [
        ("sweeps", "Passes through the model's layers", activity.sweeps),
        ("read_bytes", "Weights read from storage by sweeps", activity.bytes_read),
        ("prompt_tokens", "Tokens in the prompts of finished replies", metrics.prompt_tokens.get()),
        ("cached_tokens", "Those of them that needed no prefill", metrics.cached_tokens.get()),
        ("generated_tokens", "Tokens generated", metrics.generated_tokens.get()),
        ("resumed_tokens", "Tokens of paused replies that were taken up", metrics.resumed_tokens.get()),
        ("abandoned_requests", "Requests whose clients left", metrics.abandoned.get()),
        ("failed_requests", "Requests that failed after they were accepted", metrics.failed.get()),
    ] {
        registry.register(name, help, ConstCounter::new(total));
    }
    registry.register("requests", "Requests running or waiting", ConstGauge::new(server.permits.count() as i64));
    registry.register("responses", "HTTP responses, by status", metrics.responses.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
