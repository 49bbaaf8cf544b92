//! Between text and tokens: the tokenizer, the chat format, and reading replies.

mod chat;
mod grammar;
mod python_json;
mod reply;
mod request;
mod rules;
mod schema;
#[cfg(test)]
mod tests;
mod tokenizer;
pub(crate) mod xtml;

use std::sync::Arc;

pub use grammar::unenforceable;
pub use reply::{Part, Piece, ReplyForm, ReplyParser, ToolCall};
pub use rules::end_of_thinking;
pub use tokenizer::Tokenizer;

use self::grammar::Grammar;
use crate::error::{Error, Result};
use crate::image::Image;

/// Tokens for the model to continue, and how to read what it adds.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) reply: ReplyForm,
    /// One for each pad token.
    pub(crate) images: Vec<Arc<Image>>,
    pub(crate) grammar: Option<Arc<Grammar>>,
}

impl Prompt {
    /// Tokens to be continued as raw text.
    pub fn raw(tokens: Vec<u32>) -> Self {
        Self { tokens, reply: ReplyForm::Raw, images: Vec::new(), grammar: None }
    }

    /// With a PNG, JPEG, WebP or GIF file in place of its next pad token.
    pub fn with_image(mut self, file: Vec<u8>) -> Result<Self> {
        self.images.push(Image::new(file)?.into());
        Ok(self)
    }

    /// For raw text that must go on as JSON that follows a schema. A chat says so with its `response_format`.
    pub fn with_schema(self, schema: &str) -> Result<Self> {
        let schema =
            serde_json::from_str(schema).map_err(|cause| Error::Request(format!("the schema is not JSON: {cause}")))?;
        Ok(Self { grammar: Some(rules::of_text(&schema::json(&schema))), ..self })
    }

    /// An image is one token here.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// A file's text: UTF-8, or UTF-16 with a byte-order mark, as Windows saves it. The mark is dropped, and all else kept.
pub fn decode_file(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok(),
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] => None,
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(String::from),
    };
    text.ok_or_else(|| Error::Request("the text is not valid UTF-8 or UTF-16; save it as UTF-8".into()))
}
