//! How a model was divided among machines. It is kept, as each stores only its share, and unlike devices give unlike bits.

use std::collections::BTreeMap;
use std::ops::Range;

use moonwell_storage::store::{BlobStore, Home};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::install::Model;
use crate::weights::{Partition, Share};

#[derive(Clone, Serialize, Deserialize)]
pub struct Division {
    pub workers: Vec<String>,
    /// Which of them this machine is, unless it is the leader.
    #[serde(default)]
    pub worker: Option<usize>,
    /// How many members each machine has.
    pub(super) devices: Vec<usize>,
    pub(super) partition: Partition,
}

/// Of each machine's members.
pub(super) fn numbers(devices: &[usize]) -> impl Iterator<Item = Range<usize>> {
    devices.iter().scan(0, |first, count| Some(std::mem::replace(first, *first + count)..*first))
}

impl Division {
    pub(super) fn fits(&self, model: &Model) -> bool {
        !self.devices.contains(&0) && self.partition.fits(&model.catalog, self.devices.iter().sum())
    }

    /// This machine's, unless another model was divided.
    pub fn share(&self, model: &Model) -> Option<Share> {
        let members = numbers(&self.devices).nth(self.worker.unwrap_or(self.workers.len()))?;
        self.fits(model).then(|| self.partition.share(members))
    }
}

/// What a home keeps of one model's.
pub struct Divisions {
    pulled: BlobStore,
    runs: BlobStore,
}

/// By the workers and their memory.
#[derive(Default, Serialize, Deserialize)]
struct Runs {
    divisions: BTreeMap<String, Division>,
}

impl Divisions {
    /// `anchor` is a model's address, as its store has it.
    pub fn at(home: &Home, anchor: &str) -> Self {
        let [pulled, runs] = ["", " runs"].map(|kind| home.blob_store_for("clusters", &format!("{anchor}{kind}")));
        Self { pulled, runs }
    }

    pub fn of(home: &Home, model: &Model) -> Self {
        Self::at(home, &model.anchor)
    }

    /// It holds for every run.
    pub fn pulled(&self) -> Result<Option<Division>> {
        Ok(self.pulled.label()?)
    }

    pub fn set_pulled(&self, division: &Division) -> Result<()> {
        Ok(self.pulled.set_label(division)?)
    }

    pub(super) fn of_run(&self, machines: &str) -> Result<Option<Division>> {
        Ok(self.runs.label::<Runs>()?.and_then(|mut runs| runs.divisions.remove(machines)))
    }

    pub(super) fn set_of_run(&self, machines: String, division: Division) -> Result<()> {
        let mut runs: Runs = self.runs.label()?.unwrap_or_default();
        runs.divisions.insert(machines, division);
        Ok(self.runs.set_label(&runs)?)
    }

    /// For a model that is now pulled with no workers.
    pub fn forget_pull(&self) -> Result<()> {
        remove(&self.pulled)
    }

    pub fn remove(&self) -> Result<()> {
        remove(&self.pulled).and_then(|()| remove(&self.runs))
    }
}

fn remove(kept: &BlobStore) -> Result<()> {
    Ok(kept.label_stamp().map_or(Ok(()), |_| kept.remove())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support;

    #[test]
    fn the_first_format_is_read() {
        let model = Model::open(crate::registry().open(crate::DEMO).unwrap()).unwrap();
        let divisions = Divisions::of(&Home::at(support::fixture("cluster-1")), &model);
        let [pulled, run] = [divisions.pulled(), divisions.of_run("other:7000")].map(|kept| kept.unwrap().unwrap());
        let share = pulled.share(&model).unwrap();
        let owned: Vec<_> = (0..16).filter(|&expert| share.experts[expert]).collect();
        assert_eq!((share.layers, share.has_head, owned), (2..6, true, vec![1, 3, 6, 8, 11, 14]));
        assert_eq!(Division { worker: Some(0), ..run }.share(&model).unwrap().layers, 0..3);
    }
}
