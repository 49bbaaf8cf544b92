//! Several emulated drives. They are given their shares, and are read, by the code that does so for real ones.

use std::fmt;
use std::sync::Arc;

use moonwell_storage::drives::{self, Drive, Strip, queue};
use moonwell_storage::{FileInfo, Result, Source, throttled};

use crate::weights::SpineForm;

pub struct Emulated {
    whole: Arc<dyn Source>,
    drives: Vec<Drive>,
    /// For each drive, the whole at its rate.
    pipes: Vec<Arc<dyn Source>>,
}

impl Emulated {
    /// Lays out shards and a packed spine of so many bytes. `None` if they do not fit.
    pub fn new(whole: Arc<dyn Source>, mut drives: Vec<Drive>, shards: u64, spine: u64) -> Option<Self> {
        drives.iter_mut().zip(1..).for_each(|(drive, number)| drive.folder = format!("emulated drive {number}").into());
        drives::share_out(&mut drives, shards, spine);
        let pipes = drives.iter().map(|drive| throttled(whole.clone(), drive.rate)).collect();
        (drives.iter().map(|drive| drive.room).sum::<u64>() >= shards + spine).then_some(Self { whole, drives, pipes })
    }

    fn pipe(&self, drive: &Drive) -> &dyn Source {
        &*self.pipes[self.drives.iter().position(|own| own.folder == drive.folder).expect("it is one of them")]
    }
}

impl fmt::Display for Emulated {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.whole.fmt(f)
    }
}

impl Source for Emulated {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.whole.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let info = self.describe(file)?;
        let range = info.range(file, offset, into.len())?;
        let read = |drive: &Drive, offset, into: &mut [u8]| self.pipe(drive).read(file, offset, into);
        if let Some((form, shard, published)) = SpineForm::parse_row_block_name(file) {
            let position = drives::position(&format!("{}/{shard}", form.name()), &published);
            let holders: Vec<_> = self.drives.iter().filter(|drive| drive.has_row_block(position)).collect();
            return queue::read_copies(&holders, offset, into, read);
        }
        let mut parts = Vec::new();
        for (drive, strip) in Strip::all(file, info.size, &self.drives) {
            parts.extend(strip.ranges(range.clone()).map(|own| (own, &*drive.folder, drive)));
        }
        parts.sort_by_key(|(own, ..)| own.start);
        let failures = queue::read_parts(parts, offset, into, |drive, offset, into| read(drive, offset, into));
        failures.into_iter().try_for_each(|(.., error)| Err(error))
    }

    fn parallelism(&self) -> usize {
        drives::readers(self.drives.len())
    }

    fn method(&self) -> Option<String> {
        Some(drives::method(&self.whole.method()?, self.drives.len()))
    }

    fn drives(&self) -> Vec<Drive> {
        self.drives.clone()
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.whole)
    }
}
