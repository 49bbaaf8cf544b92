//! A model's files and its drafter's as one source, so that both take the same way into memory.

use std::fmt;
use std::sync::Arc;

use moonwell_storage::{Error, FileInfo, Read, Result, Source};

use crate::backend::formats::int8::{self, GROUP};
use crate::weights::SpineForm;

/// What the names of the drafter's files are given. No shard's own has a colon.
pub const PREFIX: &str = "drafter:";
/// So many weights are converted at a time, in memory that the plan does not count.
const PIECE: usize = 1 << 20;

pub struct WithDrafter {
    pub model: Arc<dyn Source>,
    pub drafter: Arc<dyn Source>,
}

impl WithDrafter {
    fn read_with(&self, read: Read, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        match file.strip_prefix(PREFIX) {
            Some(file) => read(&*self.drafter, file, offset, into),
            None => read(&*self.model, file, offset, into),
        }
    }

    /// All of a row block, as int8.
    fn read_narrowed(&self, file: &str, range: std::ops::Range<u64>, into: &mut [u8]) -> Result<()> {
        let (codes, scales) = into.split_at_mut((range.end - range.start) as usize / 2);
        let pieces = codes.chunks_mut(PIECE).zip(scales.chunks_mut(2 * PIECE / GROUP));
        let mut bf16 = Vec::new();
        for ((codes, scales), offset) in pieces.zip(range.step_by(2 * PIECE)) {
            bf16.resize(2 * codes.len(), 0);
            self.drafter.read(file, offset, &mut bf16)?;
            let damaged = || Error::Store(format!("{file} in {} has weights that are not finite", self.drafter));
            let encoded = int8::encode(&bf16).ok_or_else(damaged)?;
            let (own_codes, own_scales) = encoded.split_at(codes.len());
            codes.copy_from_slice(own_codes);
            scales.iter_mut().zip(own_scales).for_each(|(scale, own)| *scale = *own);
        }
        Ok(())
    }
}

impl fmt::Display for WithDrafter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.model.fmt(f)
    }
}

impl Source for WithDrafter {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.model.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        match SpineForm::parse_row_block_name(file)
            .and_then(|(_, shard, range)| Some((shard.strip_prefix(PREFIX)?, range)))
        {
            Some((shard, range)) => self.read_narrowed(shard, range, into),
            None => self.read_with(Source::read, file, offset, into),
        }
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_with(Source::read_hot, file, offset, into)
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.model)
    }
}

#[cfg(test)]
mod tests {
    use moonwell_storage::Folder;

    use super::*;
    use crate::backend::Format;
    use crate::backend::seeded::Seeded;

    #[test]
    fn a_row_block_is_narrowed_in_pieces_as_it_would_be_whole() {
        let (folder, weights) = (tempfile::tempdir().unwrap(), Seeded::new(1).matrix(Format::Bf16, 2301, 1000));
        std::fs::write(folder.path().join("shard"), [&[7; 24], &weights[..]].concat()).unwrap();
        let drafter: Arc<dyn Source> = Arc::new(Folder::open(folder.path()).unwrap());
        let expected = int8::encode(&weights).unwrap();
        let (name, mut read) = (format!("int8/{PREFIX}shard/24-{}", 24 + weights.len()), vec![9; expected.len()]);
        WithDrafter { model: drafter.clone(), drafter }.read(&name, 0, &mut read).unwrap();
        assert!(read == expected);
    }
}
