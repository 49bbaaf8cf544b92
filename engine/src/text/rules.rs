//! The grammar that a chat request asks of its reply: a format for the answer, and which calls may follow.
//!
//! Markup is given as the very tokens that the renderer would write, since those are what the model was trained on.

use std::sync::Arc;

use serde_json::{Value, json};

use super::arguments::{self, Argument};
use super::conversation::{Conversation, ToolChoice, invalid};
use super::grammar::Grammar;
use super::xtml::{self, Writer};
use super::{ReplyForm, Tokenizer, schema};
use crate::error::Result;

/// Any text that is not empty.
const TEXT: &str = "/(?s:.+)/";
const MOST_TOOLS: usize = 1024;
/// The indexes that a call after the first may have.
const LATER_CALLS: std::ops::RangeInclusive<usize> = 2..=64;

/// `None` if the reply is free. `has_markup` is false for a model whose replies are bare text.
pub fn of_chat(tokenizer: &Tokenizer, conversation: &Conversation, has_markup: bool) -> Result<Option<Arc<Grammar>>> {
    let format = conversation.format.to_schema()?;
    if !has_markup {
        return Ok(format.as_ref().map(of_text));
    }
    let answer = format.as_ref().map(schema::json);
    let tools =
        conversation.all_tools().map(|tool| Ok(serde_json::from_str::<Value>(tool.json.get())?["function"].take()));
    let tools = tools.collect::<serde_json::Result<Vec<_>>>().map_err(invalid)?;
    let choice = &conversation.tool_choice;
    let is_free = *choice == ToolChoice::Auto || (*choice == ToolChoice::None && tools.is_empty());
    let is_held = answer.is_some() || !is_free || tools.iter().any(|tool| tool["strict"] == true);
    // Tools that are not strict are held to their schemas only if all of them can be.
    let source = |holds_all| Rules { tokenizer, rules: Vec::new() }.reply(answer.as_deref(), &tools, choice, holds_all);
    let strict = tools.iter().filter(|tool| tool["strict"] == true);
    let strict = strict.map(|tool| (tool["name"].as_str(), &tool["parameters"]));
    let schemas = format.iter().map(|schema| (None, schema)).chain(strict);
    Ok(is_held.then(|| Grammar::new([true, false].into_iter().map(source).collect(), schemas)))
}

pub fn of_text(schema: &Value) -> Arc<Grammar> {
    Grammar::new(Ok(vec![format!("start: {}", schema::json(schema))]), [(None, schema)])
}

/// The tokens that end the thinking and begin the answer.
pub fn end_of_thinking(tokenizer: &Tokenizer, form: ReplyForm) -> Result<Vec<u32>> {
    if form != (ReplyForm::Chat { thinking: true }) {
        return Ok(Vec::new());
    }
    Writer::new(tokenizer).close("think").open("response", &[]).finish()
}

struct Rules<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

impl<'a> Rules<'a> {
    /// Returns the new rule's name.
    fn rule(&mut self, body: &str) -> String {
        self.rules.push(format!("r{}: {body}\n", self.rules.len()));
        format!("r{}", self.rules.len() - 1)
    }

    fn markup(&self, write: impl for<'w> FnOnce(&'w mut Writer<'a>) -> &'w mut Writer<'a>) -> Result<String> {
        let tokens = write(&mut Writer::new(self.tokenizer)).finish()?;
        Ok(tokens.iter().map(|id| format!("<[{id}]>")).collect::<Vec<_>>().join(" "))
    }

    fn element(&mut self, tag: &str, attributes: &[(&str, &str)], content: &str) -> Result<String> {
        let open = self.markup(|out| out.open(tag, attributes))?;
        let close = self.markup(|out| out.close(tag))?;
        Ok(format!("{open} {} {close}", self.rule(content)))
    }

