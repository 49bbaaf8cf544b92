//! Reads that bypass the page cache, which weights streaming past would only flush.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::BLOCK;

/// A few large reads fill a drive; more only delay the one that is needed first.
pub const READERS: usize = 4;

/// How a source's reads have been served so far.
#[derive(Debug, Default)]
pub struct Method {
    fell_back: AtomicBool,
}

impl Method {
    pub fn note(&self, is_direct: bool) {
        self.fell_back.fetch_or(!is_direct, Relaxed);
    }

    pub fn has_fallen_back(&self) -> bool {
        self.fell_back.load(Relaxed)
    }

    pub fn name(&self) -> &'static str {
        if self.has_fallen_back() { "buffered reads (direct I/O was refused)" } else { "direct reads" }
    }
}

/// For a file that is being written. macOS would serve even uncached reads of it from what it had cached.
pub fn keep_out_of_cache(_file: &File) {
    #[cfg(target_vendor = "apple")]
    let _ = rustix::fs::fcntl_nocache(_file, true);
}

/// Returns whether the read was direct. Links can put each file on another file system, so every read tries.
pub fn read_path(path: &Path, offset: u64, into: &mut [u8]) -> io::Result<bool> {
    if offset > i64::MAX as u64 / 2 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    match open(path).and_then(|file| read(&file, offset, into)) {
        Err(error) if is_refusal(&error) => read_buffered(&File::open(path)?, offset, into).map(|()| false),
        outcome => outcome.map(|()| true),
    }
}

/// The same for a file that is open already: through [`open`] if that worked, and plainly.
pub fn read_either(direct: Option<&File>, plain: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    match direct.map(|file| read(file, offset, into)) {
        Some(outcome) if !outcome.as_ref().is_err_and(is_refusal) => outcome,
        _ => read_buffered(plain, offset, into),
    }
}

fn read_buffered(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(into, offset)?;
    #[cfg(target_os = "linux")]
    if let Some(len) = std::num::NonZero::new(into.len() as u64) {
        // Only advice: the bytes are right either way.
        let _ = rustix::fs::fadvise(file, offset, Some(len), rustix::fs::Advice::DontNeed);
    }
    Ok(())
}

/// Whether the file system, or the memory read into, does not support what was asked.
pub fn is_refusal(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::FAULT | Errno::NOTSUP | Errno::NOTTY))
}

#[cfg(target_os = "linux")]
pub fn open(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32).open(path)
}

#[cfg(target_vendor = "apple")]
pub fn open(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    rustix::fs::fcntl_nocache(&file, true)?;
    Ok(file)
}

/// No system moves 2 GiB in one call.
const LONGEST_CALL: usize = 1 << 30;

/// Room for the first block of a range and its last two, which the caller's buffer cannot take whole.
#[repr(align(16384))]
struct Edges([u8; 3 * BLOCK]);

fn read(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    let offsets = (offset..).step_by(LONGEST_CALL);
    into.chunks_mut(LONGEST_CALL).zip(offsets).try_for_each(|(chunk, offset)| read_once(file, offset, chunk))
}

/// Linux refuses any but whole blocks at aligned addresses, and macOS silently copies them through the kernel. So one call scatters the ragged ends to the side and
/// the body into the aligned part of `into`, where it has to be moved only if the two alignments differ.
fn read_once(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    let skipped = offset as usize % BLOCK;
    let head_len = ((BLOCK - skipped) % BLOCK).min(into.len());
    let aligned_at = into.as_ptr().align_offset(BLOCK).min(into.len());
    let body_len = (into.len() - head_len.max(aligned_at)) / BLOCK * BLOCK;
    let tail_len = into.len() - head_len - body_len;

    let mut edges = Edges([0; 3 * BLOCK]);
    let (head, tail) = edges.0.split_at_mut(skipped.next_multiple_of(BLOCK));
    let body = aligned_at..aligned_at + body_len;
    let parts = [&mut *head, &mut into[body.clone()], &mut tail[..tail_len.next_multiple_of(BLOCK)]];
    let mut parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).map(IoSliceMut::new).collect();
    fill(file, offset - skipped as u64, &mut parts, skipped + head_len + body_len + tail_len)?;

    if aligned_at != head_len {
        into.copy_within(body, head_len);
    }
    into[..head_len].copy_from_slice(&head[skipped..][..head_len]);
    into[head_len + body_len..].copy_from_slice(&tail[..tail_len]);
    Ok(())
}

/// Reads at least `needed` bytes. The last block of a file comes back short.
fn fill(file: &File, offset: u64, mut parts: &mut [IoSliceMut], needed: usize) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        #[cfg(test)]
        tests::note(offset + done as u64, parts);
        let count = rustix::io::retry_on_intr(|| rustix::io::preadv(file, parts, offset + done as u64))?;
        done += count;
        if done < needed && (count == 0 || count % BLOCK != 0) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        IoSliceMut::advance_slices(&mut parts, count);
    }
    Ok(())
}

#[cfg(test)]
mod tests;
