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

/// Encodes as it goes, so that nothing longer than the context is ever held.
pub struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    context: usize,
    /// After a failure, nothing more is written.
    tokens: Result<Vec<u32>>,
}

impl<'a> Writer<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self::within(tokenizer, usize::MAX)
    }

    pub fn within(tokenizer: &'a Tokenizer, context: usize) -> Self {
        Self { tokenizer, context, tokens: Ok(Vec::new()) }
    }

    fn append(&mut self, write: impl FnOnce(&mut Vec<u32>) -> Result<()>) -> &mut Self {
        if let Ok(tokens) = &mut self.tokens
            && let Err(error) = write(tokens)
        {
            self.tokens = Err(error);
        }
        self
    }

    pub fn control(&mut self, name: &str) -> &mut Self {
        let tokenizer = self.tokenizer;
        let lacking =
            || Error::Unsupported(format!("this model's tokenizer has no {name}, so it can only complete raw text"));
        self.append(|tokens| tokenizer.control(name).map(|id| tokens.push(id)).ok_or_else(lacking))
    }

    pub fn text(&mut self, text: impl AsRef<str>) -> &mut Self {
        let Self { tokenizer, context, .. } = *self;
        self.append(|tokens| tokenizer.append(text.as_ref(), tokens, context))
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

    pub fn finish(&mut self) -> Result<Vec<u32>> {
        std::mem::replace(&mut self.tokens, Ok(Vec::new()))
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
