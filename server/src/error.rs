use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, ApiError>;

/// An error in OpenAI's shape.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// What the log, and whoever runs a batch, are told in its place. It may name folders and hosts.
    cause: Option<String>,
    param: Option<String>,
    code: Option<&'static str>,
    /// Whether the engine would fail in the same way again.
    pub is_lasting: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), cause: None, param: None, code: None, is_lasting: false }
    }

    /// The message follows the field's name.
    pub fn field(name: &str, message: impl std::fmt::Display) -> Self {
        Self { param: Some(name.into()), ..Self::new(StatusCode::BAD_REQUEST, format!("`{name}` {message}")) }
    }

    pub fn unsupported(name: &str, remedy: &str) -> Self {
        Self::field(name, format!("is not supported; {remedy}")).with_code("unsupported_parameter")
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn with_cause_shown(self) -> Self {
        Self { message: self.cause.unwrap_or(self.message), cause: None, ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<moonwell_engine::Error> for ApiError {
    fn from(error: moonwell_engine::Error) -> Self {
        use moonwell_engine::Error::{Busy, Request, Storage, TooLong, Unsupported};
        let is_lasting = !error.is_transient();
        let error = match error {
            TooLong { .. } => Self::new(StatusCode::BAD_REQUEST, error).with_code("context_length_exceeded"),
            Request(_) | Unsupported(_) => Self::new(StatusCode::BAD_REQUEST, error),
            Busy => Self::new(StatusCode::TOO_MANY_REQUESTS, error).with_code("memory_full"),
            Storage(cause) => {
                let file = cause.file_name().unwrap_or("weights");
                let message = format!("the server cannot read the model's {file} as it should be; its log says why");
                Self { cause: Some(cause.to_string()), ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, message) }
            }
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        };
        Self { is_lasting, ..error }
    }
}

impl From<tokio::task::JoinError> for ApiError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "10")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        // OpenAI's and Anthropic's SDKs obey it.
        let no_retry = (self.is_lasting && self.status.is_server_error()).then_some([("x-should-retry", "false")]);
        (self.status, advice, no_retry, Json(self.body())).into_response()
    }
}
