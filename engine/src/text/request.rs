//! The fields of a chat request that shape the prompt. Others are ignored.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, Result};

#[derive(Deserialize)]
pub struct ChatRequest<'a> {
    #[serde(borrow)]
    pub messages: Vec<Message<'a>>,
    tools: Option<&'a RawValue>,
    pub tool_choice: Option<Value>,
    pub response_format: Option<ResponseFormat<'a>>,
    thinking: Option<Thinking>,
    reasoning_effort: Option<String>,
}

#[derive(Deserialize)]
struct Thinking {
    #[serde(rename = "type")]
    kind: Option<String>,
    effort: Option<String>,
}

#[derive(Deserialize)]
pub struct ResponseFormat<'a> {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(borrow)]
    pub json_schema: Option<JsonSchema<'a>>,
}

#[derive(Deserialize)]
pub struct JsonSchema<'a> {
    #[serde(borrow)]
    pub schema: &'a RawValue,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
pub struct Message<'a> {
    pub role: Role,
    name: Option<String>,
    #[serde(default)]
    content: Value,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    #[serde(borrow)]
    tool_calls: Option<Vec<Call<'a>>>,
    pub tool_call_id: Option<String>,
    tools: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub struct Call<'a> {
    pub id: Option<String>,
    #[serde(borrow)]
    pub function: Function<'a>,
}

#[derive(Deserialize)]
pub struct Function<'a> {
    pub name: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

pub enum Part<'a> {
    Text(&'a str),
    Image { url: &'a str },
}

pub fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::Request(format!("the chat request is not valid: {cause}"))
}

fn filled(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

fn listed(tools: Option<&RawValue>) -> Result<Option<&RawValue>> {
    let Some(tools) = tools else { return Ok(None) };
    let list: Vec<&RawValue> = serde_json::from_str(tools.get()).map_err(|_| invalid("tools must be an array"))?;
    Ok((!list.is_empty()).then_some(tools))
}

impl<'a> ChatRequest<'a> {
    pub fn parse(body: &'a str) -> Result<Self> {
        let request: Self = serde_json::from_str(body).map_err(invalid)?;
        if request.messages.is_empty() { Err(invalid("messages is empty")) } else { Ok(request) }
    }

    pub fn tools(&self) -> Result<Option<&RawValue>> {
        listed(self.tools)
    }

    /// `None` when thinking is off.
    pub fn effort(&self, default: &str) -> Result<Option<&'static str>> {
        let kind = self.thinking.as_ref().and_then(|thinking| thinking.kind.as_deref());
        let nested = self.thinking.as_ref().and_then(|thinking| thinking.effort.as_deref());
        let general = self.reasoning_effort.as_deref().or(nested).unwrap_or(default);
        let effort = match (kind, general) {
            (Some("disabled"), _) | (None, "none") => return Ok(None),
            (Some("enabled"), "none") => nested.unwrap_or("max"),
            (None | Some("enabled"), _) => nested.unwrap_or(general),
            (Some(other), _) => return Err(invalid(format!("thinking.type is {other:?}, not enabled or disabled"))),
        };
        match effort {
            "minimal" | "low" => Ok(Some("low")),
            "medium" | "high" => Ok(Some("high")),
            "xhigh" | "max" => Ok(Some("max")),
            other => Err(invalid(format!(
                "reasoning_effort is {other:?}, not none, minimal, low, medium, high, xhigh or max"
            ))),
        }
    }
}

impl Message<'_> {
    pub fn role_name(&self) -> &'static str {
        ["system", "user", "assistant", "tool"][self.role as usize]
    }

    pub fn name(&self) -> Option<&str> {
        filled(&self.name)
    }

    pub fn reasoning(&self) -> &str {
        filled(&self.reasoning_content).or(filled(&self.reasoning)).unwrap_or_default()
    }

    pub fn calls(&self) -> &[Call<'_>] {
        self.tool_calls.as_deref().unwrap_or_default()
    }

    pub fn tools(&self) -> Result<Option<&RawValue>> {
        listed(self.tools)
    }

    pub fn parts(&self) -> Result<Vec<Part<'_>>> {
        let parts = match &self.content {
            Value::Null => return Ok(Vec::new()),
            Value::String(text) => return Ok(vec![Part::Text(text)]),
            Value::Array(parts) => parts,
            _ => return Err(invalid("a message's content must be a string, an array of parts, or null")),
        };
        let parts = parts.iter().map(|part| {
            let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
            match (part["type"].as_str(), part["text"].as_str(), url) {
                (Some("text"), Some(text), _) => Ok(Part::Text(text)),
                (Some("image_url"), _, Some(url)) if matches!(self.role, Role::User | Role::Tool) => {
                    Ok(Part::Image { url })
                }
                _ => Err(invalid("a part of content must be text, or an image_url from a user or a tool")),
            }
        });
        parts.collect()
    }
}

impl Function<'_> {
    /// JSON text, or what was meant as that. Some clients send the object itself instead of a string.
    pub fn arguments(&self) -> Result<String> {
        match self.arguments.map(RawValue::get) {
            Some(quoted) if quoted.starts_with('"') => serde_json::from_str(quoted).map_err(invalid),
            other => Ok(other.unwrap_or_default().into()),
        }
    }
}
