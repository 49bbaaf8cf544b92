//! A folder on loopback: as a plain HTTP server, and as a model on the hub with its CDN on another port.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::net::TcpListener;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::Response;
use axum::http::request::Parts;
use axum::serve::ListenerExt;
use futures_util::{FutureExt, StreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;
use sha2::Digest;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::harness::RUNTIME;
use crate::support::deadline::DEADLINE;

pub const REPOSITORY: &str = "owner/model";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub is_cdn: bool,
    pub method: String,
    pub path: String,
    pub query: String,
    pub headers: HashMap<String, String>,
    pub range: Option<Range<u64>>,
}

impl Request {
    pub fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }
}

#[derive(Clone, Debug)]
pub enum Fault {
    None,
    /// Halfway through the body.
    Cut,
    Stall,
    IgnoreRange,
    WrongRange,
    Flip,
    Answer(u16, &'static [(&'static str, &'static str)]),
    /// Refuses every address signed so far.
    Expire,
    StallThenExpire,
}

type Answer = Response<Vec<u8>>;
type Faults = Box<dyn FnMut(&Request) -> Fault + Send>;

pub struct Mock {
    folder: PathBuf,
    repository: &'static str,
    commit: &'static str,
    /// Answers for another repository on the same hub.
    pub neighbour: Mutex<Option<Arc<Mock>>>,
    ports: [u16; 2],
    log: Mutex<Vec<Request>>,
    faults: Mutex<Faults>,
    signature: AtomicU64,
    pub connections: AtomicU64,
    /// How many seconds a signed address says that it lasts.
    pub lifetime: AtomicU64,
    pub extra_listing: Mutex<Vec<&'static str>>,
}

fn answer(status: u16, headers: &[(&'static str, &str)], body: impl ToString) -> Answer {
    let answer =
        headers.iter().fold(Response::builder().status(status), |answer, (name, value)| answer.header(*name, *value));
    answer.body(body.to_string().into()).unwrap()
}

pub fn sha256(path: &Path) -> String {
    moonwell_storage::hexadecimal(&sha2::Sha256::digest(fs::read(path).unwrap()))
}

impl Mock {
    pub fn serve(folder: impl Into<PathBuf>) -> Arc<Self> {
        Self::serve_as(folder, REPOSITORY, COMMIT)
    }

    pub fn serve_as(folder: impl Into<PathBuf>, repository: &'static str, commit: &'static str) -> Arc<Self> {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let mock = Arc::new(Self {
            folder: folder.into(),
            repository,
            commit,
            neighbour: Mutex::default(),
            ports: listeners.each_ref().map(|listener| listener.local_addr().unwrap().port()),
            log: Mutex::default(),
            faults: Mutex::new(Box::new(|_| Fault::None)),
            signature: 0.into(),
            connections: 0.into(),
            lifetime: 3600.into(),
            extra_listing: Mutex::default(),
        });
        for (listener, is_cdn) in listeners.into_iter().zip([false, true]) {
            let counted = mock.clone();
            let mock = mock.clone();
            listener.set_nonblocking(true).unwrap();
            RUNTIME.spawn(async move {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap().tap_io(move |stream| {
                    stream.set_nodelay(true).unwrap();
                    counted.connections.fetch_add(1, SeqCst);
                });
                // A test's faults may block.
                let respond = async move |parts| spawn_blocking(move || mock.respond(parts, is_cdn)).await.unwrap();
                axum::serve(listener, axum::Router::new().fallback(respond)).await
            });
        }
        mock
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.ports[0])
    }

    pub fn plain(&self) -> String {
        format!("{}/plain", self.endpoint())
    }

    pub fn inject(&self, faults: impl FnMut(&Request) -> Fault + Send + 'static) {
        *self.faults.lock().unwrap() = Box::new(faults);
    }

    /// The requests since this was last called.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    fn respond(&self, Parts { method, uri, headers, .. }: Parts, is_cdn: bool) -> Response<Body> {
        let headers: HashMap<_, String> =
            headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().into())).collect();
        let ends = headers.get("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        let range =
            ends.map(|(start, last)| start.parse().unwrap()..last.parse().map_or(u64::MAX, |last: u64| last + 1));
        let path = percent_decode_str(uri.path()).decode_utf8_lossy().into();
        let query = uri.query().unwrap_or_default().into();
        let mut request = Request { is_cdn, method: method.to_string(), path, query, headers, range };
        self.log.lock().unwrap().push(request.clone());

        let fault = self.faults.lock().unwrap()(&request);
        match fault {
            Fault::IgnoreRange => request.range = None,
            Fault::WrongRange => request.range = request.range.map(|range| range.start + 1..range.end + 1),
            Fault::Expire => _ = self.signature.fetch_add(1, SeqCst),
            _ => {}
        }
        let mut answer =
            if let Fault::Answer(status, headers) = fault { answer(status, headers, "") } else { self.route(&request) };
        let len = answer.body().len();
        answer.headers_mut().entry("Content-Length").or_insert(len.into());
        answer.map(|mut body| match fault {
            Fault::Cut | Fault::Stall | Fault::StallThenExpire if method != "HEAD" => {
                self.signature.fetch_add(matches!(fault, Fault::StallThenExpire).into(), SeqCst);
                body.truncate(len / 2);
                // A cut waits for its half to be sent, and a stall until the client gives up.
                let pause = if matches!(fault, Fault::Cut) { Duration::from_millis(5) } else { DEADLINE };
                let end = async move { sleep(pause).map(|()| Err(io::Error::other("cut"))).await };
                Body::from_stream(stream::iter([Ok(body)]).chain(stream::once(end)))
            }
            Fault::Flip => {
                body.iter_mut().take(1).for_each(|byte| *byte = !*byte);
                body.into()
            }
            _ => body.into(),
        })
    }

