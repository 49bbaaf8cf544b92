//! Between text and tokens: the tokenizer, the chat format, and reading replies.

mod chat;
mod image;
mod python_json;
mod reply;
mod request;
#[cfg(test)]
mod tests;
mod tokenizer;
pub(crate) mod xtml;

pub use reply::{Part, Piece, ReplyForm, ReplyParser, ToolCall};
pub use tokenizer::Tokenizer;

use crate::error::{Error, Result};

/// Tokens for the model to continue, and how to read what it adds.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) reply: ReplyForm,
    pub(crate) has_images: bool,
}

impl Prompt {
    /// Tokens to be continued as raw text.
    pub fn raw(tokens: Vec<u32>) -> Self {
        Self { tokens, reply: ReplyForm::Raw, has_images: false }
    }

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
