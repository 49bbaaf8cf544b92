//! Responses that run with no client, and go on after a restart. A connection is only a cursor in their frames.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use moonwell_engine::Reply;
use moonwell_storage::lock;
use moonwell_storage::store::Log;
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::Responses;
use super::stored::{self, DONE, OPEN, Record};
use crate::Server;
use crate::adapter::Caller;
use crate::choice::Usage;
use crate::connections::BUFFER;
use crate::error::Result;
use crate::job::Job;
use crate::outbox::{Outbox, Sink, event};

/// Each pause is twice the last, which comes to over half an hour in all.
const MOST_TRIES: u32 = 12;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

type Submitted = (Job<Responses>, Vec<Reply>);

/// Those that this process is running, by name.
#[derive(Default)]
pub struct Background {
    running: Mutex<HashMap<String, Arc<Running>>>,
    /// Held while one is taken up, when it is claimed and not yet among them.
    resuming: Mutex<()>,
}

pub struct Running {
    pub progress: watch::Sender<Progress>,
    cancel: Notify,
}

#[derive(Default)]
pub struct Progress {
    pub response: Value,
    /// Each one's place is its sequence number.
    frames: Vec<String>,
    bytes: usize,
    /// What to say while no frame comes.
    idle: String,
    is_done: bool,
}

impl Sink for Running {
    fn send_frame(&self, frame: &Value) {
        self.progress.send_modify(|progress| {
            let text = frame.to_string();
            progress.bytes += text.len();
            progress.frames.push(text);
            progress.idle.clear();
        });
    }

    fn send_idle(&self, comment: &str, frames: &mut dyn FnMut() -> Vec<Value>) {
        let frames = frames();
        self.progress.send_modify(|progress| {
            progress.idle = [comment.into()].into_iter().chain(frames.iter().map(event)).collect();
            frames.iter().for_each(|frame| progress.response["output"] = frame["response"]["output"].clone());
        });
    }

    fn unsent(&self) -> usize {
        self.progress.borrow().bytes
    }
}

impl Running {
    pub fn of(response: Value, frames: Vec<String>, is_done: bool) -> Arc<Self> {
        let progress = watch::Sender::new(Progress { response, frames, is_done, ..Progress::default() });
        Arc::new(Self { progress, cancel: Notify::new() })
    }

    /// Returns once it has ended, unless the server stops first.
    pub async fn cancel(&self, server: &Server) {
        self.cancel.notify_one();
        let mut progress = self.progress.subscribe();
        tokio::select! {
            () = async { _ = progress.wait_for(|progress| progress.is_done).await } => {}
            () = server.stopping() => {}
        }
    }

    /// Sends its frames from one on, at the client's pace. If the server stops, the connection is broken.
    pub async fn follow(&self, server: &Server, outbox: Outbox, mut next: usize) {
        let mut progress = self.progress.subscribe();
        let following = async {
            loop {
                while outbox.unsent() > BUFFER {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                {
                    let progress = progress.borrow_and_update();
                    if let Some(frame) = progress.frames.get(next) {
                        outbox.send_frame(&serde_json::from_str(frame).unwrap_or_default());
                        next += 1;
                        continue;
                    } else if progress.is_done {
                        return;
                    }
                    // After a restart, a client may be ahead of the frames that have been made again.
                    let is_level = next == progress.frames.len();
                    outbox.send(if is_level { progress.idle.as_bytes() } else { b": going on\n\n" });
                }
                let _ = progress.changed().await;
            }
        };
        tokio::select! {
            () = following => {}
            () = outbox.closed() => {}
            () = server.stopping() => outbox.break_off(),
        }
    }
}

/// For a job that has just been submitted. `open` is its log, if it had one already.
pub fn start(server: &Arc<Server>, (mut job, replies): Submitted, open: Option<Log>) -> Arc<Running> {
    let mut record = job.adapter.take_record().expect("a background one has a record");
    record.journal = Some((job.journal.key.clone(), job.journal.seed));
    let open = open.or_else(|| record.write(server, OPEN, &[]));
    let running = Running::of(record.response.clone(), Vec::new(), false);
    let name = record.name();
    lock(&server.background.running).insert(name.clone(), running.clone());
    let server = server.clone();
    let shared = running.clone();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = server.stopping() => return,
            () = run(&server, &running, record, (job, replies), open) => {}
        }
        lock(&server.background.running).remove(&name);
        running.progress.send_modify(|progress| progress.is_done = true);
    });
    shared
}

