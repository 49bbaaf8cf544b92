//! `moonwell bench`: speed beside the limit that the same run measures.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use moonwell_engine::bench::{Acceptance, Bandwidths, Measurement, Trial, USUAL_ACCEPTANCE};
use moonwell_engine::{Link, SYNTHETIC_K3};
use moonwell_storage::size;
use serde_json::json;

use crate::options::{between, parse_rate};
use crate::start::LoadOptions;
use crate::workers::parse_link;
use crate::{print, say};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The matrix kernels, on seeded weights in the model's shapes
    Kernels,
    /// Decoding and prefill
    Model,
    Decode,
    Prefill,
}

#[derive(clap::Args)]
#[command(after_help = "Example, with no download: moonwell bench --model synthetic:k3@/a/folder --spine packed")]
pub struct Bench {
    /// Measure one part alone
    #[arg(long)]
    only: Option<Part>,
    /// Tokens in the timed prompt
    #[arg(long, value_name = "TOKENS", default_value = "128", value_parser = count())]
    prefill: usize,
    /// Tokens in the timed reply
    #[arg(long, value_name = "TOKENS", default_value = "16", value_parser = count())]
    decode: usize,
    /// Tokens of the reply before the timed ones, to fill the cache of experts
    #[arg(long, value_name = "TOKENS", default_value = "0")]
    warm_up: u16,
    /// Replies decoded at once, each to a prompt of its own
    #[arg(long, value_name = "N", default_value = "1", value_parser = count())]
    streams: usize,
    /// Run the synthetic model's drafter, and emulate its drafts: the first is right so often in a hundred, the first
    /// two so often, and so on, as in 79,61,46,35,27,21,17
    #[arg(long, value_name = "PERCENTS", value_delimiter = ',', value_parser = between(0.0, 100.0))]
    acceptance: Vec<f32>,
    /// Hold the link to a discrete GPU to this rate, such as 25GB/s for PCIe 4
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    upload_rate: Option<u64>,
    /// Hold the link to the workers to a rate and a latency each way, as in 10Gbit/s:0.3ms
    #[arg(long, value_name = "RATE[:LATENCY]", value_parser = parse_link, requires = "worker")]
    worker_link: Option<Link>,
    /// Each figure is the median of this many [default: 5, or as many as begin in a minute]
    #[arg(long, value_name = "N", value_parser = count())]
    rounds: Option<usize>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadOptions,
}

pub fn count() -> RangedU64ValueParser<usize> {
    (1..=1 << 19).into()
}

/// To three digits.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

pub fn bandwidths_line(bandwidths: &Bandwidths) -> String {
    let rates = [
        ("storage", Some(bandwidths.storage)),
        ("host to GPU", bandwidths.upload),
        ("the CPU beside it", bandwidths.cpu),
        ("memory", Some(bandwidths.memory)),
    ];
    let rates = rates.iter().filter_map(|(name, rate)| Some(format!("{name} {} GB/s; ", figure((*rate)? / 1e9))));
    format!("{}f32 peak {} TFLOP/s", rates.collect::<String>(), figure(bandwidths.peak / 1e12))
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let rates: Vec<_> = self.acceptance.iter().map(|percent| percent / 100.0).collect();
        let is_falling = rates.is_sorted_by(|a, b| a >= b) && rates.len() <= USUAL_ACCEPTANCE.len();
        ensure!(is_falling, "--acceptance takes up to 7 cumulative rates, none above the one before it");
        let model = Arc::new(self.load.model(!rates.is_empty())?);
        let is_synthetic = model.name().starts_with(SYNTHETIC_K3);
        ensure!(
            rates.is_empty() || is_synthetic,
            "--acceptance must know the reply beforehand; add --model {SYNTHETIC_K3}"
        );
        let mut settings = self.load.settings()?;
        settings.link_rate = self.upload_rate;
        settings.cluster.iter_mut().for_each(|cluster| cluster.emulated_link = self.worker_link);
        let bench = moonwell_engine::bench::Bench::new(model, &settings, self.rounds)?;
        let device = bench.device().to_owned();
        say(format_args!("measuring {device}"));
        bench.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
        let has = |parts: &[Part]| self.only.is_none_or(|part| parts.contains(&part));
        let mut measurements = if has(&[Part::Kernels]) { bench.kernels()? } else { Vec::new() };
        let trial = Trial {
            prompt: if has(&[Part::Model, Part::Prefill]) { self.prefill } else { 0 },
            decoded: if has(&[Part::Model, Part::Decode]) { self.decode } else { 0 },
            warm_up: self.warm_up.into(),
            streams: self.streams,
            acceptance: Some(rates).filter(|rates| !rates.is_empty()),
        };
        let mut setup = device.clone();
        let mut bandwidths = None;
        if self.only != Some(Part::Kernels) {
            let report = bench.model(&trial)?;
            crate::reply::report_profile(&report.profile);
            setup = report.setup;
            bandwidths = Some(report.bandwidths);
            measurements.extend(report.measurements);
        }

        if self.json {
            let peak = crate::run::peak_memory();
            return print(
                json!({"device": device, "setup": setup, "pipes": bandwidths, "peak_memory": peak, "measurements": measurements}),
            );
        }
        print(setup)?;
        bandwidths.iter().try_for_each(|bandwidths| print(bandwidths_line(bandwidths)))?;
        print("\n| What | Result | Limit | Share | Read a token | Waiting for weights |\n|---|--:|--:|--:|--:|--:|")?;
        for Measurement { name, result, limit, unit, limited_by, bytes_per_token, waiting, .. } in measurements.clone()
        {
            let share = 100.0 * result / limit;
            let [result, limit] = [result, limit].map(figure);
            let read = bytes_per_token.map(|bytes| size(bytes as u64)).unwrap_or_default();
            let waiting = waiting.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default();
            print(format_args!(
                "| {name} | {result} {unit} | {limit} {unit} ({limited_by}) | {share:.0}% | {read} | {waiting} |"
            ))?;
        }
        for Acceptance { sweeps, checked, kept, due } in
            measurements.into_iter().filter_map(|row| row.emulated_acceptance)
        {
            print(format_args!(
                "\nWith emulated acceptance: {sweeps} sweeps checked {checked} drafts and kept {kept}, where the rates give {due:.1}."
            ))?;
        }
        Ok(())
    }
}
