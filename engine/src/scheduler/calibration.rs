//! Correcting a trained drafter's confidences by how its drafts for one reply have fared. Pure logic.
//!
//! The correction is an offset to their log-odds, followed by a Kalman filter. A draft need not be checked in a sweep
//! to count: the tokens that are chosen show whether it was right.

use crate::runner::Draft;

/// Of the offset: at the start, and what each outcome adds, as a text goes on to other matter.
const FIRST_VARIANCE: f32 = 1.5;
const DRIFT: f32 = 0.01;
/// No confidence is trusted beyond these log-odds.
const SUREST: f32 = 6.0;
/// Below this offset drafts are not worth making, but for one block in so many, which shows if that has changed.
const HOPELESS: f32 = -3.5;
const RETRY: usize = 8;

pub struct Calibration {
    offset: f32,
    variance: f32,
    /// The last block as it was made, and the position of its first draft.
    block: Vec<Draft>,
    position: usize,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { offset: 0.0, variance: FIRST_VARIANCE, block: Vec::new(), position: 0 }
    }
}

impl Calibration {
    /// Whether a block is worth making after so many tokens.
    pub fn is_due(&self, tokens: usize) -> bool {
        self.offset > HOPELESS || tokens >= self.position + RETRY
    }

    /// For a block that follows these tokens, which start with those of the last call.
    pub fn correct(&mut self, tokens: &[u32], block: Vec<Draft>) -> Vec<Draft> {
        let earlier = std::mem::replace(&mut self.block, block);
        for ((draft, confidence), &chosen) in earlier.into_iter().zip(&tokens[self.position..]) {
            let expected = self.corrected(confidence);
            self.variance /= 1.0 + self.variance * expected * (1.0 - expected);
            self.offset += self.variance * (f32::from(draft == chosen) - expected);
            self.variance = FIRST_VARIANCE.min(self.variance + DRIFT);
            if draft != chosen {
                break;
            }
        }
        self.position = tokens.len();
        self.block.iter().map(|&(token, confidence)| (token, self.corrected(confidence))).collect()
    }

    /// The last block, if it follows so many tokens.
    pub fn block_after(&mut self, tokens: usize) -> Option<&mut [Draft]> {
        (self.position == tokens).then_some(&mut self.block)
    }

    fn corrected(&self, confidence: f32) -> f32 {
        let odds = (confidence / (1.0 - confidence)).ln().clamp(-SUREST, SUREST);
        1.0 / (1.0 + (-(odds + self.offset).min(SUREST)).exp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::uniform;

    /// After so many drafts of one confidence, of which a share were right.
    fn after(drafts: usize, confidence: f32, right: f64) -> (f32, Calibration) {
        let (mut calibration, mut tokens, mut corrected) = (Calibration::default(), vec![0], 0.0);
        for turn in 0..=drafts as u64 {
            corrected = calibration.correct(&tokens, vec![(1, confidence), (2, 0.5)])[0].1;
            tokens.push(u32::from(uniform(3, turn) < right));
        }
        (corrected, calibration)
    }

    #[test]
    fn confidences_come_to_match_what_is_kept() {
        for (confidence, right) in [(0.8, 0.8), (0.95, 0.3), (0.2, 0.9), (1.0, 0.5), (0.0, 0.5)] {
            let (corrected, _) = after(300, confidence, right);
            assert!((f64::from(corrected) - right).abs() < 0.15, "{confidence} became {corrected}, not {right}");
        }
    }

    #[test]
    fn a_drafter_that_is_never_right_is_soon_ignored_and_then_seldom_run() {
        assert!(after(4, 0.8, 0.0).0 < 0.35);
        let (_, calibration) = after(100, 0.8, 0.0);
        assert_eq!([102, 101 + RETRY].map(|tokens| calibration.is_due(tokens)), [false, true]);
    }
}
