//! `moonwell run`: one prompt, one reply.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Args, ValueEnum};
use moonwell_engine::{Engine, Event, Finish, Model, Piece, Prompt, Reply, Request, Stats};
use serde::Serialize;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::input::read_text;
use crate::models::ModelOptions;
use crate::options::{Diagnostics, EngineOptions};
use crate::progress::SweepProgress;
use crate::say;
use crate::transcript::Transcript;

/// What shells report for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(Clone, Copy, ValueEnum)]
enum Think {
    Off,
    Low,
    High,
    Max,
}

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["text", "prompt", "prompt_file", "tokens"]))]
#[command(after_help = "Example: moonwell run --model Kimi-K3 --chat \"Why is the sky blue?\"")]
pub struct Run {
    /// The prompt [default: standard input]
    #[arg(value_name = "PROMPT")]
    text: Option<String>,
    /// The prompt, which may then start with a hyphen
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Take the prompt, exactly, from a file; - is standard input
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", conflicts_with = "chat", allow_hyphen_values = true)]
    tokens: Option<String>,
    /// Answer the prompt as a user's message, instead of continuing it
    #[arg(long)]
    chat: bool,
    /// A system message to put before it
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// With --chat, how hard to think before answering
    #[arg(long, env = "MOONWELL_THINK", default_value = "max", ignore_case = true)]
    think: Think,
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
    #[arg(long, env = "MOONWELL_SEED", value_name = "N")]
    seed: Option<u64>,
    /// Print one JSON object at the end, instead of text as it comes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    diagnostics: Diagnostics,
}

/// What `--json` prints.
#[derive(Default, Serialize)]
struct Outcome {
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    finish_reason: &'static str,
    stats: serde_json::Value,
}

enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        let (input, began) = (self.input()?, Instant::now());
        let model = self.model.model()?;
        let request = self.request(&model, input)?;
        model.check(&request)?;
        let mut settings = self.engine.settings();
        settings.expect_only(&request);
        self.diagnostics.apply(&mut settings)?;
        let engine = Engine::start(model, &settings)?;
        let (setup, loading) = (engine.setup(), began.elapsed());

        let seed = if self.temperature > 0.0 { format!("; seed {}", request.sampling.seed) } else { String::new() };
        let prompt_tokens = request.prompt.tokens().to_vec();
        let mut outcome = Outcome { prompt_tokens, reasoning: self.chat.then(String::new), ..Outcome::default() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut transcript = Transcript::default();
        let ending = runtime.block_on(async {
            let interrupts = signal(SignalKind::interrupt())?;
            let reply = engine.submit(request)?;
            say(format_args!("{}{seed}", setup.summary));
            setup.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
            follow(reply, interrupts, &mut outcome, (!self.json).then_some(&mut transcript)).await
        });
        transcript.end()?;
        let (finish, stats) = ending?;

        report(finish, &stats, setup.context);
        if self.json {
            outcome.finish_reason = match finish {
                Finish::Stop => "stop",
                Finish::ToolCalls => "tool_calls",
                Finish::Cancelled => "cancelled",
                _ => "length",
            };
            outcome.stats = json!({
                "device": setup.device,
                "load_seconds": loading.as_secs_f64(),
                "prefill_seconds": stats.prefill.as_secs_f64(),
                "decode_seconds": stats.decode.as_secs_f64(),
                "sweeps": stats.sweeps,
                "bytes_read": setup.bytes_read + stats.bytes_read,
                "peak_memory": peak_memory(),
            });
            crate::print(serde_json::to_string(&outcome)?)?;
        }
        Ok(if finish == Finish::Cancelled { INTERRUPTED.into() } else { ExitCode::SUCCESS })
    }

    fn input(&self) -> Result<Input> {
        if let Some(list) = &self.tokens {
            // What `tokenize` prints can be pasted as it is.
            let ids = list.split([',', ' ', '\n', '\r', '\t', '[', ']']).filter(|id| !id.is_empty());
            let parse =
                |id: &str| id.parse().ok().with_context(|| format!("{id:?} is not a token id; give ids such as 1,2,3"));
            return ids.map(parse).collect::<Result<_>>().map(Input::Tokens);
        }
        Ok(Input::Text(match (self.text.as_ref().or(self.prompt.as_ref()), &self.prompt_file) {
            (Some(text), _) => text.clone(),
            (None, Some(path)) => read_text(path)?,
            (None, None) if io::stdin().is_terminal() => {
                bail!("there is no prompt; give one, as in: moonwell run \"Once\"")
            }
            (None, None) => read_text("-".as_ref())?,
        }))
    }

    fn request(&self, model: &Model, input: Input) -> Result<Request> {
        let mut request = Request::new(match input {
            Input::Tokens(tokens) => Prompt::raw(tokens),
            Input::Text(text) if text.is_empty() || !self.chat => Prompt::raw(model.tokenizer().encode(&text)?),
            Input::Text(text) => {
                let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
                let messages: Vec<_> = system.chain([json!({"role": "user", "content": text})]).collect();
                let effort = ["none", "low", "high", "max"][self.think as usize];
                model.tokenizer().chat(&json!({"messages": messages, "reasoning_effort": effort}).to_string())?
            }
        });
        request.max_tokens = self.max_new;
        request.sampling.temperature = self.temperature;
        request.sampling.top_p = self.top_p;
        request.sampling.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(0) >> 32);
        Ok(request)
    }
}

