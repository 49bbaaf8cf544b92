//! The options that shape a request, for `run` and `chat`.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use clap::{Args, ValueEnum};
use moonwell_engine::{Prompt, Request, Setup, Tokenizer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::start::announce;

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
        request.max_tokens = self.max_new;
        request.thinking_budget = self.think_budget;
        request.sampling.temperature = self.temperature;
        request.sampling.top_p = self.top_p;
        request.sampling.seed = self.seed;
        request
    }

    pub fn announce(&self, setup: &Setup) {
        let seed = if self.temperature > 0.0 { format!("; seed {}", self.seed) } else { String::new() };
        announce(setup, &seed);
    }
}
