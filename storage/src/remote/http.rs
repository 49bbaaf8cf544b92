//! Requests to the hub and to plain servers: credentials, redirects, and what each failure means.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Client, Method, Response, Url};

use super::{block_on, check_tls, is_web, printable, root_cause};
use crate::variables::Variables;
use crate::{Error, Result};

const MOST_REDIRECTS: usize = 20;

pub struct Http {
    pub place: String,
    timeout: Duration,
    /// By whether a request stays on this machine, and whether it may need certificates. A redirect can change both.
    clients: [[OnceLock<reqwest::Result<Client>>; 2]; 2],
    /// The credential goes to this address's origin, and nowhere that it redirects to.
    home: Url,
    credential: Option<HeaderValue>,
}

pub fn header<'a>(answer: &'a Response, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// Where an answer sends us, if it is a redirect.
pub fn redirect(answer: &Response) -> Option<Url> {
    let location = header(answer, "location").filter(|_| answer.status().is_redirection())?;
    answer.url().join(location).ok().filter(is_web)
}

/// `base` with more segments, each of them escaped.
pub fn joined<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(segments);
    url
}

/// Takes a name and a password out of an address, as a credential for basic authentication.
pub fn take_login(url: &mut Url) -> Option<String> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let _ = (url.set_username(""), url.set_password(None));
    (login != ":").then(|| format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>())))
}

impl Http {
    pub fn new(place: String, home: Url, credential: Option<String>, variables: &Variables) -> Result<Self> {
        check_tls(&place)?;
        let credential = credential.map(HeaderValue::try_from).transpose();
        let mut credential = credential.map_err(|_| Error::bad_address(&place, "its token has a stray character"))?;
        credential.iter_mut().for_each(|credential| credential.set_sensitive(true));
        Ok(Self { place, timeout: variables.timeout()?, clients: Default::default(), home, credential })
    }

    fn client_for(&self, url: &Url) -> Result<&Client> {
        let is_loopback = |url: &Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        // A remote server cannot lead us around the proxy.
        let is_local = is_loopback(&self.home) && is_loopback(url);
        let may_use_tls = !is_local || url.scheme() == "https";
        let client = self.clients[usize::from(is_local)][usize::from(may_use_tls)].get_or_init(|| {
            // Several connections carry more than the streams of one do.
            let client = Client::builder().http1_only().redirect(reqwest::redirect::Policy::none());
            let client = client.connect_timeout(self.timeout).read_timeout(self.timeout);
            let client = client.user_agent(concat!("moonwell/", env!("CARGO_PKG_VERSION")));
            let client = if is_local { client.no_proxy() } else { client };
            // Loading the system's certificates takes a while, and fails on a machine that has none.
            #[cfg(feature = "tls")]
            let client = if may_use_tls { client } else { client.tls_certs_only([]) };
            client.build()
        });
        client.as_ref().map_err(|cause| Error::bad_address(&self.place, root_cause(cause)))
    }

    pub fn is_home(&self, url: &Url) -> bool {
        url.origin() == self.home.origin()
    }

    pub fn has_credential(&self) -> bool {
        self.credential.is_some()
    }

    /// Follows redirects until `stops` says so or there is none.
    pub fn head(&self, url: &Url, stops: impl FnMut(&Response) -> bool) -> Result<Response> {
        self.send(Method::HEAD, url, None, stops)
    }

    pub fn get(&self, url: &Url, range: Option<Range<u64>>) -> Result<Response> {
        self.send(Method::GET, url, range, |_| false)
    }

    fn send(
        &self,
        method: Method,
        url: &Url,
        range: Option<Range<u64>>,
        mut stops: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let client = self.client_for(&url)?;
            let mut request = client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(range) = &range {
                request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(credential) = self.credential.as_ref().filter(|_| self.is_home(&url)) {
                request = request.header(AUTHORIZATION, credential);
            }
            let answer = block_on(async { request.send().await }).map_err(|error| self.failure(error))?;
            match (stops(&answer), redirect(&answer)) {
                (false, Some(next)) => url = next,
                _ => return Ok(answer),
            }
        }
        Err(Error::refused(&self.place, "it redirects without end; check the address"))
    }

    pub fn failure(&self, error: reqwest::Error) -> Error {
        let silence = "it went silent (MOONWELL_TIMEOUT sets how many seconds to wait)".into();
        let reason = if error.is_timeout() { silence } else { root_cause(&error.without_url()) };
        // rustls's own type for this is wrapped out of reach.
        if reason.starts_with("invalid peer certificate") {
            let remedy = "if you trust it, set SSL_CERT_FILE to a file with its authority's certificate";
            return Error::refused(&self.place, format!("{reason}; {remedy}"));
        }
        Error::unavailable(&self.place, reason)
    }

    pub fn explain(&self, file: &str, answer: &Response) -> Error {
        let status = answer.status();
        let place = self.place.clone();
        let detail =
            header(answer, "x-error-message").map(|text| format!(" ({})", printable(text))).unwrap_or_default();
        match status.as_u16() {
            404 | 410 => Error::not_found(file, place),
            408 | 429 | 500..=599 => {
                let reset = header(answer, "ratelimit")
                    .filter(|_| status == 429)
                    .and_then(|limit| limit.split([';', ',']).find_map(|field| field.trim().strip_prefix("t=")));
                let seconds = reset.or(header(answer, "retry-after")).and_then(|seconds| seconds.parse::<u32>().ok());
                let wait = seconds.map(|seconds| Duration::from_secs(u64::from(seconds) + 1));
                let why = if status == 429 { "it is limiting the rate of requests" } else { "it is failing" };
                Error::Unavailable { place, reason: format!("{why} ({status})"), wait }
            }
            402 => Error::refused(
                place,
                format!(
                    "the download allowance is used up{detail}; see huggingface.co/settings/downloads, or add a --mirror"
                ),
            ),
            401 | 403 => {
                Error::refused(place, format!("it denies access to {file}: {status}{detail}; check the credentials"))
            }
            _ => Error::refused(place, format!("it answered {status} for {file}{detail}; check the address")),
        }
    }
}
