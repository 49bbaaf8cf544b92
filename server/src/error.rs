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
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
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
        use moonwell_engine::Error::{Request, TooLong, Unsupported};
        match error {
            TooLong { .. } => Self::new(StatusCode::BAD_REQUEST, error).with_code("context_length_exceeded"),
            Request(_) | Unsupported(_) => Self::new(StatusCode::BAD_REQUEST, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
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
        (self.status, advice, Json(self.body())).into_response()
    }
}
