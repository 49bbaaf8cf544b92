//! A source out of a server's files: looking each up, renewing signed addresses, and reading checked ranges.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures_util::TryStreamExt;
use reqwest::{Response, Url};

use super::http::{Http, header};
use super::{block_on, fill};
use crate::{Error, FileInfo, Result, Source, check_name, hexadecimal, lock};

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

/// What differs between the hub and a plain server.
pub trait Site: Send + Sync {
    fn http(&self) -> &Http;

    fn locate(&self, file: &str) -> Result<Located>;

    /// See [`Source::key`].
    fn key(&self) -> String {
        self.http().place.clone()
    }

    /// Why an answer about a file was not a success.
    fn explain(&self, file: &str, answer: &Response) -> Error {
        self.http().explain(file, answer)
    }

    fn list(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn pinned(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The size and version of what an address serves, from its first byte. A signed address may not allow HEAD.
    fn probe(&self, file: &str, url: &Url) -> Result<FileInfo> {
        let mut answer = self.http().get(url, Some(0..1))?;
        let size = match answer.status().as_u16() {
            206 => header(&answer, "content-range").and_then(|range| range.strip_prefix("bytes 0-0/")?.parse().ok()),
            200 => answer.content_length().filter(|&size| size <= 1),
            416 => Some(0),
            _ => return Err(self.explain(file, &answer)),
        };
        let size = size.ok_or_else(|| no_range(&self.http().place, &answer))?;
        let info = FileInfo { version: version(&answer), sha256: sha256(&answer), ..FileInfo::new(size) };
        // A body that is left unread closes the connection.
        let _ = block_on(answer.chunk());
        Ok(info)
    }
}

/// A site as a source.
pub struct Served<S> {
    site: S,
    files: Mutex<HashMap<String, Arc<Mutex<Lookups>>>>,
}

#[derive(Default)]
struct Lookups {
    last: Option<Arc<Located>>,
    /// Shared with the threads that were waiting, or each would sit out a timeout of its own in turn.
    failure: Option<(Instant, String, Option<Duration>)>,
}

impl<S: Site> Served<S> {
    pub fn new(site: S) -> Self {
        Self { site, files: Mutex::default() }
    }

    fn place(&self) -> &str {
        &self.site.http().place
    }

    /// One lookup serves all threads, until it is old or they name it as `stale`.
    fn located(&self, file: &str, stale: Option<&Arc<Located>>) -> Result<Arc<Located>> {
        check_name(file)?;
        let lookups = lock(&self.files).entry(file.into()).or_default().clone();
        let asked = Instant::now();
        let Lookups { last, failure } = &mut *lock(&lookups);
        let is_fresh = |known: &&Arc<Located>| {
            stale.is_none_or(|stale| !Arc::ptr_eq(stale, known)) && known.renew_at.is_none_or(|at| Instant::now() < at)
        };
        if let Some(known) = last.as_ref().filter(is_fresh) {
            return Ok(known.clone());
        } else if let Some((_, reason, wait)) = failure.clone().filter(|(when, ..)| *when > asked) {
            return Err(Error::Unavailable { place: self.place().into(), reason, wait });
        }
        let located = self.site.locate(file).inspect_err(|error| {
            if let Error::Unavailable { reason, wait, .. } = error {
                *failure = Some((Instant::now(), reason.clone(), *wait));
            }
        })?;
        if last.as_ref().is_some_and(|earlier| earlier.info != located.info) {
            return Err(Error::changed(self, file));
        }
        Ok(last.insert(Arc::new(located)).clone())
    }

    /// An answer whose body is this very range, of the file as it was first seen.
    fn ask(&self, file: &str, range: Range<u64>) -> Result<Response> {
        let get = |located: &Located| self.site.http().get(&located.url, Some(range.clone()));
        let mut located = self.located(file, None)?;
        let mut answer = get(&located)?;
        // Only once, as not every refusal is a signature that has expired.
        if matches!(answer.status().as_u16(), 400 | 401 | 403 | 404 | 410) {
            located = self.located(file, Some(&located))?;
            answer = get(&located)?;
        }
        let FileInfo { size, version: expected, .. } = &located.info;
        let is_right = match answer.status().as_u16() {
            206 => header(&answer, "content-range") == Some(&format!("bytes {}-{}/{size}", range.start, range.end - 1)),
            200 => range == (0..*size) && answer.content_length() == Some(*size),
            416 => return Err(Error::changed(self, file)),
            _ => return Err(self.site.explain(file, &answer)),
        };
        if expected.is_some() && version(&answer) != *expected {
            Err(Error::changed(self, file))
        } else if !is_right || header(&answer, "content-encoding").is_some_and(|coding| coding != "identity") {
            Err(no_range(self.place(), &answer))
        } else {
            Ok(answer)
        }
    }
}

fn version(answer: &Response) -> Option<String> {
    let version = header(answer, "etag").or(header(answer, "last-modified"))?;
    Some(version.trim_start_matches("W/").into())
}

/// As RFC 9530 has it, which `moonwell share` follows.
fn sha256(answer: &Response) -> Option<String> {
    let mut digests = header(answer, "repr-digest")?.split(',');
    let digest = digests.find_map(|digest| digest.trim().strip_prefix("sha-256=:")?.strip_suffix(':'))?;
    BASE64_STANDARD.decode(digest).ok().filter(|bytes| bytes.len() == 32).map(|bytes| hexadecimal(&bytes))
}

fn no_range(place: &str, answer: &Response) -> Error {
    match answer.status().as_u16() {
        206 => Error::unavailable(place, "it answered with other bytes than were asked for"),
        _ => Error::refused(place, "it does not serve ranges; use a server that does, such as nginx"),
    }
}

impl<S: Site> fmt::Display for Served<S> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.place().fmt(f)
    }
}

impl<S: Site> Source for Served<S> {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        Ok(self.located(file, None)?.info.clone())
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let end = self.describe(file)?.range(file, offset, into.len())?.end;
        fill(self.place(), into, |done| {
            let answer = self.ask(file, offset + done..end)?;
            Ok(answer.bytes_stream().map_err(|error| self.site.http().failure(error)))
        })
    }

    fn list(&self) -> Result<Vec<String>> {
        self.site.list()
    }

    fn pinned(&self) -> Result<Option<String>> {
        self.site.pinned()
    }

    fn key(&self) -> String {
        self.site.key()
    }
}
