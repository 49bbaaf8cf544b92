//! What a pull would take of some drives, and carrying it out.

use std::path::{Path, PathBuf};

use moonwell_storage::Source;
use moonwell_storage::drives::{Drive, share_out};
use moonwell_storage::store::{Cost, Want};

use super::{Install, Model, Selection};
use crate::error::Result;
use crate::weights::SpineForm;

pub struct Offer {
    wants: Vec<Want>,
    pub cost: Cost,
    /// With their shares.
    pub drives: Vec<Drive>,
    /// The bytes that would go from one drive to another.
    pub moved: u64,
}

#[doc(hidden)]
impl Install {
    /// The folders of the user's own that it is read from.
    pub fn own_folders(&self) -> Vec<&Path> {
        self.copies.local.iter().flat_map(|copy| &copy.folder).map(|folder| folder.path()).collect()
    }

    /// The drives that its shards have been pulled to.
    pub fn stored_drives(&self) -> Result<Vec<Drive>> {
        Ok(self.stored().map_or(Ok(Vec::new()), |stored| stored.store.drives())?)
    }

    /// Those that hold any of it, or of its converted spines.
    pub fn drives_in_use(&self) -> Result<Vec<Drive>> {
        self.spine_drives(&self.stored_drives()?, &[])
    }

    /// The drives that a pull would use, with their room.
    pub fn drives(&self, added: &[PathBuf], dropped: &[PathBuf]) -> Result<Vec<Drive>> {
        let store = self.stored().map(|stored| &stored.store);
        let mut drives = self.home.drives_after(self.stored_drives()?, added, dropped)?;
        let own = [store.map_or(Vec::new(), |store| store.roots()), self.spines_blob_store().roots()?].concat();
        self.home.size_up(&mut drives, &own, self.location.keep_free)?;
        Ok(drives)
    }

    /// For a model or its drafter, with room for any spines that have been converted, and for `form`.
    pub fn offer(
        &self,
        (model, from): (&Model, &dyn Source),
        selection: &Selection,
        form: SpineForm,
        (drives, dropped): (&[Drive], &[PathBuf]),
    ) -> Result<Offer> {
        let wants = self.wants(model, selection)?;
        let mut drives = drives.to_vec();
        let mut cost = self.stored().map_or(Ok(Cost::default()), |stored| stored.cost(&wants, from, &drives))?;
        let shards = cost.held + cost.space;
        let mut spine = 0;
        // One that has a drive of its own has its room there.
        if self.spine_drives(&drives, dropped)?.len() == drives.len() {
            let blob_store = self.spines_blob_store();
            spine = self.spine_bytes() + self.unbuilt_bytes(model, form);
            let there = drives.iter().map(|drive| blob_store.bytes_on(&drive.folder)).sum();
            cost.space += spine.saturating_sub(there);
            cost.free += there.saturating_sub(spine);
            if self.stored().is_none() {
                cost.free += drives.iter().map(|drive| drive.room).sum::<u64>().saturating_sub(there);
            }
        }
        share_out(&mut drives, shards, spine);
        let moved = self.stored().map_or(Ok(0), |stored| stored.to_move(&wants, &drives))?;
        Ok(Offer { wants, cost, drives, moved })
    }

    /// Leaves nothing on the drives that are dropped. `on_progress` hears of each number of bytes fetched or moved.
    pub fn pull(
        &self,
        offer: &Offer,
        from: &dyn Source,
        dropped: &[PathBuf],
        on_progress: impl Fn(u64) + Sync,
    ) -> Result<()> {
        let Some(stored) = self.stored() else { return Ok(()) };
        let blob_store = self.spines_blob_store();
        let turn = (self.spine_bytes() > 0).then(|| blob_store.take_turn()).transpose()?;
        if turn.is_some()
            && !blob_store.listed_drives()?.is_empty()
            && self.spine_drives(&offer.drives, dropped)?.len() == offer.drives.len()
        {
            // Second copies give way to the shards.
            blob_store.lay_over(&offer.drives)?;
            blob_store.names().iter().try_for_each(|name| blob_store.place(name, false))?;
        }
        stored.pull(&offer.wants, from, &offer.drives, on_progress)?;
        if turn.is_some() {
            self.lay_out_spines(0, dropped)?;
        }
        dropped.iter().try_for_each(|drive| self.release(drive))
    }

    /// The bytes that a drive has of the model and its spines, whoever put them there.
    pub fn bytes_on(&self, drive: &Path) -> u64 {
        self.stored().map_or(0, |stored| stored.store.bytes_on(drive)) + self.spines_blob_store().bytes_on(drive)
    }

    /// Forgets a drive, which has been emptied or is missing.
    pub fn release(&self, drive: &Path) -> Result<()> {
        self.spines_blob_store().release(drive)?;
        Ok(self.stored().map_or(Ok(()), |stored| stored.store.release(drive))?)
    }

    /// The folder that it lacks on a drive, if it does.
    pub fn missing_from(&self, drive: &Path) -> Result<Option<PathBuf>> {
        let roots = self.stored().map_or(Vec::new(), |stored| stored.store.roots());
        let mut roots = roots.into_iter().chain(self.spines_blob_store().roots()?.into_iter().skip(1));
        Ok(roots.find(|root| moonwell_storage::store::drive_of(root) == drive && !root.is_dir()))
    }
}
