//! Who may ask. Any web page can make a browser send to loopback, directly or by rebinding a name of its own to it, so
//! origins and host names are checked even there.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};
use crate::{Options, Shared};

pub async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let response = match check_place(request.headers(), &server.options) {
        Ok(()) => admit(request, next, &server.options).await,
        Err(error) => error.into_response(),
    };
    server.metrics.count_response(response.status());
    response
}

async fn admit(request: Request, next: Next, options: &Options) -> Response {
    let [origin, asked] =
        [header::ORIGIN, header::ACCESS_CONTROL_REQUEST_HEADERS].map(|name| request.headers().get(name).cloned());
    let mut response = if request.method() == Method::OPTIONS {
        let methods = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
        (StatusCode::NO_CONTENT, methods, asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]), ())
            .into_response()
    } else if let Some(file) = crate::page::file(request.uri().path()).filter(|_| request.method().is_safe()) {
        file
    } else if request.uri().path() == "/health"
        || options.api_key.as_ref().is_none_or(|key| has_key(request.headers(), key))
    {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send the server's --api-key as `Authorization: Bearer KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").into_response()
    };
    if let Some(origin) = origin {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after")),
            (header::VARY, HeaderValue::from_static("origin")),
        ]);
    }
    response
}

/// Hashes are compared, so that not even the key's length shows in the time taken.
fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
    given.is_some_and(|(_, given)| Sha256::digest(given.trim_ascii())[..].ct_eq(&Sha256::digest(key)[..]).into())
}

fn check_place(headers: &HeaderMap, options: &Options) -> Result<()> {
    let text =
        |name| headers.get(name).map(|value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
    let is_listed = |list: &[String], names: &[&str]| {
        list.iter().any(|item| {
            item == "*" || names.iter().any(|name| item.trim().trim_end_matches('/').eq_ignore_ascii_case(name))
        })
    };
    let refuse = |what, value: &str, flag| {
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!("the {what} {value:?} is not allowed; start the server with {flag}"),
        ))
    };
    let host = text(header::HOST);
    if let Some(host) = &host {
        let name = host.parse::<Authority>().map(|authority| authority.host().to_owned()).unwrap_or_default();
        let is_ours = name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if !is_ours && !is_listed(&options.hosts, &[&name, host]) {
            return refuse("host name", host, "--allow-host");
        }
    }
    match text(header::ORIGIN) {
        Some(origin) if is_listed(&options.origins, &[&origin]) => Ok(()),
        Some(origin) if host.is_none_or(|host| origin.split_once("://").is_none_or(|(_, rest)| rest != host)) => {
            refuse("origin", &origin, "--allow-origin")
        }
        _ => Ok(()),
    }
}
