//! A response's input, as the messages of a conversation.

use std::borrow::Cow;

use moonwell_engine::Image;
use moonwell_engine::conversation::{Call, Content, Message, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use super::builtin;
use super::tools::{Tools, flat_name};
use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};

/// An assistant's reasoning, text and calls are separate items here, and one message in a conversation.
enum Item {
    Whole(Message),
    Reasoning(String),
    Answer(Vec<Content>),
    Call(Call),
}

/// How the types start of what a tool that OpenAI runs left in the history. The answer that followed has the gist.
const HOSTED: [&str; 5] = ["web_search_", "file_search_", "code_interpreter_", "image_generation_", "mcp_"];

pub fn items(fields: &Fields) -> Result<Cow<'_, [Value]>> {
    match fields.at("input") {
        Value::String(text) => Ok(vec![json!({"role": "user", "content": text})].into()),
        Value::Array(items) if !items.is_empty() => Ok(items.into()),
        _ => Err(invalid("must be a text, or a list of at least one item")),
    }
}

pub fn messages(fields: &Fields, items: &[Value], tools: &mut Tools) -> Result<Vec<Message>> {
    let instructions = fields.get::<&str>("instructions", "a text")?;
    let mut messages: Vec<_> = instructions.into_iter().map(|text| Message::new(Role::System, text)).collect();
    for item in items {
        let kind = item["type"].as_str().unwrap_or("message");
        let is_hosted = HOSTED.iter().any(|start| kind.starts_with(start)) || item["execution"] == "server";
        if !is_hosted && kind != "additional_tools" {
            Item::read(kind, item)?.add_to(&mut messages);
        }
        if ["additional_tools", "tool_search_output"].contains(&kind) {
            let tools = Some(tools.add_all(&item["tools"], true)?).filter(|tools| !tools.is_empty());
            messages.extend(tools.map(|tools| Message { role: Role::System, tools, ..Message::default() }));
        }
    }
    Ok(messages)
}

fn invalid(fault: impl std::fmt::Display) -> ApiError {
    ApiError::field("input", fault)
}

impl Item {
    fn read(kind: &str, item: &Value) -> Result<Self> {
        let call_id = item["call_id"].as_str().or(item["id"].as_str()).map(String::from);
        let result = |content| {
            Self::Whole(Message { role: Role::Tool, call_id: call_id.clone(), content, ..Message::default() })
        };
        if let Some((name, arguments)) =
            kind.strip_suffix("_call").and_then(|name| Some((name, builtin::arguments(name, item)?)))
        {
            return Ok(Self::Call(Call { id: call_id, name: name.into(), arguments: arguments.to_string() }));
        }
        Ok(match kind {
            "message" => message(item)?,
            "reasoning" => Self::Reasoning(reasoning(item)),
            "function_call" => Self::Call(call(item, &item["arguments"])?),
            "custom_tool_call" => Self::Call(call(item, &json!({"input": item["input"]}))?),
            "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" => {
                result(content(&item["output"], "output")?)
            }
            "shell_call_output" => result(vec![Content::Text(item["output"].to_string())]),
            "apply_patch_call_output" => {
                let said = [&item["status"], &item["output"]].into_iter().filter_map(Value::as_str);
                result(vec![Content::Text(said.collect::<Vec<_>>().join("\n"))])
            }
            "tool_search_output" => {
                let names = Value::from_iter(list(&item["tools"]).iter().map(|tool| tool["name"].clone()));
                result(vec![Content::Text(format!("Found: {names}"))])
            }
            other => return Err(invalid(format!("has an item of type {other:?}, which is not supported"))),
        })
    }

    fn add_to(self, messages: &mut Vec<Message>) {
        match self {
            Self::Whole(message) => messages.push(message),
            Self::Reasoning(text) => open_message(messages, |_| false).reasoning += &text,
            Self::Answer(content) => open_message(messages, |last| last.content.is_empty()).content.extend(content),
            Self::Call(call) => open_message(messages, |_| true).calls.push(call),
        }
    }
}

/// The assistant's message that an item joins: the last one if it `has_room`, or else a new one. Results answer the
/// calls of the message before them, so one with calls takes everything.
fn open_message(messages: &mut Vec<Message>, has_room: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && (has_room(last) || !last.calls.is_empty())) {
        messages.push(Message { role: Role::Assistant, ..Message::default() });
    }
    messages.last_mut().expect("there is one now")
}

fn message(item: &Value) -> Result<Item> {
    let role =
        Role::deserialize(&item["role"]).map_err(|cause| invalid(format!("has a message with a bad role: {cause}")))?;
    if let Some(field) = ["tools", "tool_calls", "partial", "prefix"]
        .into_iter()
        .find(|field| !item[field].is_null() && item[field] != false)
    {
        return Err(invalid(format!("has a message with `{field}`, which only /v1/chat/completions takes")));
    }
    let content = content(&item["content"], "content")?;
    Ok(if role == Role::Assistant {
        Item::Answer(content)
    } else {
        Item::Whole(Message { role, content, ..Message::default() })
    })
}

fn reasoning(item: &Value) -> String {
    let parts = Some(list(&item["content"])).filter(|parts| !parts.is_empty()).unwrap_or(list(&item["summary"]));
    parts.iter().filter_map(|part| part["text"].as_str()).collect()
}

fn call(item: &Value, arguments: &Value) -> Result<Call> {
    if !item["name"].is_string() {
        return Err(invalid("has a call with no name"));
    }
    let arguments = match arguments {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        object => object.to_string(),
    };
    Ok(Call {
        id: item["call_id"].as_str().map(String::from),
        name: flat_name(&item["namespace"], &item["name"]),
        arguments,
    })
}

fn content(value: &Value, field: &str) -> Result<Vec<Content>> {
    match value {
        Value::String(text) => Ok(vec![Content::Text(text.clone())]),
        Value::Array(parts) => parts.iter().map(part).collect(),
        _ => Err(invalid(format!("has an item whose {field} is missing, or neither a text nor a list of parts"))),
    }
}

fn part(part: &Value) -> Result<Content> {
    let text = |value: &Value| {
        value
            .as_str()
            .map(String::from)
            .ok_or_else(|| invalid(format!("has a part of type {} with nothing in it", part["type"])))
    };
    Ok(match part["type"].as_str() {
        Some("input_text" | "output_text" | "text") => Content::Text(text(&part["text"])?),
        Some("refusal") => Content::Text(text(&part["refusal"])?),
        Some("input_image") => {
            Content::Image(Image::from_url(&text(part["image_url"].get("url").unwrap_or(&part["image_url"]))?)?.into())
        }
        Some("input_file") => {
            Content::from_file(part["filename"].as_str(), part["file_data"].as_str().unwrap_or_default())?
        }
        _ => return Err(invalid(format!("has a part of type {}, which is not supported", part["type"]))),
    })
}
