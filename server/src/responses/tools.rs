//! A response's tools, as the functions that the model knows.

use std::collections::HashMap;

use moonwell_engine::conversation::{Tool, ToolChoice};
use serde_json::value::to_raw_value;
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

#[derive(Default)]
pub struct Tools {
    pub functions: Vec<Tool>,
    pub declared: HashMap<String, Declared>,
    /// As the client wrote them, less those that are left out.
    pub active: Vec<Value>,
}

pub fn flat_name(namespace: &Value, name: &Value) -> String {
    [namespace, name].map(Value::as_str).into_iter().flatten().collect::<Vec<_>>().join("__")
}

/// Whether OpenAI itself would run it. Clients send such tools unasked, and do without their results.
fn is_hosted(tool: &Value) -> bool {
    match tool["type"].as_str().unwrap_or_default() {
        "file_search" | "code_interpreter" | "image_generation" | "mcp" => true,
        "tool_search" => tool["execution"] != "client",
        "shell" => tool["environment"]["type"].as_str().is_some_and(|kind| kind.starts_with("container")),
        kind => kind.starts_with("web_search"),
    }
}

impl Tools {
    pub fn read(fields: &Fields) -> Result<Self> {
        fields.get::<Vec<serde::de::IgnoredAny>>("tools", "a list")?;
        let mut tools = Self::default();
        for tool in list(fields.at("tools")).iter().filter(|tool| !is_hosted(tool)) {
            match tool["tools"].as_array().filter(|_| tool["type"] == "namespace") {
                Some(inner) => inner.iter().try_for_each(|inner| tools.add(&tool["name"], inner))?,
                None => tools.add(&Value::Null, tool)?,
            }
            tools.active.push(tool.clone());
        }
        Ok(tools)
    }

    fn add(&mut self, namespace: &Value, tool: &Value) -> Result<()> {
        let is_custom = tool["type"] == "custom";
        let name = flat_name(namespace, &tool["name"]);
        if !is_custom && tool["type"] != "function" {
            let message = format!("has one of type {}, which is not supported; declare it as a function", tool["type"]);
            return Err(ApiError::field("tools", message));
        } else if !tool["name"].is_string() || name.len() > LONGEST_NAME {
            return Err(ApiError::field("tools", format!("must each have a name, of at most {LONGEST_NAME} bytes")));
        }
        let given = ["description", "parameters", "strict"].into_iter().filter(|key| !tool[key].is_null());
        let mut function = Value::from_iter(given.map(|key| (key, tool[key].clone())).chain([("name", json!(name))]));
        if is_custom {
            let grammar =
                tool["format"]["definition"].as_str().map(|grammar| format!("It follows this grammar:\n{grammar}"));
            let input = json!({"type": "string", "description": grammar.unwrap_or("Free text.".into())});
            function["parameters"] = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
        }
        let json = to_raw_value(&json!({"type": "function", "function": function})).expect("it is JSON already");
        self.functions.push(Tool::new(json)?);
        self.declared.insert(name, Declared { name: tool["name"].clone(), namespace: namespace.clone(), is_custom });
        Ok(())
    }
}

pub fn choice(fields: &Fields) -> Result<ToolChoice> {
    match fields.at("tool_choice") {
        named if named["name"].is_string() => Ok(ToolChoice::Function(flat_name(&named["namespace"], &named["name"]))),
        other => Ok(ToolChoice::from_openai(other)?),
    }
}
