//! Responses that are kept by id. `docs/storage.md` has the format.

use std::collections::HashMap;

use axum::http::StatusCode;
use moonwell_engine::Lease;
use moonwell_storage::hexadecimal;
use moonwell_storage::store::{Log, Logs};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::error::{ApiError, Result};
use crate::fields::list;
use crate::{Server, memory};

pub const VERSION: u32 = 1;
/// How the names start of those that have yet to end, and of the others.
pub const OPEN: &str = "open-";
pub const DONE: &str = "done-";
/// A log is held as bytes, as lines, and parsed.
const LOG_BYTE: usize = 4;

/// A log's first line. In one that is done, a background response's frames follow.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub owner: String,
    /// A background response's key and seed. Only a server that comes to the same key goes on with it.
    pub journal: Option<(String, u64)>,
    /// With all of its conversation in `input`.
    pub request: Box<RawValue>,
    pub response: Value,
}

pub struct Found {
    pub record: Record,
    pub frames: Vec<String>,
    pub lease: Lease,
}

/// Nobody but its owner can name a response.
pub fn name(owner: &str, id: &str) -> String {
    hexadecimal(&Sha256::digest(json!([owner, id]).to_string())[..16])
}

pub fn not_found(id: &str) -> ApiError {
    let id: String = id.chars().take(100).collect();
    let message = format!("there is no response {id:?}; it has expired or been deleted, or it was not stored");
    ApiError::new(StatusCode::NOT_FOUND, message)
}

impl Record {
    pub fn parse(line: &str) -> Option<Self> {
        serde_json::from_str::<Self>(line).ok().filter(|record| record.version == VERSION)
    }

    pub fn name(&self) -> String {
        name(&self.owner, self.response["id"].as_str().unwrap_or_default())
    }

    /// If the drive is full, it is kept in memory.
    pub fn write(&self, server: &Server, state: &str, frames: &[String]) -> Option<Log> {
        let archive = server.engine.responses();
        let first = serde_json::to_string(self).expect("it is plain data");
        let write = |is_private| {
            let (mut log, _) = archive.claim(&format!("{state}{}", self.name()), is_private)?;
            log.clear();
            if let Err(error) = [&first].into_iter().chain(frames).try_for_each(|line| log.append(line)) {
                archive.warn_of(&error);
                log.clear();
                return None;
            }
            Some(log)
        };
        write(self.response["store"] == false).or_else(|| write(true)).inspect(|_| archive.prune())
    }
}

pub fn place<'a>(server: &'a Server, name: &str) -> Option<(&'a Logs, u64)> {
    server.engine.responses().starting_with(name, false).pop().map(|(logs, entry)| (logs, entry.size))
}

/// By its whole name.
pub fn find(server: &Server, name: &str) -> Result<Option<Found>> {
    let Some((logs, size)) = place(server, name) else { return Ok(None) };
    let mut lease = server.engine.allowance().lease();
    lease.resize(LOG_BYTE * size as usize)?;
    let mut lines = logs.read(name).lines.into_iter();
    let record = lines.next().and_then(|line| Record::parse(&line));
    Ok(record.map(|record| Found { record, frames: lines.collect(), lease }))
}

fn find_done(server: &Server, owner: &str, id: &str) -> Result<Found> {
    let name = name(owner, id);
    find(server, &format!("{DONE}{name}"))?.ok_or_else(|| match place(server, &format!("{OPEN}{name}")) {
        Some(_) => ApiError::new(StatusCode::BAD_REQUEST, format!("{id} has not ended; wait for it, or cancel it")),
        None => not_found(id),
    })
}

/// Finds what a request names of its owner's responses.
pub struct Lookup<'a> {
    server: &'a Server,
    owner: &'a str,
    /// By the digits of their responses' ids.
    outputs: HashMap<String, Value>,
    /// For all that has been found.
    lease: Lease,
    bytes: usize,
}

impl<'a> Lookup<'a> {
    pub fn new(server: &'a Server, owner: &'a str) -> Self {
        Self { server, owner, outputs: HashMap::new(), lease: server.engine.allowance().lease(), bytes: 0 }
    }

    fn count(&mut self, json: &str) -> Result<()> {
        self.bytes += memory::of_parsing(json);
        Ok(self.lease.resize(self.bytes)?)
    }

    /// The items of a response's input and output.
    pub fn conversation(&mut self, id: &str) -> Result<Vec<Value>> {
        let found = find_done(self.server, self.owner, id).map_err(|error| match error.status {
            StatusCode::NOT_FOUND => {
                ApiError::field("previous_response_id", format!("is not valid: {}", error.message))
                    .with_code("previous_response_not_found")
            }
            _ => error,
        });
        let Record { request, response, .. } = found?.record;
        self.count(request.get())?;
        let request: Value = serde_json::from_str(request.get()).unwrap_or_default();
        Ok([list(&request["input"]), list(&response["output"])].concat())
    }

    /// An item of some response's output.
    pub fn item(&mut self, id: &str) -> Result<Value> {
        let remedy = "set `store` to false, so that items are sent whole";
        let unknown = || ApiError::field("input", format!("refers to an item {id:?} that is not stored; {remedy}"));
        let digits = id.split('_').nth(1).ok_or_else(unknown)?;
        if !self.outputs.contains_key(digits) {
            let found = find(self.server, &format!("{DONE}{}", name(self.owner, &format!("resp_{digits}"))))?;
            let output = found.ok_or_else(unknown)?.record.response["output"].take();
            self.count(&output.to_string())?;
            self.outputs.insert(digits.into(), output);
        }
        let item = list(&self.outputs[digits]).iter().find(|item| item["id"] == id).cloned().ok_or_else(unknown)?;
        self.count(&item.to_string()).map(|()| item)
    }
}

/// An item's id is its kind, its response's digits, and its place in the output.
pub fn item_id(prefix: &str, response: &Value) -> String {
    let digits = response["id"].as_str().unwrap_or_default().trim_start_matches("resp_");
    format!("{prefix}_{digits}_{}", list(&response["output"]).len())
}
