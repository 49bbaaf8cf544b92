//! Starting an engine.

use anyhow::Result;
use clap::{Args, ValueEnum};
use moonwell_engine::{Model, Settings, Setup};

use crate::models::RunModelOptions;
use crate::options::{Diagnostics, EngineOptions, parse_size};
use crate::workers::WorkerOptions;
use crate::{input, say};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Keep {
    /// In memory, and in the store for other commands and later runs
    Disk,
    Memory,
    Off,
}

/// For every command that starts an engine.
#[derive(Args)]
pub struct LoadOptions {
    #[command(flatten)]
    pub source: RunModelOptions,
    #[command(flatten)]
    pub engine: EngineOptions,
    #[command(flatten)]
    pub workers: WorkerOptions,
    #[command(flatten)]
    diagnostics: Diagnostics,
}

impl LoadOptions {
    pub fn model(&self, has_drafter: bool) -> Result<Model> {
        self.source.model(has_drafter, self.workers.cluster()?.as_ref())
    }

    pub fn named_model(&self, has_drafter: bool) -> Result<Model> {
        self.source.named_model(has_drafter, self.workers.cluster()?.as_ref())
    }

    /// This creates the trace's file, so it comes after the checks.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = self.engine.settings();
        settings.cluster = self.workers.cluster()?;
        self.diagnostics.apply(&mut settings).map(|()| settings)
    }
}

/// For the commands that answer prompts, which keep state.
#[derive(Args)]
pub struct StartOptions {
    /// Where to keep what has been worked out of prompts and replies, so that nothing is worked out twice
    #[arg(long, help_heading = "Saved state", env = "MOONWELL_STATE", default_value = "disk", ignore_case = true)]
    state: Keep,
    /// A cap on the state kept on disk
    #[arg(long, help_heading = "Saved state", env = "MOONWELL_STATE_SIZE", value_name = "SIZE", default_value = "20GB", value_parser = parse_size)]
    state_size: u64,
    #[command(flatten)]
    pub load: LoadOptions,
}

impl StartOptions {
    pub fn model(&self) -> Result<Model> {
        self.load.model(self.load.engine.takes_a_drafter())
    }

    /// A file is held several times over before the memory is planned.
    pub fn largest_input(&self) -> u64 {
        self.load.engine.memory.map_or(input::LARGEST, |memory| input::LARGEST.min(memory / 8))
    }

    /// The most tokens that a prompt could have.
    pub fn context(&self, model: &Model) -> usize {
        self.load.engine.context.unwrap_or(usize::MAX).min(model.longest_context())
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut settings = self.load.settings()?;
        settings.keeps_state = self.state != Keep::Off;
        settings.state_size = self.state_size;
        settings.state_home = (self.state == Keep::Disk).then(|| crate::models::home().path().into());
        Ok(settings)
    }
}

pub fn announce(setup: &Setup, more: &str) {
    say(format_args!("{}{more}", setup.summary));
    setup.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
}
