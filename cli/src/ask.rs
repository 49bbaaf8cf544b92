//! The options that shape a request, for `run` and `chat`.

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use moonwell_engine::conversation::{Conversation, Effort, Message, Role};
use moonwell_engine::{Prompt, Request, Setup};
use serde::{Deserialize, Serialize};

use crate::start::announce;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Think {
    Off,
    Low,
    High,
    Max,
}

#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub struct Thinking {
    /// In a chat that does not say, how hard to think before answering
    #[arg(long, env = "MOONWELL_THINK", default_value = "max", ignore_case = true)]
    think: Think,
    /// In a chat that does not say, the most tokens of thinking, after which the answer begins
    #[arg(long, env = "MOONWELL_THINK_BUDGET", value_name = "TOKENS")]
    pub think_budget: Option<usize>,
}

impl Thinking {
    pub fn effort(&self) -> Option<Effort> {
        match self.think {
            Think::Off => None,
            Think::Low => Some(Effort::Low),
            Think::High => Some(Effort::High),
            Think::Max => Some(Effort::Max),
        }
    }
}

// A saved chat has these under their names, so none can be renamed.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Reply")]
pub struct ReplyOptions {
    /// In a chat, a system message to put first
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    thinking: Thinking,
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
}

impl ReplyOptions {
    /// With nothing said yet.
    pub fn conversation(&self) -> Conversation {
        let messages = self.system.iter().map(|text| Message::new(Role::System, text)).collect();
        Conversation { messages, thinking: self.thinking.effort(), ..Conversation::default() }
    }

    pub fn request(&self, prompt: Prompt) -> Request {
        let mut request = Request::new(prompt);
        request.max_tokens = self.max_new;
        request.thinking_budget = self.thinking.think_budget;
        request.sampling.temperature = self.temperature;
        request.sampling.top_p = self.top_p;
        request.sampling.seed = self.seed();
        request
    }

    /// The one that was given, or else a new one each time.
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| getrandom::u32().expect("the system has a source of randomness").into())
    }

    /// Whether a paused reply with another seed will not do.
    pub fn wants_its_seed(&self) -> bool {
        self.seed.is_some() && self.temperature > 0.0
    }

    pub fn with_seed(&self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self.clone() }
    }

    pub fn with_effort(&self, name: &str) -> Result<Self> {
        let think = Think::from_str(name, true).map_err(|_| anyhow!("thinking can be off, low, high or max"))?;
        Ok(Self { thinking: Thinking { think, ..self.thinking }, ..self.clone() })
    }

    /// With another's values for the options that were flags.
    pub fn with_flags_of(&self, other: &Self, is_flag: impl Fn(&str) -> bool) -> Result<Self> {
        let mut options = serde_json::to_value(self)?;
        for (name, value) in serde_json::to_value(other)?.as_object().into_iter().flatten() {
            if is_flag(name) {
                options[name] = value.clone();
            }
        }
        Ok(serde_json::from_value(options)?)
    }

    pub fn announce(&self, setup: &Setup, seed: u64) {
        announce(setup, &if self.temperature > 0.0 { format!("; seed {seed}") } else { String::new() });
    }
}
