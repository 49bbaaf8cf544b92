//! From a batch's last layer to logits, or only to log-probabilities, as a scored prompt's logits would take gigabytes.

use std::ops::{Deref, Range};
use std::rc::Rc;

use super::logprobs::{Score, Scorer, score};
use super::{BatchId, ModelRunner};
use crate::backend::Tensor;
use crate::backend::cpu::vectorized;
use crate::error::Result;
use crate::weights::{Executor, Matrix, Workspace, not_finite};

/// What is needed of the logits after one token.
#[derive(Clone, Copy)]
pub enum Wanted {
    Logits,
    Score { token: u32, top: usize },
}

/// Is shown all of the logits once: a row, the first token of a part of it, and that part.
pub type Show<'a> = &'a dyn Fn(usize, usize, &[f32]);

pub enum HeadOutput {
    Logits(Logits),
    Score(Score),
}

/// A row of those that were read together. A copy of each would take longer than a fast GPU's whole layer.
pub struct Logits(Rc<Vec<f32>>, Range<usize>);

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0[self.1.clone()]
    }
}

impl ModelRunner {
    /// `wanted` is for the last tokens of each chunk. The outputs come in the same order.
    pub fn head(&mut self, batch: &BatchId, wanted: &[Vec<Wanted>], show: Show) -> Result<Vec<HeadOutput>> {
        let counts: Vec<_> = wanted.iter().map(Vec::len).collect();
        let Some(x) = self.batches.get(&batch.0).head_input(&self.ex, &self.network, &counts) else {
            return Ok(Vec::new());
        };
        // A token's logits take about as much memory as four tokens of a batch, which have no more use for theirs.
        let Workspace { batch_tokens, sequences, draft_tokens, .. } = self.workspace;
        let at_once = (batch_tokens / 4).min(64).max(sequences + draft_tokens);
        run(&mut self.ex, self.network.lm_head, &x, &wanted.concat(), at_once, show)
    }
}

/// The head is read once, or twice if there are more tokens than `at_once` and some are scored.
pub fn run(
    ex: &mut Executor,
    head: Matrix,
    x: &Tensor,
    wanted: &[Wanted],
    at_once: usize,
    show: Show,
) -> Result<Vec<HeadOutput>> {
    let outputs = if x.count <= at_once {
        whole(ex, head, x, wanted, show)
    } else {
        in_parts(ex, head, x, wanted, at_once, show)
    };
    outputs.and_then(|outputs| ex.end_span("head").map(|()| outputs))
}

pub(super) fn finite(logits: &[f32]) -> Result<()> {
    let are_finite = vectorized(
        #[inline(always)]
        || logits.iter().fold(true, |all, logit| all & logit.is_finite()),
    );
    if are_finite { Ok(()) } else { Err(not_finite()) }
}

fn whole(ex: &mut Executor, head: Matrix, x: &Tensor, wanted: &[Wanted], show: Show) -> Result<Vec<HeadOutput>> {
    let y = ex.linear(x, head)?; // [tokens, vocab]
    let logits = Rc::new(ex.backend.read(&y)?);
    finite(&logits)?;
    drop(y);
    logits.chunks(head.outputs).enumerate().for_each(|(row, logits)| show(row, 0, logits));
    let rows = (0..).step_by(head.outputs).map(|first| Logits(logits.clone(), first..first + head.outputs));
    let outputs = rows.zip(wanted).map(|(logits, wanted)| match *wanted {
        Wanted::Logits => HeadOutput::Logits(logits),
        Wanted::Score { token, top } => HeadOutput::Score(score(&logits, token, top)),
    });
    Ok(outputs.collect())
}

fn in_parts(
    ex: &mut Executor,
    head: Matrix,
    x: &Tensor,
    wanted: &[Wanted],
    at_once: usize,
    show: Show,
) -> Result<Vec<HeadOutput>> {
    let backend = ex.backend.clone();
    let mut each_part = |take: &mut dyn FnMut(usize, usize, &[f32])| {
        ex.linear_in_parts(x, head, at_once * head.outputs, |first_row, first_token, y| {
            let logits = backend.read(y)?;
            finite(&logits)?;
            logits.chunks(y.width).zip(first_row..).for_each(|(part, row)| take(row, first_token, part));
            Ok(())
        })
    };
    let scorer = |wanted: &Wanted| match *wanted {
        Wanted::Logits => None,
        Wanted::Score { token, top } => Some(Scorer::new(token, top)),
    };
    let mut scorers: Vec<_> = wanted.iter().map(scorer).collect();
    let mut logits = vec![Vec::<f32>::new(); wanted.len()];
    each_part(&mut |row, first, part| {
        show(row, first, part);
        match &mut scorers[row] {
            Some(scorer) => scorer.look(first, part),
            None => logits[row].extend(part),
        }
    })?;
    if scorers.iter().any(Option::is_some) {
        each_part(&mut |row, _, part| scorers[row].iter_mut().for_each(|scorer| scorer.add(part)))?;
    }
    let outputs = scorers.into_iter().zip(logits).map(|(scorer, logits)| match scorer {
        Some(scorer) => HeadOutput::Score(scorer.finish()),
        None => HeadOutput::Logits(Logits(logits.into(), 0..head.outputs)),
    });
    Ok(outputs.collect())
}
