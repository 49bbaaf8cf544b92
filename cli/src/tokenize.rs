use anyhow::Result;

use crate::input::read_text;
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
        let text = read_text("-".as_ref())?;
        let tokens = if self.chat { tokenizer.chat(&text)?.tokens().to_vec() } else { tokenizer.encode(&text)? };
        crate::print(serde_json::to_string(&tokens)?)
    }
}