/// Collects a reply to its end. Ctrl-C brings the end sooner, and a second one does not wait for it.
async fn follow(
    mut reply: Reply,
    mut interrupts: tokio::signal::unix::Signal,
    outcome: &mut Outcome,
    mut transcript: Option<&mut Transcript>,
) -> Result<(Finish, Stats)> {
    let mut progress = SweepProgress::new(outcome.prompt_tokens.len());
    let (mut ticks, mut is_interrupted) = (tokio::time::interval(Duration::from_millis(100)), false);
    loop {
        tokio::select! {
            event = reply.next() => match event? {
                Event::Progress(latest) => progress.update(latest),
                Event::Token { id, logprob } => {
                    progress.clear();
                    outcome.tokens.push(id);
                    outcome.logprobs.push(logprob);
                }
                Event::Piece(piece) => {
                    progress.clear();
                    transcript.as_mut().map_or(Ok(()), |transcript| transcript.print(&piece))?;
                    match piece {
                        Piece::Text(text) => outcome.text += &text,
                        Piece::Reasoning(text) => *outcome.reasoning.get_or_insert_default() += &text,
                        _ => {}
                    }
                }
                Event::Finished(finish, stats) => return Ok((finish, stats)),
                _ => {}
            },
            _ = ticks.tick() => progress.draw(transcript.as_ref().is_some_and(|transcript| transcript.is_mid_line())),
            _ = interrupts.recv() => {
                if std::mem::replace(&mut is_interrupted, true) {
                    progress.clear();
                    std::process::exit(INTERRUPTED.into());
                }
                reply.cancel();
            }
        }
    }
}

/// The most resident memory that the process has had, in bytes. Only Linux says.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

fn report(finish: Finish, stats: &Stats, context: usize) {
    match finish {
        Finish::ContextFull => say(format_args!("the context of {context} tokens is full; --context gives more room")),
        Finish::Cancelled => say("interrupted"),
        _ => {}
    }
    if !stats.profile.is_empty() {
        say(format_args!("{:32}{:>10}{:>22}", "profile", "seconds", "waiting for storage"));
    }
    for timing in &stats.profile {
        let part = format!("{}: {}", if timing.is_prefill { "prefill" } else { "decode" }, timing.part);
        say(format_args!("{part:32}{:>10.4}{:>22.4}", timing.total.as_secs_f64(), timing.waiting.as_secs_f64()));
    }
}
