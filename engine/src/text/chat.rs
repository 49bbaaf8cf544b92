//! Renders a chat request as the model was trained to see it. The fixed texts are Moonshot's, and must not change.

use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::request::{Call, ChatRequest, Message, Part, Role, invalid};
use super::xtml::{self, Writer};
use super::{Prompt, ReplyForm, Tokenizer, python_json, rules};
use crate::error::{Error, Result};
use crate::image::Image;

const DECLARE_TOOLS: &str = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
const ADD_TOOLS: &str = "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n\
    You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n";
const EFFORT: &str = "`thinking_effort` guides on how much to think in your thinking channel (not including the \
    response channel), supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with";
const MUST_CALL: &str = "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.";
const MUST_NOT_CALL: &str =
    "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.";
const RAW_JSON: &str =
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting.";
/// A call's name is repeated in each of its results, so a long one could fill any memory.
const LONGEST_TOOL_NAME: usize = 1024;
/// Only Kimi-Linear's tokenizer has this.
const LINEAR_MIDDLE: &str = "<|im_middle|>";

impl Tokenizer {
    /// The prompt for the JSON body of a chat request, in OpenAI's form.
    pub fn chat(&self, body: &str) -> Result<Prompt> {
        self.chat_within(body, "max", usize::MAX)
    }

    /// With an effort for a request that names none, and giving up as soon as it is known not to fit a context.
    #[doc(hidden)]
    pub fn chat_within(&self, body: &str, effort: &str, context: usize) -> Result<Prompt> {
        let request = ChatRequest::parse(body)?;
        let mut chat = Chat { out: Writer::default(), effort: request.effort(effort)?, images: Vec::new() };
        let is_k3 = self.control(LINEAR_MIDDLE).is_none();
        let reply = if is_k3 { chat.k3(&request)? } else { chat.linear(&request)? };
        Ok(Prompt {
            tokens: chat.out.encode(self, context)?,
            reply,
            images: chat.images,
            grammar: rules::of_chat(self, &request, is_k3)?,
        })
    }
}

struct Chat {
    out: Writer,
    /// `None` when thinking is off.
    effort: Option<&'static str>,
    images: Vec<Arc<Image>>,
}

fn fenced(json: &RawValue) -> Result<String> {
    Ok(format!("```json\n{}\n```", python_json::write(json).map_err(invalid)?))
}

impl Chat {
    fn k3(&mut self, request: &ChatRequest) -> Result<ReplyForm> {
        if let Some(tools) = request.tools()? {
            self.note("tool-declare", format!("{DECLARE_TOOLS}{}", fenced(tools)?));
        }
        if let Some(effort) = self.effort {
            self.note("thinking-effort", format!("{EFFORT} `thinking_effort={effort}`."));
        }
        self.messages(&request.messages)?;
        match request.tool_choice.as_ref().and_then(|choice| choice.as_str()) {
            Some("required") => self.note("tool-choice", MUST_CALL.into()),
            Some("none") => self.note("tool-choice", MUST_NOT_CALL.into()),
            _ => {}
        }
        if let Some(format) = request.response_format.as_ref().filter(|format| format.kind != "text") {
            let schema = match (&format.kind[..], &format.json_schema) {
                ("json_object", _) => String::new(),
                ("json_schema", Some(json)) => {
                    format!("\nThe JSON data must match the following schema:\n{}", fenced(json.schema)?)
                }
                _ => return Err(invalid("response_format must be text, json_object, or json_schema with a schema")),
            };
            let kind = &format.kind;
            self.note(
                "response-format",
                format!("The system is invoked with `response_format={kind}`.\n{RAW_JSON}{schema}"),
            );
        }
        let thinking = self.effort.is_some();
        self.out.open("message", &[("role", "assistant")]).open(if thinking { "think" } else { "response" }, &[]);
        Ok(ReplyForm::Chat { thinking })
    }

