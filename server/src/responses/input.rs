//! A response's input, as the messages of a conversation.

use std::borrow::Cow;

use moonwell_engine::Image;
use moonwell_engine::conversation::{Call, Content, Message, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::flat_name;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};

/// An assistant's reasoning, text and calls are separate items here, and one message in a conversation.
enum Item {
    Whole(Message),
    Reasoning(String),
    Answer(Vec<Content>),
    Call(Call),
}

pub fn items(fields: &Fields) -> Result<Cow<'_, [Value]>> {
    match fields.at("input") {
        Value::String(text) => Ok(vec![json!({"role": "user", "content": text})].into()),
        Value::Array(items) if !items.is_empty() => Ok(items.into()),
        _ => Err(invalid("must be a text, or a list of at least one item")),
    }
}

pub fn messages(fields: &Fields, items: &[Value]) -> Result<Vec<Message>> {
    let instructions = fields.get::<&str>("instructions", "a text")?;
    let mut messages: Vec<_> = instructions.into_iter().map(|text| Message::new(Role::System, text)).collect();
    items.iter().try_for_each(|item| Item::read(item).map(|item| item.add_to(&mut messages)))?;
    Ok(messages)
}

fn invalid(fault: impl std::fmt::Display) -> ApiError {
    ApiError::field("input", fault)
}

impl Item {
    fn read(item: &Value) -> Result<Self> {
        Ok(match item["type"].as_str().unwrap_or("message") {
            "message" => message(item)?,
            "reasoning" => Self::Reasoning(reasoning(item)),
            "function_call" => Self::Call(call(item, &item["arguments"])?),
            "custom_tool_call" => Self::Call(call(item, &json!({"input": item["input"]}))?),
            "function_call_output" | "custom_tool_call_output" => {
                let call_id = item["call_id"].as_str().map(String::from);
                let content = content(&item["output"], "output")?;
                Self::Whole(Message { role: Role::Tool, call_id, content, ..Message::default() })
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
        _ => return Err(invalid(format!("has a part of type {}, which is not supported", part["type"]))),
    })
}
