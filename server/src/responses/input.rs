//! A request for a response, as the chat request that it stands for.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};

const LONGEST_NAME: usize = 256;

/// The model knows only functions, each by one name. This is what the client declared under that name.
#[derive(Clone, Default)]
pub struct Declared {
    pub name: Value,
    pub namespace: Value,
    /// It takes free text, which the model gives as the one argument `input`.
    pub is_custom: bool,
}

fn flat_name(namespace: &Value, name: &Value) -> String {
    [namespace, name].map(Value::as_str).into_iter().flatten().collect::<Vec<_>>().join("__")
}

/// Tools that OpenAI itself would run, such as web search, are left out: the model then never calls them.
pub fn tools(fields: &Fields) -> Result<(Vec<Value>, HashMap<String, Declared>)> {
    let (mut functions, mut declared) = (Vec::new(), HashMap::new());
    fields.get::<Vec<serde::de::IgnoredAny>>("tools", "a list")?;
    let grouped = list(fields.at("tools")).iter().flat_map(|tool| match tool["type"] == "namespace" {
        true => list(&tool["tools"]).iter().map(|inner| (&tool["name"], inner)).collect(),
        false => vec![(&Value::Null, tool)],
    });
    for (namespace, tool) in grouped.filter(|(_, tool)| tool["type"] == "function" || tool["type"] == "custom") {
        if tool["name"].as_str().is_none_or(|name| name.len() + namespace.as_str().map_or(0, str::len) > LONGEST_NAME) {
            return Err(ApiError::field("tools", format!("must each have a name, of at most {LONGEST_NAME} bytes")));
        }
        let (name, is_custom) = (flat_name(namespace, &tool["name"]), tool["type"] == "custom");
        let given = ["description", "parameters", "strict"].into_iter().filter(|key| !tool[key].is_null());
        let mut function = Value::from_iter(given.map(|key| (key, tool[key].clone())).chain([("name", json!(name))]));
        if is_custom {
            let grammar =
                tool["format"]["definition"].as_str().map(|grammar| format!("It follows this grammar:\n{grammar}"));
            let input = json!({"type": "string", "description": grammar.unwrap_or("Free text.".into())});
            function["parameters"] = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
        }
        functions.push(json!({"type": "function", "function": function}));
        declared.insert(name, Declared { name: tool["name"].clone(), namespace: namespace.clone(), is_custom });
    }
    Ok((functions, declared))
}

pub fn tool_choice(fields: &Fields) -> Value {
    match fields.at("tool_choice") {
        named if named["name"].is_string() => {
            json!({"function": {"name": flat_name(&named["namespace"], &named["name"])}})
        }
        other => other.clone(),
    }
}

/// As a chat's `response_format`.
pub fn format(fields: &Fields) -> Option<Value> {
    let format = Some(fields.at("text.format")).filter(|format| !format.is_null())?;
    Some(json!({"type": format["type"], "json_schema": format.get("schema").map(|schema| json!({"schema": schema}))}))
}

fn content(value: &Value) -> Result<Value> {
    let parts = match value {
        Value::String(text) => return Ok(json!([{"type": "text", "text": text}])),
        Value::Array(parts) => parts,
        other => return Ok(other.clone()),
    };
    let parts = parts.iter().map(|part| match part["type"].as_str() {
        Some("input_text" | "output_text" | "text") => Ok(json!({"type": "text", "text": part["text"]})),
        Some("refusal") => Ok(json!({"type": "text", "text": part["refusal"]})),
        Some("input_image") => Ok(json!({"type": "image_url", "image_url": part["image_url"]})),
        _ => Err(ApiError::field("input", format!("has a part of type {}, which is not supported", part["type"]))),
    });
    parts.collect()
}

/// Reasoning, text and calls are separate items here, and one message in a chat.
pub fn messages(fields: &Fields) -> Result<Vec<Value>> {
    let instructions = fields.get::<&str>("instructions", "a text")?;
    let mut messages: Vec<_> = instructions.iter().map(|text| json!({"role": "system", "content": text})).collect();
    let items = match fields.at("input") {
        text @ Value::String(_) => &[json!({"role": "user", "content": text})][..],
        Value::Array(items) if !items.is_empty() => items,
        _ => return Err(ApiError::field("input", "must be a text, or a list of at least one item")),
    };
    for item in items {
        let call = |arguments: Value| {
            let function = json!({"name": flat_name(&item["namespace"], &item["name"]), "arguments": arguments});
            json!([{"id": item["call_id"], "function": function}])
        };
        let (field, value) = match item["type"].as_str().unwrap_or("message") {
            "message" if item["role"] == "assistant" => ("content", content(&item["content"])?),
            "reasoning" => {
                let parts =
                    Some(list(&item["content"])).filter(|parts| !parts.is_empty()).unwrap_or(list(&item["summary"]));
                ("reasoning_content", json!(parts.iter().filter_map(|part| part["text"].as_str()).collect::<String>()))
            }
            "function_call" => ("tool_calls", call(item["arguments"].clone())),
            "custom_tool_call" => ("tool_calls", call(json!({"input": item["input"]}))),
            "message" => {
                messages.push(json!({"role": item["role"], "content": content(&item["content"])?}));
                continue;
            }
            "function_call_output" | "custom_tool_call_output" => {
                messages.push(
                    json!({"role": "tool", "tool_call_id": item["call_id"], "content": content(&item["output"])?}),
                );
                continue;
            }
            other => {
                return Err(ApiError::field("input", format!("has an item of type {other:?}, which is not supported")));
            }
        };
        // Results answer the calls of the message before them, so nothing may come between.
        let fits = |last: &Value| {
            let is_open = field == "tool_calls" || (field == "content" && last["content"].is_null());
            last["role"] == "assistant" && (is_open || !list(&last["tool_calls"]).is_empty())
        };
        if !messages.last().is_some_and(fits) {
            messages.push(json!({"role": "assistant"}));
        }
        let last = messages.len() - 1;
        match (&mut messages[last][field], value) {
            (Value::Array(known), Value::Array(more)) => known.extend(more),
            (Value::String(known), Value::String(more)) => *known += &more,
            (place, value) => *place = value,
        }
    }
    Ok(messages)
}
