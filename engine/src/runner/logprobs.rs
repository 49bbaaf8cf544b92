//! Log-probabilities, from one pass over a row of logits that may come in parts.

use std::ops::{Deref, Range};
use std::rc::Rc;

use crate::backend::Values;
use crate::backend::cpu::math::{Exact, sum_of};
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

/// A row of those that were read together. A copy of each would take longer than a fast GPU's whole layer.
pub struct Logits {
    pub(super) values: Rc<Values>,
    pub(super) row: Range<usize>,
    pub softmax: Softmax,
}

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.row.clone()]
    }
}

impl Logits {
    pub fn new(row: impl Deref<Target = [f32]> + 'static) -> Self {
        Self { softmax: Softmax::of(&row), row: 0..row.len(), values: Rc::new(Box::new(row)) }
    }

    pub fn score(&self, token: u32, count: usize) -> Score {
        self.softmax.score(self[token as usize], &likeliest(&[], 0, self, count))
    }
}

/// What normalizes a row, as far as it has been seen.
#[derive(Clone, Copy)]
pub struct Softmax {
    /// As [`first_highest`] gives it.
    pub highest: (usize, f32),
    /// Of `exp(logit - highest)`. It is NaN after a logit that is not finite.
    total: f64,
}

impl Softmax {
    const EMPTY: Self = Self { highest: (0, f32::MIN), total: 0.0 };

    pub fn of(logits: &[f32]) -> Self {
        Self::EMPTY.with(0, logits)
    }

    pub fn is_finite(&self) -> bool {
        self.total.is_finite()
    }

    /// `first` is the token that the logits begin at, and starts a chunk.
    fn with(self, first: usize, logits: &[f32]) -> Self {
        logits
            .chunks(CHUNK)
            .zip((first..).step_by(CHUNK))
            .fold(self, |sum, (chunk, first)| sum.with_chunk(first, chunk))
    }

    /// A logit out of range spoils the sum, so that only the few chunks with a new record are read again.
    fn with_chunk(mut self, first: usize, chunk: &[f32]) -> Self {
        let sum_below = |highest: f32| {
            vectorized(
                #[inline(always)]
                || {
                    sum_of(chunk, chunk, |logit, _| {
                        let is_inside = (logit >= f32::MIN) & (logit <= highest);
                        Exact::<true>::exp(if is_inside { logit - highest } else { f32::NAN })
                    })
                },
            )
        };
        let mut sum = sum_below(self.highest.1);
        if sum.is_nan()
            && let (index, highest) = first_highest(chunk)
            && highest > self.highest.1
        {
            self.total *= (f64::from(self.highest.1) - f64::from(highest)).exp();
            self.highest = (first + index, highest);
            sum = sum_below(highest);
        }
        Self { total: self.total + f64::from(sum), ..self }
    }

    fn score(&self, logit: f32, top: &[(u32, f32)]) -> Score {
        let logprob = |logit: f32| (f64::from(logit - self.highest.1) - self.total.ln()) as f32;
        (logprob(logit), top.iter().map(|&(token, logit)| (token, logprob(logit))).collect())
    }
}

/// So many of the highest, in order, among some `earlier` ones and the logits from the token `first` on.
fn likeliest(earlier: &[(u32, f32)], first: usize, logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let by_rank = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut all: Vec<_> = earlier.iter().copied().chain((first as u32..).zip(logits.iter().copied())).collect();
    if count < all.len() {
        all.select_nth_unstable_by(count, by_rank);
    }
    let mut top = all[..count.min(all.len())].to_vec();
    top.sort_unstable_by(by_rank);
    top
}

/// Gives what [`Logits::score`] does, from the parts of a row in order, and keeps none of them.
pub struct Scorer {
    token: u32,
    count: usize,
    logit: f32,
    top: Vec<(u32, f32)>,
    softmax: Softmax,
    /// The start of a chunk whose end has not come, and the first token of that.
    held: Vec<f32>,
    next: usize,
}

impl Scorer {
    pub fn new(token: u32, count: usize) -> Self {
        Self { token, count, logit: 0.0, top: Vec::new(), softmax: Softmax::EMPTY, held: Vec::new(), next: 0 }
    }

    pub fn add(&mut self, logits: &[f32]) {
        let first = self.next + self.held.len();
        if let Some(logit) = (self.token as usize).checked_sub(first).and_then(|index| logits.get(index)) {
            self.logit = *logit;
        }
        self.top = likeliest(&self.top, first, logits, self.count);
        self.held.extend(logits);
        let whole = self.held.len() / CHUNK * CHUNK;
        self.softmax = self.softmax.with(self.next, &self.held[..whole]);
        self.next += whole;
        self.held = self.held[whole..].into();
    }

    pub fn finish(self) -> Score {
        self.softmax.with(self.next, &self.held).score(self.logit, &self.top)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::seeded::Seeded;

    /// With records in few chunks, and in all of them.
    fn rows() -> impl Iterator<Item = Vec<f32>> {
        [(5000, 0.0), (5120, 0.03), (5000, -0.03)].into_iter().map(|(len, slope)| {
            Seeded::new(1).floats(len, 9.0).iter().zip(0..).map(|(logit, id)| logit + slope * id as f32).collect()
        })
    }

    #[test]
    fn a_row_in_parts_has_the_bits_of_the_whole() {
        for logits in rows().map(Logits::new) {
            for part in [1, 128, 1024, 1500] {
                let mut scorer = Scorer::new(4321, 5);
                logits.chunks(part).for_each(|logits| scorer.add(logits));
                assert_eq!(scorer.finish(), logits.score(4321, 5));
            }
        }
    }

    #[test]
    fn one_pass_gives_the_plain_sum_and_the_first_of_the_highest() {
        for mut row in rows() {
            let (first, highest) = first_highest(&row);
            row.push(highest);
            let total: f64 = row.iter().map(|&logit| (f64::from(logit) - f64::from(highest)).exp()).sum();
            let logits = Logits::new(row);
            assert_eq!(logits.softmax.highest, (first, highest));
            assert!((f64::from(logits.score(first as u32, 0).0) + total.ln()).abs() < 1e-6);
        }
    }

    #[test]
    fn a_logit_that_is_not_finite_is_noticed_wherever_it_is() {
        for row in rows() {
            assert!(Softmax::of(&row).is_finite());
            for place in [0, 1, 1024, 3000, 4999] {
                for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    let mut row = row.clone();
                    row[place] = bad;
                    assert!(!Softmax::of(&row).is_finite(), "{bad} at {place}");
                }
            }
        }
    }
}
