use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

/// The header that marks a client of theirs.
pub const ANTHROPIC_VERSION: &str = "anthropic-version";
const SHORTEN: &str = "shorten it, or raise --context";

pub type Result<T> = std::result::Result<T, ApiError>;

/// An error, in OpenAI's shape unless [`in_anthropics_shape`] changes it.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// What the log, and whoever runs a batch, are told in its place. It may name folders and hosts.
    cause: Option<String>,
    param: Option<String>,
    code: Option<&'static str>,
    /// For a prompt that does not fit: its tokens, and the context.
    too_long: Option<(usize, usize)>,
    /// Whether the engine would fail in the same way again.
    pub is_lasting: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
            cause: None,
            param: None,
            code: None,
            too_long: None,
            is_lasting: false,
        }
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

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Its clients look for these words, and shorten their history by these numbers.
        let too_long = |(tokens, context): (usize, usize)| {
            format!("prompt is too long: {tokens} tokens > {} maximum; {SHORTEN}", context - 1)
        };
        json!({"type": "error", "error": {"type": kind, "message": self.too_long.map_or(self.message.clone(), too_long)}})
    }
}

impl From<moonwell_engine::Error> for ApiError {
    fn from(error: moonwell_engine::Error) -> Self {
        use moonwell_engine::Error::{Busy, Mismatch, Request, Storage, TooLong, Unsupported};
        let is_lasting = !error.is_transient();
        let error = match error {
            // Clients look for the code, or for one of these two phrases, before they compact their history.
            TooLong { tokens, context } => {
                let message = format!(
                    "This model's maximum context length is {context} tokens. Your input exceeds the context window, \
                     with {tokens} tokens or more; {SHORTEN}"
                );
                let error = Self::new(StatusCode::BAD_REQUEST, message).with_code("context_length_exceeded");
                Self { too_long: Some((tokens, context)), ..error }
            }
            Mismatch(_) => Self::new(StatusCode::UNPROCESSABLE_ENTITY, error).with_code("schema_mismatch"),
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
        let body = Json(self.body());
        (self.status, advice, no_retry, Extension(self), body).into_response()
    }
}

/// Around all else, so that the guard's errors are changed too.
pub async fn in_anthropics_shape(request: Request, next: Next) -> Response {
    let is_theirs =
        request.uri().path().starts_with("/v1/messages") || request.headers().contains_key(ANTHROPIC_VERSION);
    let (mut head, body) = next.run(request).await.into_parts();
    match head.extensions.remove::<ApiError>().filter(|_| is_theirs) {
        Some(error) => {
            head.headers.remove(header::CONTENT_LENGTH);
            (head, Json(error.anthropic_body())).into_response()
        }
        None => Response::from_parts(head, body),
    }
}
