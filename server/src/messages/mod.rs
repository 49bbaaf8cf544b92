//! Anthropic's `/v1/messages`.

mod input;
mod signature;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use moonwell_engine::{Event, Finish, Piece, Tokenizer, ToolCall};
use serde_json::{Value, json};

use crate::adapter::{Adapter, Caller};
use crate::choice::{Choice, Usage};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::random::new_id;
use crate::requests::Choices;
use crate::{Server, Shared, body};

pub struct Messages {
    /// With the blocks that are done.
    message: Value,
    /// Thinking or text, while it is coming.
    open: Option<(Kind, String)>,
    starts_thinking: bool,
    hides_thinking: bool,
    frames: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Thinking,
    Text,
}

fn usage_of(usage: Usage) -> Value {
    // Some clients take a 0 for no news, and keep the count that the stream began with.
    let cached = usage.cached.min(usage.prompt.saturating_sub(1));
    json!({
        "input_tokens": usage.prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated, "output_tokens_details": {"thinking_tokens": usage.reasoning},
        "server_tool_use": null,
    })
}

/// A message's has more fields than a delta's.
fn whole_usage(usage: Usage) -> Value {
    let mut usage = usage_of(usage);
    ["cache_creation", "inference_geo", "service_tier", "speed"]
        .into_iter()
        .for_each(|field| usage[field] = Value::Null);
    usage
}

impl Messages {
    /// About the block that comes next.
    fn emit(&mut self, kind: &str, field: Option<(&str, Value)>) {
        let index = self.message["content"].as_array().map_or(0, Vec::len);
        let mut frame = json!({"type": format!("content_block_{kind}"), "index": index});
        field.into_iter().for_each(|(name, value)| frame[name] = value);
        self.frames.push(frame);
    }

    fn add_block(&mut self, block: Value) {
        self.emit("stop", None);
        self.message["content"].as_array_mut().expect("it starts as a list").push(block);
    }

    fn begin(&mut self, kind: Kind) {
        self.close();
        let block = match kind {
            Kind::Thinking => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Kind::Text => json!({"type": "text", "text": "", "citations": null}),
        };
        self.emit("start", Some(("content_block", block)));
        self.open = Some((kind, String::new()));
    }

    fn write(&mut self, kind: Kind, text: &str) {
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.begin(kind);
        }
        self.open.iter_mut().for_each(|(_, all)| *all += text);
        let delta = match kind {
            Kind::Thinking => {
                json!({"type": "thinking_delta", "thinking": if self.hides_thinking { "" } else { text }})
            }
            Kind::Text => json!({"type": "text_delta", "text": text}),
        };
        self.emit("delta", Some(("delta", delta)));
    }

    fn close(&mut self) {
        match self.open.take() {
            Some((Kind::Text, text)) => self.add_block(json!({"type": "text", "text": text, "citations": null})),
            Some((Kind::Thinking, text)) => {
                let (shown, hidden) = if self.hides_thinking { ("", &text[..]) } else { (&text[..], "") };
                let signature = signature::seal(hidden);
                self.emit("delta", Some(("delta", json!({"type": "signature_delta", "signature": signature}))));
                self.add_block(json!({"type": "thinking", "thinking": shown, "signature": signature}));
            }
            None => {}
        }
    }

    fn call(&mut self, (id, call): &(String, ToolCall)) {
        self.close();
        let input = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
        // The client's tool will refuse it, and the model can then try again.
        let input = input.unwrap_or_else(|| json!({"invalid_json": call.arguments}));
        let mut block =
            json!({"type": "tool_use", "id": id.replace("call_", "toolu_"), "name": call.name, "input": {}});
        block["caller"] = json!({"type": "direct"});
        self.emit("start", Some(("content_block", block.clone())));
        self.emit("delta", Some(("delta", json!({"type": "input_json_delta", "partial_json": input.to_string()}))));
        block["input"] = input;
        self.add_block(block);
    }
}

impl Adapter for Messages {
    const ROUTE: &str = "/v1/messages";
    const NAME: &str = "message";
    const FORMAT: &str = "output_config.format";
    const OWN_FIELDS: &[&str] = &["stop_sequences", "output_config", "output_format"];

