//! A folder on loopback: as a plain HTTP server, and as a model on the hub with its CDN on another port.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;
use sha2::Digest;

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

type Faults = Box<dyn FnMut(&Request) -> Fault + Send>;

pub struct Mock {
    folder: PathBuf,
    ports: [u16; 2],
    log: Mutex<Vec<Request>>,
    faults: Mutex<Faults>,
    signature: AtomicU64,
    pub connections: AtomicU64,
    /// How many seconds a signed address says that it lasts.
    pub lifetime: AtomicU64,
    pub extra_listing: Mutex<Vec<&'static str>>,
}

struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    len: u64,
    body: Box<dyn Read>,
}

fn answer(status: u16, headers: &[(&'static str, &str)], body: impl ToString) -> Answer {
    let (headers, body) = (headers.iter().map(|(name, value)| (*name, value.to_string())).collect(), body.to_string());
    Answer { status, headers, len: body.len() as u64, body: Box::new(io::Cursor::new(body)) }
}

pub fn sha256(path: &Path) -> String {
    moonwell_storage::hexadecimal(&sha2::Sha256::digest(fs::read(path).unwrap()))
}

impl Mock {
    pub fn serve(folder: impl Into<PathBuf>) -> Arc<Self> {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let mock = Arc::new(Self {
            folder: folder.into(),
            ports: listeners.each_ref().map(|listener| listener.local_addr().unwrap().port()),
            log: Mutex::default(),
            faults: Mutex::new(Box::new(|_| Fault::None)),
            signature: 0.into(),
            connections: 0.into(),
            lifetime: 3600.into(),
            extra_listing: Mutex::default(),
        });
        for (listener, is_cdn) in listeners.into_iter().zip([false, true]) {
            let mock = mock.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let mock = mock.clone();
                    mock.connections.fetch_add(1, SeqCst);
                    std::thread::spawn(move || mock.converse(stream, is_cdn));
                }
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

    fn converse(&self, mut stream: TcpStream, is_cdn: bool) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut lines = BufReader::new(stream.try_clone()?).lines().map_while(Result::ok);
        while let Some(first) = lines.next() {
            let fields = lines.by_ref().take_while(|line| !line.is_empty());
            let headers: HashMap<_, String> = fields
                .filter_map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())))
                .collect();
            let [method, target, _] = first.split(' ').collect::<Vec<_>>()[..] else { break };
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let ends = headers.get("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
            let range =
                ends.map(|(start, last)| start.parse().unwrap()..last.parse().map_or(u64::MAX, |last: u64| last + 1));
            let path = percent_decode_str(path).decode_utf8_lossy().into();
            let mut request = Request { is_cdn, method: method.into(), path, query: query.into(), headers, range };
            self.log.lock().unwrap().push(request.clone());

            let fault = self.faults.lock().unwrap()(&request);
            match fault {
                Fault::IgnoreRange => request.range = None,
                Fault::WrongRange => request.range = request.range.map(|range| range.start + 1..range.end + 1),
                Fault::Expire => _ = self.signature.fetch_add(1, SeqCst),
                _ => {}
            }
            let Answer { status, headers, len, mut body } = if let Fault::Answer(status, headers) = fault {
                answer(status, headers, "")
            } else {
                self.route(&request)
            };
            let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
            stream.write_all(format!("HTTP/1.1 {status} X\r\nContent-Length: {len}\r\n{headers}\r\n").as_bytes())?;
            if method == "HEAD" {
                continue;
            } else if matches!(fault, Fault::Cut | Fault::Stall | Fault::StallThenExpire) {
                self.signature.fetch_add(matches!(fault, Fault::StallThenExpire).into(), SeqCst);
                io::copy(&mut body.take(len / 2), &mut stream)?;
                // A stall lasts until the client gives up.
                return if matches!(fault, Fault::Cut) { Ok(()) } else { stream.read(&mut [0]).map(drop) };
            } else if let (Fault::Flip, mut first) = (&fault, [0]) {
                body.read_exact(&mut first)?;
                stream.write_all(&[!first[0]])?;
            }
            io::copy(&mut body, &mut stream)?;
        }
        Ok(())
    }

    fn route(&self, request: &Request) -> Answer {
        let under = |prefix: &str| request.path.strip_prefix(prefix);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        if request.is_cdn {
            let field = |name| request.query.split('&').find_map(|field| field.strip_prefix(name)?.parse::<u64>().ok());
            let is_valid = field("Signature=secret") == Some(self.signature.load(SeqCst))
                && field("Expires=") > Some(now.as_secs());
            return if is_valid { self.content(&request.path[1..], request) } else { answer(403, &[], "expired") };
        } else if let Some(file) = under("/plain/").or(under("/api/resolve-cache/")) {
            return self.content(file, request);
        } else if under(&format!("/api/models/{REPOSITORY}/revision/")).is_some() {
            return answer(200, &[], json!({"id": REPOSITORY, "sha": COMMIT}));
        } else if under(&format!("/api/models/{REPOSITORY}/tree/")).is_some() {
            return self.listing(request);
        }
        let Some((revision, file)) = under(&format!("/{REPOSITORY}/resolve/")).and_then(|rest| rest.split_once('/'))
        else {
            return answer(401, &[("X-Error-Code", "RepoNotFound")], "");
        };
        if ![COMMIT, "main"].contains(&revision) {
            return answer(404, &[("X-Error-Code", "RevisionNotFound")], "");
        }
        let (commit, name) = (("X-Repo-Commit", COMMIT), utf8_percent_encode(file, NON_ALPHANUMERIC));
        match self.entry(file) {
            None => answer(404, &[commit, ("X-Error-Code", "EntryNotFound")], ""),
            Some(entry) if entry["lfs"].is_null() => {
                answer(307, &[commit, ("Location", &format!("/api/resolve-cache/{name}"))], "moved")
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
        headers.extend(request.path.starts_with("/api").then(|| ("X-Repo-Commit", COMMIT.into())));
        if let Some(asked) = &request.range {
            range = asked.start..asked.end.min(size);
            if range.is_empty() {
                return answer(416, &[("Content-Range", &format!("bytes */{size}"))], "");
            }
            headers.push(("Content-Range", format!("bytes {}-{}/{size}", range.start, range.end - 1)));
        }
        let (mut file, len) = (File::open(path).unwrap(), range.end - range.start);
        file.seek(io::SeekFrom::Start(range.start)).unwrap();
        Answer { status: if request.range.is_some() { 206 } else { 200 }, headers, len, body: Box::new(file.take(len)) }
    }
}
