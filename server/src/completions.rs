//! `/v1/completions`

use moonwell_engine::conversation::ResponseFormat;
use moonwell_engine::{Event, Piece, Prompt, Token, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Server;
use crate::adapter::{Adapter, Caller};
use crate::choice::{Choice, Usage, first_unfinished, number, spelling};
use crate::envelope::Envelope;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::requests::{self, Choices, MOST_CHOICES};

const OBJECT: &str = "text_completion";
const DEFAULT_TOKENS: usize = 256;
const FOR_CHATS: [&str; 5] = ["messages", "system", "tools", "functions", "chat_template_kwargs"];

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompts<'a> {
    Text(&'a str),
    Tokens(Vec<u32>),
    Texts(Vec<&'a str>),
    Lists(Vec<Vec<u32>>),
}

pub struct Completions {
    envelope: Envelope,
    echoes: bool,
    has_logprobs: bool,
    /// How far each choice has been streamed.
    sent: Vec<Mark>,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    has_begun: bool,
    tokens: usize,
    bytes: usize,
    /// The characters that the tokens so far spell, echoed ones included.
    offset: usize,
}

impl Completions {
    /// A choice from a mark onwards, which moves to its end.
    fn rest(&self, index: usize, choice: &Choice, mark: &mut Mark, tokenizer: &Tokenizer) -> Value {
        let echoed = if self.echoes && !mark.has_begun { &choice.prompt[..] } else { &[] };
        let bytes: Vec<_> = echoed.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect();
        let text = String::from_utf8_lossy(&bytes) + &choice.text[mark.bytes..];
        let logprobs = self.has_logprobs.then(|| {
            // Nothing comes before the first token to give it a probability.
            let scores = [None].into_iter().chain(choice.prompt_scores.iter().map(Some));
            let generated = choice.tokens[mark.tokens..].iter().map(|token| (token.id, Some(token)));
            let tokens: Vec<_> = echoed.iter().copied().zip(scores).chain(generated).collect();
            let top = |token: &Token| {
                let entries = token.top.iter().copied().chain([(token.id, token.logprob)]);
                Value::from_iter(entries.map(|(id, logprob)| (spelling(tokenizer, id), number(logprob))))
            };
            let offsets = tokens.iter().map(|(id, _)| {
                let characters = tokenizer.bytes(*id).iter().filter(|&byte| byte & 0xc0 != 0x80).count();
                mark.offset += characters;
                mark.offset - characters
            });
            json!({
                "text_offset": Value::from_iter(offsets),
                "tokens": Value::from_iter(tokens.iter().map(|(id, _)| spelling(tokenizer, *id))),
                "token_logprobs": Value::from_iter(tokens.iter().map(|(_, token)| token.map(|token| number(token.logprob)))),
                "top_logprobs": Value::from_iter(tokens.iter().map(|(_, token)| token.map(top))),
            })
        });
        *mark = Mark { has_begun: true, tokens: choice.tokens.len(), bytes: choice.text.len(), ..*mark };
        json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason()})
    }
}

impl Adapter for Completions {
    const ROUTE: &str = "/v1/completions";
    const NAME: &str = "completion";

    fn read(_: &str, fields: &Fields, server: &Server, _: &Caller) -> Result<(Self, Choices)> {
        fields.refuse(&[
            ("suffix", &[], "the model cannot fill in a middle"),
            ("top_logprobs", &[json!(0)], "use `logprobs`"),
        ])?;
        fields
            .refuse(&FOR_CHATS.map(|name| (name, &[][..], "this route takes raw text, so use /v1/chat/completions")))?;
        let expected = format!("a text or a list of token ids, or a list of up to {MOST_CHOICES} of either");
        let encode = |text| server.engine.model().tokenizer().encode_within(text, server.engine.setup().context);
        let prompts = match fields.get("prompt", &expected)? {
            Some(Prompts::Text(text)) => vec![encode(text)?],
            Some(Prompts::Tokens(tokens)) => vec![tokens],
            Some(Prompts::Texts(texts)) if texts.len() <= MOST_CHOICES => {
                texts.into_iter().map(encode).collect::<moonwell_engine::Result<_>>()?
            }
            Some(Prompts::Lists(lists)) if lists.len() <= MOST_CHOICES => lists,
            _ => return Err(ApiError::field("prompt", format!("must be {expected}"))),
        };
        let echoes = fields.flag("echo", false)?;
        let logprobs = requests::top_logprobs(fields, "logprobs")?;
        let format =
            fields.raw(Self::FORMAT).map_or(Ok(ResponseFormat::Text), |format| ResponseFormat::from_openai(&format))?;
        // They share one grammar.
        let held = Prompt::raw(Vec::new()).with_format(&format)?;
        let prompts = prompts.into_iter().map(|tokens| held.clone().with_tokens(tokens)).collect();
        let choices = Choices::read(fields, server, prompts, |request| {
            request.max_tokens = request.max_tokens.or(Some(DEFAULT_TOKENS));
            request.top_logprobs = logprobs.unwrap_or(0);
            request.scores_prompt = echoes && logprobs.is_some();
        })?;
        let envelope = Envelope::new("cmpl-", fields, server)?;
        let sent = vec![Mark::default(); choices.len()];
        Ok((Self { envelope, echoes, has_logprobs: logprobs.is_some(), sent }, choices))
    }

    fn logprob_bytes(&self) -> usize {
        if self.has_logprobs { 700 } else { 0 }
    }

    fn frames(&mut self, index: usize, choice: &Choice, event: &Event, tokenizer: &Tokenizer) -> Vec<Value> {
        if !matches!(event, Event::Piece(Piece::Text(_)) | Event::Finished(..)) {
            return Vec::new();
        }
        let mut mark = self.sent[index];
        let rest = self.rest(index, choice, &mut mark, tokenizer);
        self.sent[index] = mark;
        vec![self.envelope.around(OBJECT, vec![rest], None)]
    }

    fn idle_frames(&mut self, choices: &[Choice]) -> Vec<Value> {
        let none = json!({"text_offset": [], "tokens": [], "token_logprobs": [], "top_logprobs": []});
        let logprobs = self.has_logprobs.then_some(none);
        let empty = |index| json!({"index": index, "text": "", "logprobs": logprobs, "finish_reason": null});
        Vec::from_iter(first_unfinished(choices).map(|index| self.envelope.around(OBJECT, vec![empty(index)], None)))
    }

    fn last_frames(&mut self, usage: Usage) -> Vec<Value> {
        self.envelope.last_frames(OBJECT, usage)
    }

    fn whole(&self, choices: &[Choice], usage: Usage, tokenizer: &Tokenizer) -> Value {
        let choices =
            choices.iter().enumerate().map(|(index, choice)| self.rest(index, choice, &mut Mark::default(), tokenizer));
        self.envelope.around(OBJECT, choices.collect(), Some(usage))
    }
}
