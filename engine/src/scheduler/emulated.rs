//! Emulated acceptance, for benchmarks of the synthetic model, whose next token is always the next id.

use crate::random::noise;
use crate::runner::Draft;

/// Replaces a reply's drafts by right and wrong ones, dealt so that even a short reply keeps close to the rates.
#[derive(Clone)]
pub struct Dealer {
    /// How often each draft and all before it are right. They never rise.
    rates: Vec<f32>,
    /// How many more times than so far that should have been so.
    owed: Vec<f32>,
    vocabulary: u32,
}

impl Dealer {
    pub fn new(rates: &[f32], vocabulary: usize) -> Self {
        Self { rates: rates.into(), owed: vec![0.0; rates.len()], vocabulary: vocabulary as u32 }
    }

    /// Their confidences are the rates', whatever the outcome.
    pub fn deal(&mut self, tokens: &[u32]) -> Vec<Draft> {
        self.owed.iter_mut().zip(&self.rates).for_each(|(owed, rate)| *owed += rate);
        // The count that leaves the least owed, either way, by the sum of the squares.
        let gain = |right: usize| self.owed[..right].iter().map(|owed| owed - 0.5).sum::<f32>();
        let right = (0..=self.rates.len()).max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(0);
        self.owed[..right].iter_mut().for_each(|owed| *owed -= 1.0);

        // A wrong draft is far from the right one, and so shares no more of its experts than any token does.
        let jump = 1 + (noise(5, tokens.len() as u64) % u64::from(self.vocabulary - 1)) as u32;
        let before = [1.0].into_iter().chain(self.rates.iter().copied());
        let drafts = self.rates.iter().zip(before).enumerate().map(|(index, (rate, before))| {
            let token = tokens[tokens.len() - 1] + 1 + index as u32 + if index < right { 0 } else { jump };
            (token % self.vocabulary, rate / before.max(f32::MIN_POSITIVE))
        });
        drafts.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::USUAL_ACCEPTANCE;

    #[test]
    fn each_draft_is_always_within_one_of_being_right_as_often_as_is_due() {
        let (mut dealer, mut kept) = (Dealer::new(&USUAL_ACCEPTANCE, 1000), Vec::new());
        for block in 1..=200 {
            let drafts = dealer.deal(&vec![995; block]);
            assert!((drafts[0].1 - 0.79).abs() + (drafts[2].1 - 0.46 / 0.61).abs() < 1e-6);
            kept.push(drafts.iter().zip(996..).take_while(|((token, _), right)| *token == right % 1000).count());
            for (index, rate) in USUAL_ACCEPTANCE.into_iter().enumerate() {
                let count = kept.iter().filter(|kept| **kept > index).count();
                assert!((count as f32 - block as f32 * rate).abs() < 1.0, "draft {index}: {count} of {block}");
            }
        }
        assert!((0..=7).all(|count| kept.contains(&count)));
    }
}
