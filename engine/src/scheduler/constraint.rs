//! What a reply is made to do: stop thinking when its budget is spent, and then follow a grammar.

use std::collections::VecDeque;

use super::{Decoding, Request};
use crate::error::Result;
use crate::text::{Matcher, ReplyParser, end_of_thinking, xtml};

/// A tag that is open when the budget ends may be the model's own end of thinking, so it gets this many more tokens.
const GRACE: usize = 8;

pub struct Constraint {
    matcher: Option<Matcher>,
    budget: Option<usize>,
    thought: usize,
    end_of_thinking: Vec<u32>,
    /// Under a grammar, thinking ends where the model would write one of these.
    interruptions: Vec<u32>,
    /// The next tokens, whatever the model thinks of them.
    forced: VecDeque<u32>,
}

impl Constraint {
    /// `None` if the reply is free.
    pub fn new(decoding: &Decoding, request: &Request, parser: &ReplyParser) -> Result<Option<Self>> {
        let Request { prompt, thinking_budget: budget, .. } = request;
        if prompt.grammar.is_none() && budget.is_none() {
            return Ok(None);
        }
        let tags = [xtml::OPEN, xtml::CLOSE].into_iter().filter_map(|name| decoding.tokenizer.control(name));
        let mut constraint = Self {
            matcher: prompt.grammar.as_ref().map(|grammar| decoding.grammars.matcher(grammar)).transpose()?,
            budget: *budget,
            thought: 0,
            end_of_thinking: end_of_thinking(&decoding.tokenizer, prompt.reply)?,
            interruptions: tags.chain(decoding.stop_tokens.iter().copied()).collect(),
            forced: VecDeque::new(),
        };
        constraint.check_budget(parser);
        Ok(Some(constraint))
    }

    /// After each token.
    pub fn check_budget(&mut self, parser: &ReplyParser) {
        let spent = self.thought.saturating_sub(if parser.is_in_tag() { GRACE } else { 0 });
        if parser.is_thinking() && self.forced.is_empty() && self.budget.is_some_and(|budget| spent >= budget) {
            self.forced.extend(&self.end_of_thinking);
        }
    }

    /// The next token. `sample` never chooses one whose logit is minus infinity.
    pub fn choose(&mut self, parser: &ReplyParser, logits: &[f32], sample: impl Fn(&[f32]) -> u32) -> Result<u32> {
        if parser.is_thinking() && self.forced.is_empty() {
            let id = sample(logits);
            self.thought += 1;
            if self.matcher.is_none() || !self.interruptions.contains(&id) {
                return Ok(id);
            }
            self.forced.extend(&self.end_of_thinking);
        }
        if let Some(id) = self.forced.pop_front() {
            return Ok(id);
        }
        let Some(matcher) = &mut self.matcher else { return Ok(sample(logits)) };
        let allowed = matcher.mask()?;
        let masked =
            logits.iter().zip(0..).map(|(logit, id)| if allowed.is_allowed(id) { *logit } else { f32::NEG_INFINITY });
        let id = sample(&masked.collect::<Vec<_>>());
        matcher.consume(id).map(|()| id)
    }

    /// The tokens that are bound to come next.
    pub fn forced(&mut self, parser: &ReplyParser) -> Vec<u32> {
        let is_answering = !parser.is_thinking() || !self.forced.is_empty();
        let matcher = self.matcher.as_mut().filter(|_| is_answering);
        self.forced.iter().copied().chain(matcher.map(Matcher::forced).unwrap_or_default()).collect()
    }
}
