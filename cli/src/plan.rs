//! `moonwell plan`: what will fit and how fast it will be, before anything is downloaded.

use anyhow::Result;
use moonwell_engine::bench::{Bandwidths, Description, Hardware, USUAL_ACCEPTANCE};
use moonwell_engine::install::{Published, SYNTHETIC_K3_1};
use moonwell_engine::{SYNTHETIC_K3, SpineForm};
use moonwell_storage::size;
use moonwell_storage::store::Choice;
use serde_json::json;

use crate::bench::{bandwidths_line, count, figure};
use crate::models::{self, ModelOptions};
use crate::options::{EngineOptions, parse_rate, parse_size};
use crate::{K3, print, say};

#[derive(clap::Args)]
#[command(after_help = "Example: moonwell plan --ram 128GiB --disk-rate 14GB/s")]
pub struct Plan {
    /// Tokens in the prompt whose prefill is forecast
    #[arg(long, value_name = "TOKENS", default_value = "1000", value_parser = count())]
    prefill: usize,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    described: Described,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Another machine")]
struct Described {
    /// Its RAM; with this, nothing is measured
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    ram: Option<u64>,
    /// Its GPU's own memory [default: the GPU shares the RAM, as a Mac's does]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "ram")]
    vram: Option<u64>,
    /// All its drives together [default: measured, or 7GB/s with --ram]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    disk_rate: Option<u64>,
    /// Its GPU's memory [default: 400GB/s, or 1000GB/s with --vram]
    #[arg(long, value_name = "RATE", value_parser = parse_rate, requires = "ram")]
    memory_rate: Option<u64>,
    /// From the host to the GPU [default: 25GB/s]
    #[arg(long, value_name = "RATE", value_parser = parse_rate, requires = "vram")]
    upload_rate: Option<u64>,
    /// Its GPU's f32 peak [default: 10, or 60 with --vram]
    #[arg(long, value_name = "TFLOP/S", value_parser = crate::options::between(0.001, 1e6), requires = "ram")]
    tflops: Option<f32>,
}

impl Described {
    fn description(&self, storage: Option<f64>) -> Option<Description> {
        let (memory, tflops) = if self.vram.is_some() { (1000e9, 60.0) } else { (400e9, 10.0) };
        let bandwidths = Bandwidths {
            storage: storage.unwrap_or(7e9),
            upload: self.vram.map(|_| self.upload_rate.map_or(25e9, |rate| rate as f64)),
            memory: self.memory_rate.map_or(memory, |rate| rate as f64),
            peak: f64::from(self.tflops.unwrap_or(tflops)) * 1e12,
        };
        Some(Description { ram: self.ram?, vram: self.vram, bandwidths })
    }
}

impl Plan {
    pub fn execute(self) -> Result<()> {
        // The published models' shapes are built in, so the hub need not be asked for them.
        let choice = self.model.choice_or(K3)?;
        let published = Published::named(&models::anchored(&choice.model));
        let choice = published.map_or(choice.clone(), |published| Choice {
            drafter: choice.drafter,
            ..Choice::of(if published.has_indexer { SYNTHETIC_K3_1 } else { SYNTHETIC_K3 })
        });
        let install = self.model.open_with(&choice, SpineForm::Bf16, true)?;
        let model = install.model()?;
        let settings = self.engine.settings();
        let is_local = published.is_none() && install.coverage(&model).is_none_or(|coverage| coverage.missing == 0);

        let stated = self.described.disk_rate.map(|rate| rate as f64);
        let cap = self.model.limit_rate.map(|rate| rate as f64);
        let mut hardware = match self.described.description(stated.or(cap)) {
            Some(description) => Hardware::describe(description, &settings),
            None if is_local || stated.is_some() => Hardware::measure(&model, &settings, stated)?,
            None => Hardware::measure(&model, &settings, Some(Hardware::store_rate(&models::home())?))?,
        };
        hardware.bandwidths.storage = cap.into_iter().fold(hardware.bandwidths.storage, f64::min);
        hardware.warnings(&model)?.iter().for_each(|warning| say(format_args!("warning: {warning}")));
        let (forecasts, memory, gpu_memory) = hardware.forecasts(&model, self.prefill)?;
        let upgrade = hardware.best_upgrade(&model)?;
        let name = published.map_or_else(|| model.name(), |published| published.model.into());
        let acceptance = USUAL_ACCEPTANCE.map(|rate| (100.0 * rate).round() as u32);
        if self.json {
            return print(json!({
                "model": name, "device": hardware.name(), "memory": memory, "gpu_memory": gpu_memory,
                "pipes": hardware.bandwidths, "prefill_tokens": self.prefill, "spines": forecasts, "upgrade": upgrade,
                "assumed_acceptance": acceptance,
            }));
        }

        let on_gpu = gpu_memory.map(|bytes| format!(" and {} on the GPU", size(bytes))).unwrap_or_default();
        print(format_args!(
            "{name} on {}; {} of memory{on_gpu}\n{}\n",
            hardware.name(),
            size(memory),
            bandwidths_line(&hardware.bandwidths)
        ))?;
        print(format_args!(
            "| Spine | Resident | Experts cached | Disk: full; streaming | Read a token | A token | With drafts | {} prompt tokens |",
            self.prefill
        ))?;
        print("|---|--:|--:|--:|--:|--:|--:|--:|")?;
        for row in forecasts {
            let [resident, spine, full, streaming, read] = [
                row.resident_bytes,
                row.spine_bytes,
                row.full_disk_bytes,
                row.streaming_disk_bytes,
                row.bytes_per_token as u64,
            ]
            .map(size);
            let name = row.spine;
            let exactness = if row.is_exact { "exact" } else { "lossy" };
            let cached = row.cached_experts;
            let [token, prefill] = [row.seconds_per_token, row.prefill_seconds].map(figure);
            let without = if model.has_drafter() { "left out" } else { "no drafter" };
            let drafted = row.with_drafts.map_or(without.into(), |own| format!("{} s", figure(own.seconds_per_token)));
            print(format_args!(
                "| {name} ({exactness}) | {resident} of {spine} | {cached} | {full}; {streaming} | {read} | {token} s | {drafted} | {prefill} s |"
            ))?;
        }
        print("\nSpeeds are for the full install. With the streaming one, experts come at the network's rate.")?;
        if model.has_drafter() {
            let rates = acceptance.map(|rate| rate.to_string()).join(", ");
            print(format_args!(
                "Drafts are assumed to be kept {rates}% of the time, each with all before it. The drafter is left out where it would lose."
            ))?;
        }
        upgrade.map_or(Ok(()), |best| {
            let what = best.what;
            let spine = best.spine;
            let seconds = figure(best.seconds_per_token);
            print(format_args!(
                "The upgrade that would help most is {what}: {seconds} s a token with the {spine} spine."
            ))
        })
    }
}
