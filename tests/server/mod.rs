//! `moonwell serve`, over real sockets.

mod api;
mod asked;
#[cfg(target_os = "linux")]
mod awake;
mod background;
mod changes;
mod clients;
mod connections;
mod guards;
mod histories;
mod images;
mod kills;
mod memory;
mod replicas;
mod retries;
mod soak;
mod state;
mod waiting;

use std::io::{BufRead, BufReader, Read};
use std::process::Command;
use std::sync::LazyLock;
use std::thread::JoinHandle;

use futures_util::stream;
use reqwest::header::HeaderMap;
use reqwest::{Client, Response};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Process, RUNTIME, moonwell};
use crate::support::deadline::{DEADLINE, wait_until};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";

pub struct Served {
    process: Process,
    address: String,
    log: JoinHandle<String>,
}

/// With `demo`, unless the words name a model.
fn serve(words: &str) -> Served {
    Served::start(moonwell().arg("serve").args(words.split_whitespace()))
}

fn at_home(home: &tempfile::TempDir, words: &str) -> Served {
    Served::start(moonwell().arg("serve").args(words.split_whitespace()).env("MOONWELL_HOME", home.path()))
}

fn ask(question: &str, more: Value) -> Value {
    with(json!({"model": "any", "messages": [{"role": "user", "content": question}]}), more)
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// A completion that never ends by itself: no token is likelier than the one that is favoured.
fn endless(more: Value) -> Value {
    with(json!({"prompt": [1], "max_tokens": 100_000, "logit_bias": {"97": 100}, "stream": true}), more)
}

impl Served {
    fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.args(["--port", "0"]));
        let (mut lines, mut log) = (BufReader::new(process.child.stderr.take().unwrap()), String::new());
        while !log.ends_with("/v1\n") {
            assert!(lines.read_line(&mut log).unwrap() > 0, "{log}");
        }
        let address = log.rsplit_once("http://").unwrap().1.trim_end_matches("/v1\n").to_owned();
        Self { process, address, log: std::thread::spawn(move || lines.read_to_string(&mut log).map(|_| log).unwrap()) }
    }

    /// With a `Content-Length` among the headers, the body never comes.
    fn send(&self, line: &str, headers: &[&str], body: &[u8]) -> Sent {
        static CLIENT: LazyLock<Client> =
            LazyLock::new(|| Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap());
        let (method, path) = line.split_once(' ').unwrap();
        let mut request =
            CLIENT.request(method.parse().unwrap(), format!("http://{}{path}", self.address)).body(body.to_vec());
        for (name, value) in headers.iter().map(|header| header.split_once(':').unwrap()) {
            request = request.header(name, value.trim_start());
            if name == "Content-Length" {
                request = request.body(reqwest::Body::wrap_stream(stream::pending::<std::io::Result<Vec<u8>>>()));
            }
        }
        let _entered = RUNTIME.enter();
        Sent(tokio::spawn(request.send()))
    }

    fn request(&self, line: &str, headers: &[&str], body: &[u8]) -> Answer {
        Answer::read(self.send(line, headers, body))
    }

    fn post(&self, route: &str, body: &Value) -> Answer {
        self.request(&format!("POST {route}"), &[], body.to_string().as_bytes())
    }

    fn whole(&self, route: &str, body: &Value) -> Value {
        let answer = self.post(route, body);
        assert_eq!(answer.status, 200, "{body}");
        answer.json()
    }

    fn streamed(&self, route: &str, body: &Value) -> Vec<Value> {
        self.post(route, &with(body.clone(), json!({"stream": true}))).frames()
    }

    fn metric(&self, name: &str) -> u64 {
        let text = self.request("GET /metrics", &["Authorization: Bearer secret"], b"").text();
        text.lines().find_map(|line| line.strip_prefix(&format!("moonwell_{name} "))?.parse().ok()).unwrap()
    }

    fn wait_for(&self, name: &str, value: u64) {
        wait_until(&format!("{name} is {value}"), || self.metric(name) == value);
    }

    fn resident_kilobytes(&self) -> Option<u64> {
        self.process.kilobytes("RssAnon")
    }

    fn signal(&self) {
        self.process.signal(Signal::TERM);
    }

    /// Waits for it to exit by itself, and returns its log.
    fn ended(mut self) -> String {
        assert!(self.process.child.wait().unwrap().success());
        self.log.join().unwrap()
    }
}

/// Its client leaves if it is dropped.
struct Sent(tokio::task::JoinHandle<reqwest::Result<Response>>);

impl Drop for Sent {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Answer {
    status: u16,
    headers: HeaderMap,
    body: Response,
    unread: Vec<u8>,
}

impl Answer {
    fn read(mut sent: Sent) -> Self {
        let body = RUNTIME.block_on(&mut sent.0).unwrap().unwrap();
        Self { status: body.status().as_u16(), headers: body.headers().clone(), body, unread: Vec::new() }
    }

    fn text(self) -> String {
        String::from_utf8([&self.unread[..], &RUNTIME.block_on(self.body.bytes()).unwrap()].concat()).unwrap()
    }

    fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    fn frames(self) -> Vec<Value> {
        assert!(self.status == 200 && self.headers["content-type"] == "text/event-stream", "{}", self.text());
        let text = self.text();
        let frames = text.lines().filter_map(|line| line.strip_prefix("data: "));
        frames.map(|frame| serde_json::from_str(frame).unwrap_or(json!(frame))).collect()
    }

    /// Reads up to a line that has this text.
    fn until(&mut self, text: &str) -> String {
        loop {
            let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') else {
                self.unread.extend(RUNTIME.block_on(self.body.chunk()).unwrap().expect(text));
                continue;
            };
            let line = String::from_utf8(self.unread.drain(..=end).collect()).unwrap();
            if line.contains(text) {
                return line.trim_end().into();
            }
        }
    }

    fn fails(self, status: u16, phrase: &str) -> Value {
        let (actual, error) = (self.status, self.json()["error"].take());
        assert!(actual == status && error["message"].as_str().unwrap().contains(phrase), "{actual} {error}");
        assert!(["type", "param", "code"].iter().all(|key| error.get(key).is_some()));
        error
    }
}

/// One field of the first choice, joined over a stream's frames.
fn joined(frames: &[Value], path: &str) -> String {
    frames.iter().filter_map(|frame| frame["choices"][0].pointer(path)?.as_str()).collect()
}
