//! `/v1/responses`: a reply as items of output, and the frames that stream them.

mod background;
mod builtin;
mod input;
mod request;
pub mod routes;
mod stored;
mod tools;

use std::collections::HashMap;

pub use background::Background;
use moonwell_engine::{Event, Finish, Piece, Tokenizer, ToolCall};
use serde_json::{Value, json};

use self::stored::{DONE, Lookup, Record, VERSION, item_id};
use self::tools::{Declared, Tools};
use crate::adapter::{Adapter, Caller};
use crate::choice::{Choice, Usage, free_text};
use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};
use crate::requests::Choices;
use crate::{Server, memory};

pub struct Responses {
    /// The response object, with the items that are done.
    response: Value,
    /// If it is to be stored. Its own `response` is filled in last.
    record: Option<Record>,
    tools: HashMap<String, Declared>,
    open: Option<OpenItem>,
    /// If they were asked for, how many tokens have had their log-probabilities sent.
    logprobs: Option<usize>,
    frames: Vec<Value>,
    sequence: usize,
}

/// Reasoning or a message, while its text is coming.
struct OpenItem {
    id: String,
    is_reasoning: bool,
    text: String,
    logprobs: Vec<Value>,
}

impl OpenItem {
    fn kind(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(&self) -> Value {
        match self.is_reasoning {
            true => json!({"type": self.kind(), "text": self.text}),
            false => json!({"type": self.kind(), "text": self.text, "annotations": [], "logprobs": self.logprobs}),
        }
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        match self.is_reasoning {
            true => json!({"type": "reasoning", "id": self.id, "status": status, "summary": [], "content": content}),
            false => {
                json!({"type": "message", "id": self.id, "status": status, "role": "assistant", "content": content})
            }
        }
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

impl Responses {
    fn emit(&mut self, kind: &str, fields: Value) {
        self.frames.push(merged(json!({"type": format!("response.{kind}"), "sequence_number": self.sequence}), fields));
        self.sequence += 1;
    }

    fn emit_response(&mut self, kind: &str) -> Vec<Value> {
        self.emit(kind, json!({"response": self.response}));
        std::mem::take(&mut self.frames)
    }

    /// About the item that comes next in the output.
    fn emit_item(&mut self, kind: &str, fields: Value) {
        self.emit(kind, merged(json!({"output_index": list(&self.response["output"]).len()}), fields));
    }

    fn emit_part(&mut self, kind: &str, open: &OpenItem, fields: Value) {
        self.emit_item(kind, merged(json!({"item_id": open.id, "content_index": 0}), fields));
    }

    fn add_item(&mut self, item: Value) {
        self.emit_item("output_item.done", json!({"item": item}));
        self.response["output"].as_array_mut().expect("it starts as a list").push(item);
    }

    fn write(&mut self, is_reasoning: bool, text: &str, logprobs: Vec<Value>) {
        let mut open = self.open.take_if(|open| open.is_reasoning == is_reasoning).unwrap_or_else(|| {
            self.close("completed");
            let id = item_id(if is_reasoning { "rs" } else { "msg" }, &self.response);
            let open = OpenItem { id, is_reasoning, text: String::new(), logprobs: Vec::new() };
            self.emit_item("output_item.added", json!({"item": open.item("in_progress", &[])}));
            self.emit_part("content_part.added", &open, json!({"part": open.part()}));
            open
        });
        self.emit_part(&format!("{}.delta", open.kind()), &open, json!({"delta": text, "logprobs": logprobs}));
        open.text += text;
        open.logprobs.extend(logprobs);
        self.open = Some(open);
    }

    fn close(&mut self, status: &str) {
        let Some(open) = self.open.take() else { return };
        self.emit_part(&format!("{}.done", open.kind()), &open, json!({"text": open.text, "logprobs": open.logprobs}));
        self.emit_part("content_part.done", &open, json!({"part": open.part()}));
        self.add_item(open.item(status, &[open.part()]));
    }

    fn call(&mut self, (call_id, call): &(String, ToolCall)) {
        self.close("completed");
        let tool =
            self.tools.get(&call.name).cloned().unwrap_or(Declared { name: json!(call.name), ..Declared::default() });
        let (kind, field, text) = if tool.is_custom {
            ("custom_tool_call", "input", free_text(call))
        } else {
            ("function_call", "arguments", call.arguments.clone())
        };
        let id = item_id("fc", &self.response);
        if let Some(item) = builtin::call(&call.name, &call.arguments).filter(|_| tool.is_builtin) {
            let item = merged(item, json!({"id": id, "call_id": call_id}));
            self.emit_item("output_item.added", json!({"item": item}));
            return self.add_item(item);
        }
        let mut item =
            json!({"type": kind, "id": id, "call_id": call_id, "name": tool.name, field: "", "status": "in_progress"});
        if !tool.namespace.is_null() {
            item["namespace"] = tool.namespace;
        }
        self.emit_item("output_item.added", json!({"item": item}));
        self.emit_item(&format!("{kind}_{field}.delta"), json!({"item_id": id, "delta": text}));
        self.emit_item(&format!("{kind}_{field}.done"), json!({"item_id": id, "name": tool.name, field: text}));
        self.add_item(merged(item, json!({field: text, "status": "completed"})));
    }

    fn take_record(&mut self) -> Option<Record> {
        self.record.take().map(|record| Record { response: self.response.clone(), ..record })
    }

    /// The API has no event for this, so it ends as any other that is not complete.
    fn cancel(&mut self) -> Vec<Value> {
        self.close("incomplete");
        self.response["status"] = json!("cancelled");
        self.emit_response("incomplete")
    }

    fn finished(&self, usage: Usage) -> Value {
        let usage = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        });
        merged(self.response.clone(), json!({"usage": usage}))
    }
}

impl Adapter for Responses {
    const ROUTE: &str = "/v1/responses";
    const NAME: &str = "response";
    const FORMAT: &str = request::FORMAT;

