//! A chat as every front end gives it, whatever its wire format.

use std::collections::HashSet;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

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
    pub name: String,
    /// Its client declared it as taking free text, which the model gives as the one argument `input`.
    pub is_custom: bool,
    pub(super) json: Box<RawValue>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Function(String),
    /// Only these may be called, and one must be if that is required.
    Among {
        names: Vec<String>,
        is_required: bool,
    },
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

impl Content {
    /// A file, in base64 or a data URL. The model reads only text and images.
    pub fn from_file(name: Option<&str>, data: &str) -> Result<Self> {
        let bytes = base64::prelude::BASE64_STANDARD.decode(data.rsplit(',').next().unwrap_or_default());
        let bytes = bytes.ok().filter(|bytes| !bytes.is_empty());
        let bytes = bytes.ok_or_else(|| invalid("a file is not fetched; send it as file_data, in base64"))?;
        match moonwell_storage::decode_file(&bytes) {
            Ok(text) if !text.starts_with("%PDF") && !text.contains('\0') => {
                Ok(Self::Text(format!("{}{text}\n\n", name.map(|name| format!("{name}\n")).unwrap_or_default())))
            }
            _ => match Image::new(bytes) {
                Ok(image) => Ok(Self::Image(image.into())),
                Err(_) => Err(invalid("a file is neither text nor an image, such as a PDF; send its text, or images")),
            },
        }
    }
}

impl ToolChoice {
    pub(super) fn is_required(&self) -> bool {
        matches!(self, Self::Required | Self::Function(_) | Self::Among { is_required: true, .. })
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
    /// `declared` has its `description` and `strict`, if it has any.
    pub fn function(name: &Value, declared: &Value, parameters: &Value) -> Result<Self> {
        let members = [("name", name), ("description", &declared["description"]), ("parameters", parameters)];
        let members = members.into_iter().chain([("strict", &declared["strict"])]).filter(|(_, own)| !own.is_null());
        let function = Value::from_iter(members.map(|(key, own)| (key, own.clone())));
        Self::new(to_raw_value(&json!({"type": "function", "function": function})).expect("it is JSON already"))
    }

    /// One that takes free text.
    pub fn custom(name: &Value, declared: &Value) -> Result<Self> {
        let format = declared["format"].get("grammar").unwrap_or(&declared["format"]);
        let grammar = format["definition"].as_str().map(|grammar| format!("It follows this grammar:\n{grammar}"));
        let input = json!({"type": "string", "description": grammar.unwrap_or("Free text.".into())});
        let parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
        Ok(Self { is_custom: true, ..Self::function(name, declared, &parameters)? })
    }

    pub fn new(json: Box<RawValue>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Declared<'a> {
            r#type: Option<String>,
            #[serde(borrow)]
            function: Option<Function<'a>>,
            custom: Option<Value>,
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
        if let Some(custom) = declared.custom.filter(|_| declared.r#type.as_deref() == Some("custom")) {
            return Self::custom(&custom["name"], &custom);
        }
        let function = declared.function.filter(|_| declared.r#type.is_none_or(|kind| kind == "function"));
        let Function { name, parameters, .. } = function.ok_or_else(unnamed)?;
        let name = name.filter(|name| (1..=LONGEST_TOOL_NAME).contains(&name.len())).ok_or_else(unnamed)?;
        if parameters.is_some_and(|parameters| !parameters.get().starts_with('{')) {
            return Err(invalid(format!("the parameters of the tool {name:?} must be an object: a JSON Schema")));
        }
        Ok(Self { name, is_custom: false, json })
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

    /// `None` for free text.
    pub(super) fn to_schema(&self) -> Result<Option<Value>> {
        Ok(match self {
            Self::Text => None,
            Self::JsonObject => Some(json!({"type": "object"})),
            Self::JsonSchema(json) => Some(serde_json::from_str(json.get()).map_err(invalid)?),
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
    pub fn all_tools(&self) -> impl Iterator<Item = &Tool> {
        self.messages.iter().flat_map(|message| &message.tools).chain(&self.tools)
    }

    pub(super) fn check(&self) -> Result<()> {
        let last = self.messages.last().ok_or_else(|| invalid("messages is empty"))?;
        self.messages.iter().try_for_each(Message::check)?;
        let mut names = HashSet::new();
        if let Some(tool) = self.all_tools().find(|tool| !names.insert(&tool.name)) {
            return Err(invalid(format!("tools declares {:?} twice", tool.name)));
        }
        let is_free = matches!(self.format, ResponseFormat::Text) && !self.tool_choice.is_required();
        let fault = match self.continues_last {
            true if last.role != Role::Assistant || !last.calls.is_empty() => {
                "must be the last, and an assistant's with no calls"
            }
            true if !is_free => "cannot also be held to a response_format or a tool_choice",
            _ => return Ok(()),
        };
        Err(invalid(format!(
            "a message to go on from (a last assistant's turn, partial, prefix or continue_final_message) {fault}"
        )))
    }
}
