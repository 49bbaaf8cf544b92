//! `--to` and `--drop`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use moonwell_engine::{Install, Model};
use moonwell_storage::drives::Drive;
use moonwell_storage::size;
use moonwell_storage::store::{is_same_volume, time_drives};

use crate::models::{ModelOptions, home};
use crate::say;

pub struct Changes {
    pub added: Vec<PathBuf>,
    pub dropped: Vec<PathBuf>,
}

impl Changes {
    pub fn named(added: &[PathBuf], dropped: &[PathBuf]) -> Result<Self> {
        let home = home();
        let named = |folders: &[PathBuf]| folders.iter().map(|own| home.drive_named(own)).collect::<Result<_, _>>();
        Ok(Self { added: named(added)?, dropped: named(dropped)? })
    }

    pub fn drives(&self, install: &Install) -> Result<Vec<Drive>> {
        Ok(install.drives(&self.added, &self.dropped)?)
    }

    /// Before the model is opened, which a missing drive would stop.
    pub fn give_up_missing(&self, install: &Install, options: &ModelOptions) -> Result<()> {
        let in_use = install.drives_in_use()?;
        for folder in &self.dropped {
            let shown = folder.display();
            if install.missing_from(folder)?.is_some() {
                options.confirm(&format!("{shown} is missing; this gives it up, and fetches its share again"))?;
                install.release(folder)?;
            } else {
                // It may have the drafter alone.
                let has_any = in_use.iter().any(|drive| drive.folder == *folder) || has_a_store(folder)?;
                ensure!(has_any, "{shown} has nothing of {}; `moonwell status` lists its drives", install.identity());
            }
        }
        Ok(())
    }

    /// Likewise, as the model's headers may be there. A pull moves and deletes what it takes to be its own.
    pub fn take_over(&self, install: &Install, options: &ModelOptions) -> Result<()> {
        let Some(stored) = install.stored() else { return Ok(()) };
        let in_use = install.drives_in_use()?;
        let is_new = |folder: &&PathBuf| **folder != home().path() && in_use.iter().all(|own| own.folder != **folder);
        for folder in self.added.iter().filter(is_new) {
            if let bytes @ 1.. = install.bytes_on(folder) {
                options.confirm(&format!(
                    "{} already has {} of {}; this takes that over, so any other store that uses it will lose it, \
                     which naming another folder on that drive avoids",
                    folder.display(),
                    size(bytes),
                    install.identity()
                ))?;
                stored.store.adopt(folder)?;
            }
        }
        Ok(())
    }

    pub fn confirm(&self, install: &Install, options: &ModelOptions) -> Result<()> {
        for drive in install.drives_in_use()?.iter().filter(|drive| self.dropped.contains(&drive.folder)) {
            options.confirm(&format!(
                "this moves all that {} has of {} away",
                drive.folder.display(),
                install.identity()
            ))?;
        }
        Ok(())
    }
}

fn has_a_store(folder: &Path) -> Result<bool> {
    let drives = home().stores()?.iter().map(|store| store.drives()).collect::<Result<Vec<_>, _>>()?;
    Ok(drives.iter().flatten().any(|drive| drive.folder == *folder))
}

/// Where there are several, as their shares follow their rates.
pub fn time(drives: &mut [Drive], model: &Model) -> Result<()> {
    for (index, drive) in drives.iter().enumerate() {
        if let Some(twin) = drives[..index].iter().find(|other| is_same_volume(&other.folder, &drive.folder)) {
            let [a, b] = [twin, drive].map(|drive| drive.folder.display());
            say(format_args!("{a} and {b} are on one drive, so they are no faster together"));
        }
    }
    if drives.len() > 1 {
        time_drives(drives, model.sizes().0)?;
    }
    Ok(())
}

pub fn places(drives: &[Drive]) -> String {
    drives.iter().map(|drive| drive.folder.display().to_string()).collect::<Vec<_>>().join(" and ")
}

pub fn describe(drive: &Drive) -> String {
    let rate = if drive.rate > 0 { format!(", at {}/s", size(drive.rate)) } else { String::new() };
    format!("{}: {:.0}% of each shard{rate}", drive.folder.display(), 100.0 * drive.share)
}
