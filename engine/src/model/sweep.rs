//! A sweep takes rows from any number of sequences through the model, a layer at a step.

use std::ops::Range;

use super::kda::KdaState;
use super::residuals::Residuals;
use super::routes::not_finite;
use super::{Network, Pass, Routes};
use crate::backend::Rows;
use crate::error::Result;

/// What the model remembers of the tokens so far. A clone is a snapshot, and costs nothing until one of them goes on.
#[derive(Clone, Default)]
pub struct Sequence {
    pub len: usize,
    pub(super) layers: Vec<LayerState>,
}

/// A layer uses the field of its kind of attention.
#[derive(Clone, Default)]
pub(super) struct LayerState {
    pub kda: Option<KdaState>,
    pub pages: Vec<Rows>,
}

/// The next tokens of a sequence. The sweep owns the sequence, and gives it back only at its end.
pub struct Segment {
    pub sequence: Sequence,
    pub tokens: Vec<u32>,
    /// How many of the last rows' logits are wanted.
    pub logits: usize,
}

/// Each segment with the rows that it has in its sweep.
pub(super) fn with_rows(segments: &mut [Segment]) -> impl Iterator<Item = (Range<usize>, &mut Segment)> {
    segments.iter_mut().scan(0, |first, segment| {
        let rows = *first..*first + segment.tokens.len();
        *first = rows.end;
        Some((rows, segment))
    })
}

pub struct Sweep {
    segments: Vec<Segment>,
    pub(super) residuals: Residuals,
    pub next_layer: usize,
}

impl Sweep {
    /// There must be a segment, and each must have tokens, all in the vocabulary.
    pub fn start(pass: &mut Pass, network: &Network, mut segments: Vec<Segment>) -> Result<Self> {
        for segment in &mut segments {
            segment.sequence.layers.resize_with(network.layers.len(), LayerState::default);
        }
        let tokens: Vec<_> = segments.iter().flat_map(|segment| segment.tokens.iter().copied()).collect();
        let embedded = pass.weights.look_up(&network.embedding, pass.config.hidden_size, &tokens)?;
        pass.lap("embedding")?;
        Ok(Self { segments, residuals: Residuals::new(pass, embedded), next_layer: 0 })
    }

    /// Runs the next layer, and returns its routes if it has experts. A sweep that failed must be dropped.
    pub fn step(&mut self, pass: &mut Pass, network: &Network) -> Result<Option<Routes>> {
        self.next_layer += 1;
        let (layer, next) = (&network.layers[self.next_layer - 1], network.layers.get(self.next_layer));
        layer.forward(pass, &mut self.residuals, &mut self.segments, next)
    }

    /// Drops the segments that are not marked to be kept. At least one must be.
    pub fn retain(&mut self, pass: &Pass, keep: &[bool]) {
        let kept = with_rows(&mut self.segments).zip(keep).filter(|(_, keep)| **keep).flat_map(|((rows, _), _)| rows);
        self.residuals = self.residuals.select(&*pass.backend, kept);
        let mut keep = keep.iter();
        self.segments.retain(|_| keep.next() == Some(&true));
    }

    /// After the last layer: shows each wanted row's logits, with the index of its segment, and returns the sequences.
    /// The head is applied to `at_once` rows at a time, as their logits take much memory.
    pub fn finish(
        mut self,
        pass: &mut Pass,
        network: &Network,
        at_once: usize,
        mut on_logits: impl FnMut(usize, &[f32]),
    ) -> Result<Vec<Sequence>> {
        assert_eq!(self.next_layer, network.layers.len());
        let wanted = with_rows(&mut self.segments).enumerate();
        let wanted = wanted
            .flat_map(|(index, (rows, segment))| (rows.end - segment.logits..rows.end).map(move |row| (index, row)));
        for wanted in wanted.collect::<Vec<_>>().chunks(at_once) {
            let rows = self.residuals.select(&*pass.backend, wanted.iter().map(|(_, row)| *row));
            let y = pass.linear(&rows.input(pass, &network.head_intake), network.head)?;
            let logits = pass.backend.read(&y)?;
            if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
                return Err(not_finite());
            }
            wanted.iter().zip(logits.chunks(network.head.outputs)).for_each(|((index, _), row)| on_logits(*index, row));
            pass.lap("head")?;
        }
        let advanced = |Segment { sequence, tokens, .. }| Sequence { len: sequence.len + tokens.len(), ..sequence };
        Ok(self.segments.into_iter().map(advanced).collect())
    }
}
