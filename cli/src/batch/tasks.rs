//! What a batch has to do, in a few bytes for each line.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Result, ensure};
use moonwell_storage::hexadecimal;
use sha2::{Digest, Sha256};

use super::lines::{Line, Shard};

type Hash = [u8; 16];

/// The memory for each line, with the table's spare room and its growth.
pub const TASK_BYTES: u64 = 200;

pub struct Tasks {
    /// Has taken in all that a result depends on, but for its request.
    setup: Sha256,
    shard: Shard,
    by_id: HashMap<Hash, Task>,
}

struct Task {
    line: usize,
    fingerprint: Hash,
    replies: u32,
    is_done: bool,
}

fn hash(hasher: Sha256) -> Hash {
    hasher.finalize().as_chunks().0[0]
}

fn id_of(custom_id: &str) -> Hash {
    hash(Sha256::new_with_prefix(custom_id))
}

/// JSON without the spaces between its tokens, which one tool writes and another does not.
fn compact(json: &str) -> Vec<u8> {
    let mut is_in_string = false;
    let mut is_escaped = false;
    let is_kept = |&byte: &u8| {
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_in_string || !byte.is_ascii_whitespace()
    };
    json.bytes().filter(is_kept).collect()
}

impl Tasks {
    pub fn new(setup: &str, shard: Shard) -> Self {
        Self { setup: Sha256::new_with_prefix(setup), shard, by_id: HashMap::new() }
    }

    fn hash_of(&self, line: &Line) -> Option<Hash> {
        let (route, body) = line.request.as_ref().ok()?;
        Some(hash(self.setup.clone().chain_update(format!("\n{route}\n")).chain_update(compact(body))))
    }

    /// Stands for a line's request, the model, and the limits.
    pub fn fingerprint(&self, line: &Line) -> Option<String> {
        self.hash_of(line).map(|hash| hexadecimal(&hash))
    }

    pub fn add(&mut self, line: &Line, most: u64) -> Result<()> {
        ensure!((self.by_id.len() as u64) < most, "it has over {most} lines; split it, or raise --memory");
        let fingerprint = self.hash_of(line).unwrap_or_default();
        if let Some(Entry::Vacant(entry)) = line.custom_id.as_deref().map(|id| self.by_id.entry(id_of(id))) {
            let replies = if line.request.is_ok() { line.replies().clamp(1, 256) as u32 } else { 0 };
            entry.insert(Task { line: line.number, fingerprint, replies, is_done: false });
        }
        Ok(())
    }

    /// Takes an earlier result for its line. Returns whether it is that line's still, or `None` if it has no line here.
    pub fn accept(&mut self, custom_id: &str, fingerprint: Option<&str>) -> Option<bool> {
        let task = self.by_id.get_mut(&id_of(custom_id)).filter(|task| self.shard.has(task.line))?;
        let is_current = fingerprint == Some(&hexadecimal(&task.fingerprint));
        task.is_done |= is_current;
        Some(is_current)
    }

    /// The lines that can be tried, and how many replies they ask for.
    pub fn left(&self) -> (usize, usize) {
        let left = self.by_id.values().filter(|task| self.shard.has(task.line) && !task.is_done && task.replies > 0);
        left.fold((0, 0), |(lines, replies), task| (lines + 1, replies + task.replies as usize))
    }

    /// A line as it is to be answered. `None` if it needs no answer from this shard.
    pub fn pending(&self, line: Line) -> Option<Line> {
        let task = line.custom_id.as_deref().and_then(|id| self.by_id.get(&id_of(id)));
        match (task, &line.custom_id) {
            _ if !self.shard.has(line.number) => None,
            (Some(first), Some(id)) if first.line != line.number => Some(Line {
                custom_id: None,
                request: Err(format!("its custom_id {id:?} is an earlier line's too")),
                ..line
            }),
            (Some(task), _) if task.is_done => None,
            _ => Some(line),
        }
    }
}
