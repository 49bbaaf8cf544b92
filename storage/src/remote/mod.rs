//! Sources on the network.

mod cloud;
mod credentials;
mod http;
mod hub;
mod repository;
mod site;
mod web;

use std::sync::LazyLock;

use bytes::Bytes;
pub use cloud::Cloud;
use futures_util::{Stream, StreamExt};
pub use hub::Hub;
pub use repository::{Repository, is_hexadecimal};
use reqwest::Url;
pub use site::Served;
use tokio::runtime::{Builder, Runtime};
pub use web::{Web, without_query};

use crate::{Error, Result};

/// Waits on the calling thread, while a shared runtime drives the sockets.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let runtime = Builder::new_multi_thread().worker_threads(threads).thread_name("network").enable_all().build();
        runtime.expect("the system gives a few threads")
    });
    let _context = RUNTIME.enter();
    pollster::block_on(work)
}

fn check_tls(address: &str) -> Result<()> {
    if cfg!(feature = "tls") { Ok(()) } else { Err(Error::bad_address(address, "this build lacks the tls feature")) }
}

fn web_address(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(is_web)
}

fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Fills `into`, asking again from wherever a body breaks off, so long as each brings something.
///
/// `fetch` gets the number of bytes that are already there.
fn fill<B: Stream<Item = Result<Bytes>>>(
    place: &str,
    into: &mut [u8],
    mut fetch: impl FnMut(u64) -> Result<B>,
) -> Result<()> {
    const MOST_BREAKS: usize = 16;
    let mut filled = 0;
    let mut breaks = 0;
    while filled < into.len() {
        let before = filled;
        let mut body = std::pin::pin!(fetch(filled as u64)?);
        let outcome = block_on(async {
            // To its very end, or the connection is not used again.
            while let Some(chunk) = body.next().await.transpose()? {
                let Some(room) = into.get_mut(filled..filled + chunk.len()) else {
                    filled = before;
                    return Err(Error::unavailable(place, "it sent more than was asked for"));
                };
                room.copy_from_slice(&chunk);
                filled += chunk.len();
            }
            Ok(())
        });
        breaks += 1;
        if filled < into.len() && (filled == before || breaks > MOST_BREAKS) {
            return Err(outcome.err().unwrap_or_else(|| Error::unavailable(place, "its answer was cut short")));
        }
    }
    Ok(())
}

const PROXY_LOGIN: &str = "put user:password@ in the address that HTTPS_PROXY or ALL_PROXY has";

/// For a request that got no answer. The libraries' own types for these are wrapped out of reach.
fn failure(place: &str, reason: String) -> Error {
    let lasting = [
        ("invalid peer certificate", "if you trust it, set SSL_CERT_FILE to a file with its authority's certificate"),
        ("received corrupt message", "it does not speak TLS; try http://, or another port"),
        ("peer is incompatible", "it needs TLS 1.2 or later"),
        ("invalid HTTP version", "it does not speak plain HTTP; try https://, or another port"),
        ("proxy authorization required", PROXY_LOGIN),
        ("authentication", PROXY_LOGIN),
        ("credentials not accepted", PROXY_LOGIN),
    ];
    match lasting.iter().find(|(sign, _)| reason.contains(sign)) {
        Some((_, remedy)) => Error::refused(place, format!("{reason}; {remedy}")),
        None if reason.starts_with("failed to lookup") => {
            Error::unavailable(place, format!("{reason} (is the name right?)"))
        }
        None => Error::unavailable(place, reason),
    }
}

/// The innermost cause, which says the most and, unlike the outer ones, holds no address.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    printable(&std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string())
}

/// A server's words, kept short, on one line, and unable to command a terminal.
fn printable(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
