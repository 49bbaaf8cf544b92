//! The options that several commands share.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, PathBufValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args, FromArgMatches, ValueEnum};
use moonwell_engine::{Device, Settings, SpineForm};

const DEVICES: &[(&str, Device, &str)] = &[
    ("auto", Device::Auto, "A real GPU, unless the CPU is quicker"),
    ("gpu", Device::Gpu, "Any GPU, even a software one"),
    ("cpu", Device::Cpu, "The CPU, even beside a GPU"),
];

/// The last two are those that `convert` builds.
pub const SPINES: &[(&str, SpineForm, &str)] = &[
    ("auto", SpineForm::Auto, "The best exact one: packed if `pull` or `convert` has built it, else bf16"),
    ("bf16", SpineForm::Bf16, "As published"),
    ("packed", SpineForm::Packed, "Three quarters of the size, and the same bits out"),
    ("int8", SpineForm::Int8, "Half of the size, and not exact"),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Draft {
    /// With the model's drafter, and with n-grams
    Auto,
    /// Only copy what followed the same words before
    Ngram,
    Off,
}

#[derive(Args)]
#[command(next_help_heading = "Machine")]
pub struct EngineOptions {
    /// Where the arithmetic runs
    #[arg(long, env = "MOONWELL_DEVICE", default_value = "auto", ignore_case = true, value_parser = one_of(DEVICES))]
    device: Device,
    /// Threads for arithmetic on the CPU [default: one for each core]
    #[arg(long, env = "MOONWELL_THREADS", value_name = "N")]
    threads: Option<usize>,
    /// A ceiling for the whole process, such as 48GB [default: what the machine can safely spare]
    #[arg(long, env = "MOONWELL_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// A GPU to use, by its number in `moonwell plan`; repeatable [default: every discrete one]
    #[arg(long, env = "MOONWELL_GPU", value_name = "N", value_delimiter = ',')]
    gpu: Vec<usize>,
    /// A ceiling on each GPU's memory, or one for each --gpu [default: 95% of what is free]
    #[arg(long, env = "MOONWELL_GPU_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    gpu_memory: Vec<u64>,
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
    /// Let the CPU multiply weights that lie in RAM, when it would finish before a discrete GPU; it changes only the speed
    #[arg(long, env = "MOONWELL_CPU_HELP", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    cpu_help: bool,
    /// Guess the next tokens, to check several in one sweep; it changes only the speed
    #[arg(long, env = "MOONWELL_DRAFT", default_value = "auto", ignore_case = true)]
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
    /// As a run with no flags would have them.
    pub fn from_variables() -> Result<Self> {
        let command = Self::augment_args(clap::Command::new("moonwell"));
        Ok(Self::from_arg_matches(&command.try_get_matches_from(["moonwell"])?)?)
    }

    pub fn takes_a_drafter(&self) -> bool {
        self.draft == Draft::Auto
    }

    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.device = self.device;
        settings.threads = self.threads;
        settings.memory = self.memory;
        settings.gpus = self.gpu.clone();
        match self.gpu_memory[..] {
            [each] => settings.gpu_memory = Some(each),
            _ => settings.each_gpus_memory = self.gpu_memory.clone(),
        }
        settings.weight_memory = self.weight_memory;
        settings.pinned_layers = self.pin_layers;
        settings.read_ahead = self.read_ahead;
        settings.drafts = self.draft != Draft::Off;
        settings.guesses = self.prefetch;
        settings.cpu_helps = self.cpu_help;
        settings.approximates = self.approx;
        settings.context = self.context;
        settings.sweep_rows = self.sweep_rows;
        settings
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

/// Each choice is a name, its value and its help.
pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T, &str)]) -> impl TypedValueParser<Value = T> {
    let names = PossibleValuesParser::new(choices.iter().map(|(name, _, help)| PossibleValue::new(name).help(help)));
    names.map(|given| choices.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&given)).expect("it is possible").1)
}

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

/// Networks are sold in bits: `1Gbit/s`, `1Gbps` or `1Gb/s`. With a capital B it is bytes.
pub fn parse_network_rate(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().trim_end_matches("/s");
    let bits = ["bits", "bit", "bps", "b"].iter().find_map(|unit| text.strip_suffix(unit));
    let rate = parse_size(bits.unwrap_or(text.trim_end_matches("ps")))
        .map(|rate| if bits.is_some() { rate / 8 } else { rate });
    rate.ok().filter(|&rate| rate >= 1000).ok_or("give a rate with its unit, such as 1Gbit/s, 300Mbps or 50MB/s")
}

pub fn between(least: f32, most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("give a number from {least} to {most}"))
    }
}

/// As they are typed, each after a space.
pub fn worker_flags(workers: &[String]) -> String {
    workers.iter().map(|worker| format!(" --worker {worker}")).collect()
}
