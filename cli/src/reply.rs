//! Following a reply to its end, as `run` and `chat` both do.

use std::time::Duration;

use anyhow::Result;
use moonwell_engine::{Engine, Error, Event, Finish, Journal, Piece, Request, Stats, Timing, Token};
use serde::Serialize;
use tokio::runtime::Runtime;
use tokio::time::Instant;

use crate::progress::SweepProgress;
use crate::say;
use crate::signals::{INTERRUPT, Signals};
use crate::transcript::Transcript;

/// After a signal other than Ctrl-C, whoever sent it may not wait for an engine whose read has stalled.
const PATIENCE: Duration = Duration::from_secs(1);

/// What has come of a reply.
#[derive(Default, Serialize)]
pub struct Outcome {
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// Whether it began by thinking, and has given nothing else.
    #[serde(skip)]
    is_thinking: bool,
    /// `None` if the user would not wait for the engine to stop.
    #[serde(skip)]
    pub ending: Option<(Finish, Stats)>,
    /// The first that came.
    #[serde(skip)]
    pub signal: Option<i32>,
    #[serde(skip)]
    journal: Option<Journal>,
}

impl Outcome {
    pub fn resumed_tokens(&self) -> usize {
        self.journal.as_ref().map_or(0, |journal| journal.resumed[0])
    }

    /// Until now, the same request would have gone on from its tokens. After an interruption it still will.
    pub fn mark_delivered(&self) {
        if self.ending.as_ref().is_some_and(|(finish, _)| *finish != Finish::Cancelled) {
            self.journal.iter().for_each(Journal::finish);
        }
    }
}

pub struct Follower {
    runtime: Runtime,
    prints: bool,
}

impl Follower {
    pub fn new(prints: bool) -> Result<Self> {
        crate::closed::check_stdout()?;
        Ok(Self { runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?, prints })
    }

    /// Collects a reply to its end, from the tokens of a paused one if there is one. Ctrl-C brings the end sooner, and a
    /// second one does not wait for it. If nothing is printed meanwhile, other signals do the same. `on_start` is given
    /// the seed, once they have that meaning.
    pub fn follow(
        &self,
        engine: &Engine,
        mut request: Request,
        wants_its_seed: bool,
        on_start: impl FnOnce(u64),
    ) -> Result<Outcome> {
        let journal = engine.journal(std::slice::from_mut(&mut request), "", wants_its_seed);
        let on_start = || {
            on_start(journal.seed);
            if let resumed @ 1.. = journal.resumed[0] {
                say(format_args!("going on with the reply that was interrupted after {resumed} tokens"));
            }
        };
        let mut transcript = Transcript::default();
        let outcome = self.runtime.block_on(self.collect(engine, request, on_start, &mut transcript));
        transcript.end()?;
        // The same tokens would only fail again.
        if outcome
            .as_ref()
            .is_err_and(|error| matches!(error.downcast_ref(), Some(Error::Mismatch(_) | Error::Request(_))))
        {
            journal.finish();
        }
        let outcome = Outcome { journal: Some(journal), ..outcome? };
        report(&outcome, engine.setup().context);
        Ok(outcome)
    }

    async fn collect(
        &self,
        engine: &Engine,
        request: Request,
        on_start: impl FnOnce(),
        transcript: &mut Transcript,
    ) -> Result<Outcome> {
        let prompt_tokens = request.prompt.tokens().to_vec();
        let is_thinking = request.prompt.is_thinking();
        let mut outcome = Outcome { prompt_tokens, is_thinking, ..Outcome::default() };
        let mut signals = Signals::catch(!self.prints)?;
        let mut reply = engine.submit(request)?;
        on_start();
        let mut progress = SweepProgress::new();
        let mut ticks = tokio::time::interval(Duration::from_millis(100));
        let mut deadline = None;
        while outcome.ending.is_none() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            tokio::select! {
                event = reply.next() => match event? {
                    Event::Progress(latest) => progress.update(latest),
                    Event::Token(Token { id, logprob, .. }) => {
                        progress.clear();
                        outcome.tokens.push(id);
                        outcome.logprobs.push(logprob);
                    }
                    Event::Piece(piece) => {
                        progress.clear();
                        if self.prints {
                            transcript.print(&piece)?;
                        }
                        outcome.is_thinking &= matches!(piece, Piece::Reasoning(_));
                        match piece {
                            Piece::Text(text) => outcome.text += &text,
                            Piece::Reasoning(text) => *outcome.reasoning.get_or_insert_default() += &text,
                            _ => {}
                        }
                    }
                    Event::Finished(finish, stats) => outcome.ending = Some((finish, stats)),
                    _ => {}
                },
                _ = ticks.tick() => progress.draw(transcript.is_mid_line()),
                signal = signals.next() => {
                    if outcome.signal.is_some() {
                        break;
                    }
                    reply.cancel();
                    outcome.signal = Some(signal);
                    deadline = (signal != INTERRUPT).then(|| Instant::now() + PATIENCE);
                }
            }
        }
        Ok(outcome)
    }
}

fn report(outcome: &Outcome, context: usize) {
    let Some((finish, stats)) = &outcome.ending else { return };
    match finish {
        Finish::ContextFull => say(format_args!("the context of {context} tokens is full; --context gives more room")),
        Finish::Cancelled => say("interrupted"),
        _ => {}
    }
    if outcome.is_thinking && *finish != Finish::Cancelled {
        let remedy = if *finish == Finish::MaxTokens { "raise --max-new, or " } else { "" };
        say(format_args!("the reply ended inside the thinking, so there is no answer; {remedy}set --think-budget"));
    }
    if !stats.profile.is_empty() {
        let prompt = stats.prompt_tokens;
        let reused = stats.cached_tokens;
        say(format_args!("prefilled {} of the prompt's {prompt} tokens", prompt - reused));
    }
    report_profile(&stats.profile);
}

pub fn report_profile(profile: &[Timing]) {
    if !profile.is_empty() {
        say(format_args!("{:32}{:>10}{:>22}", "profile", "seconds", "waiting for weights"));
    }
    for timing in profile {
        let part = format!("{}: {}", if timing.is_prefill { "prefill" } else { "decode" }, timing.part);
        say(format_args!("{part:32}{:>10.4}{:>22.4}", timing.total.as_secs_f64(), timing.waiting.as_secs_f64()));
    }
}
