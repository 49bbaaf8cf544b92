//! How fast a model's weights can be read.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use moonwell_storage::drives::Drive;
use moonwell_storage::store::time_drives;
use moonwell_storage::{BLOCK, Source, parallel};

use super::Model;
use crate::backend::HostMemory;
use crate::checkpoint::Span;
use crate::error::Result;
use crate::random::noise;

const STORAGE_SAMPLE: Range<Duration> = Duration::from_millis(1500)..Duration::from_secs(15);

impl Model {
    pub(crate) fn storage_rate(&self, wanted: usize) -> Result<f64> {
        // A drive that is short of room has more of the spine than of the experts, so those would not show its rate.
        if let drives @ [_, _, ..] = &self.source.drives()[..]
            && drives.iter().all(|drive| drive.rate > 0)
        {
            return Ok(drives.iter().map(|drive| drive.rate as f64).sum());
        }
        let head = self.catalog.matrices.last().map(|head| &head.span).filter(|_| self.catalog.experts.is_empty());
        let mut spans: Vec<_> = self.catalog.experts.iter().flatten().map(|spans| &spans[0]).chain(head).collect();
        let len = spans[0].len;
        spans.retain(|span| span.len == len);
        storage_rate(&*self.source, &spans, wanted)
    }

    /// The same with no download: where it is not all here, that of the drives that it would be on.
    pub(crate) fn drive_rate(&self, home: &Path) -> Result<f64> {
        if self.is_small() {
            return Ok(1e9);
        } else if self.source.is_local() || self.catalog.remote_experts == 0.0 {
            return self.storage_rate(0);
        }
        let mut drives =
            Some(self.drives()).filter(|drives| !drives.is_empty()).unwrap_or(vec![Drive::at(home.into())]);
        time_drives(&mut drives, self.bytes)?;
        Ok(drives.iter().map(|drive| drive.rate as f64).sum())
    }
}

/// Bytes a second, reading spans of one size in a random order, as many at once as the source likes. It goes on until it
/// has read `wanted` bytes, within bounds of time, since a drive may burst at a rate that it cannot keep up.
fn storage_rate(source: &dyn Source, spans: &[&Span], wanted: usize) -> Result<f64> {
    let len = spans[0].len;
    let reads = AtomicUsize::new(0);
    let read = |memory: &HostMemory| {
        let span = spans[noise(5, reads.fetch_add(1, Relaxed) as u64) as usize % spans.len()];
        let at = span.offset as usize % BLOCK;
        Ok::<_, crate::error::Error>(memory.write(at..at + len, |bytes| source.read(&span.file, span.offset, bytes))?)
    };
    let readers = source.parallelism().min(32);
    let memories = (0..readers).map(|_| HostMemory::allocate(len + BLOCK)).collect::<Result<Vec<_>>>()?;
    parallel::map(readers, &memories, read)?;
    let started = Instant::now();
    let sample = || if reads.load(Relaxed) * len < wanted { STORAGE_SAMPLE.end } else { STORAGE_SAMPLE.start };
    parallel::map(readers, &memories, |memory| {
        std::iter::repeat(memory).take_while(|_| started.elapsed() < sample()).try_for_each(read)
    })?;
    Ok(((reads.into_inner() - readers) * len) as f64 / started.elapsed().as_secs_f64())
}
