//! The small files beside the shards.

use moonwell_storage::Source;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Over twice the largest that K3 has, its index.
pub const LARGEST: u64 = 128 << 20;
pub const NEEDED: [&str; 3] = ["config.json", "tiktoken.model", "tokenizer_config.json"];
pub const NEEDED_BY_DRAFTER: [&str; 1] = ["config.json"];
/// What else to look for in a source that cannot list its files.
pub const USUAL: [&str; 4] =
    ["generation_config.json", "model.safetensors.index.json", "preprocessor_config.json", "LICENSE"];

/// `None` if there is no such file.
pub fn optional<T>(outcome: moonwell_storage::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(moonwell_storage::Error::NotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

pub fn read(source: &dyn Source, file: &str) -> Result<Option<Vec<u8>>> {
    let Some(bytes) = optional(source.read_all(file, LARGEST))? else { return Ok(None) };
    refuse_pointer(file, &bytes)?;
    Ok(Some(bytes))
}

pub fn read_json<T: DeserializeOwned>(source: &dyn Source, file: &str) -> Result<Option<T>> {
    let Some(bytes) = read(source, file)? else { return Ok(None) };
    let text = moonwell_storage::decode_file(&bytes).map_err(|cause| damaged(file, cause))?;
    serde_json::from_str(&text).map(Some).map_err(|cause| damaged(file, cause))
}

/// What `git clone` leaves in place of a large file when Git LFS is not installed.
pub fn refuse_pointer(file: &str, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        let remedy = "run `git lfs pull` in its folder, or download the model with `hf download`";
        return Err(Error::Checkpoint(format!("{file} is a Git LFS pointer, not the file itself; {remedy}")));
    }
    Ok(())
}

pub fn damaged(file: &str, cause: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("{file} is malformed ({cause}); download it again"))
}

pub fn missing(source: &dyn Source, files: &str) -> Error {
    Error::Checkpoint(format!(
        "{source} lacks {files}; check that it is the model's folder, finish its download, or name a copy with the \
         rest (for K3: --mirror moonshotai/Kimi-K3)"
    ))
}
