//! A request for a response: its conversation, with whatever it names of stored ones, and the object that it starts.

use moonwell_engine::Request;
use moonwell_engine::conversation::{Conversation, ResponseFormat, ThinkingFields, ToolChoice};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::input;
use super::stored::Lookup;
use super::tools::Tools;
use crate::Server;
use crate::choice::number;
use crate::error::Result;
use crate::fields::Fields;
use crate::random::new_id;

pub const FORMAT: &str = "text.format";

pub fn refuse_unsupported(fields: &Fields, server: &Server) -> Result<()> {
    let whole = "use `previous_response_id`, or send the whole conversation in `input`";
    if server.is_offline {
        fields.refuse(&["background", "previous_response_id"].map(|name| (name, &[][..], "a batch stores nothing")))?;
    }
    fields.refuse(&[
        ("conversation", &[], whole),
        ("prompt", &[], whole),
        ("context_management", &[], whole),
        ("truncation", &[json!("disabled")], "shorten the input yourself"),
        ("moderation", &[], "leave it out"),
        ("n", &[json!(1)], "send several requests"),
        ("messages", &[], "use `input`"),
        ("system", &[], "use `instructions`"),
        ("continue_final_message", &[], "use /v1/chat/completions"),
    ])
}

/// Those of the previous response, and then the request's own, with each reference replaced by its item.
pub fn items(fields: &Fields, lookup: &mut Lookup) -> Result<Vec<Value>> {
    let previous = fields.get::<&str>("previous_response_id", "a response's id")?.filter(|id| !id.is_empty());
    let mut items = previous.map_or(Ok(Vec::new()), |id| lookup.conversation(id))?;
    for item in input::items(fields)?.iter() {
        let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
        items.push(match item["id"].as_str().filter(|_| is_reference) {
            Some(id) => lookup.item(id)?,
            None => item.clone(),
        });
    }
    Ok(items)
}

pub fn conversation(fields: &Fields, server: &Server, items: &[Value], tools: &mut Tools) -> Result<Conversation> {
    let thinking = ThinkingFields::deserialize(fields.all()).unwrap_or_default();
    Ok(Conversation {
        messages: input::messages(fields, items, tools)?,
        tools: std::mem::take(&mut tools.functions),
        tool_choice: ToolChoice::from_openai(fields.at("tool_choice"))?,
        format: fields.raw(FORMAT).map_or(Ok(ResponseFormat::Text), |format| ResponseFormat::from_openai(&format))?,
        thinking: thinking.effort(server.options.defaults.thinking)?,
        continues_last: false,
    })
}

/// The same request, needing no other response.
pub fn standalone(fields: &Fields, items: Vec<Value>) -> Box<RawValue> {
    let others = fields.all().as_object().into_iter().flatten();
    let others = others.filter(|(name, _)| !["input", "previous_response_id"].contains(&&name[..]));
    let mut request = Value::from_iter(others.map(|(name, value)| (name, value.clone())));
    request["input"] = items.into();
    to_raw_value(&request).expect("it is JSON")
}

/// With no output yet.
pub fn response(fields: &Fields, server: &Server, request: &Request, tools: &Tools) -> Result<Value> {
    let given = |name| fields.at(name);
    let or = |name, default| if given(name).is_null() { default } else { given(name).clone() };
    Ok(json!({
        "id": new_id("resp_"), "object": "response", "created_at": crate::now(),
        "model": server.engine.model().public_name(), "system_fingerprint": server.engine.setup().fingerprint,
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
        "store": !request.is_private && !server.is_offline, "background": fields.flag("background", false)?,
        "previous_response_id": given("previous_response_id"),
        "instructions": given("instructions"), "metadata": given("metadata"), "reasoning": given("reasoning"),
        "text": or("text", json!({"format": {"type": "text"}})),
        "tools": tools.active, "tool_choice": or("tool_choice", json!("auto")),
        "parallel_tool_calls": or("parallel_tool_calls", json!(true)), "max_output_tokens": request.max_tokens,
        "temperature": number(request.sampling.temperature), "top_p": number(request.sampling.top_p),
    }))
}
