use anyhow::Result;

use crate::input::{LARGEST, read_file};
use crate::models::ModelOptions;

#[derive(clap::Args)]
#[command(after_help = "Example: printf Hello | moonwell tokenize")]
pub struct Tokenize {
    /// Read the JSON body of a chat request, and give its prompt
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Tokenize {
    pub fn execute(self) -> Result<()> {
        let tokenizer = self.model.open(&self.model.choice_or_demo()?)?.tokenizer()?;
        let text = read_file("-".as_ref(), LARGEST, |bytes| Ok(moonwell_storage::decode_file(&bytes)?.into_owned()))?;
        let tokens = if self.chat { tokenizer.chat(&text)?.tokens().to_vec() } else { tokenizer.encode(&text)? };
        crate::print(serde_json::to_string(&tokens)?)
    }
}
