//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;

use crate::Shared;

#[derive(Default)]
pub struct Metrics {
    responses: Mutex<BTreeMap<u16, u64>>,
    pub prompt_tokens: AtomicU64,
    pub cached_tokens: AtomicU64,
    pub generated_tokens: AtomicU64,
    pub abandoned: AtomicU64,
    pub failed: AtomicU64,
}

impl Metrics {
    pub fn count_response(&self, status: StatusCode) {
        *self.responses.lock().expect("nothing panics under this lock").entry(status.as_u16()).or_default() += 1;
    }
}

pub async fn page(State(server): Shared) -> impl IntoResponse {
    let (activity, metrics) = (server.engine.activity(false), &server.metrics);
    let heading = |name: &str, help: &str| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP moonwell_{name} {help}\n# TYPE moonwell_{name} {kind}\n")
    };
    let series = [
        ("sweeps_total", "Passes through the model's layers.", activity.sweeps),
        ("read_bytes_total", "Weights read from storage by sweeps.", activity.bytes_read),
        ("prompt_tokens_total", "Tokens in the prompts of finished replies.", metrics.prompt_tokens.load(Relaxed)),
        ("cached_tokens_total", "Those of them that needed no prefill.", metrics.cached_tokens.load(Relaxed)),
        ("generated_tokens_total", "Tokens generated.", metrics.generated_tokens.load(Relaxed)),
        ("abandoned_requests_total", "Requests whose clients left.", metrics.abandoned.load(Relaxed)),
        ("failed_requests_total", "Requests that failed after they were accepted.", metrics.failed.load(Relaxed)),
        ("requests", "Requests running or waiting.", server.tickets.count() as u64),
    ];
    let mut text: String =
        series.iter().map(|(name, help, value)| format!("{}moonwell_{name} {value}\n", heading(name, help))).collect();
    text += &heading("responses_total", "HTTP responses, by status.");
    for (status, count) in metrics.responses.lock().expect("nothing panics under this lock").iter() {
        text += &format!("moonwell_responses_total{{status=\"{status}\"}} {count}\n");
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}
