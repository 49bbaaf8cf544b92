//! Between text and tokens: the tokenizer, the chat format, and reading replies.

mod arguments;
mod chat;
mod check;
pub mod conversation;
mod grammar;
mod openai;
mod pattern;
mod python_json;
mod reply;
mod rules;
mod schema;
mod surrogates;
#[cfg(test)]
mod tests;
mod tokenizer;
pub(crate) mod xtml;

use std::sync::Arc;

pub use grammar::{Grammars, Matcher};
pub use reply::{Part, Piece, ReplyForm, ReplyParser, ToolCall};
pub use rules::end_of_thinking;
pub use surrogates::mend_surrogates;
pub use tokenizer::Tokenizer;

use self::grammar::Grammar;
use crate::error::Result;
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
        self.with_format(&conversation::ResponseFormat::from_file(schema)?)
    }

    #[doc(hidden)]
    pub fn with_format(self, format: &conversation::ResponseFormat) -> Result<Self> {
        Ok(Self { grammar: format.to_schema()?.map(|schema| rules::of_text(&schema)), ..self })
    }

    #[doc(hidden)]
    pub fn with_tokens(self, tokens: Vec<u32>) -> Self {
        Self { tokens, ..self }
    }

    /// Whether the reply begins with thinking.
    #[doc(hidden)]
    pub fn is_thinking(&self) -> bool {
        self.reply == ReplyForm::Chat { thinking: true }
    }

    /// An image is one token here.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}
