//! Starting an engine, as `run`, `chat` and `serve` all do.

use anyhow::Result;
use moonwell_engine::{Model, Settings, Setup};

use crate::models::RunModelOptions;
use crate::options::{Diagnostics, EngineOptions, StateOptions};
use crate::{input, say};

#[derive(clap::Args)]
pub struct StartOptions {
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    model: RunModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    diagnostics: Diagnostics,
}

impl StartOptions {
    pub fn model(&self) -> Result<Model> {
        self.model.model()
    }

    /// A file is held several times over before the memory is planned.
    pub fn largest_input(&self) -> u64 {
        self.engine.memory.map_or(input::LARGEST, |memory| input::LARGEST.min(memory / 8))
    }

    /// The most tokens that a prompt could have.
    pub fn context(&self, model: &Model) -> usize {
        self.engine.context.unwrap_or(usize::MAX).min(model.longest_context())
    }

    /// This creates the trace's file, so it comes after the checks.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = self.engine.settings();
        self.state.apply(&mut settings);
        self.diagnostics.apply(&mut settings)?;
        Ok(settings)
    }
}

pub fn announce(setup: &Setup, more: &str) {
    say(format_args!("{}{more}", setup.summary));
    setup.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
}
