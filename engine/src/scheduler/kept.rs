//! What is kept in memory of work that is done, for requests that start the same way.
//!
//! KDA's state cannot be cut short, so it is of use only at the very places where it was kept.

use std::ops::Range;
use std::sync::Arc;

use super::Generation;
use crate::model::{Sequence, Sweep};
use crate::weights::{Footprint, Plan};

const MOST_SNAPSHOTS: usize = 256;
const MOST_PARKED: usize = 16;

/// A token's log-probability, and the likeliest tokens in its place with theirs.
pub type Score = (f32, Vec<(u32, f32)>);

#[derive(Clone)]
pub struct Snapshot {
    pub marks: Vec<u64>,
    pub sequence: Sequence,
    /// The last row's, if they were worked out. With them, the very same tokens need no sweep.
    pub logits: Option<Arc<[f32]>>,
    /// Of every token but the first, if they were asked for.
    pub scores: Option<Vec<Score>>,
}

impl Snapshot {
    fn score_bytes(&self) -> usize {
        let bytes =
            |scores: &Vec<Score>| scores.len() * (64 + scores.first().map_or(0, |(_, top)| size_of_val(&top[..])));
        self.scores.as_ref().map_or(0, bytes)
    }
}

/// A prefill whose client left, stopped between two layers.
pub struct Parked {
    pub marks: Vec<u64>,
    pub positions: Range<usize>,
    pub sweep: Sweep,
}

/// The longest unused come first.
#[derive(Default)]
pub struct Kept {
    snapshots: Vec<Snapshot>,
    parked: Vec<Parked>,
}

impl Kept {
    pub fn add(&mut self, snapshot: Snapshot) {
        let worth = |snapshot: &Snapshot| (snapshot.scores.is_some(), snapshot.logits.is_some());
        let same = self.snapshots.extract_if(.., |kept| kept.marks == snapshot.marks).next();
        self.snapshots.push(same.filter(|same| worth(same) > worth(&snapshot)).unwrap_or(snapshot));
        self.snapshots.drain(..self.snapshots.len().saturating_sub(MOST_SNAPSHOTS));
    }

    /// The deepest that a request can go on from.
    pub fn find(&mut self, generation: &Generation) -> Option<&Snapshot> {
        let fitting = self.snapshots.iter().enumerate().filter(|(_, snapshot)| generation.can_resume(snapshot));
        let (index, _) = fitting.max_by_key(|(_, snapshot)| snapshot.marks.len())?;
        self.snapshots[index..].rotate_left(1);
        self.snapshots.last()
    }

    pub fn park(&mut self, parked: Parked) {
        self.parked.push(parked);
        self.parked.drain(..self.parked.len().saturating_sub(MOST_PARKED));
    }

    /// One that takes a request on from the length that it has reached, with less work than starting afresh.
    pub fn unpark(&mut self, generation: &Generation, reached: usize, layers: usize) -> Option<Parked> {
        let fits = |Parked { positions, marks, sweep }: &Parked| {
            let is_quicker =
                positions.len() * (layers - sweep.next_layer) <= positions.end.saturating_sub(reached) * layers;
            positions.contains(&reached) && generation.starts_with(marks) && is_quicker
        };
        let deeper = |parked: &Parked| {
            parked.positions.start > reached && generation.can_skip(&parked.marks, parked.positions.start)
        };
        let index = self.parked.iter().rposition(|parked| fits(parked) || deeper(parked))?;
        Some(self.parked.remove(index))
    }

    /// Drops what is parked until its residuals take no more memory than so many rows of a running sweep.
    pub fn leave_rows(&mut self, rows: usize, plan: &Plan) {
        let footprint = &plan.footprint;
        while self.parked.iter().map(|parked| parked.sweep.rows()).sum::<usize>() * footprint.resting_row
            > rows * footprint.row
        {
            self.parked.remove(0);
        }
    }

    /// Drops what is parked, and then snapshots, until the rest fit. What one of the `heirs` will take up goes last,
    /// and its state is already counted as that request's.
    pub fn shrink_to(&mut self, bytes: usize, heirs: &[&Generation], footprint: &Footprint, page: usize) {
        let is_wanted = |parked: &Parked| heirs.iter().any(|heir| heir.marks.starts_with(&parked.marks));
        let parked_bytes = |parked: &Parked| {
            let own = if is_wanted(parked) { 0 } else { footprint.state(1, parked.positions.end) };
            own + footprint.state(parked.sweep.segments[0].cuts.len(), 0)
        };
        while self.snapshot_bytes(footprint, page) + self.parked.iter().map(parked_bytes).sum::<usize>() > bytes {
            match self.parked.iter().position(|parked| !is_wanted(parked)) {
                None if !self.snapshots.is_empty() => drop(self.snapshots.remove(0)),
                unwanted => drop(self.parked.remove(unwanted.unwrap_or(0))),
            }
        }
    }

    fn snapshot_bytes(&self, footprint: &Footprint, page: usize) -> usize {
        let pages = Sequence::own_pages(self.snapshots.iter().map(|snapshot| &snapshot.sequence), page);
        footprint.state(self.snapshots.len(), pages * page)
            + self.snapshots.iter().map(Snapshot::score_bytes).sum::<usize>()
    }
}
