//! A model's drafter, which goes on the model's drives.

use anyhow::{Result, ensure};
use moonwell_engine::install::Selection;
use moonwell_engine::{Install, Model, SpineForm};
use moonwell_storage::store::time_drives;
use moonwell_storage::{size, throttled};

use super::drives::{Changes, places};
use super::{carry_out, to_free};
use crate::say;

pub fn pull(target: &Install, model: &Model, address: &str, changes: &Changes, limit_rate: Option<u64>) -> Result<()> {
    let install = target.of_drafter(address)?;
    let Some(stored) = install.stored() else { return Ok(()) };
    for folder in &changes.dropped {
        install.missing_from(folder)?.map(|_| install.release(folder)).transpose()?;
    }
    stored.refresh()?;
    let (drafter, from) = install.drafter(model)?;
    let from = limit_rate.into_iter().fold(from, throttled);

    let models = target.stored_drives()?;
    let added = models.iter().map(|drive| drive.folder.clone()).collect::<Vec<_>>();
    let mut drives = install.drives(&added, &changes.dropped)?;
    for drive in &mut drives {
        drive.rate = models.iter().find(|own| own.folder == drive.folder).map_or(drive.rate, |own| own.rate);
    }
    if drives.len() > 1 {
        time_drives(&mut drives, drafter.bytes())?;
    }
    let offer = install.offer((model, &*from), &Selection::default(), SpineForm::Bf16, (&drives, &changes.dropped))?;
    ensure!(offer.cost.shortfall() == 0, "for it, {} on {}", to_free(&offer.cost), places(&drives));
    let owner = address.strip_prefix("hf://").and_then(|name| name.split('/').next());
    let whose = owner.map(|owner| format!(", which is {owner}'s work and not the model's makers'")).unwrap_or_default();
    say(format_args!("pulling the drafter {stored}{whose}: {} to download", size(offer.cost.download)));
    carry_out(&install, &offer, &*from, changes)?;
    say("replies will use the drafter where it makes them quicker");
    Ok(())
}
