//! The fields that all routes share, as requests for the engine.

use std::collections::BTreeMap;

use moonwell_engine::conversation::Conversation;
use moonwell_engine::{Prompt, Request, Sampling};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};
use crate::random::random;
use crate::{Defaults, Server};

/// Prompts times `n`.
pub const MOST_CHOICES: usize = 256;
const MOST_TOKENS: usize = 2_000_000;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1000;
const MOST_TOP_LOGPROBS: usize = 20;
const THINKING_BUDGETS: [&str; 7] = [
    "reasoning.max_tokens",
    "reasoning_budget",
    "thinking_budget_tokens",
    "chat_template_kwargs.thinking_budget",
    "thinking_token_budget",
    "thinking.budget_tokens",
    "thinking_budget",
];

pub fn top_logprobs(fields: &Fields, name: &str) -> Result<Option<usize>> {
    fields.count(name, 0..=MOST_TOP_LOGPROBS)
}

/// What a body asks for: `n` replies to each of some requests.
pub struct Choices {
    pub each: Vec<Request>,
    pub n: usize,
}

impl Choices {
    /// Each request is changed by `adjust` before the server's cap on tokens applies.
    pub fn read(
        fields: &Fields,
        server: &Server,
        prompts: Vec<Prompt>,
        adjust: impl FnOnce(&mut Request),
    ) -> Result<Self> {
        let mut base = with_no_prompt(fields, &server.options.defaults)?;
        adjust(&mut base);
        base.max_tokens = base.max_tokens.into_iter().chain(server.options.defaults.max_tokens).min();
        let n = fields.count("n", 1..=MOST_CHOICES / prompts.len())?.unwrap_or(1);
        let tokens: usize = prompts.iter().map(|prompt| prompt.tokens().len() + base.sampling.logit_bias.len()).sum();
        if n * tokens > MOST_TOKENS {
            let message =
                format!("must be lower: all choices together may have {MOST_TOKENS} prompt tokens and biases");
            return Err(ApiError::field("n", message));
        }
        let with_prompt = |prompt| {
            let mut request = base.clone();
            request.prompt = prompt;
            server.engine.check(&request).map(|()| request)
        };
        Ok(Self { each: prompts.into_iter().map(with_prompt).collect::<moonwell_engine::Result<_>>()?, n })
    }

    /// For a chat, whose `top_logprobs` says how many to list.
    pub fn of_chat(fields: &Fields, server: &Server, conversation: &Conversation) -> Result<Self> {
        let prompt = server.engine.model().tokenizer().render(conversation, server.engine.setup().context)?;
        let top_logprobs = top_logprobs(fields, "top_logprobs")?.unwrap_or(0);
        Self::read(fields, server, vec![prompt], |request| request.top_logprobs = top_logprobs)
    }

    pub fn len(&self) -> usize {
        self.n * self.each.len()
    }

    /// A copy of each for each choice, with a seed of its own.
    pub fn requests(&self) -> Vec<Request> {
        let choice = |request: &Request, index| {
            let mut request = request.clone();
            request.sampling.seed = request.sampling.seed.wrapping_add(index);
            request
        };
        self.each.iter().flat_map(|request| (0..self.n as u64).map(move |index| choice(request, index))).collect()
    }
}

fn with_no_prompt(fields: &Fields, defaults: &Defaults) -> Result<Request> {
    let mut request = Request::new(Prompt::raw(Vec::new()));
    request.sampling = sampling(fields, defaults)?;
    request.stop = stop(fields)?;
    for name in ["max_tokens", "max_completion_tokens", "max_output_tokens"] {
        request.max_tokens = fields.count(name, 0..=usize::MAX)?.or(request.max_tokens);
    }
    request.thinking_budget = defaults.thinking_budget;
    for name in THINKING_BUDGETS {
        request.thinking_budget = fields.count(name, 0..=usize::MAX)?.or(request.thinking_budget);
    }
    request.is_private = !fields.flag("store", true)?;
    request.max_calls = if fields.flag("parallel_tool_calls", true)? { None } else { Some(1) };
    Ok(request)
}

fn sampling(fields: &Fields, defaults: &Defaults) -> Result<Sampling> {
    let mut sampling = Sampling::default();
    sampling.temperature = defaults.temperature;
    for (name, range, value) in [
        ("temperature", 0.0..=100.0, &mut sampling.temperature),
        ("top_p", 0.0..=1.0, &mut sampling.top_p),
        ("min_p", 0.0..=1.0, &mut sampling.min_p),
        ("frequency_penalty", -2.0..=2.0, &mut sampling.frequency_penalty),
        ("presence_penalty", -2.0..=2.0, &mut sampling.presence_penalty),
        ("repetition_penalty", 0.01..=100.0, &mut sampling.repetition_penalty),
    ] {
        if let Some(given) = fields.number(name, range)? {
            *value = given as f32;
        }
    }
    // Other servers take 0 and -1 to mean no limit.
    if *fields.at("top_k") != -1 {
        sampling.top_k = fields.count("top_k", 0..=usize::MAX)?.filter(|&k| k > 0);
    }
    sampling.seed = match fields.at("seed").as_u64() {
        Some(seed) => seed,
        None => fields.get("seed", "a whole number")?.map_or_else(random, i64::cast_unsigned),
    };
    let expected = "an object of token ids, and biases from -100 to 100";
    let biases: BTreeMap<u32, f32> = fields.get("logit_bias", expected)?.unwrap_or_default();
    if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(ApiError::field("logit_bias", format!("must be {expected}")));
    }
    sampling.logit_bias = biases.into_iter().collect();
    Ok(sampling)
}

fn stop(fields: &Fields) -> Result<Vec<String>> {
    let expected = format!("a string, or up to {MOST_STOPS} of them, each of at most {LONGEST_STOP} bytes");
    let name = if list(fields.at("stop_sequences")).is_empty() && !fields.at("stop").is_null() {
        "stop"
    } else {
        "stop_sequences"
    };
    let texts: Vec<String> = match fields.at(name).as_str() {
        Some(text) => vec![text.into()],
        None if *fields.at(name) == false => Vec::new(),
        None => fields.get(name, &expected)?.unwrap_or_default(),
    };
    if texts.len() > MOST_STOPS || texts.iter().any(|text| text.len() > LONGEST_STOP) {
        return Err(ApiError::field(name, format!("must be {expected}")));
    }
    Ok(texts)
}