    fn read(_: &str, fields: &Fields, server: &Server, _: &Caller) -> Result<(Self, Choices)> {
        fields.refuse(&[
            ("mcp_servers", &[], "declare their tools, and run them yourself"),
            ("container", &[], "this server runs no code"),
            ("n", &[json!(1)], "send several requests"),
            ("reasoning_effort", &[], "use `output_config.effort`"),
        ])?;
        let mut choices =
            Choices::of_chat(fields, server, &input::conversation(fields, server.options.defaults.thinking)?)?;
        let request = &mut choices.each[0];
        if fields.flag("tool_choice.disable_parallel_tool_use", false)? {
            request.max_calls = Some(1);
        }
        let prompt = server.engine.model().count_tokens(&request.prompt)?;
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": server.engine.model().public_name(),
            "system_fingerprint": server.engine.setup().fingerprint, "content": [], "stop_reason": null,
            "stop_sequence": null, "stop_details": null, "container": null, "diagnostics": null,
            "usage": whole_usage(Usage { prompt, cached: 0, generated: 0, reasoning: 0 }),
        });
        let starts_thinking = request.prompt.is_thinking();
        let hides_thinking = *fields.at("thinking.display") == "omitted";
        Ok((Self { message, open: None, starts_thinking, hides_thinking, frames: Vec::new() }, choices))
    }

    fn logprob_bytes(&self) -> usize {
        0
    }

    fn first_frames(&mut self, _: &[Choice]) -> Vec<Value> {
        self.frames.push(json!({"type": "message_start", "message": self.message}));
        // At once, so that there is a block to send empty deltas to during the prefill.
        if self.starts_thinking {
            self.begin(Kind::Thinking);
        }
        std::mem::take(&mut self.frames)
    }

    fn frames(&mut self, _: usize, choice: &Choice, event: &Event, _: &Tokenizer) -> Vec<Value> {
        match event {
            Event::Piece(Piece::Reasoning(text)) => self.write(Kind::Thinking, text),
            Event::Piece(Piece::Text(text)) => self.write(Kind::Text, text),
            Event::Piece(Piece::Call(_)) => choice.calls.last().into_iter().for_each(|call| self.call(call)),
            Event::Finished(finish, stats) => {
                self.close();
                self.message["stop_sequence"] = json!(stats.stop_text);
                self.message["stop_reason"] = json!(match finish {
                    Finish::Stop if stats.stop_text.is_some() => "stop_sequence",
                    Finish::Stop => "end_turn",
                    Finish::ToolCalls => "tool_use",
                    Finish::ContextFull => "model_context_window_exceeded",
                    _ => "max_tokens",
                });
            }
            _ => {}
        }
        std::mem::take(&mut self.frames)
    }

    /// The SDKs pass no ping on to the program that is waiting.
    fn idle_frames(&mut self, _: &[Choice]) -> Vec<Value> {
        self.frames.push(json!({"type": "ping"}));
        if let Some((kind, _)) = self.open {
            self.write(kind, "");
        }
        std::mem::take(&mut self.frames)
    }

    fn last_frames(&mut self, usage: Usage) -> Vec<Value> {
        let fields = ["stop_reason", "stop_sequence", "stop_details", "container"];
        let delta = Value::from_iter(fields.map(|field| (field, self.message[field].clone())));
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage_of(usage)}),
            json!({"type": "message_stop"}),
        ]
    }

    fn error_frames(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error.anthropic_body()]
    }

    fn whole(&self, _: &[Choice], usage: Usage, _: &Tokenizer) -> Value {
        let mut message = self.message.clone();
        message["usage"] = whole_usage(usage);
        message
    }
}

/// Also of a conversation that would not fit the context.
pub async fn count_tokens(State(server): Shared, headers: HeaderMap, body: Body) -> Result<Json<Value>> {
    let mut received = body::receive(&headers, body, server.engine.allowance()).await?;
    let count = move || -> Result<_> {
        let text = received.text()?;
        let fields = Fields::within(&text, &mut received.lease)?;
        let conversation = input::conversation(&fields, server.options.defaults.thinking)?;
        let model = server.engine.model();
        let prompt = model.tokenizer().render(&conversation, model.longest_context())?;
        Ok(Json(json!({"input_tokens": model.count_tokens(&prompt)?})))
    };
    tokio::task::spawn_blocking(count).await?
}
