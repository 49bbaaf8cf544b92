//! Where a model's converted spines lie: on its drives, with second copies where there is room.

use std::collections::HashMap;
use std::path::PathBuf;

use moonwell_storage::Source;
use moonwell_storage::drives::{Drive, share_spine};
use moonwell_storage::store::{include, time_drives};

use super::{Install, Model};
use crate::error::{Error, Result, size};
use crate::weights::SpineForm;

impl Install {
    /// Of one copy of all that has been converted.
    pub(super) fn spine_bytes(&self) -> u64 {
        let entries = self.spines_blob_store().entries().into_iter();
        entries.map(|blob| (blob.name, blob.size)).collect::<HashMap<_, _>>().values().sum()
    }

    /// What converting would probably add to that.
    pub(super) fn unbuilt_bytes(&self, model: &Model, form: SpineForm) -> u64 {
        let blob_store = self.spines_blob_store();
        let spans = model.catalog.held().flat_map(|matrix| form.row_blocks(matrix)).map(|own| own.span);
        let unbuilt = spans.filter(|span| blob_store.describe(&form.row_block_name(span)).is_err());
        unbuilt.map(|span| form.usual_len(&span) as u64).sum()
    }

    /// The model's, and any other that has some of a spine and is not dropped.
    pub(super) fn spine_drives(&self, models: &[Drive], dropped: &[PathBuf]) -> Result<Vec<Drive>> {
        let blob_store = self.spines_blob_store();
        let others = blob_store.listed_drives()?.into_iter().chain([Drive::at(self.home.path().into())]);
        let mut drives = models.to_vec();
        include(
            &mut drives,
            others.filter(|drive| drive.spine_share() > 0.0 || blob_store.bytes_on(&drive.folder) > 0),
        );
        drives.retain(|drive| !dropped.contains(&drive.folder));
        Ok(drives)
    }

    /// Makes room for so many bytes more, and moves what there is to where it then belongs.
    pub(super) fn lay_out_spines(&self, more: u64, dropped: &[PathBuf]) -> Result<()> {
        let blob_store = self.spines_blob_store();
        blob_store.check_drives()?;
        let models = self.stored_drives()?;
        let mut drives = self.home.drives_after(self.spine_drives(&models, dropped)?, &[], dropped)?;
        // Asking for it sweeps away what killed writers left.
        blob_store.space()?;
        self.home.size_up(&mut drives, &blob_store.roots()?, self.location.keep_free)?;
        let bytes = self.spine_bytes() + more;
        let lacking = bytes.saturating_sub(drives.iter().map(|drive| drive.room).sum());
        if lacking > 0 {
            let [bytes, lacking] = [bytes, lacking].map(size);
            return Err(Error::Request(format!("{blob_store} needs {bytes}; free {lacking} on its drive")));
        }
        if drives.len() > 1 {
            time_drives(&mut drives, bytes)?;
        }
        share_spine(&mut drives, 0, bytes);
        let at_home = drives.iter().find(|drive| drive.folder == self.home.path());
        let due = at_home.map_or(0, |home| (home.spine_share().min(1.0) * bytes as f64) as u64);
        blob_store.make_room(due.saturating_sub(blob_store.bytes_on(self.home.path())))?;
        if at_home.is_some() && drives.len() == 1 && blob_store.listed_drives()?.is_empty() {
            return Ok(());
        }
        blob_store.lay_over(&drives)?;
        for may_add in [false, true] {
            blob_store.names().iter().try_for_each(|name| blob_store.place(name, may_add))?;
        }
        let mut others = blob_store.listed_drives()?;
        others.retain(|other| drives.iter().all(|drive| drive.folder != other.folder));
        Ok(others.iter().try_for_each(|other| blob_store.release(&other.folder))?)
    }
}
