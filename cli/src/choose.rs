//! `moonwell use`: making a model the default.

use anyhow::Result;
use clap::Args;

use crate::models::{ModelOptions, remember, shown};
use crate::say;

#[derive(Args)]
#[command(after_help = "Example: moonwell use --model /Volumes/A/k3 --mirror /Volumes/B/k3")]
pub struct Use {
    #[command(flatten)]
    model: ModelOptions,
}

impl Use {
    pub fn execute(self) -> Result<()> {
        let choice = self.model.fresh_choice()?;
        let install = self.model.open(&choice)?;
        install.model()?;
        install.check_mirrors()?;
        remember(&choice)?;
        say(format_args!("the default model is now {}", shown(&choice).join(", with ")));
        Ok(())
    }
}
