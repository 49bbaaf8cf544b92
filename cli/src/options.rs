//! The options that several commands share.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, PathBufValueParser, TypedValueParser};
use clap::{ArgAction, Args, ValueEnum};
use moonwell_engine::{Device, Settings};

#[derive(Clone, Copy, ValueEnum)]
enum DeviceChoice {
    /// A real GPU if there is one, else the CPU
    Auto,
    /// Any GPU, even a software one
    Gpu,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Draft {
    Off,
    /// Copy what followed the same words before
    Ngram,
}

#[derive(Args)]
#[command(next_help_heading = "Machine")]
pub struct EngineOptions {
    /// Where the arithmetic runs
    #[arg(long, env = "MOONWELL_DEVICE", default_value = "auto", ignore_case = true)]
    device: DeviceChoice,
    /// Threads for arithmetic on the CPU [default: one for each core]
    #[arg(long, env = "MOONWELL_THREADS", value_name = "N")]
    threads: Option<usize>,
    /// A ceiling for the whole process, such as 48GB [default: what the machine can safely spare]
    #[arg(long, env = "MOONWELL_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// A ceiling on the GPU's memory [default: 95% of what is free]
    #[arg(long, env = "MOONWELL_GPU_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    gpu_memory: Option<u64>,
    /// A cap on resident and cached weights; 0 reads everything for every sweep
    #[arg(long, env = "MOONWELL_WEIGHT_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    weight_memory: Option<u64>,
    /// Keep only the spine of the first N layers resident
    #[arg(long, env = "MOONWELL_PIN_LAYERS", value_name = "N")]
    pin_layers: Option<usize>,
    /// Read the spine ahead of its use
    #[arg(long, env = "MOONWELL_READ_AHEAD", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    read_ahead: bool,
    /// Read the experts that the next layer will probably want, when storage would otherwise idle
    #[arg(long, env = "MOONWELL_PREFETCH", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    prefetch: bool,
    /// Guess the next tokens, to check several in one sweep; it changes only the speed
    #[arg(long, env = "MOONWELL_DRAFT", default_value = "ngram", ignore_case = true)]
    draft: Draft,
    /// On a GPU, multiply prompts in 16 bits, which is not exact
    #[arg(long, env = "MOONWELL_APPROX", value_parser = BoolishValueParser::new())]
    approx: bool,
    /// Tokens to keep room for, prompt and reply together [default: by the memory at hand]
    #[arg(long, env = "MOONWELL_CONTEXT", value_name = "TOKENS")]
    pub context: Option<usize>,
    /// The most tokens of a prompt in one sweep [default: by the memory at hand]
    #[arg(long, env = "MOONWELL_SWEEP_ROWS", value_name = "N")]
    sweep_rows: Option<usize>,
}

impl EngineOptions {
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.device = match self.device {
            DeviceChoice::Auto => Device::Auto,
            DeviceChoice::Gpu => Device::Gpu,
            DeviceChoice::Cpu => Device::Cpu,
        };
        settings.threads = self.threads;
        settings.memory = self.memory;
        settings.gpu_memory = self.gpu_memory;
        settings.weight_memory = self.weight_memory;
        settings.pinned_layers = self.pin_layers;
        settings.read_ahead = self.read_ahead;
        settings.drafts = self.draft == Draft::Ngram;
        settings.guesses = self.prefetch;
        settings.approximates = self.approx;
        settings.context = self.context;
        settings.sweep_rows = self.sweep_rows;
        settings
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Keep {
    /// In memory, and in the store for other commands and later runs
    Disk,
    Memory,
    Off,
}

#[derive(Args)]
#[command(next_help_heading = "Saved state")]
pub struct StateOptions {
    /// Where to keep what has been worked out of prompts, so that none is prefilled twice
    #[arg(long, env = "MOONWELL_STATE", default_value = "disk", ignore_case = true)]
    state: Keep,
    /// A cap on the state kept on disk
    #[arg(long, env = "MOONWELL_STATE_SIZE", value_name = "SIZE", default_value = "20GB", value_parser = parse_size)]
    state_size: u64,
}

impl StateOptions {
    pub fn apply(&self, settings: &mut Settings) {
        (settings.keeps_state, settings.state_size) = (self.state != Keep::Off, self.state_size);
        settings.state_home = (self.state == Keep::Disk).then(|| crate::models::home().path().into());
    }
}

#[derive(Args)]
#[command(next_help_heading = "Diagnostics")]
pub struct Diagnostics {
    /// Write each layer's chosen experts to a file, as JSON Lines
    #[arg(long, env = "MOONWELL_TRACE", value_name = "FILE", value_parser = path())]
    trace: Option<PathBuf>,
    /// Say where the time went
    #[arg(long, env = "MOONWELL_PROFILE", value_parser = BoolishValueParser::new())]
    profile: bool,
}

impl Diagnostics {
    pub fn apply(&self, settings: &mut Settings) -> Result<()> {
        settings.profile = self.profile;
        let Some(path) = &self.trace else { return Ok(()) };
        let remedy = || format!("cannot write the trace to {}; name another file with --trace", path.display());
        let file =
            File::options().write(true).create(true).truncate(true).mode(FOR_OWNER).open(path).with_context(remedy)?;
        if file.metadata()?.is_file() {
            // It may have been there before. Some drives have no permissions.
            let _ = file.set_permissions(Permissions::from_mode(FOR_OWNER));
        }
        settings.trace = Some(Arc::new(file));
        Ok(())
    }
}

/// For files that reveal prompts.
pub const FOR_OWNER: u32 = 0o600;

pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(moonwell_storage::expand_home)
}

/// GB is 10^9 bytes and GiB is 2^30. A bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse::<bytesize::ByteSize>().map_err(|_| "give a size such as 48GB, 500MB or 44GiB")?;
    Ok(size.as_u64())
}

pub fn parse_rate(text: &str) -> Result<u64, &'static str> {
    let rate = parse_size(text.trim().trim_end_matches("/s")).ok().filter(|&rate| rate >= 1000);
    rate.ok_or("give bytes a second, from 1kB/s up, such as 50MB/s or 7GB/s")
}

pub fn between(least: f32, most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("give a number from {least} to {most}"))
    }
}
