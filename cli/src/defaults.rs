//! What `serve` and `batch` assume of requests that do not say.

use clap::builder::RangedU64ValueParser;
use moonwell_server::Defaults;

use crate::ask::Thinking;
use crate::options::between;

#[derive(clap::Args)]
#[command(next_help_heading = "Requests")]
pub struct RequestDefaults {
    #[command(flatten)]
    thinking: Thinking,
    /// For requests that do not say
    #[arg(long, env = "MOONWELL_TEMPERATURE", value_name = "T", default_value = "0", value_parser = between(0.0, 100.0))]
    temperature: f32,
    /// A hard cap on the tokens of a reply, to which larger requests are clamped
    #[arg(long, env = "MOONWELL_MAX_TOKENS", value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..))]
    max_tokens: Option<usize>,
    /// The most replies that share each sweep [default: by the memory at hand]
    #[arg(long, env = "MOONWELL_PARALLEL", value_name = "N")]
    pub parallel: Option<usize>,
}

impl RequestDefaults {
    pub fn defaults(&self) -> Defaults {
        Defaults {
            thinking: self.thinking.effort(),
            temperature: self.temperature,
            thinking_budget: self.thinking.think_budget,
            max_tokens: self.max_tokens,
        }
    }
}