    fn route(&self, request: &Request) -> Answer {
        let Self { repository, commit, .. } = *self;
        if let Some(neighbour) =
            self.neighbour.lock().unwrap().clone().filter(|own| request.path.contains(own.repository))
        {
            return neighbour.route(request);
        }
        let under = |prefix: &str| request.path.strip_prefix(prefix);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        if request.is_cdn {
            let field = |name| request.query.split('&').find_map(|field| field.strip_prefix(name)?.parse::<u64>().ok());
            let is_valid = field("Signature=secret") == Some(self.signature.load(SeqCst))
                && field("Expires=") > Some(now.as_secs());
            return if is_valid { self.content(&request.path[1..], request) } else { answer(403, &[], "expired") };
        } else if let Some(file) = under("/plain/").or(under(&format!("/api/resolve-cache/{repository}/"))) {
            return self.content(file, request);
        } else if under(&format!("/api/models/{repository}/revision/")).is_some() {
            return answer(200, &[], json!({"id": repository, "sha": commit}));
        } else if under(&format!("/api/models/{repository}/tree/")).is_some() {
            return self.listing(request);
        }
        let Some((revision, file)) = under(&format!("/{repository}/resolve/")).and_then(|rest| rest.split_once('/'))
        else {
            return answer(401, &[("X-Error-Code", "RepoNotFound")], "");
        };
        if ![commit, "main"].contains(&revision) {
            return answer(404, &[("X-Error-Code", "RevisionNotFound")], "");
        }
        let (commit, name) = (("X-Repo-Commit", commit), utf8_percent_encode(file, NON_ALPHANUMERIC));
        match self.entry(file) {
            None => answer(404, &[commit, ("X-Error-Code", "EntryNotFound")], ""),
            Some(entry) if entry["lfs"].is_null() => {
                answer(307, &[commit, ("Location", &format!("/api/resolve-cache/{repository}/{name}"))], "moved")
            }
            Some(entry) => {
                let expires = (now + Duration::from_secs(self.lifetime.load(SeqCst))).as_secs();
                // A resolve that carries a range gets an address that is no good for others.
                let signature = if request.range.is_some() && request.method == "HEAD" {
                    u64::MAX
                } else {
                    self.signature.load(SeqCst)
                };
                let signed =
                    format!("http://127.0.0.1:{}/{name}?Expires={expires}&Signature=secret{signature}", self.ports[1]);
                let (id, size) = (entry["lfs"]["oid"].to_string(), entry["size"].to_string());
                answer(302, &[commit, ("X-Linked-Etag", &id), ("X-Linked-Size", &size), ("Location", &signed)], "found")
            }
        }
    }

    fn entry(&self, file: &str) -> Option<serde_json::Value> {
        let path = self.folder.join(file);
        let size = path.metadata().ok().filter(|metadata| metadata.is_file())?.len();
        let hash = if size < 1 << 26 { sha256(&path) } else { "0".repeat(64) };
        let mut entry = json!({"type": "file", "path": file, "size": size, "oid": hash[..40]});
        if size > 10_000 {
            entry["lfs"] = json!({"oid": hash, "size": size, "pointerSize": 130});
        }
        Some(entry)
    }

    /// In two pages.
    fn listing(&self, request: &Request) -> Answer {
        let mut names: Vec<_> = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        let mut entries: Vec<_> = names.iter().filter_map(|name| self.entry(name.to_str()?)).collect();
        entries.extend(self.extra_listing.lock().unwrap().iter().map(|name| json!({"type": "file", "path": name})));
        let link = format!("<{}{}?recursive=true&cursor=2>; rel=\"next\"", self.endpoint(), request.path);
        match request.query.contains("cursor") {
            false => answer(200, &[("Link", &link)], json!(entries[..2])),
            true => answer(200, &[], json!(entries[2..])),
        }
    }

    fn content(&self, file: &str, request: &Request) -> Answer {
        let path = self.folder.join(file);
        let Some(metadata) = path.metadata().ok().filter(|metadata| metadata.is_file()) else {
            return answer(404, &[], "");
        };
        let (size, tag) = (metadata.len(), format!("\"{:x}-{:x}\"", metadata.mtime_nsec(), metadata.ino()));
        let (mut headers, mut range) = (vec![("ETag", tag)], 0..size);
        headers.extend(request.path.starts_with("/api").then(|| ("X-Repo-Commit", self.commit.into())));
        if let Some(asked) = &request.range {
            range = asked.start..asked.end.min(size);
            if range.is_empty() {
                return answer(416, &[("Content-Range", &format!("bytes */{size}"))], "");
            }
            headers.push(("Content-Range", format!("bytes {}-{}/{size}", range.start, range.end - 1)));
        }
        let len = range.end - range.start;
        headers.push(("Content-Length", len.to_string()));
        let mut body = vec![0; if request.method == "HEAD" { 0 } else { len as usize }];
        File::open(path).unwrap().read_exact_at(&mut body, range.start).unwrap();
        let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, &**value)).collect();
        answer(if request.range.is_some() { 206 } else { 200 }, &headers, "").map(|_| body)
    }
}
