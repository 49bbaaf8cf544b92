//! `/v1/chat/completions`

use std::collections::HashSet;

use moonwell_engine::conversation::{Conversation, Tool};
use moonwell_engine::{Event, Piece, Tokenizer, ToolCall, mend_surrogates};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use crate::Server;
use crate::adapter::{Adapter, Caller};
use crate::choice::{Choice, Usage, first_unfinished, free_text};
use crate::envelope::Envelope;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};
use crate::requests::Choices;

const CHUNK: &str = "chat.completion.chunk";

pub struct Chat {
    envelope: Envelope,
    /// If they were asked for, how many tokens of each choice have had their log-probabilities sent.
    logprobs: Option<Vec<usize>>,
    /// The tools that take free text.
    custom: HashSet<String>,
}

impl Chat {
    fn call(&self, (id, call): &(String, ToolCall)) -> Value {
        match self.custom.contains(&call.name) {
            true => json!({"id": id, "type": "custom", "custom": {"name": call.name, "input": free_text(call)}}),
            false => {
                json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            }
        }
    }

    fn chunk(&self, index: usize, delta: Value, logprobs: Option<Vec<Value>>, finish_reason: Option<&str>) -> Value {
        let logprobs = logprobs.map(|content| json!({"content": content, "refusal": null}));
        let choice = json!({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason});
        self.envelope.around(CHUNK, vec![choice], None)
    }
}

impl Adapter for Chat {
    const ROUTE: &str = "/v1/chat/completions";
    const NAME: &str = "chat";

    fn read(body: &str, fields: &Fields, server: &Server, _: &Caller) -> Result<(Self, Choices)> {
        fields.refuse(&[
            ("functions", &[], "use `tools`"),
            ("function_call", &[], "use `tool_choice`"),
            ("modalities", &[json!(["text"])], "the model writes only text"),
            ("audio", &[], "the model writes only text"),
            ("web_search_options", &[], "declare a tool of your own"),
            ("moderation", &[], "leave it out"),
            ("echo", &[], "only /v1/completions echoes"),
            ("system", &[], "send a message with the role `system`"),
        ])?;
        if list(fields.at("messages")).is_empty() {
            return Err(ApiError::field("messages", "must be a list of at least one message"));
        }
        // Read first on their own, so that a fault in them names its field.
        for tool in list(fields.at("tools")) {
            let tool = to_raw_value(tool).expect("it is JSON");
            Tool::new(tool).map_err(|error| ApiError::field("tools", format!("is not valid: {error}")))?;
        }
        let conversation = Conversation::from_openai(&mend_surrogates(body), server.options.defaults.thinking)?;
        let custom = conversation.all_tools().filter(|tool| tool.is_custom).map(|tool| tool.name.clone()).collect();
        let choices = Choices::of_chat(fields, server, &conversation)?;
        let wants_logprobs = fields.flag("logprobs", false)? || choices.each[0].top_logprobs > 0;
        let logprobs = wants_logprobs.then(|| vec![0; choices.len()]);
        Ok((Self { envelope: Envelope::new("chatcmpl-", fields, server)?, logprobs, custom }, choices))
    }

    fn logprob_bytes(&self) -> usize {
        if self.logprobs.is_some() { 2000 } else { 0 }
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
                let mut call = self.call(last);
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

    fn idle_frames(&mut self, choices: &[Choice]) -> Vec<Value> {
        Vec::from_iter(first_unfinished(choices).map(|index| self.chunk(index, json!({"content": ""}), None, None)))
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
                message["tool_calls"] = choice.calls.iter().map(|call| self.call(call)).collect();
            }
            let logprobs =
                self.logprobs.as_ref().map(|_| json!({"content": choice.logprobs(tokenizer, 0), "refusal": null}));
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason()})
        });
        self.envelope.around("chat.completion", choices.collect(), Some(usage))
    }
}
