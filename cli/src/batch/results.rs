//! A batch's output, which is also the record of what is done.

use std::fs::{self, File};
use std::io::{BufWriter, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use moonwell_storage::decode_file;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::lines::{Line, Shard};
use super::tasks::Tasks;
use crate::options::FOR_OWNER;
use crate::{input, say};

/// Then the number of the request's line.
const ID: &str = "batch_req_";

pub struct Results {
    file: File,
    /// Of this shard's lines.
    pub errors: usize,
    pub cut_short: usize,
}

#[derive(Deserialize)]
struct Written {
    id: String,
    custom_id: Option<String>,
    fingerprint: Option<String>,
    response: Option<Response>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Response {
    body: Body,
}

#[derive(Deserialize)]
struct Body {
    status: Option<String>,
    #[serde(default)]
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    finish_reason: Option<String>,
}

impl Body {
    fn is_cut_short(&self) -> bool {
        self.status.as_deref() == Some("incomplete")
            || self.choices.iter().any(|choice| choice.finish_reason.as_deref() == Some("length"))
    }
}

/// What becomes of a line that an earlier run wrote.
#[derive(PartialEq)]
enum Fate {
    Kept {
        is_cut_short: bool,
    },
    /// It answers another request, or is another model's.
    SetAside,
}

/// A pipe is not opened for reading, or it would never break.
fn locked(path: &Path) -> Result<File> {
    let is_file = path.metadata().map_or(true, |metadata| metadata.is_file());
    let file = File::options().read(is_file).append(true).create(true).mode(FOR_OWNER).open(path)?;
    if is_file && matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        bail!("another moonwell is writing to it; give each shard an output of its own");
    }
    Ok(file)
}

/// Shows each result but this shard's errors, which will be tried again, and one that a kill left half written.
fn scan(
    mut file: &File,
    shard: Shard,
    tasks: &mut Tasks,
    mut show: impl FnMut(&str, Fate) -> Result<()>,
) -> Result<()> {
    file.rewind()?;
    let start = format!("{{\"id\":\"{ID}");
    let mut lines = input::lines(file, usize::MAX - 1).zip(1..).peekable();
    while let Some((line, number)) = lines.next() {
        let line = line?.unwrap_or_default();
        let text = decode_file(&line).unwrap_or_default();
        let Ok(Written { id, custom_id, fingerprint, response, error }) = serde_json::from_str(&text) else {
            let is_torn = lines.peek().is_none() && line.iter().zip(start.bytes()).all(|(a, b)| *a == b);
            ensure!(
                is_torn || line.trim_ascii().is_empty(),
                "its line {number} is not a batch's result; name another file"
            );
            continue;
        };
        let is_ours =
            id.strip_prefix(ID).and_then(|number| number.parse().ok()).is_some_and(|number| shard.has(number));
        let is_current = custom_id.filter(|_| error.is_none()).and_then(|id| tasks.accept(&id, fingerprint.as_deref()));
        let is_cut_short = is_current.is_some() && response.is_some_and(|response| response.body.is_cut_short());
        if error.is_none() || !is_ours {
            show(text.trim(), if is_current == Some(false) { Fate::SetAside } else { Fate::Kept { is_cut_short } })?;
        }
    }
    Ok(())
}

impl Results {
    /// Marks the tasks that are done.
    pub fn open(path: &Path, shard: Shard, tasks: &mut Tasks) -> Result<Self> {
        let mut results = Self { file: locked(path)?, errors: 0, cut_short: 0 };
        if !results.file.metadata()?.is_file() {
            return Ok(results);
        }
        let mut kept = 0;
        scan(&results.file, shard, tasks, |text, fate| {
            kept += if fate == Fate::SetAside { 0 } else { text.len() as u64 + 1 };
            results.cut_short += usize::from(fate == Fate::Kept { is_cut_short: true });
            Ok(())
        })?;
        if kept != results.file.metadata()?.len() {
            let path = path.canonicalize()?;
            let draft = path.with_added_extension("moonwell-draft");
            let _ = fs::remove_file(&draft);
            results.rewrite(&path, &draft, shard, tasks).inspect_err(|_| _ = fs::remove_file(&draft))?;
        }
        Ok(results)
    }

    fn rewrite(&mut self, path: &Path, draft: &Path, shard: Shard, tasks: &mut Tasks) -> Result<()> {
        let old_path = path.with_added_extension("old");
        let mut kept = BufWriter::new(locked(draft)?);
        let mut old = None;
        let mut set_aside = 0;
        scan(&self.file, shard, tasks, |text, fate| {
            if fate != Fate::SetAside {
                return Ok(writeln!(kept, "{text}")?);
            } else if old.is_none() {
                old = Some(locked(&old_path)?);
            }
            set_aside += 1;
            Ok(old.iter().try_for_each(|mut old| writeln!(old, "{text}"))?)
        })?;
        let file = kept.into_inner().map_err(std::io::IntoInnerError::into_error)?;
        old.iter().chain([&file]).try_for_each(moonwell_storage::sync)?;
        fs::rename(draft, path)?;
        // Some drives have no permissions.
        let _ = file.set_permissions(self.file.metadata()?.permissions());
        self.file = file;
        if set_aside > 0 {
            let old = old_path.display();
            say(format_args!(
                "moved {set_aside} results to {old}, as their requests, model, spine or limits are not these"
            ));
        }
        Ok(())
    }

    /// `answer` is a status and a body, or what is wrong with the line.
    pub fn write(
        &mut self,
        line: &Line,
        fingerprint: Option<String>,
        answer: Result<(u16, Value), &str>,
    ) -> Result<()> {
        let id = format!("{ID}{}", line.number);
        let place = line.place();
        let error = match &answer {
            Ok((200, _)) => None,
            Ok((_, body)) => {
                Some((body["error"]["type"].as_str(), body["error"]["message"].as_str().unwrap_or_default()))
            }
            Err(fault) => Some((Some("invalid_request_error"), *fault)),
        };
        let error = error.map(|(code, message)| json!({"code": code, "message": format!("{place}: {message}")}));
        self.errors += usize::from(error.is_some());
        self.cut_short += usize::from(
            answer.as_ref().is_ok_and(|(_, body)| Body::deserialize(body).is_ok_and(|body| body.is_cut_short())),
        );
        let mut result = json!({"id": id, "custom_id": line.custom_id, "response": null, "error": error, "fingerprint": fingerprint});
        if let Ok((status, body)) = answer {
            result["response"] = json!({"status_code": status, "request_id": id});
            result["response"]["body"] = body;
        }
        let written = self.file.write_all(format!("{result}\n").as_bytes());
        written.context("cannot write a result; free some space, and run the command again")
    }
}
