//! Asking for a reply and following it to its end, as `run` and `chat` both do.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use moonwell_engine::{Engine, Event, Finish, Piece, Prompt, Request, Setup, Stats, Timing, Token, Tokenizer};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::progress::SweepProgress;
use crate::say;
use crate::transcript::Transcript;

#[derive(Clone, Copy, ValueEnum)]
pub enum Think {
    Off,
    Low,
    High,
    Max,
}

impl Think {
    /// As `reasoning_effort` has it.
    pub fn effort(self) -> &'static str {
        ["none", "low", "high", "max"][self as usize]
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reply")]
pub struct ReplyOptions {
    /// In a chat, a system message to put first
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// In a chat, how hard to think before answering
    #[arg(long, env = "MOONWELL_THINK", default_value = "max", ignore_case = true)]
    think: Think,
    /// In a chat, the most tokens of thinking, after which the answer begins
    #[arg(long, env = "MOONWELL_THINK_BUDGET", value_name = "TOKENS")]
    think_budget: Option<usize>,
    /// The most tokens to generate [default: until the model ends or the context is full]
    #[arg(long, env = "MOONWELL_MAX_NEW", value_name = "N")]
    max_new: Option<usize>,
    /// 0 always takes the likeliest token
    #[arg(long, env = "MOONWELL_TEMPERATURE", value_name = "T", default_value = "0", allow_negative_numbers = true)]
    temperature: f32,
    /// Draw only from the likeliest tokens that add up to this probability
    #[arg(long, env = "MOONWELL_TOP_P", value_name = "P", default_value = "1", allow_negative_numbers = true)]
    top_p: f32,
    /// Makes sampling repeatable [default: a new one, which is printed]
    #[arg(long, env = "MOONWELL_SEED", value_name = "N", default_value_t = new_seed(), hide_default_value = true)]
    seed: u64,
}

fn new_seed() -> u64 {
    RandomState::new().hash_one(0) >> 32
}

impl ReplyOptions {
    /// `messages` are in OpenAI's form.
    pub fn chat(&self, tokenizer: &Tokenizer, messages: &[Value], schema: Option<&RawValue>) -> Result<Prompt> {
        let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
        let messages: Vec<_> = system.chain(messages.iter().cloned()).collect();
        let (messages, effort) = (Value::from(messages), self.think.effort());
        // Spliced in as text, so that the model is shown its numbers as they were written.
        let format = schema.map_or("null".into(), |schema| {
            format!(r#"{{"type": "json_schema", "json_schema": {{"schema": {schema}}}}}"#)
        });
        Ok(tokenizer.chat(&format!(
            r#"{{"messages": {messages}, "reasoning_effort": "{effort}", "response_format": {format}}}"#
        ))?)
    }

    pub fn request(&self, prompt: Prompt) -> Request {
        let mut request = Request::new(prompt);
        (request.max_tokens, request.thinking_budget) = (self.max_new, self.think_budget);
        (request.sampling.temperature, request.sampling.top_p) = (self.temperature, self.top_p);
        request.sampling.seed = self.seed;
        request
    }

    pub fn announce(&self, setup: &Setup) {
        let seed = if self.temperature > 0.0 { format!("; seed {}", self.seed) } else { String::new() };
        announce(setup, &seed);
    }
}

pub fn announce(setup: &Setup, more: &str) {
    say(format_args!("{}{more}", setup.summary));
    setup.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
}

/// What has come of a reply.
#[derive(Default, Serialize)]
pub struct Outcome {
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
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
        let mut outcome = Outcome { prompt_tokens: request.prompt.tokens().to_vec(), ..Outcome::default() };
        let (mut interrupts, mut reply) = (signal(SignalKind::interrupt())?, engine.submit(request)?);
        on_start();
        let mut progress = SweepProgress::new();
        let (mut ticks, mut is_interrupted) = (tokio::time::interval(Duration::from_millis(100)), false);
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
    if !stats.profile.is_empty() {
        let (prompt, reused) = (stats.prompt_tokens, stats.cached_tokens);
        say(format_args!("prefilled {} of the prompt's {prompt} tokens", prompt - reused));
    }
    report_profile(&stats.profile);
}

pub fn report_profile(profile: &[Timing]) {
    if !profile.is_empty() {
        say(format_args!("{:32}{:>10}{:>22}", "profile", "seconds", "waiting for storage"));
    }
    for timing in profile {
        let part = format!("{}: {}", if timing.is_prefill { "prefill" } else { "decode" }, timing.part);
        say(format_args!("{part:32}{:>10.4}{:>22.4}", timing.total.as_secs_f64(), timing.waiting.as_secs_f64()));
    }
}
