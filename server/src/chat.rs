//! `/v1/chat/completions`

use moonwell_engine::{Event, Piece, Prompt, Request, Tokenizer, ToolCall};
use serde_json::{Value, json};

use crate::Server;
use crate::choice::{Choice, Envelope, Usage};
use crate::dialect::Dialect;
use crate::error::{ApiError, Result};
use crate::fields::Fields;

const CHUNK: &str = "chat.completion.chunk";

pub struct Chat {
    envelope: Envelope,
    /// If they were asked for, how many tokens of each choice have had their log-probabilities sent.
    logprobs: Option<Vec<usize>>,
}

/// The prompt for a chat request's body.
pub fn prompt(body: &str, tools: &[Value], server: &Server) -> Result<Prompt> {
    if !tools.iter().all(|tool| tool["function"]["name"].is_string()) {
        return Err(ApiError::field("tools", "must be functions, each with a name"));
    }
    Ok(server.engine.model().tokenizer().chat_within(
        body,
        server.options.defaults.effort,
        server.engine.setup().context,
    )?)
}

fn call((id, call): &(String, ToolCall)) -> Value {
    json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

impl Chat {
    fn chunk(&self, index: usize, delta: Value, logprobs: Option<Vec<Value>>, finish_reason: Option<&str>) -> Value {
        let logprobs = logprobs.map(|content| json!({"content": content, "refusal": null}));
        let choice = json!({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason});
        self.envelope.around(CHUNK, vec![choice], None)
    }
}

impl Dialect for Chat {
    const ROUTE: &str = "/v1/chat/completions";
    const NAME: &str = "chat";

    fn read(body: &str, fields: &Fields, server: &Server) -> Result<(Self, Vec<Request>)> {
        fields.refuse(&[
            ("functions", &[], "use `tools`"),
            ("function_call", &[], "use `tool_choice`"),
            ("modalities", &[json!(["text"])], "the model writes only text"),
            ("audio", &[], "the model writes only text"),
            ("web_search_options", &[], "declare a tool of your own"),
            ("moderation", &[], "leave it out"),
        ])?;
        if fields.at("messages").as_array().is_none_or(Vec::is_empty) {
            return Err(ApiError::field("messages", "must be a list of at least one message"));
        }
        let prompt = prompt(body, fields.at("tools").as_array().map_or(&[], Vec::as_slice), server)?;
        let top_logprobs = fields.top_logprobs("top_logprobs")?.unwrap_or(0);
        let requests = fields.requests(server, vec![prompt], |request| request.top_logprobs = top_logprobs)?;
        let logprobs = (fields.flag("logprobs")? == Some(true) || top_logprobs > 0).then(|| vec![0; requests.len()]);
        Ok((Self { envelope: Envelope::new("chatcmpl-", fields, server)?, logprobs }, requests))
    }

    fn first_frames(&mut self, choices: &[Choice]) -> Vec<Value> {
        (0..choices.len())
            .map(|index| self.chunk(index, json!({"role": "assistant", "content": ""}), None, None))
            .collect()
    }

    fn frames(&mut self, index: usize, choice: &Choice, event: &Event, tokenizer: &Tokenizer) -> Vec<Value> {
        let delta = match (event, choice.calls.last()) {
            (Event::Piece(Piece::Reasoning(text)), _) => json!({"reasoning_content": text}),
            (Event::Piece(Piece::Text(text)), _) => json!({"content": text}),
            (Event::Piece(Piece::Call(_)), Some(last)) => {
                let mut call = call(last);
                call["index"] = json!(choice.calls.len() - 1);
                json!({"tool_calls": [call]})
            }
            (Event::Finished(..), _) => json!({}),
            _ => return Vec::new(),
        };
        let unsent = self.logprobs.as_mut().map(|sent| std::mem::replace(&mut sent[index], choice.tokens.len()));
        let logprobs = unsent.map(|from| choice.logprobs(tokenizer, from)).filter(|entries| !entries.is_empty());
        vec![self.chunk(index, delta, logprobs, choice.finish_reason())]
    }

    fn last_frames(&mut self, usage: Usage) -> Vec<Value> {
        self.envelope.last_frames(CHUNK, usage)
    }

    fn whole(&self, choices: &[Choice], usage: Usage, tokenizer: &Tokenizer) -> Value {
        let choices = choices.iter().enumerate().map(|(index, choice)| {
            let content = Some(&choice.text).filter(|text| !text.is_empty() || choice.calls.is_empty());
            let reasoning = Some(&choice.reasoning).filter(|text| !text.is_empty());
            let mut message =
                json!({"role": "assistant", "content": content, "reasoning_content": reasoning, "refusal": null});
            if !choice.calls.is_empty() {
                message["tool_calls"] = choice.calls.iter().map(call).collect();
            }
            let logprobs =
                self.logprobs.as_ref().map(|_| json!({"content": choice.logprobs(tokenizer, 0), "refusal": null}));
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason()})
        });
        self.envelope.around("chat.completion", choices.collect(), Some(usage))
    }
}