    fn messages(&mut self, messages: &[Message]) -> Result<()> {
        let (mut calls, mut answered) = (&[][..], 0);
        for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
            let message = &run[0];
            match (message.role, message.tools()?) {
                (Role::Tool, _) => {
                    self.results(run, calls, answered)?;
                    answered += run.len();
                }
                (Role::Assistant, _) => {
                    self.assistant(message)?;
                    (calls, answered) = (message.calls(), 0);
                }
                (Role::System, Some(tools)) => self.note("tool-declare", format!("{ADD_TOOLS}{}", fenced(tools)?)),
                (Role::System | Role::User, _) => self.begin(message).body(message)?.end(),
            }
        }
        Ok(())
    }

    fn assistant(&mut self, message: &Message) -> Result<()> {
        self.begin(message);
        if self.effort.is_some() {
            self.out.open("think", &[]).text(message.reasoning()).close("think");
        }
        self.out.open("response", &[]);
        self.body(message)?.out.close("response");
        if !message.calls().is_empty() {
            self.out.open("tools", &[]);
            for (call, index) in message.calls().iter().zip(1usize..) {
                self.out.open("call", &[("tool", &call.function.name), ("index", &index.to_string())]);
                self.arguments(&call.function.arguments()?)?;
                self.out.close("call");
            }
            self.out.close("tools");
        }
        self.end();
        Ok(())
    }

    fn arguments(&mut self, json: &str) -> Result<()> {
        let Ok(members) = serde_json::from_str::<IndexMap<String, &RawValue>>(json) else {
            if !json.is_empty() {
                self.out.open("json", &[("type", "object")]).text(json).close("json");
            }
            return Ok(());
        };
        for (key, value) in members {
            let kind = xtml::kind_of(value.get());
            let text =
                if kind == "string" { serde_json::from_str(value.get()).map_err(invalid)? } else { value.to_string() };
            self.out.open("argument", &[("key", &key), ("type", kind)]).text(text).close("argument");
        }
        Ok(())
    }

    /// Consecutive tool messages, after `answered` others, put in the order of the calls if their ids allow it.
    fn results(&mut self, run: &[Message], calls: &[Call], answered: usize) -> Result<()> {
        let call_of =
            |message: &Message| calls.iter().position(|call| call.id.is_some() && call.id == message.tool_call_id);
        let are_matched = run.iter().all(|message| call_of(message).is_some());
        let mut run: Vec<_> = run.iter().map(|message| (call_of(message).filter(|_| are_matched), message)).collect();
        run.sort_by_key(|(call, _)| *call);
        for ((call, message), index) in run.into_iter().zip(answered..) {
            let called = |call: usize| Some(&calls.get(call)?.function.name[..]);
            let name = call.and_then(called).or(message.name()).or(called(index));
            let name =
                name.ok_or_else(|| invalid("a tool message answers no call: give it a tool_call_id or a name"))?;
            if name.len() > LONGEST_TOOL_NAME {
                return Err(invalid(format!("a tool's name is over {LONGEST_TOOL_NAME} bytes long")));
            }
            self.out.open("message", &[("role", "tool"), ("tool", name), ("index", &(index + 1).to_string())]);
            self.body(message)?.end();
        }
        Ok(())
    }

    fn note(&mut self, kind: &str, text: String) {
        self.out.open("message", &[("role", "system"), ("type", kind)]).text(text);
        self.end();
    }

    fn begin(&mut self, message: &Message) -> &mut Self {
        let attributes = [Some(("role", message.role_name())), message.name().map(|name| ("name", name))];
        self.out.open("message", &attributes.into_iter().flatten().collect::<Vec<_>>());
        self
    }

    fn body(&mut self, message: &Message) -> Result<&mut Self> {
        for part in message.parts()? {
            match part {
                Part::Text(text) => self.out.text(text),
                Part::Image { url } => {
                    let image = Image::from_url(url)?;
                    self.out.control("<|media_begin|>").text(format!("image {}x{}", image.width, image.height));
                    self.images.push(image.into());
                    self.out.control("<|media_content|>").control(xtml::PAD).control("<|media_end|>")
                }
            };
        }
        Ok(self)
    }

    fn end(&mut self) {
        self.out.close("message").control("<|end_of_msg|>");
    }

    /// Kimi-Linear's plainer format. It has no thinking, and its form for tools is not published.
    fn linear(&mut self, request: &ChatRequest) -> Result<ReplyForm> {
        let uses_tools = |message: &Message| message.role == Role::Tool || !message.calls().is_empty();
        if request.tools()?.is_some() || request.messages.iter().any(uses_tools) {
            return Err(Error::Request("tools are not supported with Kimi-Linear; leave them out".into()));
        }
        for message in &request.messages {
            let opener = match message.role {
                Role::User => "<|im_user|>",
                Role::Assistant => "<|im_assistant|>",
                Role::System | Role::Tool => "<|im_system|>",
            };
            self.out.control(opener).text(message.role_name()).control(LINEAR_MIDDLE);
            self.body(message)?.out.control("<|im_end|>");
        }
        self.out.control("<|im_assistant|>").text("assistant").control(LINEAR_MIDDLE);
        Ok(ReplyForm::Chat { thinking: false })
    }
}
