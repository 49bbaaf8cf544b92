//! Renders a chat request as the model was trained to see it. The fixed texts are Moonshot's, and must not change.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::conversation::{
    Call, Content, Conversation, Effort, LONGEST_TOOL_NAME, Message, ResponseFormat, Role, Tool, ToolChoice, invalid,
};
use super::xtml::{self, Writer};
use super::{Prompt, ReplyForm, Tokenizer, mend_surrogates, python_json, rules};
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
/// Only Kimi-Linear's tokenizer has this.
const LINEAR_MIDDLE: &str = "<|im_middle|>";

impl Tokenizer {
    /// The prompt for the JSON body of a chat request, in OpenAI's form.
    pub fn chat(&self, body: &str) -> Result<Prompt> {
        self.render(&Conversation::from_openai(&mend_surrogates(body), Some(Effort::Max))?, usize::MAX)
    }

    /// Gives up as soon as the prompt is known not to fit a context.
    #[doc(hidden)]
    pub fn render(&self, conversation: &Conversation, context: usize) -> Result<Prompt> {
        conversation.check()?;
        let mut chat =
            Chat { out: Writer::within(self, context), thinks: conversation.thinking.is_some(), images: Vec::new() };
        let is_k3 = self.control(LINEAR_MIDDLE).is_none();
        let reply = if is_k3 { chat.k3(conversation)? } else { chat.linear(conversation)? };
        Ok(Prompt {
            tokens: chat.out.finish()?,
            reply,
            images: chat.images,
            grammar: rules::of_chat(self, conversation, is_k3)?,
        })
    }
}

struct Chat<'a> {
    out: Writer<'a>,
    thinks: bool,
    images: Vec<Arc<Image>>,
}

/// Claude Code starts its system prompt with a line that is meant for Anthropic's servers, and that changes from one
/// request to another. Nothing after it could be reused.
fn without_billing(text: &str) -> &str {
    let line = text.strip_prefix("x-anthropic-billing-header:");
    line.map_or(text, |line| line.split_once('\n').map_or("", |(_, rest)| rest))
}

fn fenced(json: &str) -> String {
    format!("```json\n{json}\n```")
}

fn listed(tools: &[Tool]) -> Result<String> {
    let tools = tools.iter().map(|tool| python_json::write(&tool.json).map_err(invalid));
    Ok(fenced(&format!("[{}]", tools.collect::<Result<Vec<_>>>()?.join(","))))
}

impl Conversation {
    /// The messages that are whole, and the one that the reply goes on from.
    fn split_open(&self) -> (&[Message], Option<&Message>) {
        let (closed, open) = self.messages.split_at(self.messages.len() - usize::from(self.continues_last));
        (closed, open.first())
    }
}

