//! A chat as every front end gives it, whatever its wire format.

use std::collections::HashSet;
use std::str::FromStr;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

pub use super::openai::ThinkingFields;
use super::schema;
use crate::error::{Error, Result};
use crate::image::Image;

/// A call's name is repeated in each of its results, so a long one could fill any memory.
pub(super) const LONGEST_TOOL_NAME: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub format: ResponseFormat,
    /// `None` when thinking is off.
    pub thinking: Option<Effort>,
    /// The last message is the assistant's, and the reply goes on from its end.
    pub continues_last: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub name: Option<String>,
    pub content: Vec<Content>,
    /// An assistant's.
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// A tool's: the call that it answers.
    pub call_id: Option<String>,
    /// A system message's, in place of content: more tools, from here on.
    pub tools: Vec<Tool>,
}

#[derive(Clone, Debug)]
pub enum Content {
    Text(String),
    Image(Arc<Image>),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// JSON text, or what was meant as that.
    pub arguments: String,
}

/// A function, as OpenAI's chats declare one. It stays JSON as it was written, which the prompt spells out.
#[derive(Clone, Debug)]
pub struct Tool {
    pub(super) name: String,
    pub(super) json: Box<RawValue>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Function(String),
}

#[derive(Clone, Debug, Default)]
pub enum ResponseFormat {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Box<RawValue>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effort {
    Low,
    High,
    Max,
}

pub(super) fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::Request(format!("the chat request is not valid: {cause}"))
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: vec![Content::Text(text.into())], ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.content.iter().all(|part| matches!(part, Content::Text(text) if text.is_empty()))
    }

    /// Refuses what the prompt has no place for.
    fn check(&self) -> Result<()> {
        let has_image = self.content.iter().any(|part| matches!(part, Content::Image(_)));
        let fault = if !self.tools.is_empty() && self.role != Role::System {
            "only a system message may have tools"
        } else if !self.tools.is_empty() && !self.is_empty() {
            "a system message has both content and tools; give each a message of its own"
        } else if !self.calls.is_empty() && self.role != Role::Assistant {
            "only an assistant's message may have tool_calls"
        } else if has_image && !matches!(self.role, Role::User | Role::Tool) {
            "only a user's or a tool's message may have an image_url"
        } else {
            return Ok(());
        };
        Err(invalid(fault))
    }
}

impl Tool {
    pub fn new(json: Box<RawValue>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Declared<'a> {
            r#type: Option<String>,
            #[serde(borrow)]
            function: Option<Function<'a>>,
        }
        #[derive(Deserialize)]
        struct Function<'a> {
            name: Option<String>,
            #[serde(borrow)]
            parameters: Option<&'a RawValue>,
            #[serde(rename = "strict")]
            _strict: Option<bool>,
        }
        let unnamed =
            || invalid(format!("tools must be functions, each with a name of at most {LONGEST_TOOL_NAME} bytes"));
        let declared: Declared =
            serde_json::from_str(json.get()).map_err(|cause| invalid(format!("in tools, {cause}")))?;
        let function = declared.function.filter(|_| declared.r#type.is_none_or(|kind| kind == "function"));
        let Function { name, parameters, .. } = function.ok_or_else(unnamed)?;
        let name = name.filter(|name| (1..=LONGEST_TOOL_NAME).contains(&name.len())).ok_or_else(unnamed)?;
        if parameters.is_some_and(|parameters| !parameters.get().starts_with('{')) {
            return Err(invalid(format!("the parameters of the tool {name:?} must be an object: a JSON Schema")));
        }
        Ok(Self { name, json })
    }
}

impl ResponseFormat {
    /// Refuses what was surely not meant as a schema, such as an example of the answer.
    pub fn schema(schema: &RawValue) -> Result<Self> {
        let value: Value = serde_json::from_str(schema.get()).map_err(invalid)?;
        if !schema::is_schema(&value) {
            return Err(constrains_nothing());
        }
        Ok(Self::JsonSchema(schema.to_owned()))
    }

    /// A schema, bare or wrapped as OpenAI's APIs wrap it, that is not one that any JSON would fit.
    pub fn from_file(text: &str) -> Result<Self> {
        let not_json = |cause| Error::Request(format!("it is not plain JSON: {cause}"));
        let mut json: &RawValue = serde_json::from_str(text).map_err(not_json)?;
        loop {
            let value: Value = serde_json::from_str(json.get()).map_err(not_json)?;
            let is_wrapper =
                !schema::constrains(&value) || value["type"] == "json_schema" || value["type"] == "json_object";
            let members: indexmap::IndexMap<String, &RawValue> = serde_json::from_str(json.get()).unwrap_or_default();
            let mut inner = ["response_format", "text", "format", "json_schema", "schema"]
                .iter()
                .filter_map(|key| members.get(*key));
            match inner.find(|inner| is_wrapper && inner.get().starts_with('{')) {
                Some(inner) => json = inner,
                None if value["type"] == "json_object" => return Ok(Self::JsonObject),
                None if is_wrapper => return Err(constrains_nothing()),
                None => return Ok(Self::JsonSchema(json.to_owned())),
            }
        }
    }

    /// As a piece of a grammar. `None` for free text.
    pub(super) fn lark(&self) -> Result<Option<String>> {
        Ok(match self {
            Self::Text => None,
            Self::JsonObject => Some(schema::json(&serde_json::json!({"type": "object"}))),
            Self::JsonSchema(json) => Some(schema::json(&serde_json::from_str(json.get()).map_err(invalid)?)),
        })
    }
}

fn constrains_nothing() -> Error {
    let example = r#"{"type": "object", "properties": {"name": {"type": "string"}}}"#;
    Error::Request(format!(
        "the schema constrains nothing (is it an example of the answer?); give a JSON Schema, such as {example}"
    ))
}

impl Effort {
    pub fn name(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::High => "high",
            Self::Max => "max",
        }
    }
}

impl FromStr for Effort {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "minimal" | "low" => Ok(Self::Low),
            "medium" | "high" => Ok(Self::High),
            "xhigh" | "max" => Ok(Self::Max),
            _ => Err(invalid(format!(
                "reasoning_effort is {name:?}, not none, minimal, low, medium, high, xhigh or max"
            ))),
        }
    }
}

impl Conversation {
    /// Those that messages add, then those that are there from the start.
    pub(super) fn all_tools(&self) -> impl Iterator<Item = &Tool> {
        self.messages.iter().flat_map(|message| &message.tools).chain(&self.tools)
    }

    pub(super) fn check(&self) -> Result<()> {
        let last = self.messages.last().ok_or_else(|| invalid("messages is empty"))?;
        self.messages.iter().try_for_each(Message::check)?;
        let mut names = HashSet::new();
        if let Some(tool) = self.all_tools().find(|tool| !names.insert(&tool.name)) {
            return Err(invalid(format!("tools declares {:?} twice", tool.name)));
        }
        let is_free = matches!(self.format, ResponseFormat::Text)
            && matches!(self.tool_choice, ToolChoice::Auto | ToolChoice::None);
        let fault = match self.continues_last {
            true if last.role != Role::Assistant || !last.calls.is_empty() => {
                "must be the last, and an assistant's with no calls"
            }
            true if !is_free => "cannot also be held to a response_format or a tool_choice",
            _ => return Ok(()),
        };
        Err(invalid(format!("a message to go on from (partial, prefix or continue_final_message) {fault}")))
    }
}
