//! The body of OpenAI's chat request as a [`Conversation`], with the fields that other servers add to it.

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::conversation::{
    Call, Content, Conversation, Effort, Message, ResponseFormat, Role, Tool, ToolChoice, invalid,
};
use crate::error::Result;
use crate::image::Image;

#[derive(Deserialize)]
struct Body<'a> {
    #[serde(borrow)]
    messages: Vec<WireMessage<'a>>,
    tools: Option<&'a RawValue>,
    #[serde(default)]
    tool_choice: Value,
    response_format: Option<WireFormat<'a>>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
}

#[derive(Deserialize)]
struct WireMessage<'a> {
    role: Role,
    name: Option<String>,
    /// `Some(Null)` differs from none at all.
    #[serde(default, deserialize_with = "present")]
    content: Option<Value>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    #[serde(borrow)]
    tool_calls: Option<Vec<WireCall<'a>>>,
    function_call: Option<&'a RawValue>,
    tool_call_id: Option<String>,
    tools: Option<&'a RawValue>,
    /// Moonshot's name, and DeepSeek's and Mistral's.
    partial: Option<bool>,
    prefix: Option<bool>,
}

#[derive(Deserialize)]
struct WireCall<'a> {
    id: Option<String>,
    #[serde(borrow)]
    function: Option<WireFunction<'a>>,
    #[serde(default)]
    custom: Value,
}

#[derive(Deserialize)]
struct WireFunction<'a> {
    name: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct WireFormat<'a> {
    r#type: String,
    #[serde(borrow)]
    json_schema: Option<WireSchema<'a>>,
    /// Where llama.cpp, and OpenAI's responses, have them.
    schema: Option<&'a RawValue>,
    description: Option<String>,
}

#[derive(Deserialize)]
struct WireSchema<'a> {
    #[serde(borrow)]
    schema: Option<&'a RawValue>,
    description: Option<String>,
}

fn present<'a, D: Deserializer<'a>>(field: D) -> std::result::Result<Option<Value>, D::Error> {
    Value::deserialize(field).map(Some)
}

fn filled(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

impl Conversation {
    /// `thinking` is for a body that does not say.
    pub fn from_openai(text: &str, thinking: Option<Effort>) -> Result<Self> {
        let body: Body = serde_json::from_str(text).map_err(invalid)?;
        let switches: ThinkingFields = serde_json::from_str(text).map_err(invalid)?;
        let partial = body.messages.iter().position(|message| [message.partial, message.prefix].contains(&Some(true)));
        let continues_last = partial.is_some() || body.continue_final_message == Some(true);
        if partial.is_some_and(|index| index + 1 < body.messages.len()) {
            return Err(invalid("only the last message may be partial, or a prefix"));
        } else if body.add_generation_prompt == Some(false) && !continues_last {
            return Err(invalid("add_generation_prompt may be false only with continue_final_message"));
        }
        Ok(Self {
            messages: body.messages.into_iter().map(WireMessage::read).collect::<Result<_>>()?,
            tools: tools(body.tools)?,
            tool_choice: ToolChoice::from_openai(&body.tool_choice)?,
            format: body.response_format.map_or(Ok(ResponseFormat::Text), WireFormat::read)?,
            thinking: switches.effort(thinking)?,
            continues_last,
        })
    }
}

fn tools(list: Option<&RawValue>) -> Result<Vec<Tool>> {
    let list = list.map_or(Ok(Vec::new()), |list| serde_json::from_str::<Vec<Box<RawValue>>>(list.get()));
    list.map_err(|_| invalid("tools must be an array"))?.into_iter().map(Tool::new).collect()
}

impl WireMessage<'_> {
    fn read(self) -> Result<Message> {
        let calls = self.tool_calls.into_iter().flatten().map(WireCall::read).collect::<Result<Vec<_>>>()?;
        let tools = tools(self.tools)?;
        let mut reasoning = filled(self.reasoning_content).or(self.reasoning).unwrap_or_default();
        // Servers give a null for an assistant's empty answer, and clients send it back.
        let may_be_empty = match self.role {
            Role::Assistant => self.content.is_some() || !calls.is_empty() || !reasoning.is_empty(),
            _ => !tools.is_empty(),
        };
        let content = match self.content.unwrap_or_default() {
            _ if self.function_call.is_some() => return Err(invalid("a message has a function_call; use tool_calls")),
            Value::Null if may_be_empty => Vec::new(),
            Value::Null => return Err(invalid(format!("a message of the role {} has no content", self.role.name()))),
            Value::String(text) => vec![Content::Text(text)],
            Value::Array(parts) => {
                let is_thinking =
                    |part: &&Value| self.role == Role::Assistant && THINKING.iter().any(|kind| part["type"] == *kind);
                let (thinking, others): (Vec<_>, Vec<_>) = parts.iter().partition(is_thinking);
                if reasoning.is_empty() {
                    reasoning = thinking.into_iter().map(thinking_in).collect();
                }
                others.into_iter().map(part).collect::<Result<_>>()?
            }
            _ => return Err(invalid("a message's content must be a string, or an array of parts")),
        };
        Ok(Message {
            role: self.role,
            name: filled(self.name),
            content,
            reasoning,
            calls,
            call_id: self.tool_call_id,
            tools,
        })
    }
}

