use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use moonwell_storage::size;

/// Many times the text of K3's million tokens, and more than any photo.
const LARGEST: u64 = 64_000_000;

/// The exact text of a file, or of standard input if the path is `-`.
pub fn read_text(path: &Path) -> Result<String> {
    read_file(path, |bytes| Ok(moonwell_engine::decode_file(&bytes)?))
}

/// What `take` makes of a file's bytes. Its failure, too, names the file.
pub fn read_file<T>(path: &Path, take: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    read_within(path, LARGEST, take)
}

pub fn read_within<T>(path: &Path, limit: u64, take: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
    let read = || {
        let input: Box<dyn Read> = if is_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        input.take(limit + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= limit, "it is over the limit of {}; shorten it", size(limit).replace(".0", ""));
        take(bytes)
    };
    read().with_context(|| format!("cannot read {name}"))
}
