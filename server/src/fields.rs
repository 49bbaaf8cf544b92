//! Reading a request's fields, and those that all routes share. A null field is an absent one.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use moonwell_engine::{Prompt, Request};
use serde::Deserialize;
use serde_json::Value;

use crate::Server;
use crate::error::{ApiError, Result};

/// Prompts times `n`.
pub const MOST_CHOICES: usize = 256;
const MOST_TOKENS: usize = 2_000_000;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1000;
const MOST_TOP_LOGPROBS: usize = 20;

pub struct Fields(pub Value);

/// A number that nobody can foretell.
pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

impl Fields {
    pub fn parse(body: &str) -> Result<Self> {
        let fault = match serde_json::from_str(body) {
            Ok(value @ Value::Object(_)) => return Ok(Self(value)),
            Ok(_) => "it is not an object".into(),
            Err(cause) if cause.to_string().starts_with("recursion") => "it is nested more than 128 deep".into(),
            Err(cause) => cause.to_string(),
        };
        Err(ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {fault}")))
    }

    /// A name may go down through objects, with dots.
    pub fn at(&self, name: &str) -> &Value {
        name.split('.').fold(&self.0, |value, key| &value[key])
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str, expected: &str) -> Result<Option<T>> {
        Option::deserialize(self.at(name)).map_err(|_| ApiError::field(name, format!("must be {expected}")))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get(name, "true or false")
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let (value, (least, most)) = (self.at(name), range.clone().into_inner());
        let number = value.as_f64().filter(|number| range.contains(number));
        let fault = || ApiError::field(name, format!("must be a number from {least} to {most}"));
        if value.is_null() { Ok(None) } else { number.map(Some).ok_or_else(fault) }
    }

    pub fn count(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let (least, most) = range.into_inner();
        match self.number(name, least as f64..=most as f64) {
            Ok(number) if number.is_none_or(|number| number.fract() == 0.0) => Ok(number.map(|number| number as usize)),
            _ if most == usize::MAX => Err(ApiError::field(name, format!("must be a whole number from {least} up"))),
            _ => Err(ApiError::field(name, format!("must be a whole number from {least} to {most}"))),
        }
    }

    /// Refuses fields that we know and cannot honour, unless they ask for nothing or have a value that we can.
    pub fn refuse(&self, fields: &[(&str, &[Value], &str)]) -> Result<()> {
        for (name, honoured, remedy) in fields {
            let value = self.at(name);
            let is_idle =
                value.is_null() || *value == false || *value == "" || value.as_array().is_some_and(Vec::is_empty);
            if !is_idle && !honoured.contains(value) {
                return Err(ApiError::unsupported(name, remedy));
            }
        }
        Ok(())
    }

    pub fn top_logprobs(&self, name: &str) -> Result<Option<usize>> {
        self.count(name, 0..=MOST_TOP_LOGPROBS)
    }

    /// `n` requests for each prompt, each changed by `adjust` before the server's cap on tokens applies.
    pub fn requests(
        &self,
        server: &Server,
        prompts: Vec<Prompt>,
        adjust: impl FnOnce(&mut Request),
    ) -> Result<Vec<Request>> {
        let mut base = self.request(server)?;
        adjust(&mut base);
        base.max_tokens = base.max_tokens.into_iter().chain(server.options.defaults.max_tokens).min();
        let n = self.count("n", 1..=MOST_CHOICES / prompts.len())?.unwrap_or(1);
        // Before anything is copied `n` times.
        for prompt in &prompts {
            base.prompt = prompt.clone();
            server.engine.check(&base)?;
        }
        if n * prompts.iter().map(|prompt| prompt.tokens().len()).sum::<usize>()
            + n * prompts.len() * base.sampling.logit_bias.len()
            > MOST_TOKENS
        {
            return Err(ApiError::field(
                "n",
                format!("must be lower: all choices together may have {MOST_TOKENS} prompt tokens and biases"),
            ));
        }
        base.prompt = Prompt::raw(Vec::new());
        let choices = prompts.iter().flat_map(|prompt| (0..n as u64).map(move |index| (prompt, index)));
        let requests = choices.map(|(prompt, index)| {
            let mut request = base.clone();
            (request.prompt, request.sampling.seed) = (prompt.clone(), base.sampling.seed.wrapping_add(index));
            request
        });
        Ok(requests.collect())
    }

    fn request(&self, server: &Server) -> Result<Request> {
        let mut request = Request::new(Prompt::raw(Vec::new()));
        let (sampling, number) = (&mut request.sampling, |name, range, default| {
            self.number(name, range).map(|number| number.map_or(default, |number| number as f32))
        });
        sampling.temperature = number("temperature", 0.0..=100.0, server.options.defaults.temperature)?;
        sampling.top_p = number("top_p", 0.0..=1.0, 1.0)?;
        sampling.min_p = number("min_p", 0.0..=1.0, 0.0)?;
        sampling.frequency_penalty = number("frequency_penalty", -2.0..=2.0, 0.0)?;
        sampling.presence_penalty = number("presence_penalty", -2.0..=2.0, 0.0)?;
        sampling.repetition_penalty = number("repetition_penalty", 0.01..=100.0, 1.0)?;
        // Other servers take 0 and -1 to mean no limit.
        sampling.top_k =
            if *self.at("top_k") == -1 { None } else { self.count("top_k", 0..=usize::MAX)?.filter(|&k| k > 0) };
        sampling.seed = match self.at("seed").as_u64() {
            Some(seed) => seed,
            None => self.get("seed", "a whole number")?.map_or_else(random, i64::cast_unsigned),
        };
        let expected = "an object of token ids, and biases from -100 to 100";
        let biases: BTreeMap<u32, f32> = self.get("logit_bias", expected)?.unwrap_or_default();
        if biases.values().any(|bias| bias.abs() > 100.0) {
            return Err(ApiError::field("logit_bias", format!("must be {expected}")));
        }
        sampling.logit_bias = biases.into_iter().collect();

        let expected = format!("a string, or up to {MOST_STOPS} of them, each of at most {LONGEST_STOP} bytes");
        request.stop = match self.at("stop").as_str() {
            Some(text) => vec![text.into()],
            None => self.get("stop", &expected)?.unwrap_or_default(),
        };
        if request.stop.len() > MOST_STOPS || request.stop.iter().any(|text| text.len() > LONGEST_STOP) {
            return Err(ApiError::field("stop", format!("must be {expected}")));
        }
        for name in ["max_tokens", "max_completion_tokens", "max_output_tokens"] {
            request.max_tokens = self.count(name, 0..=usize::MAX)?.or(request.max_tokens);
        }
        request.thinking_budget = server.options.defaults.thinking_budget;
        for name in ["thinking_token_budget", "thinking.budget_tokens", "thinking_budget"] {
            request.thinking_budget = self.count(name, 0..=usize::MAX)?.or(request.thinking_budget);
        }
        request.max_calls = (self.flag("parallel_tool_calls")? == Some(false)).then_some(1);
        Ok(request)
    }
}
