//! A sweep takes rows from any number of sequences through the model, a layer at a step.

use std::ops::Range;

use super::kda::KdaInputs;
use super::residuals::Residuals;
use super::routes::not_finite;
use super::{Attention, Network, Pass, Routes, Sequence};
use crate::backend::Rows;
use crate::error::Result;

/// The next tokens of a sequence. The sweep owns the sequence, and gives it back only at its end.
#[derive(Default)]
pub struct Segment {
    pub sequence: Sequence,
    pub tokens: Vec<u32>,
    /// How many of the last rows' logits are wanted.
    pub logits: usize,
    /// How many of the last tokens may yet be rejected.
    pub drafts: usize,
    /// Snapshots to fill in: each has a length inside the tokens that are certain, and they rise.
    pub cuts: Vec<Sequence>,
    /// What stands in for the embeddings, each from some row on.
    pub images: Vec<(usize, Rows)>,
    /// For each KDA layer so far, what it was given for the drafts.
    pub drafted: Vec<KdaInputs>,
}

impl Segment {
    /// After its sweep: the sequence with so many of the drafts, and the snapshots. No weight is read.
    pub fn commit(mut self, pass: &Pass, network: &Network, accepted: usize) -> (Sequence, Vec<Sequence>) {
        let kdas = network
            .layers
            .iter()
            .filter_map(|layer| if let Attention::Kda(kda) = &layer.attention { Some(kda) } else { None });
        for (kda, inputs) in kdas.zip(self.drafted).filter(|_| accepted > 0) {
            kda.replay(pass, &inputs.rows(0..accepted), &mut self.sequence);
        }
        self.sequence.len += self.tokens.len() - self.drafts + accepted;
        self.cuts.iter_mut().for_each(|cut| cut.share_pages(&self.sequence, pass.page));
        self.sequence.share_pages(&self.sequence.clone(), pass.page);
        (self.sequence, self.cuts)
    }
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
    pub segments: Vec<Segment>,
    pub(super) residuals: Residuals,
    pub next_layer: usize,
}

impl Sweep {
    /// There must be a segment, and each must have a certain token, and none outside the vocabulary.
    pub fn start(pass: &mut Pass, network: &Network, mut segments: Vec<Segment>) -> Result<Self> {
        let tokens: Vec<_> = segments.iter().flat_map(|segment| segment.tokens.iter().copied()).collect();
        let embedded = pass.weights.look_up(&network.embedding, pass.config.hidden_size, &tokens)?;
        for (rows, segment) in with_rows(&mut segments) {
            for sequence in segment.cuts.iter_mut().chain([&mut segment.sequence]) {
                sequence.layers.resize_with(network.layers.len(), Default::default);
            }
            for (first, image) in segment.images.drain(..) {
                pass.backend.copy(&image, &embedded.rows(rows.clone()).rows(first..first + image.count));
            }
        }
        pass.lap("embedding")?;
        Ok(Self { segments, residuals: Residuals::new(pass, embedded), next_layer: 0 })
    }

    pub fn rows(&self) -> usize {
        self.residuals.running.count
    }

    /// Runs the next layer, and returns its routes if it has experts. A sweep that failed must be dropped.
    pub fn step(&mut self, pass: &mut Pass, network: &Network) -> Result<Option<Routes>> {
        self.next_layer += 1;
        let (layer, next) = (&network.layers[self.next_layer - 1], network.layers.get(self.next_layer));
        layer.forward(pass, &mut self.residuals, &mut self.segments, next)
    }

    /// Takes a segment out, as a sweep of its own. Another must be left.
    pub fn remove(&mut self, pass: &Pass, index: usize) -> Self {
        let (rows, _) = with_rows(&mut self.segments).nth(index).expect("there is such a segment");
        let (backend, others) = (&*pass.backend, (0..rows.start).chain(rows.end..self.rows()));
        let residuals = self.residuals.select(backend, rows);
        self.residuals = self.residuals.select(backend, others);
        Self { segments: vec![self.segments.remove(index)], residuals, next_layer: self.next_layer }
    }

    /// After the last layer: what the head is given for each wanted row, in order. `None` if there is none.
    pub fn head_input(&mut self, pass: &Pass, network: &Network) -> Option<Rows> {
        assert_eq!(self.next_layer, network.layers.len());
        let wanted: Vec<_> =
            with_rows(&mut self.segments).flat_map(|(rows, segment)| rows.end - segment.logits..rows.end).collect();
        (!wanted.is_empty())
            .then(|| self.residuals.select(&*pass.backend, wanted.into_iter()).input(pass, &network.head_intake))
    }
}

impl Network {
    /// Shows each row's logits in parts, with the row and the first token of the part. The head is read once. A row is
    /// one part if there are at most `at_once`, as many rows' logits would take much memory.
    pub fn logits(
        &self,
        pass: &mut Pass,
        x: &Rows,
        at_once: usize,
        mut show: impl FnMut(usize, usize, &[f32]),
    ) -> Result<()> {
        let backend = pass.backend.clone();
        let mut show_rows = |first_row: usize, first_token: usize, y: &Rows| {
            let logits = backend.read(y)?;
            if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
                return Err(not_finite());
            }
            logits.chunks(y.width).zip(first_row..).for_each(|(logits, row)| show(row, first_token, logits));
            Ok(())
        };
        if x.count <= at_once {
            show_rows(0, 0, &pass.linear(x, self.head)?)?;
        } else {
            pass.linear_in_parts(x, self.head, at_once * self.head.outputs, show_rows)?;
        }
        pass.lap("head")
    }
}
