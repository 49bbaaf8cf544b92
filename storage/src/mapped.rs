//! Small reads through a memory map, so that the page cache serves the ones that repeat.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Advice, MmapOptions};

/// Maps the range only while copying it, so that cached pages never pile up in this process's resident memory.
pub fn read(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    if offset.saturating_add(into.len() as u64) > file.metadata()?.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if into.is_empty() {
        return Ok(());
    }
    // SAFETY: the range was inside the file just now, and we never shrink or rewrite a model's files.
    let map = unsafe { MmapOptions::new().offset(offset).len(into.len()).map(file)? };
    // Without this, a fault reads far more than a row from the drive.
    map.advise(Advice::Random)?;
    map.advise(Advice::WillNeed)?;
    into.copy_from_slice(&map);
    Ok(())
}
