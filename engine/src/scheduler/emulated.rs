//! Emulated acceptance, for benchmarks of the synthetic model, whose next token is always the next id.

use crate::random::noise;
use crate::runner::Draft;
use crate::weights::conditional;

/// Over the last so many tokens of a reply, evening out the total comes to count for more than each draft's own rate.
const ENDING: f32 = 12.0;

/// Replaces a reply's drafts by right and wrong ones, dealt so that even a short reply keeps close to the rates.
#[derive(Clone)]
pub struct Dealer {
    /// How often each draft and all before it are right. They never rise.
    rates: Vec<f32>,
    /// How many more times than so far that should have been so.
    owed: Vec<f32>,
    /// The same in all, of the drafts that were checked.
    owed_in_all: f32,
    vocabulary: u32,
}

impl Dealer {
    pub fn new(rates: &[f32], vocabulary: usize) -> Self {
        Self { rates: rates.into(), owed: vec![0.0; rates.len()], owed_in_all: 0.0, vocabulary: vocabulary as u32 }
    }

    /// With the rates' confidences. Its tokens are dealt only once these have decided how many are checked.
    pub fn block(&self) -> Vec<Draft> {
        conditional(&self.rates).map(|confidence| (0, confidence)).collect()
    }

    /// The tokens of a block, of which so many are checked, in a reply that has room for `left` more.
    pub fn deal(&mut self, tokens: &[u32], checked: usize, left: usize) -> Vec<u32> {
        self.owed.iter_mut().zip(&self.rates).for_each(|(owed, rate)| *owed += rate);
        self.owed_in_all += self.rates.iter().take(checked).sum::<f32>();
        // The count that leaves the least owed, either way, by the sum of the squares.
        let gain = |right: usize| {
            let in_all = (self.owed_in_all - right.min(checked) as f32) * ENDING / left as f32;
            self.owed[..right].iter().map(|owed| 2.0 * owed - 1.0).sum::<f32>() - in_all * in_all
        };
        let right = (0..=self.rates.len()).max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(0);
        self.owed[..right].iter_mut().for_each(|owed| *owed -= 1.0);
        self.owed_in_all -= right.min(checked) as f32;

        // A wrong draft is far from the right one, and so shares no more of its experts than any token does.
        let jump = 1 + (noise(5, tokens.len() as u64) % u64::from(self.vocabulary - 1)) as u32;
        let token = |index: usize| tokens[tokens.len() - 1] + 1 + index as u32 + if index < right { 0 } else { jump };
        (0..self.rates.len()).map(|index| token(index) % self.vocabulary).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::USUAL_ACCEPTANCE;

    fn count_right(drafts: &[u32]) -> usize {
        drafts.iter().zip(996..).take_while(|(token, right)| **token == right % 1000).count()
    }

    #[test]
    fn far_from_the_end_each_draft_is_always_within_one_of_being_right_as_often_as_is_due() {
        let (mut dealer, mut rights) = (Dealer::new(&USUAL_ACCEPTANCE, 1000), Vec::new());
        for block in 1..=200 {
            rights.push(count_right(&dealer.deal(&vec![995; block], 3, 100_000)));
            for (index, rate) in USUAL_ACCEPTANCE.into_iter().enumerate() {
                let count = rights.iter().filter(|right| **right > index).count();
                assert!((count as f32 - block as f32 * rate).abs() < 1.0, "draft {index}: {count} of {block}");
            }
        }
        assert!((0..=7).all(|count| rights.contains(&count)));
    }

    #[test]
    fn a_reply_keeps_to_the_rates_at_each_place_and_in_all() {
        for (seed, mut left) in (0..).zip(50..250usize) {
            let (mut dealer, mut rights) = (Dealer::new(&USUAL_ACCEPTANCE, 1000), Vec::new());
            assert!((dealer.block()[0].1 - 0.79).abs() + (dealer.block()[2].1 - 0.46 / 0.61).abs() < 1e-6);
            let (mut kept, mut due) = (0, 0.0);
            while left > 1 {
                let checked = (left - 1).min(2 + noise(seed, left as u64) as usize % 3);
                let right = count_right(&dealer.deal(&vec![995; 1 + rights.len()], checked, left));
                rights.push(right);
                kept += right.min(checked);
                due += USUAL_ACCEPTANCE[..checked].iter().sum::<f32>();
                left -= 1 + right.min(checked);
            }
            assert!((kept as f32 / due - 1.0).abs() < 0.02, "{kept} of {due}");
            for (index, rate) in USUAL_ACCEPTANCE.into_iter().enumerate() {
                let count = rights.iter().filter(|right| **right > index).count();
                assert!((count as f32 - rights.len() as f32 * rate).abs() < 3.0, "draft {index} of {rights:?}");
            }
        }
    }
}