/// There is no client to try again after a failure that may pass, so this does.
async fn run(server: &Arc<Server>, running: &Running, mut record: Record, mut submitted: Submitted, open: Option<Log>) {
    for tries in 1.. {
        let (mut job, replies) = submitted;
        job.leave();
        let may_pass =
            |outcome: &Result<Usage>| tries < MOST_TRIES && outcome.as_ref().is_err_and(|error| !error.is_lasting);
        let attempt = async {
            let outcome = job.follow(replies, Some(running)).await;
            if may_pass(&outcome) {
                tokio::time::sleep(FIRST_PAUSE * (1 << (tries - 1))).await;
            }
            outcome
        };
        let outcome = tokio::select! {
            () = running.cancel.notified() => None,
            outcome = attempt => Some(outcome),
        };
        if !outcome.as_ref().is_some_and(may_pass) {
            return end(server, running, record, job, outcome, open);
        }
        drop(job);
        let own = server.clone();
        match tokio::task::spawn_blocking(move || (submit_again(&own, &record), record)).await {
            Ok((Ok(Some(again)), same)) => (submitted, record) = (again, same),
            // It stays open, and is tried again when it is asked for.
            _ => return,
        }
        running
            .progress
            .send_modify(|progress| *progress = Progress { response: record.response.clone(), ..Progress::default() });
    }
}

/// With no outcome, it was cancelled, and its tokens are paused like those of any reply whose client has left.
fn end(
    server: &Server,
    running: &Running,
    record: Record,
    mut job: Job<Responses>,
    outcome: Option<Result<Usage>>,
    open: Option<Log>,
) {
    let last = match &outcome {
        Some(outcome) => job.last_frames(outcome),
        None => job.adapter.cancel(),
    };
    let record = Record { response: job.adapter.response.clone(), ..record };
    // No client hears of it before it is stored, so that what it asks next finds it.
    running.progress.send_modify(|progress| {
        progress.frames.extend(last.iter().map(Value::to_string));
        record.write(server, DONE, &progress.frames);
        open.into_iter().for_each(|mut log| log.clear());
        outcome.into_iter().for_each(|outcome| job.end(outcome.err().as_ref()));
        drop(job);
        progress.response = record.response;
    });
}

/// `None` if this server would not give the same reply.
fn submit_again(server: &Arc<Server>, record: &Record) -> Result<Option<Submitted>> {
    let Some((key, seed)) = &record.journal else { return Ok(None) };
    let caller = Caller { owner: record.owner.clone(), resumed: Some((record.response.clone(), *seed)) };
    let lease = server.engine.allowance().lease();
    let (mut job, requests) =
        match Job::prepare(server.clone(), server.permits.take()?, lease, record.request.get(), &caller) {
            Err(error) if error.status == StatusCode::BAD_REQUEST => return Ok(None),
            prepared => prepared?,
        };
    job.leave();
    if job.journal.key != *key || job.journal.lacks_room {
        return Ok(None);
    }
    Ok(Some((job, server.engine.submit_together(requests)?)))
}

impl Background {
    /// One that is running here, or that nobody is running and this server can go on with.
    pub fn find(server: &Arc<Server>, name: &str) -> Result<Option<Arc<Running>>> {
        let _turn = lock(&server.background.resuming);
        if let Some(running) = lock(&server.background.running).get(name) {
            return Ok(Some(running.clone()));
        }
        let open = format!("{OPEN}{name}");
        let claimed = stored::place(server, &open).and_then(|(logs, _)| logs.claim(&open).ok()?);
        let Some((mut log, found)) = claimed else { return Ok(None) };
        let record = found.lines.first().and_then(|line| Record::parse(line));
        let Some(record) = record else { return Ok(None) };
        // A kill may have come between writing the one log and deleting the other.
        if stored::find(server, &format!("{DONE}{name}"))?.is_some_and(|done| is_whole(&done.frames)) {
            log.clear();
            return Ok(None);
        }
        Ok(submit_again(server, &record)?.map(|submitted| start(server, submitted, Some(log))))
    }

    /// The oldest first. One that cannot start now is tried again when it is asked for.
    pub fn resume_all(server: &Arc<Server>) {
        let mut open = server.engine.responses().starting_with(OPEN, false);
        open.sort_by_key(|(_, entry)| entry.used);
        for (_, entry) in open {
            match Self::find(server, &entry.name[OPEN.len()..]) {
                Ok(Some(_)) => log::info!("going on with a background response"),
                Ok(None) => {}
                Err(error) => log::warn!("cannot go on with a background response: {}", error.message),
            }
        }
    }
}

/// Whether the last of them ends a response.
pub fn is_whole(frames: &[String]) -> bool {
    let last: Value = frames.last().and_then(|frame| serde_json::from_str(frame).ok()).unwrap_or_default();
    last["response"]["status"].as_str().is_some_and(|status| status != "in_progress")
}
