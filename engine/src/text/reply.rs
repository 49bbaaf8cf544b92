//! Reads what the model writes, token by token. Structure comes from token ids alone, never from look-alike text.

use serde::de::IgnoredAny;

use super::xtml::{self, Tag};
use super::{Tokenizer, python_json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyForm {
    /// All text, with control tokens spelt out.
    Raw,
    Chat {
        thinking: bool,
    },
}

impl ReplyForm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Chat { thinking: true } => "thinking",
            Self::Chat { thinking: false } => "answer",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, unless the model wrote something else in its place.
    pub arguments: String,
}

/// The pieces of each kind add up to the whole reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Piece {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
}

/// What a token of a reply belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    Reasoning,
    Text,
    /// A tag, a call, or the stop token.
    Markup,
}

#[derive(Clone, Copy, PartialEq)]
enum Channel {
    Think,
    Response,
    Tools,
}

#[derive(Default)]
struct OpenCall {
    name: String,
    members: Vec<String>,
    whole: Option<String>,
    value: Option<OpenValue>,
}

struct OpenValue {
    /// An argument's key and type. A `json` element has neither.
    argument: Option<(String, String)>,
    bytes: Vec<u8>,
}

pub struct ReplyParser {
    form: ReplyForm,
    channel: Channel,
    /// The start of a character whose end has not come.
    held: Vec<u8>,
    /// Whether the tag being read opens an element, and its text so far.
    tag: Option<(bool, Vec<u8>)>,
    call: Option<OpenCall>,
}

impl ReplyParser {
    pub fn new(form: ReplyForm) -> Self {
        let channel = if form == (ReplyForm::Chat { thinking: true }) { Channel::Think } else { Channel::Response };
        Self { form, channel, held: Vec::new(), tag: None, call: None }
    }

    pub fn is_thinking(&self) -> bool {
        self.channel == Channel::Think
    }

    pub fn is_in_tag(&self) -> bool {
        self.tag.is_some()
    }

    /// For the token that is about to be pushed.
    pub fn part_of(&self, tokenizer: &Tokenizer, id: u32) -> Part {
        let is_markup =
            (tokenizer.is_control(id) && self.form != ReplyForm::Raw) || self.tag.is_some() || self.call.is_some();
        match self.channel {
            Channel::Think if !is_markup => Part::Reasoning,
            Channel::Response if !is_markup => Part::Text,
            _ => Part::Markup,
        }
    }

    /// Takes any token but the one that stops the reply.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Option<Piece> {
        let bytes = tokenizer.bytes(id);
        if tokenizer.is_control(id) && self.form != ReplyForm::Raw {
            match str::from_utf8(bytes).unwrap_or_default() {
                name @ (xtml::OPEN | xtml::CLOSE) => self.tag = Some((name == xtml::OPEN, Vec::new())),
                xtml::SEPARATOR => {
                    let (opens, text) = self.tag.take()?;
                    return self.take_tag(opens, &Tag(&String::from_utf8_lossy(&text)));
                }
                _ => {}
            }
        } else if let Some((_, text)) = &mut self.tag {
            text.extend(bytes);
        } else if let Some(call) = &mut self.call {
            call.value.as_mut()?.bytes.extend(bytes);
        } else {
            self.held.extend(bytes);
            let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
            let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
            return self.release(self.held.len() - if is_unfinished { tail.len() } else { 0 });
        }
        None
    }

    /// What was held back. An unfinished tag or call is dropped.
    pub fn finish(&mut self) -> Option<Piece> {
        self.release(self.held.len())
    }

    fn release(&mut self, len: usize) -> Option<Piece> {
        let text = String::from_utf8_lossy(self.held.drain(..len).as_slice()).into_owned();
        match self.channel {
            Channel::Think if len > 0 => Some(Piece::Reasoning(text)),
            Channel::Response if len > 0 => Some(Piece::Text(text)),
            _ => None,
        }
    }

    fn switch_to(&mut self, channel: Channel) -> Option<Piece> {
        let rest = self.finish();
        self.channel = channel;
        self.call = None;
        rest
    }

    fn take_tag(&mut self, opens: bool, tag: &Tag) -> Option<Piece> {
        match (opens, tag.name()) {
            (true, "think") => return self.switch_to(Channel::Think),
            (true, "tools") => return self.switch_to(Channel::Tools),
            (true, "response") | (false, "think" | "tools") => return self.switch_to(Channel::Response),
            (true, "call") => self.call = Some(OpenCall { name: tag.attribute("tool"), ..OpenCall::default() }),
            (false, "call") => return self.call.take().map(|call| Piece::Call(call.finish())),
            (true, "argument") => self.call.as_mut()?.begin_value(Some((tag.attribute("key"), tag.attribute("type")))),
            (true, "json") => self.call.as_mut()?.begin_value(None),
            (false, "argument" | "json") => self.call.as_mut()?.end_value(),
            _ => {}
        }
        None
    }
}

impl OpenCall {
    fn begin_value(&mut self, argument: Option<(String, String)>) {
        self.end_value();
        self.value = Some(OpenValue { argument, bytes: Vec::new() });
    }

    fn end_value(&mut self) {
        let Some(OpenValue { argument, bytes }) = self.value.take() else { return };
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let Some((key, kind)) = argument else { return self.whole = Some(text) };
        let is_json = kind != "string" && serde_json::from_str::<IgnoredAny>(&text).is_ok();
        let value = if is_json { text } else { python_json::quote(&text) };
        self.members.push(format!("{}:{value}", python_json::quote(&key)));
    }

    fn finish(mut self) -> ToolCall {
        self.end_value();
        ToolCall { name: self.name, arguments: self.whole.unwrap_or_else(|| format!("{{{}}}", self.members.join(","))) }
    }
}