    fn read(_: &str, fields: &Fields, server: &Server, caller: &Caller) -> Result<(Self, Choices)> {
        request::refuse_unsupported(fields, server)?;
        let mut tools = Tools::read(fields)?;
        let mut lookup = Lookup::new(server, &caller.owner);
        let items = request::items(fields, &mut lookup)?;
        let mut choices =
            Choices::of_chat(fields, server, &request::conversation(fields, server, &items, &mut tools)?)?;
        let asked = &mut choices.each[0];
        let included: Vec<&str> = fields.get("include", "a list of texts")?.unwrap_or_default();
        let logprobs = (asked.top_logprobs > 0 || included.contains(&"message.output_text.logprobs")).then_some(0);
        let mut response = request::response(fields, server, asked, &tools)?;
        if let Some(resumed) = &caller.resumed {
            (response, asked.sampling.seed) = resumed.clone();
        }
        let record = (response["store"] == true || response["background"] == true).then(|| Record {
            version: VERSION,
            owner: caller.owner.clone(),
            journal: None,
            request: request::standalone(fields, items),
            response: Value::Null,
        });
        let tools = tools.declared;
        Ok((Self { response, record, tools, open: None, logprobs, frames: Vec::new(), sequence: 0 }, choices))
    }

    /// The last frames repeat them several times.
    fn logprob_bytes(&self) -> usize {
        if self.logprobs.is_some() { 8000 } else { 0 }
    }

    fn echo_bytes(&self) -> usize {
        let stored = self.record.as_ref().map_or(0, |record| record.request.get().len());
        // It is written from two copies, and its images are held besides.
        memory::of_parsing(&self.response.to_string()) + 4 * stored
    }

    fn first_frames(&mut self, _: &[Choice]) -> Vec<Value> {
        ["created", "in_progress"].into_iter().flat_map(|kind| self.emit_response(kind)).collect()
    }

    fn frames(&mut self, _: usize, choice: &Choice, event: &Event, tokenizer: &Tokenizer) -> Vec<Value> {
        match event {
            Event::Piece(Piece::Reasoning(text)) => self.write(true, text, Vec::new()),
            Event::Piece(Piece::Text(text)) => {
                let unsent = self.logprobs.as_mut().map(|sent| std::mem::replace(sent, choice.tokens.len()));
                self.write(false, text, unsent.map(|from| choice.logprobs(tokenizer, from)).unwrap_or_default());
            }
            Event::Piece(Piece::Call(_)) => choice.calls.last().into_iter().for_each(|call| self.call(call)),
            Event::Finished(finish, _) => {
                let is_cut = !matches!(finish, Finish::Stop | Finish::ToolCalls);
                let status = if is_cut { "incomplete" } else { "completed" };
                self.close(status);
                self.response["status"] = json!(status);
                self.response["incomplete_details"] = json!(is_cut.then(|| json!({"reason": "max_output_tokens"})));
            }
            _ => {}
        }
        std::mem::take(&mut self.frames)
    }

    /// Clients take this for the response so far. The request's own fields, which may be long, are left out.
    fn idle_frames(&mut self, _: &[Choice]) -> Vec<Value> {
        let open = self.open.iter().map(|open| open.item("in_progress", &[open.part()]));
        let output = Value::from_iter(list(&self.response["output"]).iter().cloned().chain(open));
        let brief = merged(self.response.clone(), json!({"instructions": null, "tools": [], "output": output}));
        // A background response's numbers must not depend on how long it took, so this repeats the last.
        self.sequence -= usize::from(self.response["background"] == true);
        self.emit("in_progress", json!({"response": brief}));
        std::mem::take(&mut self.frames)
    }

    fn last_frames(&mut self, usage: Usage) -> Vec<Value> {
        self.response = self.finished(usage);
        self.emit_response(if self.response["status"] == "completed" { "completed" } else { "incomplete" })
    }

    fn error_frames(&mut self, error: &ApiError) -> Vec<Value> {
        self.close("incomplete");
        self.response["status"] = json!("failed");
        self.response["error"] = json!({"code": "server_error", "message": error.message});
        self.emit_response("failed")
    }

    fn whole(&self, _: &[Choice], usage: Usage, _: &Tokenizer) -> Value {
        self.finished(usage)
    }

    fn store(&mut self, server: &Server, usage: Usage) {
        let response = self.finished(usage);
        self.record.take().map(|record| Record { response, ..record }.write(server, DONE, &[]));
    }
}
