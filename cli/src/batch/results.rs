//! A batch's output, which is also the record of what is done.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::lines::{Line, Shard};

/// Then the number of the request's line.
const ID: &str = "batch_req_";

pub struct Results {
    file: File,
    /// The `custom_id`s that have been answered.
    pub done: HashSet<String>,
}

fn locked(path: &Path) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    if matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        bail!("another moonwell is writing to it; give each shard an output of its own");
    }
    Ok(file)
}

impl Results {
    /// Drops a line that a kill left half written, and this shard's errors, which will be tried again.
    pub fn open(path: &Path, shard: Shard) -> Result<Self> {
        #[derive(Deserialize)]
        struct Written {
            id: String,
            custom_id: Option<String>,
            error: Option<IgnoredAny>,
        }
        let mut results = Self { file: locked(path)?, done: HashSet::new() };
        if !results.file.metadata()?.is_file() {
            return Ok(results);
        }
        let start = format!("{{\"id\":\"{ID}");
        let mut kept = Vec::new();
        let mut lines = BufReader::new(&results.file).split(b'\n').zip(1..).peekable();
        while let Some((line, number)) = lines.next() {
            let line = line?;
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let Ok(Written { id, custom_id, error }) = serde_json::from_slice(text) else {
                let is_torn = lines.peek().is_none() && text.iter().zip(start.bytes()).all(|(a, b)| *a == b);
                ensure!(is_torn || text.is_empty(), "its line {number} is not a batch's result; name another file");
                continue;
            };
            let is_ours =
                id.strip_prefix(ID).and_then(|number| number.parse().ok()).is_some_and(|number| shard.has(number));
            results.done.extend(custom_id.filter(|_| error.is_none()));
            if error.is_none() || !is_ours {
                kept.extend([text, b"\n"].concat());
            }
        }
        if kept.len() as u64 != results.file.metadata()?.len() {
            let path = path.canonicalize()?;
            let draft = path.with_added_extension("moonwell-draft");
            let mut file = locked(&draft)?;
            file.set_len(0).and_then(|()| file.write_all(&kept)).and_then(|()| file.sync_all())?;
            // Some drives have no permissions.
            let _ = file.set_permissions(results.file.metadata()?.permissions());
            fs::rename(draft, path)?;
            results.file = file;
        }
        Ok(results)
    }

    /// `answer` is a status and a body, or what is wrong with the line.
    pub fn write(&mut self, line: &Line, answer: Result<(u16, Value), &str>) -> Result<()> {
        let (id, number) = (format!("{ID}{}", line.number), line.number);
        let error = match &answer {
            Ok((200, _)) => None,
            Ok((_, body)) => {
                Some((body["error"]["type"].as_str(), body["error"]["message"].as_str().unwrap_or_default()))
            }
            Err(fault) => Some((Some("invalid_request_error"), *fault)),
        };
        let error = error.map(|(code, message)| json!({"code": code, "message": format!("line {number}: {message}")}));
        let response = answer.ok().map(|(status, body)| json!({"status_code": status, "request_id": id, "body": body}));
        let text =
            format!("{}\n", json!({"id": id, "custom_id": line.custom_id, "response": response, "error": error}));
        self.file
            .write_all(text.as_bytes())
            .context("cannot write a result; free some space, and run the command again")
    }
}
