//! A response's tools, as the functions that the model knows.

use std::collections::HashMap;

use moonwell_engine::conversation::Tool;
use serde_json::{Value, json};

use super::builtin;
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
    pub is_builtin: bool,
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
        tools.functions = tools.add_all(fields.at("tools"), false)?;
        tools.active = list(fields.at("tools")).iter().filter(|tool| !is_hosted(tool)).cloned().collect();
        Ok(tools)
    }

    /// A search may find a tool again, and it is then left out if `skips_known`.
    pub fn add_all(&mut self, tools: &Value, skips_known: bool) -> Result<Vec<Tool>> {
        let mut functions = Vec::new();
        for tool in list(tools).iter().filter(|tool| !is_hosted(tool)) {
            let inner = tool["tools"].as_array().filter(|_| tool["type"] == "namespace");
            let namespace = inner.map_or(&Value::Null, |_| &tool["name"]);
            for tool in inner.map_or(std::slice::from_ref(tool), Vec::as_slice) {
                let (function, declared) = read(namespace, tool)?;
                if self.declared.insert(function.name.clone(), declared).is_none() || !skips_known {
                    functions.push(function);
                }
            }
        }
        Ok(functions)
    }
}

fn read(namespace: &Value, tool: &Value) -> Result<(Tool, Declared)> {
    let kind = tool["type"].as_str().unwrap_or_default();
    let is_builtin = builtin::field(kind).is_some();
    let name = json!(flat_name(namespace, &tool["name"]));
    let function = match kind {
        _ if is_builtin => {
            let declared = builtin::declaration(tool);
            Tool::function(&tool["type"], &declared, &declared["parameters"])?
        }
        "function" | "custom" if !tool["name"].is_string() || name.as_str().map(str::len) > Some(LONGEST_NAME) => {
            return Err(ApiError::field("tools", format!("must each have a name, of at most {LONGEST_NAME} bytes")));
        }
        "function" => Tool::function(&name, tool, &tool["parameters"])?,
        "custom" => Tool::custom(&name, tool)?,
        _ => {
            let message = format!("has one of type {}, which is not supported; declare it as a function", tool["type"]);
            return Err(ApiError::field("tools", message));
        }
    };
    let is_custom = function.is_custom;
    Ok((function, Declared { name: tool["name"].clone(), namespace: namespace.clone(), is_custom, is_builtin }))
}
