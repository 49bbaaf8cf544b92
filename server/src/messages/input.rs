//! Anthropic's request as a conversation.

use std::collections::HashMap;

use moonwell_engine::Image;
use moonwell_engine::conversation::{
    Call, Content, Conversation, Effort, Message, ResponseFormat, Role, Tool, ToolChoice,
};
use serde_json::Value;

use super::signature;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, list};

/// How the types start of the tools that Anthropic itself would run. Clients do without their results.
const HOSTED: [&str; 4] = ["web_search", "web_fetch", "code_execution", "tool_search_tool"];

struct Reader<'a> {
    messages: Vec<Message>,
    /// Each is declared where the conversation first refers to it, so that all before that stays as it was.
    deferred: HashMap<&'a str, Tool>,
    /// Those that the message being read has referred to.
    loaded: Vec<Tool>,
}

fn invalid(fault: impl std::fmt::Display) -> ApiError {
    ApiError::field("messages", fault)
}

fn text_in<'a>(block: &'a Value, field: &str) -> Result<&'a str> {
    block[field].as_str().ok_or_else(|| invalid(format!("has a block of type {} with no `{field}`", block["type"])))
}

fn is_of_type(tool: &Value, start: &str) -> bool {
    tool["type"].as_str().is_some_and(|kind| kind.starts_with(start))
}

pub fn conversation(fields: &Fields, default: Option<Effort>) -> Result<Conversation> {
    let mut reader = Reader { messages: Vec::new(), deferred: HashMap::new(), loaded: Vec::new() };
    let tools = reader.tools(fields)?;
    if !fields.at("system").is_null() {
        reader.message(Role::System, fields.at("system"))?;
    }
    if list(fields.at("messages")).is_empty() {
        return Err(invalid("must be a list of at least one message"));
    }
    for message in list(fields.at("messages")) {
        let role = match message["role"].as_str() {
            Some("user") => Role::User,
            Some("assistant") => Role::Assistant,
            Some("system") => Role::System,
            _ => return Err(invalid("has one whose role is not user, assistant or system")),
        };
        reader.message(role, &message["content"])?;
    }
    let format = ["output_config.format", "output_format"].into_iter().find_map(|name| fields.raw(name));
    Ok(Conversation {
        continues_last: list(fields.at("messages")).last().is_some_and(|last| last["role"] == "assistant"),
        messages: reader.messages,
        tools,
        tool_choice: tool_choice(fields)?,
        format: format.map_or(Ok(ResponseFormat::Text), |format| ResponseFormat::from_openai(&format))?,
        thinking: thinking(fields, default)?,
    })
}

/// In this API there is no thinking unless it is asked for.
fn thinking(fields: &Fields, default: Option<Effort>) -> Result<Option<Effort>> {
    let effort = fields.get::<&str>("output_config.effort", "a text")?.map(str::parse).transpose();
    let effort =
        effort.map_err(|_| ApiError::field("output_config.effort", "must be low, medium, high, xhigh or max"))?;
    match fields.at("thinking.type").as_str() {
        _ if fields.at("thinking").is_null() => Ok(effort),
        Some("disabled") => Ok(None),
        Some("enabled" | "adaptive" | "between_tools") => Ok(effort.or(default).or(Some(Effort::Max))),
        _ => Err(ApiError::field("thinking.type", "must be enabled, adaptive or disabled")),
    }
}

fn tool_choice(fields: &Fields) -> Result<ToolChoice> {
    let choice = fields.at("tool_choice");
    match (choice["type"].as_str(), choice["name"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("any"), _) => Ok(ToolChoice::Required),
        (Some("tool"), Some(name)) => Ok(ToolChoice::Function(name.into())),
        _ => Err(ApiError::field("tool_choice", "must have the type auto, any or none, or tool with a name")),
    }
}

impl<'a> Reader<'a> {
    /// Those that are declared from the start.
    fn tools(&mut self, fields: &'a Fields) -> Result<Vec<Tool>> {
        fields.get::<Vec<serde::de::IgnoredAny>>("tools", "a list")?;
        let all = list(fields.at("tools"));
        // Nothing here would run that search, so nothing would load what it finds.
        let defers = !all.iter().any(|tool| is_of_type(tool, "tool_search_tool"));
        let mut tools = Vec::new();
        for tool in all.iter().filter(|tool| !HOSTED.iter().any(|start| is_of_type(tool, start))) {
            let function = function(tool)?;
            let is_deferred = defers && tool["defer_loading"] == true && *fields.at("tool_choice.name") != tool["name"];
            match tool["name"].as_str().filter(|_| is_deferred) {
                Some(name) => drop(self.deferred.insert(name, function)),
                None => tools.push(function),
            }
        }
        Ok(tools)
    }

