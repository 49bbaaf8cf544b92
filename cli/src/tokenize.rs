use anyhow::Result;
use moonwell_engine::Tokenizer;

use crate::input::read_text;
use crate::options::ModelOptions;

#[derive(clap::Args)]
pub struct Tokenize {
    /// Read the JSON body of a chat request, and give its prompt
    #[arg(long)]
    chat: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Tokenize {
    pub fn execute(self) -> Result<()> {
        let tokenizer = Tokenizer::open(&*self.model.source()?)?;
        let text = read_text("-".as_ref())?;
        let tokens = if self.chat { tokenizer.chat(&text)?.tokens().to_vec() } else { tokenizer.encode(&text)? };
        crate::print(serde_json::to_string(&tokens)?)
    }
}
