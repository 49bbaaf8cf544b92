//! What an engine is asked, and what it answers. The CLI and the server both speak this.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::{Error, Result};
use crate::text::{Piece, Prompt};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Prompt,
    /// Without it, the reply goes on until the model ends it or the context is full.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// Goes on past the stop token, as a benchmark must.
    pub(crate) is_endless: bool,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self { prompt, max_tokens: None, sampling: Sampling::default(), is_endless: false }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// At 0, the default, the likeliest token is taken.
    pub temperature: f32,
    /// Only the likeliest tokens that together reach this probability are drawn from.
    pub top_p: f32,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_p: 1.0, seed: 0 }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A sweep with this request's rows is about to run a layer.
    Progress(Progress),
    /// With its log-probability before temperature. The stop token is one too.
    Token {
        id: u32,
        logprob: f32,
    },
    Piece(Piece),
    /// The last event.
    Finished(Finish, Stats),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Counted from 0.
    pub layer: usize,
    pub layers: usize,
    /// The positions in the request's sequence that the sweep carries.
    pub positions: std::ops::Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    Stop,
    /// The model stopped after calling tools.
    ToolCalls,
    MaxTokens,
    ContextFull,
    Cancelled,
}

/// A sweep that several requests share counts in full for each.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Up to and including the first token.
    pub prefill: Duration,
    pub decode: Duration,
    /// The tokens of the prompt that needed no prefill.
    pub cached_tokens: usize,
    pub sweeps: usize,
    pub bytes_read: u64,
    pub profile: Vec<Timing>,
}

/// The time that one part of the model took, in prefill or in decoding.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timing {
    pub is_prefill: bool,
    pub part: &'static str,
    pub total: Duration,
    /// How much of the total was spent waiting for storage.
    pub waiting: Duration,
}

/// The events of one request. Dropping it cancels the request.
pub struct Reply {
    pub(crate) events: UnboundedReceiver<Result<Event>>,
    pub(crate) is_cancelled: Arc<AtomicBool>,
}

impl Reply {
    /// Nothing follows an error or [`Event::Finished`]. Works on any async runtime, and is safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        self.events.recv().await.unwrap_or_else(|| Err(Error::Device("the engine has stopped".into())))
    }

    /// [`next`](Self::next), for code that is not async.
    pub fn wait(&mut self) -> Result<Event> {
        pollster::block_on(self.next())
    }

    /// Ends the request within a layer. The events so far, and a last one, still arrive.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.cancel();
    }
}
