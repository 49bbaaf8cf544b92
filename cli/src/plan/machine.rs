//! The machine that a plan is for: this one, measured, or another that is described.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use moonwell_engine::bench::{Bandwidths, Description, Hardware};
use moonwell_engine::install::Spines;
use moonwell_engine::{Install, Model, Settings, registry};
use moonwell_storage::drives::Drive;
use moonwell_storage::size;
use moonwell_storage::store::{Choice, is_same_volume, time_drives};

use crate::models::home;
use crate::options::{parse_rate, parse_size};
use crate::print;

const UNIFIED: Bandwidths = Bandwidths { storage: 7e9, upload: None, cpu: None, memory: 400e9, peak: 10e12 };

#[derive(clap::Args)]
#[command(next_help_heading = "Another machine")]
pub struct Described {
    /// Its RAM; with this, nothing is measured
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    ram: Option<u64>,
    /// Its GPU's own memory [default: the GPU shares the RAM, as a Mac's does]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "ram")]
    vram: Option<u64>,
    /// A drive's rate, and its free space if that is short, as in 3GB/s:1TB; repeatable [default: measured, or 7GB/s
    /// with --ram]
    #[arg(long, value_name = "RATE[:FREE]", value_parser = parse_drive)]
    pub disk_rate: Vec<Drive>,
    /// Its GPU's memory [default: 400GB/s, or 1000GB/s with --vram]
    #[arg(long, value_name = "RATE", value_parser = parse_rate, requires = "ram")]
    memory_rate: Option<u64>,
    /// From the host to the GPU [default: measured, or 25GB/s with --vram]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    pub upload_rate: Option<u64>,
    /// Its RAM's rate, at which its CPU works beside the GPU [default: 60GB/s]
    #[arg(long, value_name = "RATE", value_parser = parse_rate, requires = "vram")]
    ram_rate: Option<u64>,
    /// Its GPU's f32 peak [default: 10, or 60 with --vram]
    #[arg(long, value_name = "TFLOP/S", value_parser = crate::options::between(0.001, 1e6), requires = "ram")]
    tflops: Option<f32>,
}

fn parse_drive(text: &str) -> Result<Drive, &'static str> {
    Drive::described(text).ok_or("give bytes a second, from 1kB/s up, and any free space, such as 7GB/s or 3GB/s:1TB")
}

/// What this machine has of a model, and where a pull would put it.
pub struct Local {
    pub drives: Vec<Drive>,
    pub added: Vec<PathBuf>,
    /// The bytes that need no download.
    pub stored: u64,
    pub is_built_in: bool,
    /// Whether it is read from folders of the user's own, and is to stay there.
    pub stays: bool,
}

impl Local {
    /// `published` is what the model stands in for, if anything.
    pub fn find(
        install: &Install,
        model: &Model,
        published: Option<&Choice>,
        to: &[PathBuf],
        keep_free: Option<u64>,
    ) -> Result<Self> {
        let home = home();
        let added = to.iter().map(|folder| home.drive_named(folder)).collect::<Result<Vec<_>, _>>()?;
        let Some(choice) = published else {
            let is_built_in = install.is_built_in();
            let missing = install.coverage(model).map_or(0, |coverage| coverage.missing);
            let stays = install.stored().is_none() && (added.is_empty() || is_built_in);
            return Ok(Self {
                drives: install.drives(&added, &[])?,
                added,
                stored: model.sizes().0 - missing,
                is_built_in,
                stays,
            });
        };
        let store = home.find(&*registry().open(&choice.model)?)?;
        let mut drives =
            home.drives_after(store.as_ref().map_or(Ok(Vec::new()), |store| store.drives())?, &added, &[])?;
        let mut own = store.as_ref().map_or(Vec::new(), |store| store.roots());
        for spines in
            Spines::all(&home)?.iter().filter(|spines| store.as_ref().is_some_and(|own| own.identity() == spines.model))
        {
            own.extend(spines.blob_store.roots()?);
        }
        home.size_up(&mut drives, &own, keep_free)?;
        let usage = store.map(|store| store.usage()).transpose()?.unwrap_or_default();
        Ok(Self { drives, added, stored: usage.pulled + usage.cached, is_built_in: false, stays: false })
    }

