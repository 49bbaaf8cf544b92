//! What to do: which installs fit, how long a reply will take, and the commands to run.

use anyhow::Result;
use moonwell_engine::bench::{Hardware, InstallForecast, TYPICAL_REPLIES};
use moonwell_engine::{DEMO, Model};
use moonwell_storage::store::Choice;
use moonwell_storage::{quoted, size, without_secrets};

use super::machine::{Described, Local};
use crate::bench::figure;
use crate::print;

/// Short, as each token takes seconds.
const FIRST_QUESTION: &str = "--chat --think off --max-new 32 Hello";

pub struct Advice {
    /// The full one first. A model that stays in its folder has no other.
    pub installs: Vec<InstallForecast>,
    room: u64,
    network: u64,
}

fn duration(seconds: f64) -> String {
    let units = [(2.0 * 86_400.0, 86_400.0, "days"), (5400.0, 3600.0, "hours"), (90.0, 60.0, "minutes")];
    let (_, unit, name) = units.into_iter().find(|(from, ..)| seconds >= *from).unwrap_or((0.0, 1.0, "s"));
    if seconds < 1e-3 { "no time".into() } else { format!("{} {name}", figure(seconds / unit)) }
}

impl Advice {
    pub fn new(hardware: &Hardware, model: &Model, local: &Local, network: u64) -> Result<Self> {
        let kinds = [true, false].into_iter().take(if local.stays { 1 } else { 2 });
        let installs = kinds.map(|is_full| hardware.install(model, is_full, network as f64, local.stored));
        let room = hardware.drives.iter().map(|drive| drive.room).sum();
        Ok(Self { installs: installs.collect::<Result<_, _>>()?, room, network })
    }

    pub fn chosen(&self) -> &InstallForecast {
        self.installs.iter().find(|install| install.fits).unwrap_or(&self.installs[0])
    }

    /// `named` is the model, unless it is the one that commands take by default.
    pub fn commands(&self, named: Option<&Choice>, local: &Local, described: &Described) -> Vec<String> {
        let chosen = self.chosen();
        let mut sources = String::new();
        if let Some(choice) = named {
            let mirrors = choice.mirrors.iter().map(|mirror| ("mirror", mirror));
            let options = [("model", &choice.model)]
                .into_iter()
                .chain(mirrors)
                .chain(choice.drafter.iter().map(|own| ("drafter", own)));
            let shown = |address: &String| if local.is_built_in { address.clone() } else { without_secrets(address) };
            sources.extend(options.map(|(option, address)| format!(" --{option} {}", quoted(shown(address)))));
        }
        if local.is_built_in {
            return vec![format!("moonwell run{sources} {FIRST_QUESTION}")];
        } else if !chosen.fits {
            return vec![format!("moonwell run --model {DEMO} {FIRST_QUESTION}")];
        }
        let drives: String = match described.disk_rate.len() {
            count @ 2.. => (1..=count).map(|number| format!(" --to FOLDER_ON_DRIVE_{number}")).collect(),
            _ if described.is_another_machine() => String::new(),
            _ => local.added.iter().map(|folder| format!(" --to {}", quoted(folder))).collect(),
        };
        let pull = format!("moonwell pull --{} --spine {}{sources}{drives}", chosen.install, chosen.spine.name());
        vec![pull, format!("moonwell run {FIRST_QUESTION}")]
    }

    pub fn print(&self, commands: &[String]) -> Result<()> {
        let bits = figure(8.0 * self.network as f64 / 1e9);
        print(format_args!(
            "\n| Install | Spine | Disk | Fits | Download, at {bits} Gbit/s | A token |\n|---|---|--:|---|--:|--:|"
        ))?;
        for row in &self.installs {
            let fits = if row.fits { "yes".into() } else { format!("no: {} short", size(row.disk_bytes - self.room)) };
            let later = row
                .seconds_per_token_when_cached
                .map(|seconds| format!(", then {} s once its cache is full", figure(seconds)));
            print(format_args!(
                "| {} | {} | {} | {fits} | {} in {} | {} s{} |",
                row.install,
                row.spine.name(),
                size(row.disk_bytes),
                size(row.download_bytes),
                duration(row.download_seconds),
                figure(row.seconds_per_token),
                later.unwrap_or_default()
            ))?;
        }
        let chosen = self.chosen();
        print(format_args!(
            "\n| --think | A typical reply, assumed | With the {} install |\n|---|--:|--:|",
            chosen.install
        ))?;
        for (effort, tokens) in TYPICAL_REPLIES {
            print(format_args!("| {effort} | {tokens} tokens | {} |", duration(chosen.reply_seconds(tokens))))?;
        }
        let heading = match chosen.fits {
            true => "To get an answer, run:",
            false => {
                "No install fits. Free some space, or add a drive with `moonwell plan --to DIR`. Until then, try the demo:"
            }
        };
        print(format_args!("\n{heading}\n\n{}", commands.join("\n")))
    }
}
