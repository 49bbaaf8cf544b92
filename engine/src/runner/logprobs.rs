//! Log-probabilities, from a row of logits that may come in parts.

use crate::backend::cpu::math::{exp, sum_of};
use crate::backend::cpu::vectorized;

/// The logits are summed in chunks of so many, wherever their parts begin.
const CHUNK: usize = 1024;

/// A token's log-probability, and the likeliest tokens in its place with theirs.
pub type Score = (f32, Vec<(u32, f32)>);

/// A [`Score`] with each f32 as its bits.
pub type ScoreBits = (u32, Vec<(u32, u32)>);

pub fn to_bits((logprob, top): &Score) -> ScoreBits {
    (logprob.to_bits(), top.iter().map(|&(id, logprob)| (id, logprob.to_bits())).collect())
}

pub fn from_bits((logprob, top): &ScoreBits) -> Score {
    (f32::from_bits(*logprob), top.iter().map(|&(id, bits)| (id, f32::from_bits(bits))).collect())
}

/// Looks closely only at the few stretches that hold a new record, which is several times faster.
pub fn first_highest(logits: &[f32]) -> (usize, f32) {
    let mut best = (0, logits[0]);
    for (stretch, first) in logits.chunks(512).zip((0..).step_by(512)) {
        if vectorized(
            #[inline(always)]
            || stretch.iter().fold(false, |any, &logit| any | (logit > best.1)),
        ) {
            best =
                (first..).zip(stretch).fold(best, |best, (id, &logit)| if logit > best.1 { (id, logit) } else { best });
        }
    }
    best
}

pub fn score(logits: &[f32], token: u32, count: usize) -> Score {
    let mut scorer = Scorer::new(token, count);
    scorer.look(0, logits);
    scorer.add(logits);
    scorer.finish()
}

/// It is shown all the parts in order, twice: the sum needs the highest logit.
pub struct Scorer {
    token: u32,
    count: usize,
    logit: f32,
    highest: f32,
    top: Vec<(u32, f32)>,
    total: f64,
    /// The start of a chunk whose end has not come.
    held: Vec<f32>,
}

impl Scorer {
    pub fn new(token: u32, count: usize) -> Self {
        Self { token, count, logit: 0.0, highest: f32::NEG_INFINITY, top: Vec::new(), total: 0.0, held: Vec::new() }
    }

    /// The first time: the logits from some token on.
    pub fn look(&mut self, first: usize, logits: &[f32]) {
        self.highest = self.highest.max(first_highest(logits).1);
        if let Some(logit) = (self.token as usize).checked_sub(first).and_then(|index| logits.get(index)) {
            self.logit = *logit;
        }
        if self.count > 0 {
            let by_rank = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
            let mut all: Vec<_> =
                self.top.iter().copied().chain((first as u32..).zip(logits.iter().copied())).collect();
            if self.count < all.len() {
                all.select_nth_unstable_by(self.count, by_rank);
            }
            self.top = all[..self.count.min(all.len())].into();
            self.top.sort_unstable_by(by_rank);
        }
    }

    /// The second time.
    pub fn add(&mut self, mut logits: &[f32]) {
        if !self.held.is_empty() {
            let Some(rest) = logits.split_off(..CHUNK - self.held.len()) else { return self.held.extend(logits) };
            self.held.extend(rest);
            self.total += self.sum(&self.held);
        }
        let (chunks, rest) = logits.as_chunks::<CHUNK>();
        self.total = chunks.iter().fold(self.total, |total, chunk| total + self.sum(chunk));
        self.held = rest.into();
    }

    fn sum(&self, logits: &[f32]) -> f64 {
        let highest = self.highest;
        f64::from(vectorized(
            #[inline(always)]
            || sum_of(logits, logits, |logit, _| exp(logit - highest)),
        ))
    }

    pub fn finish(self) -> Score {
        let log_total = (self.total + self.sum(&self.held)).ln();
        let logprob = |logit: f32| (f64::from(logit - self.highest) - log_total) as f32;
        (logprob(self.logit), self.top.iter().map(|&(token, logit)| (token, logprob(logit))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::seeded::Seeded;

    #[test]
    fn a_row_in_parts_has_the_bits_of_the_whole() {
        let logits = Seeded::new(1).floats(5000, 9.0);
        for part in [1, 128, 1024, 1500] {
            let mut scorer = Scorer::new(4321, 5);
            logits.chunks(part).zip((0..).step_by(part)).for_each(|(logits, first)| scorer.look(first, logits));
            logits.chunks(part).for_each(|logits| scorer.add(logits));
            assert_eq!(scorer.finish(), score(&logits, 4321, 5));
        }
    }
}
