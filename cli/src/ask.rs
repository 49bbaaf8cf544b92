//! The options that shape a request, for `run` and `chat`.

use clap::{Args, ValueEnum};
use moonwell_engine::conversation::{Conversation, Effort, Message, Role};
use moonwell_engine::{Prompt, Request, Setup};

use crate::start::announce;

#[derive(Clone, Copy, ValueEnum)]
enum Think {
    Off,
    Low,
    High,
    Max,
}

#[derive(Args)]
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

#[derive(Args)]
#[command(next_help_heading = "Reply")]
pub struct ReplyOptions {
    /// In a chat, a system message to put first
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    #[command(flatten)]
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
    #[arg(long, env = "MOONWELL_SEED", value_name = "N", default_value_t = new_seed(), hide_default_value = true)]
    seed: u64,
}

fn new_seed() -> u64 {
    getrandom::u32().expect("the system has a source of randomness").into()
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
        request.sampling.seed = self.seed;
        request
    }

    pub fn announce(&self, setup: &Setup) {
        let seed = if self.temperature > 0.0 { format!("; seed {}", self.seed) } else { String::new() };
        announce(setup, &seed);
    }
}
