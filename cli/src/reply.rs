//! Following a reply to its end, as `run` and `chat` both do.

use std::time::Duration;

use anyhow::Result;
use moonwell_engine::{Engine, Event, Finish, Piece, Request, Stats, Timing, Token};
use serde::Serialize;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::progress::SweepProgress;
use crate::say;
use crate::transcript::Transcript;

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

    /// Collects a reply to its end. Ctrl-C brings the end sooner, and a second one does not wait for it.
    /// `on_start` is called once Ctrl-C has that meaning.
    pub fn follow(&self, engine: &Engine, request: Request, on_start: impl FnOnce()) -> Result<Outcome> {
        let mut transcript = Transcript::default();
        let outcome = self.runtime.block_on(self.collect(engine, request, on_start, &mut transcript));
        transcript.end()?;
        outcome.inspect(|outcome| report(outcome, engine.setup().context))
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
        let mut interrupts = signal(SignalKind::interrupt())?;
        let mut reply = engine.submit(request)?;
        on_start();
        let mut progress = SweepProgress::new();
        let mut ticks = tokio::time::interval(Duration::from_millis(100));
        let mut is_interrupted = false;
        while outcome.ending.is_none() {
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
                _ = interrupts.recv() => match std::mem::replace(&mut is_interrupted, true) {
                    true => break,
                    false => reply.cancel(),
                },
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
