//! `moonwell run`: one prompt, one reply.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use clap::{ArgGroup, Args};
use moonwell_engine::{Engine, Finish, Prompt, Tokenizer, decode_file};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::INTERRUPTED;
use crate::ask::ReplyOptions;
use crate::input::{read_file, read_text};
use crate::reply::{Follower, Outcome};
use crate::start::StartOptions;

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["text", "prompt", "prompt_file", "tokens"]))]
#[command(after_help = "Example: moonwell run --chat \"What are the three largest moons of Saturn?\"")]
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
    /// Show the model a PNG, JPEG, WebP or GIF; repeatable. With --tokens, each takes the place of one pad token
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Hold the answer to the JSON Schema in a file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Print one JSON object at the end, instead of text as it comes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    start: StartOptions,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Printed<'a> {
    #[serde(flatten)]
    outcome: &'a Outcome,
    finish_reason: &'static str,
    stats: Value,
    model: String,
}

enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        ensure!(self.chat || self.reply.system.is_none(), "a system message needs --chat; add it");
        ensure!(self.chat || self.tokens.is_some() || self.image.is_empty(), "an image needs --chat; add it");
        let (input, began) = (self.input()?, Instant::now());
        let model = self.start.model()?;
        let request = self.reply.request(self.prompt(model.tokenizer(), input)?);
        model.check(&request)?;
        let mut settings = self.start.settings()?;
        settings.expect_only(&model, &request)?;
        let engine = Engine::start(model, &settings)?;
        let (setup, loading) = (engine.setup(), began.elapsed());

        let mut outcome = Follower::new(!self.json)?.follow(&engine, request, || self.reply.announce(setup))?;
        // Returning would wait for the engine.
        let Some((finish, stats)) = outcome.ending.take() else { std::process::exit(INTERRUPTED.into()) };
        if self.json {
            outcome.reasoning = outcome.reasoning.or(self.chat.then(String::new));
            let stats = json!({
                "device": setup.device,
                "load_seconds": loading.as_secs_f64(),
                "prefill_seconds": stats.prefill.as_secs_f64(),
                "decode_seconds": stats.decode.as_secs_f64(),
                "sweeps": stats.sweeps,
                "bytes_read": setup.bytes_read + stats.bytes_read,
                "peak_memory": peak_memory(),
                "cached_tokens": stats.cached_tokens,
                "drafted_tokens": stats.drafted,
                "accepted_tokens": stats.accepted,
            });
            let printed =
                Printed { model: engine.model().name(), outcome: &outcome, finish_reason: finish.name(), stats };
            crate::print(serde_json::to_string(&printed)?)?;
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

    fn prompt(&self, tokenizer: &Tokenizer, input: Input) -> Result<Prompt> {
        let schema = self.schema.as_ref().map(|path| {
            read_file(path, |bytes| RawValue::from_string(decode_file(&bytes)?).context("it is not plain JSON"))
        });
        let schema = schema.transpose()?;
        let mut prompt = match input {
            Input::Text(text) if self.chat && !(text.is_empty() && self.image.is_empty()) => {
                let mut parts =
                    self.image.iter().map(|path| read_file(path, image_part)).collect::<Result<Vec<_>>>()?;
                parts.push(json!({"type": "text", "text": text}));
                return self.reply.chat(tokenizer, &[json!({"role": "user", "content": parts})], schema.as_deref());
            }
            Input::Text(text) => Prompt::raw(tokenizer.encode(&text)?),
            Input::Tokens(tokens) => Prompt::raw(tokens),
        };
        for path in &self.image {
            prompt = read_file(path, |bytes| Ok(prompt.with_image(bytes)?))?;
        }
        if let Some(schema) = schema {
            prompt = prompt.with_schema(schema.get())?;
        }
        Ok(prompt)
    }
}

fn image_part(file: Vec<u8>) -> Result<Value> {
    let url = format!("data:;base64,{}", BASE64_STANDARD.encode(&file));
    // Now, so that a refusal names the file.
    Prompt::raw(Vec::new()).with_image(file)?;
    Ok(json!({"type": "image_url", "image_url": {"url": url}}))
}

/// The most resident memory that the process has had, in bytes. Only Linux says.
pub fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}
