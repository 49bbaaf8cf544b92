//! The state of the last request, so that one that goes on from it prefills only what is new.
//!
//! KDA's state cannot be cut short, so it is of use only where it was kept.

use crate::model::Sequence;
use crate::settings::SNAPSHOTS;

#[derive(Default)]
pub struct Snapshots([(Vec<u32>, Sequence); SNAPSHOTS]);

impl Snapshots {
    pub fn keep(&mut self, tokens: &[u32], sequence: &Sequence, prompt: usize) {
        self.0[usize::from(sequence.len > prompt)] = (tokens[..sequence.len].to_vec(), sequence.clone());
    }

    /// The longest that these tokens start with. Those that do not fit are dropped.
    pub fn resume(&mut self, tokens: &[u32]) -> Sequence {
        for snapshot in self.0.iter_mut().filter(|(kept, _)| !tokens.starts_with(kept)) {
            *snapshot = Default::default();
        }
        self.0.iter().map(|(_, sequence)| sequence).max_by_key(|sequence| sequence.len).cloned().unwrap_or_default()
    }
}