/// The types of the parts in which other servers give thinking, and clients send it back.
const THINKING: [&str; 3] = ["thinking", "reasoning", "redacted_thinking"];

fn thinking_in(part: &Value) -> String {
    match ["thinking", "reasoning", "text"].into_iter().find_map(|field| part.get(field)) {
        Some(Value::Array(inner)) => inner.iter().map(thinking_in).collect(),
        text => text.and_then(Value::as_str).unwrap_or_default().into(),
    }
}

fn part(part: &Value) -> Result<Content> {
    let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
    let file = &part["file"];
    match (part["type"].as_str(), part["text"].as_str().or(part["refusal"].as_str()), url) {
        (Some("text" | "input_text" | "output_text" | "refusal"), Some(text), _) => Ok(Content::Text(text.into())),
        (Some("image_url"), _, Some(url)) => Ok(Content::Image(Image::from_url(url)?.into())),
        (Some("file"), ..) => {
            Content::from_file(file["filename"].as_str(), file["file_data"].as_str().unwrap_or_default())
        }
        _ => Err(invalid("a part of content must be text, a file, or an image_url from a user or a tool")),
    }
}

impl WireCall<'_> {
    fn read(self) -> Result<Call> {
        let Some(function) = self.function else {
            let name = self.custom["name"].as_str().ok_or_else(|| invalid("a tool call has no function"))?;
            return Ok(Call {
                id: self.id,
                name: name.into(),
                arguments: json!({"input": self.custom["input"]}).to_string(),
            });
        };
        // Some clients send the object itself instead of a string.
        let arguments = match function.arguments.map(RawValue::get) {
            Some(quoted) if quoted.starts_with('"') => serde_json::from_str(quoted).map_err(invalid)?,
            other => other.unwrap_or_default().into(),
        };
        Ok(Call { id: self.id, name: function.name, arguments })
    }
}