impl Chat<'_> {
    fn k3(&mut self, conversation: &Conversation) -> Result<ReplyForm> {
        if !conversation.tools.is_empty() {
            self.note("tool-declare", &format!("{DECLARE_TOOLS}{}", listed(&conversation.tools)?));
        }
        if let Some(effort) = conversation.thinking {
            self.note("thinking-effort", &format!("{EFFORT} `thinking_effort={}`.", effort.name()));
        }
        let (closed, open) = conversation.split_open();
        self.messages(closed)?;
        match conversation.tool_choice {
            ToolChoice::Required | ToolChoice::Among { is_required: true, .. } => self.note("tool-choice", MUST_CALL),
            ToolChoice::None => self.note("tool-choice", MUST_NOT_CALL),
            _ => {}
        }
        let invoked = |kind| format!("The system is invoked with `response_format={kind}`.\n{RAW_JSON}");
        match &conversation.format {
            ResponseFormat::Text => {}
            ResponseFormat::JsonObject => self.note("response-format", &invoked("json_object")),
            ResponseFormat::JsonSchema(schema) => {
                let start = invoked("json_schema");
                let schema = fenced(&python_json::write(schema).map_err(invalid)?);
                self.note(
                    "response-format",
                    &format!("{start}\nThe JSON data must match the following schema:\n{schema}"),
                );
            }
        }
        Ok(self.open_reply(open.unwrap_or(&Message { role: Role::Assistant, ..Message::default() })))
    }

    /// An assistant's message as far as it goes: into its answer if it has begun one, and else into its thinking.
    fn open_reply(&mut self, start: &Message) -> ReplyForm {
        let thinking = self.thinks && start.is_empty();
        if thinking {
            self.begin(start).out.open("think", &[]).text(&start.reasoning);
        } else {
            self.answer(start);
        }
        ReplyForm::Chat { thinking }
    }

    fn messages(&mut self, messages: &[Message]) -> Result<()> {
        let mut calls = Calls::default();
        for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
            let message = &run[0];
            match message.role {
                Role::Tool => self.results(run, &mut calls)?,
                Role::Assistant => {
                    self.assistant(message)?;
                    calls = Calls::of(&message.calls);
                }
                _ if !message.tools.is_empty() => {
                    self.note("tool-declare", &format!("{ADD_TOOLS}{}", listed(&message.tools)?))
                }
                Role::System | Role::User => self.begin(message).body(message).end(),
            }
        }
        Ok(())
    }

    /// Up to the end of its text.
    fn answer(&mut self, message: &Message) -> &mut Self {
        self.begin(message);
        if self.thinks {
            self.out.open("think", &[]).text(&message.reasoning).close("think");
        }
        self.out.open("response", &[]);
        self.body(message)
    }

    fn assistant(&mut self, message: &Message) -> Result<()> {
        self.answer(message).out.close("response");
        if !message.calls.is_empty() {
            self.out.open("tools", &[]);
            for (call, index) in message.calls.iter().zip(1usize..) {
                self.out.open("call", &[("tool", &call.name), ("index", &index.to_string())]);
                self.arguments(&call.arguments)?;
                self.out.close("call");
            }
            self.out.close("tools");
        }
        self.end();
        Ok(())
    }

    fn arguments(&mut self, json: &str) -> Result<()> {
        let json = &*mend_surrogates(json);
        let Ok(members) = serde_json::from_str::<IndexMap<String, &RawValue>>(json) else {
            if !json.is_empty() {
                self.out.open("json", &[("type", "object")]).text(json).close("json");
            }
            return Ok(());
        };
        for (key, value) in members {
            let kind = xtml::kind_of(value.get());
            let text: String =
                if kind == "string" { serde_json::from_str(value.get()).map_err(invalid)? } else { value.to_string() };
            self.out.open("argument", &[("key", &key), ("type", kind)]).text(text).close("argument");
        }
        Ok(())
    }

    /// Consecutive tool messages, put in the order of the calls if their ids allow it.
    fn results(&mut self, run: &[Message], calls: &mut Calls) -> Result<()> {
        let call_of = |message: &Message| calls.by_id.get(message.call_id.as_deref()?).copied();
        let are_matched = run.iter().all(|message| call_of(message).is_some());
        let mut run: Vec<_> = run.iter().map(|message| (call_of(message).filter(|_| are_matched), message)).collect();
        run.sort_by_key(|(call, _)| *call);
        for (call, message) in run {
            let called = |call: usize| Some(&calls.all.get(call)?.name[..]);
            let name = call.and_then(called).or(message.name.as_deref()).or(called(calls.answered));
            // A client that shortens its history may drop a call and keep its result.
            let name = name.or(message.call_id.as_ref().map(|_| "unknown"));
            let name =
                name.ok_or_else(|| invalid("a tool message answers no call: give it a tool_call_id or a name"))?;
            if name.len() > LONGEST_TOOL_NAME {
                return Err(invalid(format!("a tool's name is over {LONGEST_TOOL_NAME} bytes long")));
            }
            calls.answered += 1;
            self.out.open("message", &[("role", "tool"), ("tool", name), ("index", &calls.answered.to_string())]);
            self.body(message).end();
        }
        Ok(())
    }

    fn note(&mut self, kind: &str, text: &str) {
        self.out.open("message", &[("role", "system"), ("type", kind)]).text(text);
        self.end();
    }

    fn begin(&mut self, message: &Message) -> &mut Self {
        let attributes = [Some(("role", message.role.name())), message.name.as_deref().map(|name| ("name", name))];
        self.out.open("message", &attributes.into_iter().flatten().collect::<Vec<_>>());
        self
    }

    fn body(&mut self, message: &Message) -> &mut Self {
        for part in &message.content {
            match part {
                Content::Text(text) if message.role == Role::System => self.out.text(without_billing(text)),
                Content::Text(text) => self.out.text(text),
                Content::Image(image) => {
                    self.images.push(image.clone());
                    self.out.control("<|media_begin|>").text(format!("image {}x{}", image.width, image.height));
                    self.out.control("<|media_content|>").control(xtml::PAD).control("<|media_end|>")
                }
            };
        }
        self
    }

    fn end(&mut self) {
        self.out.close("message").control("<|end_of_msg|>");
    }

    /// Kimi-Linear's plainer format. It has no thinking, and its form for tools is not published.
    fn linear(&mut self, conversation: &Conversation) -> Result<ReplyForm> {
        let uses_tools = |message: &Message| message.role == Role::Tool || !message.calls.is_empty();
        let must_call = conversation.tool_choice.is_required();
        if must_call || conversation.all_tools().next().is_some() || conversation.messages.iter().any(uses_tools) {
            return Err(Error::Request("tools are not supported with Kimi-Linear; leave them out".into()));
        }
        let (closed, open) = conversation.split_open();
        for message in closed {
            self.linear_message(message).out.control("<|im_end|>");
        }
        self.linear_message(open.unwrap_or(&Message { role: Role::Assistant, ..Message::default() }));
        Ok(ReplyForm::Chat { thinking: false })
    }

    fn linear_message(&mut self, message: &Message) -> &mut Self {
        let opener = match message.role {
            Role::User => "<|im_user|>",
            Role::Assistant => "<|im_assistant|>",
            Role::System | Role::Tool => "<|im_system|>",
        };
        self.out.control(opener).text(message.role.name()).control(LINEAR_MIDDLE);
        self.body(message)
    }
}

/// The calls of the latest assistant's message.
#[derive(Default)]
struct Calls<'a> {
    all: &'a [Call],
    /// The first with each id.
    by_id: HashMap<&'a str, usize>,
    answered: usize,
}

impl<'a> Calls<'a> {
    fn of(all: &'a [Call]) -> Self {
        let by_id = all.iter().enumerate().rev().filter_map(|(index, call)| Some((call.id.as_deref()?, index)));
        Self { all, by_id: by_id.collect(), answered: 0 }
    }
}
