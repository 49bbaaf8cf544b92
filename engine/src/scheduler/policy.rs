//! Who is in which batch, and which batch goes next. Pure logic.
//!
//! Two batches can run at a time. Replies and short prompts are in the decode batch, and long prompts in the prefill
//! batch. The two share the time, so a long prompt slows a reply by half and never stops it.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Prefill,
    Decode,
}

impl Phase {
    pub const ALL: [Self; 2] = [Self::Prefill, Self::Decode];
}

/// A prompt with more tokens left than this is long. It is also the least that is worth waiting for.
pub const MANY_TOKENS: usize = crate::runner::LEAST_SAVED;
/// A long prompt has a snapshot after each so many tokens.
const INTERVAL: usize = 2048;
const MOST_SNAPSHOTS: usize = 8;
/// A draft must promise this much more than the tokens that are there already, as its probability is only an estimate.
const MARGIN: f64 = 1.15;

pub struct TimeSharing {
    tokens: usize,
    /// What a prefill batch leaves for decoding. With none, all requests are in the decode batch.
    reserved: usize,
    /// Changing batches loses what was read ahead, so decoding has at least this many layers at a turn.
    time_slice: usize,
    layers_in_turn: usize,
    /// How much more time prefill has had, while both were busy.
    lead: f64,
}

impl TimeSharing {
    /// `others` is how many other requests must not be held up by a long prompt.
    pub fn new(tokens: usize, others: usize, layers: usize) -> Self {
        Self {
            tokens,
            reserved: (others * MANY_TOKENS).min(tokens / 4),
            time_slice: layers.div_ceil(8),
            layers_in_turn: 0,
            lead: 0.0,
        }
    }

    pub fn phase_for(&self, uncomputed: usize) -> Phase {
        if uncomputed > MANY_TOKENS && self.reserved > 0 { Phase::Prefill } else { Phase::Decode }
    }

    /// The most tokens for a new batch, while the other has so many.
    pub fn room(&self, phase: Phase, other: usize) -> usize {
        self.tokens.saturating_sub(if phase == Phase::Prefill { other.max(self.reserved) } else { other })
    }

    /// Given which phases have a batch.
    pub fn next(&mut self, is_busy: [bool; 2]) -> Option<Phase> {
        if is_busy != [true; 2] {
            self.lead = 0.0;
            self.layers_in_turn = 0;
            return Phase::ALL.into_iter().find(|&phase| is_busy[phase as usize]);
        }
        Some(if self.lead >= 0.0 || (1..self.time_slice).contains(&self.layers_in_turn) {
            Phase::Decode
        } else {
            Phase::Prefill
        })
    }

    pub fn count(&mut self, phase: Phase, layer_took: Duration) {
        (self.lead, self.layers_in_turn) = match phase {
            Phase::Prefill => (self.lead + layer_took.as_secs_f64(), 0),
            Phase::Decode => (self.lead - layer_took.as_secs_f64(), self.layers_in_turn + 1),
        };
    }
}

/// How many of each sequence's uncomputed tokens are taken: one each while there is room, then the oldest first.
pub fn share(uncomputed: &[usize], mut room: usize) -> Vec<usize> {
    let mut shares = vec![0; uncomputed.len()];
    for most in [1, usize::MAX] {
        for (share, uncomputed) in shares.iter_mut().zip(uncomputed) {
            let more = (uncomputed - *share).min(most).min(room);
            *share += more;
            room -= more;
        }
    }
    shares
}

/// How many of each request's drafts a batch takes after its `certain` tokens: the likeliest, for as long as they raise
/// the tokens that it is expected to give for its `cost`, which is given each request's tokens.
pub fn draft_lengths(
    probabilities: &[Vec<f32>],
    certain: &[usize],
    cost: impl Fn(&[usize]) -> f64,
    room: usize,
) -> Vec<usize> {
    let mut runs = certain.to_vec();
    let mut so_far = vec![1.0; runs.len()];
    let mut tokens = certain.iter().sum::<usize>() as f64;
    for _ in 0..room {
        let next = (0..runs.len())
            .filter_map(|i| Some((i, so_far[i] * f64::from(*probabilities[i].get(runs[i] - certain[i])?))));
        let Some((best, probability)) = next.max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
        let before = cost(&runs);
        runs[best] += 1;
        if probability < 1.0 && probability * before <= MARGIN * tokens * (cost(&runs) - before) {
            runs[best] -= 1;
            break;
        }
        so_far[best] = probability;
        tokens += probability;
    }
    runs.iter().zip(certain).map(|(run, certain)| run - certain).collect()
}

