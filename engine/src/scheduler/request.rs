//! What an engine is asked, and what it answers. The CLI and the server both speak this.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::{Error, Result};
use crate::runner::Score;
use crate::text::{Part, Piece, Prompt};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Prompt,
    /// Without it, the reply goes on until the model ends it or the context is full.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// The answer ends before the first of these. The thinking does not.
    pub stop: Vec<String>,
    /// The reply ends with this many calls.
    pub max_calls: Option<usize>,
    /// After so many tokens of thinking, it is closed and the answer begins.
    pub thinking_budget: Option<usize>,
    /// How many of the likeliest tokens each [`Token`] lists.
    pub top_logprobs: usize,
    /// Asks for an [`Event::PromptToken`] for each token of the prompt but the first.
    pub scores_prompt: bool,
    /// Keeps its state off the disk, as that would reveal its prompt.
    pub is_private: bool,
    /// Goes on past the stop token, as a benchmark must.
    pub(crate) is_endless: bool,
    pub(crate) resumed: Resumed,
    #[doc(hidden)]
    pub on_logits: Option<OnLogits>,
}

/// Is shown a scored prompt's logits, which are too many to keep: the position that they predict, the first token of
/// a part of them, and that part. No state may be reused, or some will be missed.
#[derive(Clone)]
pub struct OnLogits(pub Arc<ShowLogits>);

type ShowLogits = dyn Fn(usize, usize, &[f32]) + Send + Sync;

impl std::fmt::Debug for OnLogits {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("OnLogits")
    }
}

pub type OnToken = dyn Fn(u32, &Score) + Send + Sync;

/// What a journal adds to a request.
#[derive(Clone, Debug, Default)]
pub struct Resumed {
    /// The reply so far. They are prefilled, and never chosen again, as the device may have changed.
    pub tokens: Vec<(u32, Score)>,
    /// Is told of each new token before anybody else is.
    pub on_token: Option<Weak<OnToken>>,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            max_calls: None,
            thinking_budget: None,
            top_logprobs: 0,
            scores_prompt: false,
            is_private: false,
            is_endless: false,
            resumed: Resumed::default(),
            on_logits: None,
        }
    }
}

/// Penalties and biases apply first, then temperature, then `top_k`, `top_p` and `min_p`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// At 0, the default, the likeliest token is taken.
    pub temperature: f32,
    /// Only this many of the likeliest tokens are drawn from.
    pub top_k: Option<usize>,
    /// Only the likeliest tokens that together reach this probability are drawn from.
    pub top_p: f32,
    /// Only tokens at least this likely, as a share of the likeliest, are drawn from.
    pub min_p: f32,
    /// Taken from a token's logit for each time that it is in the reply, and for being in it at all.
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// Divides the logit of each token in the prompt or the reply, or multiplies it if it is negative.
    pub repetition_penalty: f32,
    /// Added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    pub(crate) fn check(&self) -> Result<()> {
        let biases = self.logit_bias.iter().map(|(_, bias)| ("a logit bias", *bias, -1e6..=1e6, "from -1e6 to 1e6"));
        let mut numbers = biases.chain([
            ("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-k", self.top_k.unwrap_or(1) as f32, 1.0..=f32::MAX, "1 or more"),
            ("top-p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("the frequency penalty", self.frequency_penalty, -100.0..=100.0, "from -100 to 100"),
            ("the presence penalty", self.presence_penalty, -100.0..=100.0, "from -100 to 100"),
            ("the repetition penalty", self.repetition_penalty, 0.01..=100.0, "from 0.01 to 100"),
        ]);
        match numbers.find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, range)) => Err(Error::Request(format!("{name} is {value}; it must be {range}"))),
            None => Ok(()),
        }
    }
}

/// Log-probabilities are the model's own, before penalties, biases and temperature.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest tokens in its place, with theirs.
    pub top: Vec<(u32, f32)>,
    pub part: Part,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A sweep with this request's rows is about to run a layer.
    Progress(Progress),
    PromptToken(Token),
    /// The stop token is one too.
    Token(Token),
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
    /// How many positions the prompt takes.
    pub prompt: usize,
}

impl Progress {
    /// Which of the reply's tokens the sweep works out, counted from 1. `None` while it is in the prompt, whose last
    /// sweep gives the first.
    #[doc(hidden)]
    pub fn reply_token(&self) -> Option<usize> {
        (self.positions.end > self.prompt).then(|| self.positions.end - self.prompt + 1)
    }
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

impl Finish {
    /// As a `finish_reason`.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::ToolCalls => "tool_calls",
            Self::MaxTokens | Self::ContextFull => "length",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A sweep that several requests share counts in full for each.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Up to and including the first token.
    pub prefill: Duration,
    pub decode: Duration,
    /// With every token of its images.
    pub prompt_tokens: usize,
    /// Those of them that needed no prefill.
    pub cached_tokens: usize,
    /// Drafts that were checked, and those of them that were then chosen.
    pub drafted: usize,
    pub accepted: usize,
    pub sweeps: usize,
    pub bytes_read: u64,
    pub profile: Vec<Timing>,
    /// The one of [`Request::stop`] that ended the reply.
    pub stop_text: Option<String>,
}

/// The time that one part of the model took, in prefill or in decoding.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timing {
    pub is_prefill: bool,
    pub part: &'static str,
    pub total: Duration,
    /// How much of the total was spent waiting for weights.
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
        self.events.recv().await.unwrap_or_else(|| {
            Err(Error::Device("the engine broke down during this request, perhaps with its GPU; try again".into()))
        })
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