impl WireFormat<'_> {
    fn read(self) -> Result<ResponseFormat> {
        let is_wrapped = self.json_schema.is_some();
        let WireSchema { schema, description } =
            self.json_schema.unwrap_or(WireSchema { schema: None, description: None });
        match (&self.r#type[..], schema.or(self.schema), filled(description.or(self.description))) {
            ("text", None, _) => Ok(ResponseFormat::Text),
            ("json_object", None, _) => Ok(ResponseFormat::JsonObject),
            ("json_schema", None, None) if is_wrapped => Ok(ResponseFormat::JsonObject),
            ("json_object" | "json_schema", Some(schema), None) => ResponseFormat::schema(schema),
            ("json_object" | "json_schema", schema, Some(description)) => {
                ResponseFormat::schema(&described(schema.map_or(r#"{"type": "object"}"#, RawValue::get), &description)?)
            }
            _ => Err(invalid("response_format must be text, json_object, or json_schema with a schema")),
        }
    }
}

/// The prompt has a place only for the schema, so what a format is for goes in there.
fn described(schema: &str, description: &str) -> Result<Box<RawValue>> {
    let mut members: IndexMap<String, Box<RawValue>> = serde_json::from_str(schema).map_err(invalid)?;
    let own = members.get("description").and_then(|own| serde_json::from_str::<String>(own.get()).ok());
    let both = own.filter(|own| own != description).map_or(description.into(), |own| format!("{description}\n\n{own}"));
    members.insert("description".into(), to_raw_value(&both).map_err(invalid)?);
    to_raw_value(&members).map_err(invalid)
}

impl ResponseFormat {
    /// From a `response_format`, or a response's `text.format`.
    pub fn from_openai(format: &RawValue) -> Result<Self> {
        serde_json::from_str::<WireFormat>(format.get())
            .map_err(|cause| invalid(format!("in response_format, {cause}")))?
            .read()
    }
}

impl ToolChoice {
    /// In a chat's form or a response's, in which a name may have a namespace.
    pub fn from_openai(choice: &Value) -> Result<Self> {
        let name_of = |tool: &Value| {
            let name = tool["function"]["name"].as_str().or(tool["custom"]["name"].as_str()).or(tool["name"].as_str());
            let own =
                ["shell", "local_shell", "apply_patch", "tool_search"].into_iter().find(|kind| tool["type"] == *kind);
            Some([tool["namespace"].as_str(), Some(name.or(own)?)].into_iter().flatten().collect::<Vec<_>>().join("__"))
        };
        let allowed = choice.get("allowed_tools").unwrap_or(choice);
        match (choice.as_str(), name_of(choice), allowed["tools"].as_array()) {
            _ if choice.is_null() => Ok(Self::Auto),
            (Some("auto"), ..) => Ok(Self::Auto),
            (Some("none"), ..) => Ok(Self::None),
            (Some("required"), ..) => Ok(Self::Required),
            (_, Some(name), _) => Ok(Self::Function(name)),
            (.., Some(tools)) if choice["type"] == "allowed_tools" => Ok(Self::Among {
                names: tools.iter().filter_map(name_of).collect(),
                is_required: allowed["mode"] == "required",
            }),
            _ => Err(invalid("tool_choice must be auto, none, required, a function or allowed_tools")),
        }
    }
}

/// Every server has its own way to say whether, and how hard, to think.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ThinkingFields {
    thinking: Value,
    reasoning_effort: Value,
    reasoning: Value,
    chat_template_kwargs: Value,
    enable_thinking: Value,
    think: Value,
}

const TEMPLATE_ARGUMENTS: [&str; 5] =
    ["thinking", "enable_thinking", "reasoning_effort", "thinking_effort", "thinking_budget"];

/// The one value that some fields give.
fn agreed<'a, T: PartialEq>(
    fields: &[(&str, &'a Value)],
    expected: &str,
    read: impl Fn(&'a Value) -> Option<T>,
) -> Result<Option<T>> {
    let mut first: Option<(&str, T)> = None;
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        let value = read(value).ok_or_else(|| invalid(format!("{name} must be {expected}")))?;
        match &first {
            Some((other, known)) if *known != value => return Err(invalid(format!("{other} and {name} disagree"))),
            _ => first = Some((name, value)),
        }
    }
    Ok(first.map(|(_, value)| value))
}

impl ThinkingFields {
    /// `None` when thinking is off.
    pub fn effort(&self, default: Option<Effort>) -> Result<Option<Effort>> {
        let Self { thinking, reasoning_effort, reasoning, chat_template_kwargs: template, enable_thinking, think } =
            self;
        // Earlier thinking is always kept.
        let is_known = |(key, value): &(&String, &Value)| {
            TEMPLATE_ARGUMENTS.contains(&&key[..]) || (*key == "preserve_thinking" && **value == true)
        };
        if let Some((key, _)) = template.as_object().into_iter().flatten().find(|argument| !is_known(argument)) {
            return Err(invalid(format!("chat_template_kwargs has {key:?}, which this model's format has not")));
        }
        let unless = |is_other: bool, value| if is_other { &Value::Null } else { value };
        let switches = [
            ("thinking", unless(thinking.is_object(), thinking)),
            ("thinking.type", &thinking["type"]),
            ("reasoning", unless(reasoning.is_object(), reasoning)),
            ("reasoning.enabled", &reasoning["enabled"]),
            ("chat_template_kwargs", unless(template.is_object(), template)),
            ("chat_template_kwargs.thinking", &template["thinking"]),
            ("chat_template_kwargs.enable_thinking", &template["enable_thinking"]),
            ("enable_thinking", enable_thinking),
            ("think", unless(think.is_string(), think)),
        ];
        let is_on = agreed(&switches, "true or false, or enabled or disabled", |value| match value.as_str() {
            Some("enabled") => Some(true),
            Some("disabled") => Some(false),
            _ => value.as_bool(),
        })?;
        let efforts = [
            ("reasoning_effort", reasoning_effort),
            ("reasoning.effort", &reasoning["effort"]),
            ("chat_template_kwargs.reasoning_effort", &template["reasoning_effort"]),
            ("chat_template_kwargs.thinking_effort", &template["thinking_effort"]),
            ("think", unless(!think.is_string(), think)),
        ];
        let general = agreed(&efforts, "the name of an effort", Value::as_str)?;
        // Moonshot's own field has the last word.
        let own = agreed(&[("thinking.effort", &thinking["effort"])], "the name of an effort", Value::as_str)?;
        match (is_on, general.or(own), own.or(general)) {
            (Some(false), ..) | (None, Some("none"), _) => Ok(None),
            (Some(true), _, Some("none")) => Ok(Some(Effort::Max)),
            (Some(true), _, None) => Ok(default.or(Some(Effort::Max))),
            (None, _, None) => Ok(default),
            (.., Some(name)) => name.parse().map(Some),
        }
    }
}
