//! `moonwell use`: making a model the default.

use anyhow::Result;
use clap::Args;
use moonwell_engine::SpineForm;

use crate::models::{ModelOptions, limits_of, remember, shown};
use crate::options::{SPINES, one_of};
use crate::say;

#[derive(Args)]
#[command(after_help = "Example: moonwell use --model /Volumes/A/k3 --mirror /Volumes/B/k3")]
pub struct Use {
    /// The spine that commands take unless they name one; int8 is never taken unasked
    #[arg(long = "spine", value_name = "SPINE", ignore_case = true, value_parser = one_of(SPINES))]
    form: Option<SpineForm>,
    #[command(flatten)]
    model: ModelOptions,
}

impl Use {
    pub fn execute(self) -> Result<()> {
        let mut choice = self.model.with_limits(self.model.fresh_choice()?);
        let form = self.form;
        if let Some(form) = form {
            choice.spine = (form != SpineForm::Auto).then(|| form.name().into());
        }
        let install = self.model.open_with(&choice, form.unwrap_or(SpineForm::Bf16), true)?;
        install.model()?;
        install.check_mirrors()?;
        remember(&choice)?;
        let spine = choice.spine.as_ref().map(|spine| format!(", on its {spine} spine")).unwrap_or_default();
        say(format_args!("the default model is now {}{spine}{}", shown(&choice).join(", with "), limits_of(&choice)));
        Ok(())
    }
}
