//! `moonwell verify`: checking what is local, and repairing the store.

use anyhow::{Result, ensure};
use clap::Args;
use moonwell_engine::{Divisions, Install};
use moonwell_storage::size;

use crate::meter::Meter;
use crate::models::{ModelOptions, drafter_of};
use crate::options::worker_flags;
use crate::print;

#[derive(Args)]
#[command(after_help = "Example: moonwell verify --record --model /Volumes/A/k3")]
pub struct Verify {
    /// Take checksums of your own folders, which later reads are held to; nothing is written into them
    #[arg(long)]
    record: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Verify {
    pub fn execute(self) -> Result<()> {
        let choice = self.model.required_choice()?;
        let install = self.model.open(&choice)?;
        let divided = Divisions::at(install.home(), &install.identity()).pulled()?;
        self.check(&install, divided.is_none())?;
        let model = install.model()?;
        if let Some(division) = divided
            && let Some(share) = division.share(&model)
            && let Some(missing @ 1..) = install.coverage(&model.with_share(share)).map(|share| share.missing)
        {
            let (missing, workers) = (size(missing), worker_flags(&division.workers));
            print(format_args!(
                "{missing} of this machine's share is not here; `moonwell pull --full{workers}` on the leader gets it"
            ))?;
        }
        let drafter = install.drafter_address(&model, &drafter_of(&choice));
        if let Some(address) = drafter.filter(|address| install.has_begun(address))
            && let Some(drafter) = install.of_drafter(&address).ok().filter(|drafter| drafter.stored().is_some())
        {
            print(format_args!("\nthe drafter, {}:", drafter.identity()))?;
            self.check(&drafter, true)?;
        }
        Ok(())
    }

    fn check(&self, install: &Install, needs_all: bool) -> Result<()> {
        let meter = Meter::new();
        let report = install.verify(self.record, |bytes, total| meter.advance(bytes, total))?;
        drop(meter);
        print(format_args!("checked {}", size(report.checked)))?;
        let unproved = if self.record {
            "are recorded as they are now"
        } else {
            "match the checksums taken when they were stored"
        };
        for (files, what) in [
            (&report.proved, "match their published sha256".into()),
            (
                &report.unproved,
                format!(
                    "{unproved}, but were not compared with a published sha256: they are partial, or no source in use gives one"
                ),
            ),
            (&report.unchecked, "have no checksums to check; `moonwell verify --record` takes some".into()),
            (
                &report.zeroed,
                format!(
                    "have long runs of zeros; if their download was cut short, finish it and record again: {}",
                    report.zeroed.join(", ")
                ),
            ),
            (&report.repaired, format!("were damaged, and are repaired: {}", report.repaired.join(", "))),
        ] {
            if !files.is_empty() {
                print(format_args!("{} of the files {what}", files.len()))?;
            }
        }
        let usage = install.stored().map(|stored| stored.store.usage()).transpose()?.unwrap_or_default();
        if let missing @ 1.. = usage.total - usage.pulled - usage.cached
            && needs_all
        {
            print(format_args!(
                "{} is not in the store; `moonwell pull --full` gets all that runs need",
                size(missing)
            ))?;
        }
        report.faults.iter().try_for_each(print)?;
        ensure!(report.faults.is_empty(), "{} of the files are damaged and could not be repaired", report.faults.len());
        Ok(())
    }
}
