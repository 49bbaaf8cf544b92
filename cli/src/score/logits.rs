//! Every logit of a text, as safetensors: `tokens`, and `logits`, whose row `i` predicts token `i + 1`.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use moonwell_engine::OnLogits;
use moonwell_storage::size;
use serde_json::json;
use tempfile::{NamedTempFile, TempPath};

use super::Window;
use super::text::Text;
use crate::options::FOR_OWNER;

pub struct Logits {
    /// It gets its name only once it is whole.
    file: NamedTempFile,
    path: PathBuf,
    /// Where the logits start, and how many are in a row.
    offset: u64,
    vocab_size: usize,
    failure: OnceLock<io::Error>,
}

impl Logits {
    pub fn create(path: &Path, text: &Text, vocab_size: usize) -> Result<Self> {
        ensure!(path.metadata().map_or(true, |old| old.is_file()), "it is not a plain file; name one");
        let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(".".as_ref());
        let tokens = 4 * text.len;
        let end = tokens + 4 * (text.len - 1) * vocab_size;
        // Its name is fixed, so that what a kill leaves is written over by the next try.
        let draft = path.with_added_extension("moonwell-draft");
        let file = File::options().write(true).create(true).truncate(false).mode(FOR_OWNER).open(&draft)?;
        ensure!(!matches!(file.try_lock(), Err(TryLockError::WouldBlock)), "another moonwell is writing to it");
        file.set_len(0)?;
        let mut file = NamedTempFile::from_parts(file, TempPath::try_from_path(draft)?);
        let free = moonwell_storage::store::free_space(folder)?;
        ensure!(end as u64 <= free, "it would take {}, and {} is free; score less", size(end as u64), size(free));
        let header = json!({
            "tokens": {"dtype": "I32", "shape": [text.len], "data_offsets": [0, tokens]},
            "logits": {"dtype": "F32", "shape": [text.len - 1, vocab_size], "data_offsets": [tokens, end]},
        });
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        text.pieces().try_for_each(|tokens| anyhow::Ok(file.write_all(bytemuck::cast_slice(&tokens?))?))?;
        let offset = (8 + header.len() + tokens) as u64;
        Ok(Self { file, path: path.into(), offset, vocab_size, failure: OnceLock::new() })
    }

    pub fn writer(self: &Arc<Self>, window: Window) -> OnLogits {
        let own = self.clone();
        OnLogits(Arc::new(move |position, first, logits| {
            let position = window.start + position;
            if position >= window.first_new {
                let offset = own.offset + 4 * ((position - 1) * own.vocab_size + first) as u64;
                let written = own.file.as_file().write_all_at(bytemuck::cast_slice(logits), offset);
                written.unwrap_or_else(|cause| _ = own.failure.set(cause));
            }
        }))
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| anyhow::bail!("cannot write {}: {cause}", self.path.display()))
    }

    pub fn finish(&self) -> Result<()> {
        self.check()?;
        let renamed =
            moonwell_storage::sync(self.file.as_file()).and_then(|()| std::fs::rename(self.file.path(), &self.path));
        renamed.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
