//! Requests to the hub and to plain servers: credentials, redirects, and what each failure means.

use std::ops::Range;
use std::sync::{Mutex, Once, OnceLock};
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Client, Method, Response, Url};

use super::{PROXY_LOGIN, block_on, check_tls, failure, is_web, printable, root_cause};
use crate::variables::Variables;
use crate::{Error, Result, lock};

const MOST_REDIRECTS: usize = 20;
const LARGEST_LIST: usize = 16 << 20;

pub struct Http {
    pub place: String,
    timeout: Duration,
    /// By whether a request stays on this machine, and whether it may need certificates. A redirect can change both.
    clients: [[OnceLock<reqwest::Result<Client>>; 2]; 2],
    /// The credential goes to this address's origin, and nowhere that it redirects to.
    home: Url,
    credential: Mutex<Option<HeaderValue>>,
    /// Gives the credential anew, if another program may have renewed it.
    pub renew: Option<Box<dyn Fn() -> Option<String> + Send + Sync>>,
    proxy: Option<&'static str>,
}

fn sensitive(credential: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(credential).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub fn header<'a>(answer: &'a Response, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// What the hub says of a failure, in brackets.
pub fn words(answer: &Response) -> String {
    header(answer, "x-error-message").map(|text| format!(" ({})", printable(text))).unwrap_or_default()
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

fn is_loopback(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// The one that names a proxy for an address, unless `NO_PROXY` excepts it.
fn proxy_variable(variables: &Variables, url: &Url) -> Option<&'static str> {
    let own = if url.scheme() == "https" { ["HTTPS_PROXY", "https_proxy"] } else { ["HTTP_PROXY", "http_proxy"] };
    own.into_iter().chain(["ALL_PROXY", "all_proxy"]).find(|name| variables.get(name).is_some())
}

impl Http {
    pub fn new(place: String, home: Url, credential: Option<String>, variables: &Variables) -> Result<Self> {
        check_tls(&place)?;
        let stray = || Error::bad_address(&place, "its token has a stray character");
        let credential = Mutex::new(credential.map(|credential| sensitive(credential).ok_or_else(stray)).transpose()?);
        let proxy = proxy_variable(variables, &home).filter(|_| !is_loopback(&home));
        Ok(Self {
            place,
            timeout: variables.timeout()?,
            clients: Default::default(),
            home,
            credential,
            renew: None,
            proxy,
        })
    }

    fn client_for(&self, url: &Url) -> Result<&Client> {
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
        lock(&self.credential).is_some()
    }

    /// Follows redirects until `stops` says so or there is none.
    pub fn head(&self, url: &Url, stops: impl FnMut(&Response) -> bool) -> Result<Response> {
        self.send(Method::HEAD, url, None, stops)
    }

    pub fn get(&self, url: &Url, range: Option<Range<u64>>) -> Result<Response> {
        self.send(Method::GET, url, range, |_| false)
    }

    /// A credential that is refused is read again, and then left out, as a public model needs none.
    fn send(
        &self,
        method: Method,
        url: &Url,
        range: Option<Range<u64>>,
        mut stops: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut send = |credential: &Option<_>| self.send_with(credential.as_ref(), &method, url, &range, &mut stops);
        let is_refusal = |answer: &Response| answer.status() == 401 && self.is_home(answer.url());
        let known = lock(&self.credential).clone();
        let answer = send(&known)?;
        let Some(renew) = self.renew.as_ref().filter(|_| is_refusal(&answer)) else { return Ok(answer) };
        let mut others = vec![renew().and_then(sensitive), None];
        others.dedup();
        for other in others.into_iter().filter(|other| *other != known) {
            let again = send(&other)?;
            if !is_refusal(&again) {
                static WARNING: Once = Once::new();
                if other.is_none() {
                    WARNING.call_once(|| {
                        log::warn!("going on without the token, which the hub rejects{}", words(&answer))
                    });
                }
                *lock(&self.credential) = other;
                return Ok(again);
            }
        }
        Ok(answer)
    }

    fn send_with(
        &self,
        credential: Option<&HeaderValue>,
        method: &Method,
        url: &Url,
        range: &Option<Range<u64>>,
        mut stops: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let client = self.client_for(&url)?;
            let mut request = client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(credential) = credential.filter(|_| self.is_home(&url)) {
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

    /// Of a list of files, as far as any could reach.
    pub fn body(&self, mut answer: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while body.len() < LARGEST_LIST
            && let Some(chunk) = block_on(answer.chunk()).map_err(|error| self.failure(error))?
        {
            body.extend(chunk);
        }
        Ok(body)
    }

    pub fn failure(&self, error: reqwest::Error) -> Error {
        let silence = String::from("it went silent (MOONWELL_TIMEOUT sets how many seconds to wait)");
        let proxy = self.proxy.filter(|_| error.is_connect()).map(|name| format!(" ({name} names a proxy)"));
        let reason = if error.is_timeout() { silence } else { root_cause(&error.without_url()) };
        failure(&self.place, reason + &proxy.unwrap_or_default())
    }

    pub fn explain(&self, file: &str, answer: &Response) -> Error {
        let status = answer.status();
        let place = self.place.clone();
        let detail = words(answer);
        match status.as_u16() {
            404 | 410 => Error::not_found(file, place),
            407 => Error::refused(place, format!("its proxy wants a login; {PROXY_LOGIN}")),
            408 | 429 | 500 | 502..=504 | 506..=599 => {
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
