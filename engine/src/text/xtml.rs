//! The markup of K3's chats. Structure is control tokens; each text is encoded on its own, and so stays text.

use super::Tokenizer;
use crate::error::{Error, Result};

pub const OPEN: &str = "<|open|>";
pub const CLOSE: &str = "<|close|>";
pub const SEPARATOR: &str = "<|sep|>";
/// Stands for an image.
pub const PAD: &str = "<|media_pad|>";

/// The type of some JSON, as an argument's tag has it.
pub fn kind_of(json: &str) -> &'static str {
    match json.as_bytes()[0] {
        b'"' => "string",
        b't' | b'f' => "boolean",
        b'n' => "null",
        b'{' => "object",
        b'[' => "array",
        _ => "number",
    }
}

enum Segment {
    Control(&'static str),
    Text(String),
}

#[derive(Default)]
pub struct Writer(Vec<Segment>);

impl Writer {
    pub fn control(&mut self, name: &'static str) -> &mut Self {
        self.0.push(Segment::Control(name));
        self
    }

    pub fn text(&mut self, text: impl Into<String>) -> &mut Self {
        self.0.push(Segment::Text(text.into()));
        self
    }

    pub fn open(&mut self, tag: &str, attributes: &[(&str, &str)]) -> &mut Self {
        self.control(OPEN).text(tag);
        attributes.iter().fold(self, |out, (key, value)| out.attribute(key, value)).control(SEPARATOR)
    }

    pub fn attribute(&mut self, key: &str, value: &str) -> &mut Self {
        self.text(format!(" {key}")).text("=\"").text(value.replace('&', "&amp;").replace('"', "&quot;")).text("\"")
    }

    pub fn close(&mut self, tag: &str) -> &mut Self {
        self.control(CLOSE).text(tag).control(SEPARATOR)
    }

    pub fn encode(&self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for segment in &self.0 {
            match segment {
                Segment::Text(text) => tokenizer.append(text, &mut tokens, context)?,
                Segment::Control(name) => tokens.push(tokenizer.control(name).ok_or_else(|| {
                    Error::Unsupported(format!(
                        "this model's tokenizer has no {name}, so it can only complete raw text"
                    ))
                })?),
            }
        }
        Ok(tokens)
    }
}

/// The text between an open or close token and the separator.
pub struct Tag<'a>(pub &'a str);

impl Tag<'_> {
    pub fn name(&self) -> &str {
        self.0.split_whitespace().next().unwrap_or_default()
    }

    /// Empty if absent. No value holds a bare quote, so quotes alternate with keys and values.
    pub fn attribute(&self, key: &str) -> String {
        let parts: Vec<_> = self.0.split('"').collect();
        let is_key = |text: &str| text.split_whitespace().last().and_then(|word| word.strip_suffix('=')) == Some(key);
        let value = parts.as_chunks().0.iter().find(|[before, _]| is_key(before)).map_or("", |[_, value]| value);
        value.replace("&quot;", "\"").replace("&amp;", "&")
    }
}
