use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Many times the text of K3's million tokens.
const LARGEST: u64 = 64_000_000;

/// The exact text of a file, or of standard input if the path is `-`.
pub fn read_text(path: &Path) -> Result<String> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
    let read = || {
        let input: Box<dyn Read> = if is_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        input.take(LARGEST + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LARGEST, "it is over the limit of 64 MB; shorten it");
        Ok(moonwell_engine::decode_file(&bytes)?)
    };
    read().with_context(|| format!("cannot read {name}"))
}
