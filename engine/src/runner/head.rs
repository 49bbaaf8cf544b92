//! From a batch's last layer to logits, or only to log-probabilities, as a scored prompt's logits would take gigabytes.

use std::rc::Rc;

use moonwell_storage::parallel;

use super::logprobs::{Logits, Score, Scorer, Softmax};
use super::{BatchId, ModelRunner};
use crate::backend::Tensor;
use crate::backend::cpu::vectorized;
use crate::error::Result;
use crate::weights::{Executor, Matrix, Workspace, not_finite};

/// Starting one takes about as long as summing so many.
const LOGITS_FOR_A_THREAD: usize = 1 << 16;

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

/// No more logits are held than `at_once` tokens have, but for those that are wanted whole.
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
    let values = Rc::new(ex.backend.view(&y)?);
    drop(y);
    let rows: Vec<_> = values.chunks(head.outputs).collect();
    let softmaxes = parallel::map(ex.threads.min((values.len() / LOGITS_FOR_A_THREAD).isqrt()), &rows, |row| {
        Some(Softmax::of(row)).filter(Softmax::is_finite).ok_or_else(not_finite)
    })?;
    rows.iter().enumerate().for_each(|(row, logits)| show(row, 0, logits));
    let outputs = softmaxes.into_iter().zip(wanted).enumerate().map(|(row, (softmax, wanted))| {
        let logits = Logits { values: values.clone(), row: row * head.outputs..(row + 1) * head.outputs, softmax };
        match *wanted {
            Wanted::Logits => HeadOutput::Logits(logits),
            Wanted::Score { token, top } => HeadOutput::Score(logits.score(token, top)),
        }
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
    let scorer = |wanted: &Wanted| match *wanted {
        Wanted::Logits => None,
        Wanted::Score { token, top } => Some(Scorer::new(token, top)),
    };
    let mut scorers: Vec<_> = wanted.iter().map(scorer).collect();
    let mut logits = vec![Vec::<f32>::new(); wanted.len()];
    ex.linear_in_parts(x, head, at_once * head.outputs, |first_row, first_token, y| {
        let values = backend.view(y)?;
        finite(&values)?;
        for (part, row) in values.chunks(y.width).zip(first_row..) {
            show(row, first_token, part);
            match &mut scorers[row] {
                Some(scorer) => scorer.add(part),
                None => logits[row].extend(part),
            }
        }
        Ok(())
    })?;
    let outputs = scorers.into_iter().zip(logits).map(|(scorer, logits)| match scorer {
        Some(scorer) => HeadOutput::Score(scorer.finish()),
        None => HeadOutput::Logits(Logits::new(logits)),
    });
    Ok(outputs.collect())
}
