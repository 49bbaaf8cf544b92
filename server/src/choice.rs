//! One reply as far as it has come.

use moonwell_engine::{Event, Finish, Part, Piece, Stats, Token, Tokenizer, ToolCall};
use serde_json::{Value, json};

#[derive(Default)]
pub struct Choice {
    pub prompt: Vec<u32>,
    /// Of the prompt's tokens but its first, if they were asked for.
    pub prompt_scores: Vec<Token>,
    pub tokens: Vec<Token>,
    pub reasoning: String,
    pub text: String,
    /// With their ids.
    pub calls: Vec<(String, ToolCall)>,
    pub finish: Option<Finish>,
    pub stats: Stats,
}

impl Choice {
    /// `call_id` is given a call's place among them.
    pub fn take(&mut self, event: &Event, call_id: impl Fn(usize) -> String) {
        match event {
            Event::PromptToken(token) => self.prompt_scores.push(token.clone()),
            Event::Token(token) => self.tokens.push(token.clone()),
            Event::Piece(Piece::Reasoning(text)) => self.reasoning += text,
            Event::Piece(Piece::Text(text)) => self.text += text,
            Event::Piece(Piece::Call(call)) => {
                self.calls.push((format!("call_{}", call_id(self.calls.len())), call.clone()))
            }
            Event::Finished(finish, stats) => (self.finish, self.stats) = (Some(*finish), stats.clone()),
            _ => {}
        }
    }

    pub fn finish_reason(&self) -> Option<&'static str> {
        self.finish.map(Finish::name)
    }

    /// The answer's own tokens from one on, as a chat's `logprobs.content` has them.
    pub fn logprobs(&self, tokenizer: &Tokenizer, from: usize) -> Vec<Value> {
        let entry = |id, logprob| json!({"token": spelling(tokenizer, id), "logprob": number(logprob), "bytes": tokenizer.bytes(id)});
        let entries = self.tokens[from..].iter().filter(|token| token.part == Part::Text).map(|token| {
            let mut own = entry(token.id, token.logprob);
            own["top_logprobs"] = token.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            own
        });
        entries.collect()
    }
}

/// Of a call of a custom tool.
pub fn free_text(call: &ToolCall) -> String {
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    arguments["input"].as_str().unwrap_or(&call.arguments).into()
}

pub fn first_unfinished(choices: &[Choice]) -> Option<usize> {
    choices.iter().position(|choice| choice.finish.is_none())
}

/// With the digits that an f32 needs, and no more.
pub fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

/// A token that is part of a character is spelt as OpenAI spells it, so that no two look alike.
pub fn spelling(tokenizer: &Tokenizer, id: u32) -> String {
    let bytes = tokenizer.bytes(id);
    let escape = |byte| format!("\\x{byte:02x}");
    str::from_utf8(bytes)
        .map_or_else(|_| format!("bytes:{}", bytes.iter().map(escape).collect::<String>()), String::from)
}

/// Tokens. A prompt counts once, however many choices it has.
#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub reasoning: usize,
}

impl Usage {
    pub fn of(choices: &[Choice], n: usize) -> Self {
        let firsts = || choices.iter().step_by(n);
        let tokens = || choices.iter().flat_map(|choice| &choice.tokens);
        Self {
            prompt: firsts().map(|choice| choice.stats.prompt_tokens).sum(),
            cached: firsts().map(|choice| choice.stats.cached_tokens).sum(),
            generated: tokens().count(),
            reasoning: tokens().filter(|token| token.part == Part::Reasoning).count(),
        }
    }
}