    fn message(&mut self, role: Role, content: &Value) -> Result<()> {
        // Some clients split an assistant's turn at its blocks.
        let earlier = self.messages.pop_if(|last| role == Role::Assistant && last.role == role);
        let mut message = earlier.unwrap_or(Message { role, ..Message::default() });
        match content {
            Value::String(text) => message.content.push(Content::Text(text.clone())),
            Value::Array(blocks) => blocks.iter().try_for_each(|block| self.block(block, &mut message))?,
            _ => return Err(invalid("and `system` take only a text or a list of blocks as content")),
        }
        if !self.loaded.is_empty() {
            let tools = std::mem::take(&mut self.loaded);
            self.messages.push(Message { role: Role::System, tools, ..Message::default() });
        }
        if !message.content.is_empty() || role == Role::Assistant {
            self.messages.push(message);
        }
        Ok(())
    }

    fn block(&mut self, block: &Value, message: &mut Message) -> Result<()> {
        match (block["type"].as_str().unwrap_or_default(), message.role) {
            ("thinking", Role::Assistant) => {
                let shown = block["thinking"].as_str().filter(|text| !text.is_empty()).map(String::from);
                message.reasoning +=
                    &shown.or_else(|| signature::open(block["signature"].as_str()?)).unwrap_or_default();
            }
            ("tool_use", Role::Assistant) => {
                let arguments = if block["input"].is_null() { String::new() } else { block["input"].to_string() };
                let id = block["id"].as_str().map(String::from);
                message.calls.push(Call { id, name: text_in(block, "name")?.into(), arguments });
            }
            ("tool_result", Role::User) => {
                let result = self.result(block)?;
                self.messages.push(result);
            }
            ("tool_addition", Role::System) => match &block["tool"]["definition"] {
                Value::Null => self.load(&block["tool"]["name"]),
                definition => self.loaded.push(function(definition)?),
            },
            ("tool_removal", Role::System) => {
                message
                    .content
                    .push(Content::Text(format!("The tool {} is no longer available.", block["tool"]["name"])));
            }
            // What another model left in the history, and only that one could read.
            (kind, Role::Assistant)
                if ["redacted_thinking", "server_tool_use"].contains(&kind) || kind.ends_with("_tool_result") => {}
            _ => message.content.extend(content(block)?),
        }
        Ok(())
    }

    fn load(&mut self, name: &Value) {
        self.loaded.extend(name.as_str().and_then(|name| self.deferred.remove(name)));
    }

    fn result(&mut self, block: &Value) -> Result<Message> {
        let mut parts = Vec::from_iter((block["is_error"] == true).then(|| Content::Text("Error: ".into())));
        parts.extend(block["content"].as_str().map(|text| Content::Text(text.into())));
        for inner in list(&block["content"]) {
            if inner["type"] == "tool_reference" {
                self.load(&inner["tool_name"]);
                parts.push(Content::Text(format!("The tool {} is available.\n", inner["tool_name"])));
                continue;
            }
            // It stays in the history, so a refusal would end the conversation. The model is told instead.
            let unread =
                |error: ApiError| vec![Content::Text(format!("[This part cannot be read: {}]", error.message))];
            parts.extend(content(inner).unwrap_or_else(unread));
        }
        let call_id = block["tool_use_id"].as_str().map(String::from);
        Ok(Message { role: Role::Tool, call_id, content: parts, ..Message::default() })
    }
}

fn function(tool: &Value) -> Result<Tool> {
    if !tool["type"].is_null() && tool["type"] != "custom" {
        let message = format!("has one of type {}, which is not supported; give it an input_schema", tool["type"]);
        return Err(ApiError::field("tools", message));
    }
    Ok(Tool::function(&tool["name"], tool, &tool["input_schema"])?)
}

fn content(block: &Value) -> Result<Vec<Content>> {
    let source = &block["source"];
    let heading = ["title", "context", "source"].into_iter().filter_map(|field| block[field].as_str());
    let heading = heading.map(|line| Content::Text(format!("{line}\n")));
    let inner = |content: &Value| match content {
        Value::String(text) => Ok(vec![Content::Text(text.clone())]),
        blocks => list(blocks).iter().map(self::content).collect::<Result<Vec<_>>>().map(|all| all.concat()),
    };
    let body = match (block["type"].as_str().unwrap_or_default(), source["type"].as_str()) {
        ("text", _) => return Ok(vec![Content::Text(text_in(block, "text")?.into())]),
        ("image", Some("base64")) => {
            return Ok(vec![Content::Image(Image::from_base64(text_in(source, "data")?)?.into())]);
        }
        ("image", _) => {
            return Ok(vec![Content::Image(Image::from_url(source["url"].as_str().unwrap_or_default())?.into())]);
        }
        ("document", Some("text")) => inner(&source["data"])?,
        ("document", Some("content")) => inner(&source["content"])?,
        ("document", _) => {
            return Err(invalid("has a document that is not text, such as a PDF; send its text, or images"));
        }
        ("search_result", _) => inner(&block["content"])?,
        _ => return Err(invalid(format!("has a block of type {}, which is not supported there", block["type"]))),
    };
    Ok(heading.chain(body).chain([Content::Text("\n\n".into())]).collect())
}