    /// Folders on one drive share its rate.
    fn timed_drives(&self, model: &Model) -> Result<Vec<Drive>> {
        let mut drives = self.drives.clone();
        time_drives(&mut drives, model.sizes().0)?;
        for drive in &mut drives {
            drive.rate /=
                self.drives.iter().filter(|other| is_same_volume(&other.folder, &drive.folder)).count().max(1) as u64;
        }
        Ok(drives)
    }
}

/// Drivers write to standard error as they are looked for, even those that are not then used.
pub fn quietly<T>(work: impl FnOnce() -> T) -> Result<T> {
    let kept = rustix::io::dup(std::io::stderr())?;
    rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    rustix::stdio::dup2_stderr(kept)?;
    outcome.map_err(|_| anyhow::anyhow!("measuring the device failed; `moonwell bench` shows why"))
}

pub fn measure(model: &Model, settings: &Settings, storage: Option<f64>) -> Result<Hardware> {
    Ok(quietly(|| Hardware::measure(model, settings, storage))??)
}

impl Described {
    pub fn is_another_machine(&self) -> bool {
        self.ram.is_some() || !self.disk_rate.is_empty()
    }

    pub fn hardware(&self, model: &Model, settings: &Settings, local: &Local, cap: Option<u64>) -> Result<Hardware> {
        let drives = match &self.disk_rate[..] {
            [] if self.ram.is_some() => vec![Drive::with_rate(cap.unwrap_or(UNIFIED.storage as u64))],
            [] if local.stays => model.drives(),
            [] => local.timed_drives(model)?,
            described => described.into(),
        };
        let storage = drives.iter().map(|drive| drive.rate as f64).reduce(|a, b| a + b);
        let hardware = match self.ram.zip(storage) {
            Some((ram, storage)) => Hardware::describe(self.description(ram, storage), settings),
            None => measure(model, settings, storage)?,
        };
        let drives = if drives.is_empty() { hardware.drives.clone() } else { drives };
        Ok(hardware.with_drives(drives, cap))
    }

    /// A worker that is only described, as `RAM@RATE`, is otherwise as these options say.
    pub fn worker(&self, text: &str, settings: &Settings) -> Option<Hardware> {
        let (ram, rate) = text.split_once('@')?;
        let description = self.description(parse_size(ram).ok()?, parse_rate(rate).ok()? as f64);
        Some(Hardware::describe(description, settings))
    }

    fn description(&self, ram: u64, storage: f64) -> Description {
        let (memory, peak) = if self.vram.is_some() { (1000e9, 60e12) } else { (UNIFIED.memory, UNIFIED.peak) };
        let bandwidths = Bandwidths {
            storage,
            upload: self.vram.map(|_| self.upload_rate.map_or(25e9, |rate| rate as f64)),
            cpu: self.vram.map(|_| self.ram_rate.map_or(60e9, |rate| rate as f64)),
            memory: self.memory_rate.map_or(memory, |rate| rate as f64),
            peak: self.tflops.map_or(peak, |tflops| f64::from(tflops) * 1e12),
        };
        Description { ram, vram: self.vram, bandwidths }
    }
}

pub fn print_drives(drives: &[Drive]) -> Result<()> {
    for (drive, number) in drives.iter().zip(1..).filter(|(drive, _)| drives.len() > 1 || drive.room < Drive::AMPLE) {
        let name = if drive.folder.as_os_str().is_empty() {
            format!("drive {number}")
        } else {
            drive.folder.display().to_string()
        };
        let room =
            if drive.room < Drive::AMPLE { format!(", with room for {}", size(drive.room)) } else { String::new() };
        print(format_args!("  {name}: {}/s{room}", size(drive.rate)))?;
    }
    Ok(())
}
