//! The embedding is read a row at a time, so the rows that have been downloaded, or have checksums, would spell out
//! the prompts. All of it is therefore read once, before its first row.

use std::fmt;
use std::sync::{Arc, Mutex};

use moonwell_storage::{FileInfo, Result, Source, parallel};

use crate::checkpoint::Span;

const PART_BYTES: usize = 4 << 20;

pub struct WholeEmbedding {
    rest: Arc<dyn Source>,
    reader: Arc<dyn Source>,
    /// Empty once it has been read.
    unread: Mutex<Vec<Span>>,
}

impl WholeEmbedding {
    /// `rest`, whose first hot read has `reader` read a table with rows of so many bytes.
    pub fn over(rest: Arc<dyn Source>, reader: Arc<dyn Source>, table: &Span, row: usize) -> Arc<dyn Source> {
        let step = PART_BYTES.next_multiple_of(row);
        let parts = (0..table.len).step_by(step).map(|start| table.part(start..table.len.min(start + step)));
        Arc::new(Self { rest, reader, unread: Mutex::new(parts.collect()) })
    }
}

impl fmt::Display for WholeEmbedding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.rest.fmt(f)
    }
}

impl Source for WholeEmbedding {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.rest.describe(file)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.rest.read(file, offset, into)
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let mut unread = moonwell_storage::lock(&self.unread);
        parallel::map(8, &unread, |part| self.reader.read(&part.file, part.offset, &mut vec![0; part.len]))?;
        unread.clear();
        drop(unread);
        self.rest.read_hot(file, offset, into)
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.rest)
    }
}
