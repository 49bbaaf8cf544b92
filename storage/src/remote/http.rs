//! Ranges over HTTP, for the hub and for plain servers: redirects, signed addresses, and what each answer means.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use futures_util::TryStreamExt;
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Client, Method, Response, Url};

use super::{block_on, check_tls, fill, printable, root_cause};
use crate::variables::Variables;
use crate::{Error, FileInfo, Result, check_name, lock};

const MOST_REDIRECTS: usize = 20;

/// A file, and where its bytes are to be had for now.
pub struct Located {
    info: FileInfo,
    url: Url,
    renew_at: Option<Instant>,
}

impl Located {
    pub fn new(info: FileInfo, url: Url) -> Self {
        let deadline = url.query_pairs().find(|(name, _)| name == "Expires").and_then(|(_, at)| at.parse().ok());
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // A deadline in the past means that a clock is wrong. Then a refusal will say when to renew.
        let life = deadline.and_then(|deadline| Duration::from_secs(deadline).checked_sub(now));
        Self { info, url, renew_at: life.and_then(|life| Instant::now().checked_add(life / 10 * 9)) }
    }
}

/// What differs between kinds of server.
pub trait Site {
    fn http(&self) -> &Http;

    fn locate(&self, file: &str) -> Result<Located>;

    /// Why an answer about a file was not a success.
    fn explain(&self, file: &str, answer: &Response) -> Error {
        self.http().explain(file, answer)
    }

    /// One lookup serves all threads, until it is old or they name it as `stale`.
    fn located(&self, file: &str, stale: Option<&Arc<Located>>) -> Result<Arc<Located>> {
        check_name(file)?;
        let (slot, asked) = (lock(&self.http().files).entry(file.into()).or_default().clone(), Instant::now());
        let Lookups { last, failure } = &mut *lock(&slot);
        let is_fresh = |known: &&Arc<Located>| {
            stale.is_none_or(|stale| !Arc::ptr_eq(stale, known)) && known.renew_at.is_none_or(|at| Instant::now() < at)
        };
        if let Some(known) = last.as_ref().filter(is_fresh) {
            return Ok(known.clone());
        } else if let Some((_, reason, wait)) = failure.clone().filter(|(when, ..)| *when > asked) {
            return Err(Error::Unavailable { place: self.http().place.clone(), reason, wait });
        }
        let located = self.locate(file).inspect_err(|error| {
            if let Error::Unavailable { reason, wait, .. } = error {
                *failure = Some((Instant::now(), reason.clone(), *wait));
            }
        })?;
        if last.as_ref().is_some_and(|earlier| earlier.info != located.info) {
            return Err(Error::changed(&self.http().place, file));
        }
        Ok(last.insert(Arc::new(located)).clone())
    }

    fn info(&self, file: &str) -> Result<FileInfo> {
        Ok(self.located(file, None)?.info.clone())
    }

    /// The size and version of what an address serves, from its first byte. A signed address may not allow HEAD.
    fn probe(&self, file: &str, url: &Url) -> Result<FileInfo> {
        let mut answer = self.http().get(url, Some("bytes=0-0".into()))?;
        let size = match answer.status().as_u16() {
            206 => header(&answer, "content-range").and_then(|range| range.strip_prefix("bytes 0-0/")?.parse().ok()),
            200 => answer.content_length().filter(|&size| size <= 1),
            416 => Some(0),
            _ => return Err(self.explain(file, &answer)),
        };
        let size = size.ok_or_else(|| self.http().no_range(&answer))?;
        let info = FileInfo { version: version(&answer), ..FileInfo::new(size) };
        // A body that is left unread closes the connection.
        let _ = block_on(answer.chunk());
        Ok(info)
    }