/// Where a prompt deserves snapshots beside its end, the best first. `ends` are its messages' ends, rising.
pub fn likely_prefixes(ends: &[usize], prompt: usize) -> impl Iterator<Item = usize> {
    // The last message ends so near the prompt's own end that it matters least.
    let (earlier, last) = ends.split_at(ends.len().saturating_sub(1));
    let mut earlier = earlier.iter().rev().copied();
    let intervals = (1..=prompt / INTERVAL).rev().map(|count| count * INTERVAL);
    [earlier.next(), earlier.next()].into_iter().flatten().chain(intervals).chain(earlier).chain(last.iter().copied())
}

/// The first few lengths that lie strictly inside some positions, rising.
pub fn first_inside(
    wanted: impl Iterator<Item = usize>,
    positions: &std::ops::Range<usize>,
    most: usize,
) -> Vec<usize> {
    let mut inside = Vec::new();
    for at in wanted.filter(|&at| positions.start < at && at < positions.end) {
        if inside.len() < most.min(MOST_SNAPSHOTS) && !inside.contains(&at) {
            inside.push(at);
        }
    }
    inside.sort_unstable();
    inside
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prompt_leaves_a_token_for_each_reply() {
        assert_eq!(share(&[100, 1, 7, 1], 10), [7, 1, 1, 1]);
        assert_eq!(share(&[3, 1, 7], 100), [3, 1, 7]);
        assert_eq!(share(&[1, 1, 1], 2), [1, 1, 0]);
        let (shared, alone) = (TimeSharing::new(1000, 3, 93), TimeSharing::new(1000, 0, 93));
        assert_eq!(
            [1, 500].map(|uncomputed| [&shared, &alone].map(|sharing| sharing.phase_for(uncomputed))),
            [[Phase::Decode; 2], [Phase::Prefill, Phase::Decode]]
        );
        assert_eq!(
            [shared.room(Phase::Prefill, 2), shared.room(Phase::Prefill, 200), shared.room(Phase::Decode, 904)],
            [904, 800, 96]
        );
    }

    #[test]
    fn the_phases_share_time_equally_and_seldom_change() {
        for long_layer in [12, 100, 5000] {
            let (mut sharing, mut spent, mut turns) = (TimeSharing::new(1000, 3, 93), [0u64; 2], Vec::new());
            for _ in 0..20_000 {
                let phase = sharing.next([true; 2]).unwrap();
                let took = [long_layer, 10][phase as usize];
                sharing.count(phase, Duration::from_millis(took));
                spent[phase as usize] += took;
                turns.push(phase);
                assert!(spent[0].abs_diff(spent[1]) <= long_layer.max(130));
            }
            assert!(turns.chunk_by(PartialEq::eq).count() <= 20_000 / 6);
            assert_eq!([[true, false], [false; 2]].map(|is_busy| sharing.next(is_busy)), [Some(Phase::Prefill), None]);
        }
    }

    #[test]
    fn drafts_are_as_long_as_pays() {
        let cost = |token: f64| move |runs: &[usize]| 1.0 + (runs.iter().sum::<usize>() - 1) as f64 * token;
        let lengths = |probability, token| draft_lengths(&[vec![probability; 15]], &[1], cost(token), 99)[0];
        assert_eq!([lengths(0.3, 0.3), lengths(0.6, 0.3), lengths(0.95, 0.3), lengths(0.95, 0.05)], [0, 1, 6, 15]);
        assert_eq!([lengths(0.95, 0.9), lengths(1.0, 1.0)], [0, 15]);
        assert_eq!(draft_lengths(&[vec![0.5; 4], vec![], vec![0.9; 4]], &[1; 3], cost(0.01), 5), [1, 0, 4]);
    }

    #[test]
    fn snapshots_go_before_the_last_message_first_then_along_a_long_prompt() {
        let cuts = |positions, most| first_inside(likely_prefixes(&[10, 50, 90, 4990], 5000), &positions, most);
        assert_eq!(
            [cuts(0..5000, 1), cuts(0..5000, 4), cuts(90..5000, 9)],
            [vec![90], vec![50, 90, 2048, 4096], vec![2048, 4096, 4990]]
        );
    }
}
