//! `moonwell plan`: what will fit and how fast it will be, before anything is downloaded.

mod advice;
mod cluster;
mod machine;

use anyhow::Result;
use moonwell_engine::bench::{Forecast, TYPICAL_REPLIES, USUAL_ACCEPTANCE};
use moonwell_engine::install::{Published, SYNTHETIC_K3_1};
use moonwell_engine::{Link, SYNTHETIC_K3, SpineForm, gpu_names};
use moonwell_storage::size;
use moonwell_storage::store::Choice;
use serde_json::{Value, json};

use self::advice::Advice;
pub use self::machine::measure;
use self::machine::{Described, Local};
use crate::bench::{bandwidths_line, count, figure};
use crate::models::{self, ModelOptions};
use crate::options::{EngineOptions, parse_network_rate};
use crate::workers::{WorkerOptions, parse_link};
use crate::{K3, print, say};

/// 1 Gbit/s.
pub const USUAL_NETWORK: u64 = 125_000_000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  moonwell plan --to /Volumes/A --to /Volumes/B --network-rate 300Mbit/s
  moonwell plan --ram 64GiB --disk-rate 6.6GB/s:300GB --disk-rate 3GB/s:2TB
  moonwell plan --ram 64GiB --disk-rate 6.6GB/s --worker 64GiB@6.6GB/s")]
pub struct Plan {
    /// A folder on a drive that `pull` could use, beside those that have the model already; repeatable
    #[arg(long, value_name = "DIR", value_parser = crate::options::path(), conflicts_with = "disk_rate")]
    to: Vec<std::path::PathBuf>,
    /// Of downloads [default: 1Gbit/s]
    #[arg(long, value_name = "RATE", value_parser = parse_network_rate)]
    network_rate: Option<u64>,
    /// The link to the workers, as in 1Gbit/s:1ms [default: measured, or 10Gbit/s:0.3ms for described ones]
    #[arg(long, value_name = "RATE[:LATENCY]", value_parser = parse_link, requires = "worker")]
    worker_link: Option<Link>,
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
    #[command(flatten)]
    workers: WorkerOptions,
}

impl Plan {
    pub fn execute(self) -> Result<()> {
        let choice = self.model.choice_or(K3)?;
        // The published models' shapes are built in, so the hub need not be asked for them.
        let published = Published::named(&models::anchored(&choice.model));
        let stand_in = published.map(|published| Choice {
            drafter: choice.drafter.clone(),
            ..Choice::of(if published.has_indexer { SYNTHETIC_K3_1 } else { SYNTHETIC_K3 })
        });
        let install = self.model.open_with(stand_in.as_ref().unwrap_or(&choice), SpineForm::Bf16, true)?;
        let model = install.model()?;
        let limits = self.model.with_limits(choice.clone());
        let local = Local::find(&install, &model, published.map(|_| &choice), &self.to, limits.keep_free)?;
        let mut settings = self.engine.settings();
        settings.link_rate = self.described.upload_rate;
        let hardware = self.described.hardware(&model, &settings, &local, limits.limit_rate)?;
        let hardware = self.with_workers(hardware, &model, &settings)?;
        hardware.warnings(&model)?.iter().for_each(|warning| say(format_args!("warning: {warning}")));

        let (forecasts, memory, gpu_memory) = hardware.forecasts(&model, self.prefill)?;
        let name = published.map_or_else(|| model.name(), |published| published.model.into());
        if let Some(link) = hardware.link() {
            return self.print_cluster(&name, &hardware.machines(&model)?, link, forecasts, model.has_drafter());
        }
        let upgrade = hardware.best_upgrade(&model)?;
        let network = self.network_rate.unwrap_or(USUAL_NETWORK).min(limits.limit_rate.unwrap_or(u64::MAX));
        let advice = Advice::new(&hardware, &model, &local, network)?;
        let commands = advice.commands(self.model.names_sources().then_some(&choice), &local, &self.described);
        let acceptance = USUAL_ACCEPTANCE.map(|rate| (100.0 * rate).round() as u32);
        if self.json {
            let drives = hardware
                .drives
                .iter()
                .map(|own| json!({"folder": own.folder.to_string_lossy(), "rate": own.rate, "room": own.room}));
            let replies = TYPICAL_REPLIES.map(|(effort, tokens)| {
                json!({"think": effort, "tokens": tokens, "seconds": advice.chosen().reply_seconds(tokens)})
            });
            return print(json!({
                "model": name, "device": hardware.name(), "memory": memory, "gpu_memory": gpu_memory,
                "pipes": hardware.bandwidths, "prefill_tokens": self.prefill, "spines": forecasts, "upgrade": upgrade,
                "assumed_acceptance": acceptance, "drives": Value::from_iter(drives), "network_rate": network,
                "installs": advice.installs, "replies": replies, "commands": commands,
                "devices": Value::from_iter(hardware.devices.iter().map(|(name, memory)| json!({"name": name, "memory": memory}))),
            }));
        }

        let on_gpu = gpu_memory.map(|bytes| format!(" and {} on the GPU", size(bytes))).unwrap_or_default();
        print(format_args!("{name} on {}; {} of memory{on_gpu}", hardware.name(), size(memory)))?;
        print(bandwidths_line(&hardware.bandwidths))?;
        let gpus = if self.described.is_another_machine() { Vec::new() } else { machine::quietly(gpu_names)? };
        if gpus.len() > 1 || hardware.devices.len() > 1 {
            let memory =
                |memory: &Option<u64>| memory.map(|bytes| format!(" with {}", size(bytes))).unwrap_or_default();
            let used: Vec<_> = hardware.devices.iter().map(|(name, own)| format!("{name}{}", memory(own))).collect();
            print(format_args!("Using {}. The GPUs for --gpu are {}.", used.join(" and "), gpus.join(", ")))?;
        }
        machine::print_drives(&hardware.drives)?;
        self.print_spines(forecasts, model.has_drafter())?;
        if model.has_drafter() {
            let rates = acceptance.map(|rate| rate.to_string()).join(", ");
            print(format_args!(
                "Drafts are assumed to be kept {rates}% of the time, each with all before it. The drafter is left out where it would lose."
            ))?;
        }
        if let Some(best) = upgrade {
            let seconds = figure(best.seconds_per_token);
            let (what, spine) = (best.what, best.spine);
            print(format_args!(
                "The upgrade that would help most is {what}: {seconds} s a token with the {spine} spine, without drafts."
            ))?;
        }
        advice.print(&commands)
    }

    fn print_spines(&self, forecasts: Vec<Forecast>, has_drafter: bool) -> Result<()> {
        print(format_args!(
            "\n| Spine | Resident | Experts cached | Disk: full; streaming | Read a token | A token | With drafts | {} prompt tokens |",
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
            let without = if has_drafter { "left out" } else { "no drafter" };
            let drafted = row.with_drafts.map_or(without.into(), |own| format!("{} s", figure(own.seconds_per_token)));
            print(format_args!(
                "| {name} ({exactness}) | {resident} of {spine} | {cached} | {full}; {streaming} | {read} | {token} s | {drafted} | {prefill} s |"
            ))?;
        }
        print("\nThose speeds are for the full install.")
    }
}