    fn read_range(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let (http, end) = (self.http(), self.info(file)?.range(file, offset, into.len())?.end);
        fill(&http.place, into, |done| {
            let (start, mut located) = (offset + done, self.located(file, None)?);
            let ask = |located: &Located| http.get(&located.url, Some(format!("bytes={start}-{}", end - 1)));
            let mut answer = ask(&located)?;
            // Only once, as not every refusal is a signature that has expired.
            if matches!(answer.status().as_u16(), 400 | 401 | 403 | 404 | 410) {
                located = self.located(file, Some(&located))?;
                answer = ask(&located)?;
            }
            let FileInfo { size, version: expected, .. } = &located.info;
            let is_right = match answer.status().as_u16() {
                206 => header(&answer, "content-range") == Some(&format!("bytes {start}-{}/{size}", end - 1)),
                200 => (start, end) == (0, *size) && answer.content_length() == Some(*size),
                416 => return Err(Error::changed(&http.place, file)),
                _ => return Err(self.explain(file, &answer)),
            };
            if expected.is_some() && version(&answer) != *expected {
                Err(Error::changed(&http.place, file))
            } else if !is_right || header(&answer, "content-encoding").is_some_and(|coding| coding != "identity") {
                Err(http.no_range(&answer))
            } else {
                Ok(answer.bytes_stream().map_err(|error| http.failure(error)))
            }
        })
    }
}

pub struct Http {
    pub place: String,
    client: Client,
    /// The credential goes to this address's origin, and nowhere that it redirects to.
    home: Url,
    credential: Option<HeaderValue>,
    files: Mutex<HashMap<String, Arc<Mutex<Lookups>>>>,
}

#[derive(Default)]
struct Lookups {
    last: Option<Arc<Located>>,
    /// Shared with the threads that were waiting, or each would sit out a timeout of its own in turn.
    failure: Option<(Instant, String, Option<Duration>)>,
}

pub fn header<'a>(answer: &'a Response, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// Where an answer sends us, if it is a redirect.
pub fn redirect(answer: &Response) -> Option<Url> {
    let target = answer.url().join(header(answer, "location").filter(|_| answer.status().is_redirection())?).ok();
    target.filter(|target| matches!(target.scheme(), "http" | "https"))
}

/// `base` with more segments, each of them escaped.
pub fn joined<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(segments);
    url
}

fn version(answer: &Response) -> Option<String> {
    let version = header(answer, "etag").or(header(answer, "last-modified"))?;
    Some(version.trim_start_matches("W/").into())
}

impl Http {
    pub fn new(place: String, home: Url, credential: Option<String>, variables: &Variables) -> Result<Self> {
        check_tls(&place)?;
        let credential = credential.map(HeaderValue::try_from).transpose();
        let mut credential = credential.map_err(|_| Error::bad_address(&place, "its token has a stray character"))?;
        credential.iter_mut().for_each(|credential| credential.set_sensitive(true));
        let timeout = variables.timeout()?;
        // Several connections carry more than the streams of one do.
        let client = Client::builder().http1_only().redirect(reqwest::redirect::Policy::none());
        let client = client.connect_timeout(timeout).read_timeout(timeout);
        let client = client.user_agent(concat!("moonwell/", env!("CARGO_PKG_VERSION")));
        let is_loopback = matches!(home.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let client = if is_loopback { client.no_proxy() } else { client };
        // Loading the system's certificates takes a while, and fails on a machine that has none.
        #[cfg(feature = "tls")]
        let client = if is_loopback && home.scheme() == "http" { client.tls_certs_only([]) } else { client };
        let client = client.build().map_err(|cause| Error::bad_address(&place, root_cause(&cause)))?;
        Ok(Self { place, client, home, credential, files: Mutex::default() })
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

    pub fn get(&self, url: &Url, range: Option<String>) -> Result<Response> {
        self.send(Method::GET, url, range, |_| false)
    }

    fn send(
        &self,
        method: Method,
        url: &Url,
        range: Option<String>,
        mut stops: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let mut request = self.client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(range) = &range {
                request = request.header(RANGE, range);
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
        Error::unavailable(&self.place, if error.is_timeout() { silence } else { root_cause(&error.without_url()) })
    }

    fn no_range(&self, answer: &Response) -> Error {
        match answer.status().as_u16() {
            206 => Error::unavailable(&self.place, "it answered with other bytes than were asked for"),
            _ => Error::refused(&self.place, "it does not serve ranges; use a server that does, such as nginx"),
        }
    }

    pub fn explain(&self, file: &str, answer: &Response) -> Error {
        let (status, place) = (answer.status(), self.place.clone());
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