    fn reply(mut self, answer: Option<&str>, tools: &[Value], choice: &ToolChoice, holds_all: bool) -> Result<String> {
        let is_named = matches!(choice, ToolChoice::Function(_));
        let is_forced = choice.is_required();
        let may_call = |tool: &&Value| match choice {
            ToolChoice::Function(name) => tool["name"] == *name,
            ToolChoice::Among { names, .. } => names.iter().any(|name| tool["name"] == *name),
            other => *other != ToolChoice::None,
        };
        let tools: Vec<_> = tools.iter().filter(may_call).collect();
        if is_forced && tools.is_empty() {
            return Err(invalid("tool_choice asks for a call of a tool that is not in tools"));
        } else if tools.len() > MOST_TOOLS {
            return Err(invalid(format!("calls are enforced among at most {MOST_TOOLS} tools")));
        }

        let after_answer = self.markup(|out| out.close("response"))?;
        let end = self.markup(|out| out.close("message"))?;
        let text = format!("{TEXT}?");
        let mut ways = Vec::new();
        if !is_forced {
            ways.push(format!("{} {after_answer} {end}", self.rule(answer.unwrap_or(&text))));
        }
        if !tools.is_empty() {
            let calls = self.calls(&tools, is_forced && holds_all, is_named)?;
            let preface = if is_forced || answer.is_some() { "" } else { &text };
            ways.push(format!("{preface} {after_answer} {} {end}", self.element("tools", &[], &calls)?));
        }
        Ok(format!("start: {}\n{}", ways.join(" | "), self.rules.concat()))
    }

    fn calls(&mut self, tools: &[&Value], holds_all: bool, is_single: bool) -> Result<String> {
        let index = |index: usize| self.markup(|out| out.text(index.to_string()).text("\"").control(xtml::SEPARATOR));
        let first_index = index(1)?;
        let later_indexes = LATER_CALLS.map(index).collect::<Result<Vec<_>>>()?;
        let later_index = self.rule(&later_indexes.join(" | "));
        let end = self.markup(|out| out.close("call"))?;
        let any = self.any_arguments()?;
        let mut firsts = Vec::new();
        let mut laters = Vec::new();
        for tool in tools {
            let name = tool["name"].as_str().unwrap_or_default();
            let start = self.markup(|out| {
                out.control(xtml::OPEN).text("call").attribute("tool", name).text(" index").text("=\"")
            })?;
            let arguments =
                if holds_all || tool["strict"] == true { self.arguments(&tool["parameters"])? } else { any.clone() };
            firsts.push(format!("{start} {first_index} {arguments} {end}"));
            laters.push(format!("{start} {later_index} {arguments} {end}"));
        }
        let [first, later] = [firsts, laters].map(|calls| self.rule(&calls.join(" | ")));
        Ok(if is_single { first } else { format!("{first} {later}*") })
    }

    fn arguments(&mut self, parameters: &Value) -> Result<String> {
        let parameters = if parameters.is_null() { &json!({}) } else { parameters };
        let Some(arguments) = arguments::of(parameters) else {
            // The format's other way to give arguments takes any schema.
            let mut object = parameters.clone();
            object.as_object_mut().map(|schema| schema.entry("type").or_insert("object".into()));
            return self.element("json", &[("type", "object")], &schema::json(&object));
        };
        let mut all = Vec::new();
        for Argument { key, is_required, values } in arguments {
            let ways =
                values.iter().map(|(kind, value)| self.element("argument", &[("key", key), ("type", kind)], value));
            let ways = ways.collect::<Result<Vec<_>>>()?.join(" | ");
            all.push(self.rule(&ways) + if is_required { "" } else { "?" });
        }
        Ok(all.join(" "))
    }

    fn any_arguments(&mut self) -> Result<String> {
        let open = self.markup(|out| out.control(xtml::OPEN))?;
        let tag = r#"/argument key="[^"]+" type="[a-z]+"/"#;
        let separator = self.markup(|out| out.control(xtml::SEPARATOR))?;
        let close = self.markup(|out| out.close("argument"))?;
        Ok(self.rule(&format!("{open} {tag} {separator} {TEXT}? {close}")) + "*")
    }
}
