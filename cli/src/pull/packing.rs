//! Which spine a pull leaves.

use anyhow::Result;
use moonwell_engine::{Install, Model, SpineForm};
use moonwell_storage::drives::Drive;
use moonwell_storage::store::time_drives;

use crate::options::EngineOptions;
use crate::plan::{USUAL_NETWORK, measure};
use crate::say;

/// The exact one that `plan` finds quickest, were there room. A failure to find out stops no pull.
pub fn best(
    install: &Install,
    model: &Model,
    drives: &mut [Drive],
    is_full: bool,
    limit_rate: Option<u64>,
) -> SpineForm {
    let mut choose = || -> Result<_> {
        if install.built_spines(model)?.iter().any(|(form, _)| *form == SpineForm::Packed) {
            return Ok(SpineForm::Packed);
        } else if install.is_built_in() || model.is_small() {
            return Ok(SpineForm::Bf16);
        }
        say("timing this machine, to see whether packing the spine pays");
        time_drives(drives, model.sizes().0)?;
        let stored = install.stored().map(|_| drives.iter().map(|drive| drive.rate as f64).sum());
        let hardware = measure(model, &EngineOptions::from_variables()?.settings(), stored)?;
        // The spine of a folder of the user's own would be read from the home, which may be the slower.
        if stored.is_none() && (drives[0].rate as f64) < 0.75 * hardware.bandwidths.storage {
            return Ok(SpineForm::Bf16);
        }
        Ok(hardware.with_drives(drives.to_vec(), limit_rate).quickest(model, is_full, USUAL_NETWORK as f64)?)
    };
    choose().unwrap_or_else(|error| {
        say(format_args!("warning: leaving the spine as it is: {error:#}"));
        SpineForm::Bf16
    })
}

/// That one if it is not there, and any that has lost row blocks with a drive.
pub fn to_build(install: &Install, model: &Model, wanted: SpineForm) -> Result<Vec<SpineForm>> {
    let mut spines = install.built_spines(model)?;
    if wanted == SpineForm::Packed && spines.iter().all(|(form, _)| *form != wanted) {
        spines.push((wanted, false));
    }
    Ok(spines.into_iter().filter(|(_, is_whole)| !is_whole).map(|(form, _)| form).collect())
}
