//! `moonwell run`: one prompt, one reply.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use moonwell_engine::conversation::{Content, Message, ResponseFormat};
use moonwell_engine::{Engine, Finish, Image, Model, Prompt, Stats};
use moonwell_storage::decode_file;
use serde::Serialize;
use serde_json::{Value, json};

use crate::ask::ReplyOptions;
use crate::input::{self, prompt_text, read_file};
use crate::options::path;
use crate::reply::{Follower, Outcome};
use crate::say;
use crate::start::StartOptions;

/// Parsed, a schema is many times its size.
const SCHEMA_SHARE: u64 = 16;

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["text", "prompt", "tokens"]))]
#[command(after_help = "Example: moonwell run --chat \"What are the three largest moons of Saturn?\"")]
pub struct Run {
    /// The prompt, which follows any text that is piped in [default: standard input]
    #[arg(value_name = "PROMPT")]
    text: Option<String>,
    /// The prompt, which may then start with a hyphen
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Take the prompt, or the text before it, exactly from a file; - is standard input
    #[arg(long, value_name = "FILE", value_parser = path(), conflicts_with = "tokens")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", conflicts_with = "chat", allow_hyphen_values = true)]
    tokens: Option<String>,
    /// Answer the prompt as a user's message, instead of continuing it
    #[arg(long)]
    chat: bool,
    /// Show the model a PNG, JPEG, WebP or GIF; repeatable. With --tokens, each takes the place of one pad token
    #[arg(long, value_name = "FILE", value_parser = path())]
    image: Vec<PathBuf>,
    /// Hold the answer to the JSON Schema in a file
    #[arg(long, value_name = "FILE", value_parser = path())]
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
    spine: &'static str,
    approx: bool,
}

enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        ensure!(self.chat || self.reply.system.is_none(), "a system message needs --chat; add it");
        ensure!(self.chat || self.tokens.is_some() || self.image.is_empty(), "an image needs --chat; add it");
        let follower = Follower::new(!self.json)?;
        let input = self.input()?;
        let began = Instant::now();
        let model = self.start.model()?;
        let request = self.reply.request(self.prompt(&model, input)?);
        model.check(&request)?;
        let mut settings = self.start.settings()?;
        settings.expect_only(&model, &request)?;
        let engine = Engine::start(model, &settings)?;
        let setup = engine.setup();
        let loading = began.elapsed();

        let announce = |seed| self.reply.announce(setup, seed);
        let mut outcome = follower.follow(&engine, request, self.reply.wants_its_seed(), announce)?;
        let (finish, stats) = outcome.ending.clone().unwrap_or((Finish::Cancelled, Stats::default()));
        if self.json {
            outcome.reasoning = outcome.reasoning.take().or(self.chat.then(String::new));
            let stats = json!({
                "device": setup.device,
                "load_seconds": loading.as_secs_f64(),
                "self_check_seconds": setup.self_check.as_secs_f64(),
                "prefill_seconds": stats.prefill.as_secs_f64(),
                "decode_seconds": stats.decode.as_secs_f64(),
                "sweeps": stats.sweeps,
                "bytes_read": setup.bytes_read + stats.bytes_read,
                "bytes_by_drive": bytes_by_drive(),
                "peak_memory": peak_memory(),
                "cached_tokens": stats.cached_tokens,
                "resumed_tokens": outcome.resumed_tokens(),
                "drafted_tokens": stats.drafted,
                "accepted_tokens": stats.accepted,
            });
            let model = engine.model().name();
            let spine = engine.model().spine().name();
            let approx = setup.is_approximate;
            let printed = Printed { model, spine, approx, outcome: &outcome, finish_reason: finish.name(), stats };
            crate::print(serde_json::to_string(&printed)?)?;
        }
        outcome.mark_delivered();
        // As shells report a command that a signal has ended.
        let code = outcome.signal.filter(|_| finish == Finish::Cancelled).map_or(0, |signal| 128 + signal);
        if outcome.ending.is_none() {
            // Returning would wait for the engine.
            std::process::exit(code);
        }
        Ok((code as u8).into())
    }

    fn input(&self) -> Result<Input> {
        if let Some(list) = &self.tokens {
            // What `tokenize` prints can be pasted as it is.
            let ids = list.split([',', ' ', '\n', '\r', '\t', '[', ']']).filter(|id| !id.is_empty());
            let parse =
                |id: &str| id.parse().ok().with_context(|| format!("{id:?} is not a token id; give ids such as 1,2,3"));
            return ids.map(parse).collect::<Result<_>>().map(Input::Tokens);
        }
        let read = |path| read_file(path, self.start.largest_input(), |bytes| prompt_text(&bytes));
        let Some(question) = self.text.as_ref().or(self.prompt.as_ref()) else {
            if self.prompt_file.is_none() && io::stdin().is_terminal() {
                bail!("there is no prompt; give one, as in: moonwell run \"Once\"");
            }
            return read(self.prompt_file.as_deref().unwrap_or("-".as_ref())).map(Input::Text);
        };
        let (mut text, from) = match &self.prompt_file {
            Some(path) => (read(path)?, input::name(path)),
            None if self.image.iter().chain(&self.schema).any(|path| input::is_stdin(path)) => Default::default(),
            None => (input::piped_text(self.start.largest_input())?, "standard input".into()),
        };
        if text.trim().is_empty() {
            return Ok(Input::Text(question.clone()));
        }
        say(format_args!("joining {} from {from} to the prompt", moonwell_storage::size(text.len() as u64)));
        text += if text.ends_with('\n') { "\n" } else { "\n\n" };
        Ok(Input::Text(text + question))
    }

    fn prompt(&self, model: &Model, input: Input) -> Result<Prompt> {
        let tokenizer = model.tokenizer();
        let context = self.start.context(model);
        let largest = self.start.largest_input();
        let read_schema = |path| {
            read_file(path, largest / SCHEMA_SHARE, |bytes| Ok(ResponseFormat::from_file(&decode_file(&bytes)?)?))
        };
        let format = self.schema.as_deref().map(read_schema).transpose()?.unwrap_or_default();
        let largest_image =
            if largest < input::LARGEST { 2 * largest / self.image.len().max(2) as u64 } else { largest };
        let mut prompt = match input {
            Input::Text(text) if self.chat && !(text.is_empty() && self.image.is_empty()) => {
                let image = |path: &PathBuf| {
                    read_file(path, largest_image, |file| Ok(Content::Image(Image::new(file)?.into())))
                };
                let content = self.image.iter().map(image).chain([Ok(Content::Text(text))]).collect::<Result<_>>()?;
                let mut conversation = self.reply.conversation();
                conversation.messages.push(Message { content, ..Message::default() });
                conversation.format = format;
                return Ok(tokenizer.render(&conversation, context)?);
            }
            Input::Text(text) => Prompt::raw(tokenizer.encode_within(&text, context)?),
            Input::Tokens(tokens) => Prompt::raw(tokens),
        };
        for path in &self.image {
            prompt = read_file(path, largest_image, |file| Ok(prompt.with_image(file)?))?;
        }
        Ok(prompt.with_format(&format)?)
    }
}

/// What has been read from each of the store's drives.
fn bytes_by_drive() -> serde_json::Value {
    let drives = moonwell_storage::drives::queue::bytes_read().into_iter();
    drives.map(|(folder, bytes)| (folder.to_string_lossy().into_owned(), bytes)).collect()
}

/// The most resident memory that the process has had, in bytes. Only Linux says.
pub fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}
