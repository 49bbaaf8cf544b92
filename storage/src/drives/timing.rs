//! How fast a drive gives large, uncached and checked reads.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use twox_hash::XxHash3_64;

use crate::uncached::{self, READERS};
use crate::{BLOCK, Error, Result, keep_out_of_cache, parallel};

/// More than a drive's own cache holds.
const SAMPLE: u64 = 512 << 20;
const READ: u64 = 16 << 20;
const LONGEST: Duration = Duration::from_millis(1500);

/// Bytes a second. It reads a file that is there, or else writes one of up to so many bytes, for a moment.
pub fn time(folder: &Path, file: Option<&Path>, most: u64) -> Result<u64> {
    if let Some(path) = file {
        return File::open(path).and_then(|file| rate(&file, uncached::open(path).ok())).map_err(Error::reading(path));
    }
    let write_and_time = || {
        let (mut file, path) = sample_in(folder)?.into_parts();
        let direct = uncached::open(&path).ok();
        // With no name, it cannot be left behind.
        drop(path);
        keep_out_of_cache(&file);
        let words = most.clamp(BLOCK as u64, SAMPLE) / 8;
        for first in (0..words).step_by(1 << 17) {
            // Some file systems compress.
            let noise = (first..words.min(first + (1 << 17))).map(|word| XxHash3_64::oneshot(&word.to_le_bytes()));
            file.write_all(noise.map(u64::to_le_bytes).collect::<Vec<_>>().as_flattened())?;
        }
        crate::sync(&file)?;
        rate(&file, direct)
    };
    write_and_time().map_err(Error::writing(folder))
}

/// Whether a direct read from this folder's drive lands in that memory. It writes a file there for a moment.
pub fn reads_directly(folder: &Path, into: &mut [u8]) -> Result<bool> {
    let written: Vec<_> = (0..into.len()).map(|index| (index % 251) as u8).collect();
    let mut write_and_read = || {
        let mut file = sample_in(folder)?;
        file.write_all(&written)?;
        let is_direct = uncached::read_path(file.path(), 0, into)?;
        if *into == written { Ok(is_direct) } else { Err(io::Error::other("other bytes came back than were written")) }
    };
    write_and_read().map_err(Error::writing(folder))
}

/// The folder itself need not exist yet.
fn sample_in(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    // Without the file's name, which would only be noise in a message.
    tempfile::NamedTempFile::new_in(existing).map_err(|error| error.kind().into())
}

fn rate(file: &File, direct: Option<File>) -> io::Result<u64> {
    let size = file.metadata()?.len().max(1);
    let step = READ.min(size);
    let reads = AtomicU64::new(0);
    let began = Instant::now();
    parallel::map(READERS, &[(); READERS], |()| {
        let mut memory = vec![0; step as usize + BLOCK];
        let aligned = memory.as_ptr().align_offset(BLOCK);
        let into = &mut memory[aligned..][..step as usize];
        // A small model is not worth the whole time.
        while began.elapsed() < LONGEST && reads.load(Relaxed) * step < 32 * size {
            let offset = reads.fetch_add(1, Relaxed) % (size / step) * step;
            uncached::read_either(direct.as_ref(), file, offset, into)?;
            std::hint::black_box(XxHash3_64::oneshot(into));
        }
        io::Result::Ok(())
    })?;
    Ok((((reads.into_inner() * step) as f64 / began.elapsed().as_secs_f64()) as u64).max(1))
}
