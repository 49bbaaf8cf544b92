//! Who may ask. Any web page can make a browser send to loopback, directly or by rebinding a name of its own to it, so
//! origins and host names are checked even there.

use std::net::IpAddr;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};
use crate::{Options, Shared};

pub async fn place(State(server): Shared, request: Request, next: Next) -> Response {
    let response = match check_place(request.headers(), &server.options) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    server.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

/// For the origins that [`place`] has let through.
pub fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .expose_headers([header::RETRY_AFTER])
        .max_age(Duration::from_secs(600))
}

pub async fn key(State(server): Shared, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if let Some(file) = crate::page::file(path).filter(|_| request.method().is_safe()) {
        file
    } else if path == "/health" || server.options.api_key.as_ref().is_none_or(|key| has_key(request.headers(), key)) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send the server's --api-key as `Authorization: Bearer KEY` or `x-api-key`";
        ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").into_response()
    }
}

fn given_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer =
        headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map(|(_, key)| key);
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)).map(<[u8]>::trim_ascii)
}

pub fn has_key(headers: &HeaderMap, key: &str) -> bool {
    given_keys(headers).any(|given| is_key(given, key))
}

/// Hashes are compared, so that not even the key's length shows in the time taken.
pub fn is_key(given: &[u8], key: &str) -> bool {
    Sha256::digest(given)[..].ct_eq(&Sha256::digest(key)[..]).into()
}

/// Stands for the key that was sent, whether or not the server asks for one.
pub fn owner(headers: &HeaderMap) -> String {
    let hash = Sha256::new_with_prefix("moonwell owner ").chain_update(given_keys(headers).next().unwrap_or_default());
    moonwell_storage::hexadecimal(&hash.finalize()[..16])
}

pub fn check_place(headers: &HeaderMap, options: &Options) -> Result<()> {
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
