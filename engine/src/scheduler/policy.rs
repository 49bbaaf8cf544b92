//! Who rides in which sweep, and which sweep goes next. Pure logic.
//!
//! There are two lanes, each with a sweep at a time. Replies and short prompts take the quick one. Long prompts take
//! the other, and the two share the time, so a long prompt slows a reply by half and never stops it.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Long,
    Quick,
}

/// A prompt with more tokens left than this is long. It is also the least that is worth waiting for, or saving.
pub const MANY_TOKENS: usize = 32;
/// A long prompt has a snapshot after each so many tokens.
const INTERVAL: usize = 2048;
const MOST_CUTS: usize = 8;
/// A draft must promise this much more than the rows that are there already, as its chance is only an estimate.
const MARGIN: f32 = 1.15;

pub struct Lanes {
    rows: usize,
    /// What a long sweep leaves for the quick lane. With none, all requests take the quick one.
    reserved: usize,
    /// Changing lanes loses what was read ahead, so the quick one has at least this many layers at a turn.
    stint: usize,
    layers_in_turn: usize,
    /// How much more time the long lane has had, while both were busy.
    lead: f64,
}

impl Lanes {
    /// `company` is how many other requests must not be held up by a long prompt.
    pub fn new(rows: usize, company: usize, layers: usize) -> Self {
        Self {
            rows,
            reserved: (company * MANY_TOKENS).min(rows / 4),
            stint: layers.div_ceil(8),
            layers_in_turn: 0,
            lead: 0.0,
        }
    }

    pub fn lane_for(&self, unread: usize) -> Lane {
        if unread > MANY_TOKENS && self.reserved > 0 { Lane::Long } else { Lane::Quick }
    }

    /// The most rows for a new sweep, while the other lane's has so many.
    pub fn room(&self, lane: Lane, other: usize) -> usize {
        self.rows.saturating_sub(if lane == Lane::Long { other.max(self.reserved) } else { other })
    }

    /// Given which lanes have a sweep.
    pub fn next(&mut self, is_busy: [bool; 2]) -> Option<Lane> {
        if is_busy != [true; 2] {
            (self.lead, self.layers_in_turn) = (0.0, 0);
            return [Lane::Long, Lane::Quick].into_iter().find(|&lane| is_busy[lane as usize]);
        }
        Some(if self.lead >= 0.0 || (1..self.stint).contains(&self.layers_in_turn) { Lane::Quick } else { Lane::Long })
    }

    pub fn count(&mut self, lane: Lane, layer_took: Duration) {
        (self.lead, self.layers_in_turn) = match lane {
            Lane::Long => (self.lead + layer_took.as_secs_f64(), 0),
            Lane::Quick => (self.lead - layer_took.as_secs_f64(), self.layers_in_turn + 1),
        };
    }
}

/// How many of each request's unread tokens a sweep takes: one each while there is room, then the rest by seniority.
pub fn share(unread: &[usize], mut room: usize) -> Vec<usize> {
    let mut shares = vec![0; unread.len()];
    for most in [1, usize::MAX] {
        for (share, unread) in shares.iter_mut().zip(unread) {
            let more = (unread - *share).min(most).min(room);
            (*share, room) = (*share + more, room - more);
        }
    }
    shares
}

/// How many of each request's drafts a sweep of some rows takes: the likeliest, for as long as they raise the tokens
/// that it is expected to give for its cost. A row costs `row_cost` of what a sweep of one row does.
pub fn draft_lengths(chances: &[Vec<f32>], rows: usize, row_cost: f32, room: usize) -> Vec<usize> {
    let (mut lengths, mut so_far) = (vec![0; chances.len()], vec![1.0; chances.len()]);
    let (mut tokens, mut cost) = (rows as f32, 1.0 + (rows - 1) as f32 * row_cost);
    for _ in 0..room {
        let next = (0..chances.len()).filter_map(|i| Some((i, so_far[i] * chances[i].get(lengths[i])?)));
        let is_worthwhile = |(_, chance): &(_, f32)| *chance >= 1.0 || chance * cost > MARGIN * tokens * row_cost;
        let Some((best, chance)) = next.max_by(|a, b| a.1.total_cmp(&b.1)).filter(is_worthwhile) else { break };
        (lengths[best], so_far[best]) = (lengths[best] + 1, chance);
        (tokens, cost) = (tokens + chance, cost + row_cost);
    }
    lengths
}

/// Where a prompt deserves snapshots beside its end, the best first. `ends` are its messages' ends, rising.
pub fn landmarks(ends: &[usize], prompt: usize) -> impl Iterator<Item = usize> {
    // The last message ends so near the prompt's own end that it matters least.
    let (earlier, last) = ends.split_at(ends.len().saturating_sub(1));
    let mut earlier = earlier.iter().rev().copied();
    let intervals = (1..=prompt / INTERVAL).rev().map(|count| count * INTERVAL);
    [earlier.next(), earlier.next()].into_iter().flatten().chain(intervals).chain(earlier).chain(last.iter().copied())
}

/// The first few places that lie strictly inside some positions, rising.
pub fn cuts(wanted: impl Iterator<Item = usize>, positions: &std::ops::Range<usize>, most: usize) -> Vec<usize> {
    let mut cuts = Vec::new();
    for cut in wanted.filter(|&cut| positions.start < cut && cut < positions.end) {
        if cuts.len() < most.min(MOST_CUTS) && !cuts.contains(&cut) {
            cuts.push(cut);
        }
    }
    cuts.sort_unstable();
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prompt_leaves_a_row_for_each_reply() {
        assert_eq!(share(&[100, 1, 7, 1], 10), [7, 1, 1, 1]);
        assert_eq!(share(&[3, 1, 7], 100), [3, 1, 7]);
        assert_eq!(share(&[1, 1, 1], 2), [1, 1, 0]);
        let (shared, alone) = (Lanes::new(1000, 3, 93), Lanes::new(1000, 0, 93));
        assert_eq!(
            [1, 500].map(|unread| [&shared, &alone].map(|lanes| lanes.lane_for(unread))),
            [[Lane::Quick; 2], [Lane::Long, Lane::Quick]]
        );
        assert_eq!(
            [shared.room(Lane::Long, 2), shared.room(Lane::Long, 200), shared.room(Lane::Quick, 904)],
            [904, 800, 96]
        );
    }

    #[test]
    fn the_lanes_share_time_equally_and_seldom_change() {
        for long_layer in [12, 100, 5000] {
            let (mut lanes, mut spent, mut turns) = (Lanes::new(1000, 3, 93), [0u64; 2], Vec::new());
            for _ in 0..20_000 {
                let lane = lanes.next([true; 2]).unwrap();
                let took = [long_layer, 10][lane as usize];
                lanes.count(lane, Duration::from_millis(took));
                spent[lane as usize] += took;
                turns.push(lane);
                assert!(spent[0].abs_diff(spent[1]) <= long_layer.max(130));
            }
            assert!(turns.chunk_by(PartialEq::eq).count() <= 20_000 / 6);
            assert_eq!([[true, false], [false; 2]].map(|is_busy| lanes.next(is_busy)), [Some(Lane::Long), None]);
        }
    }

    #[test]
    fn drafts_are_as_long_as_pays() {
        let lengths = |chance, row_cost| draft_lengths(&[vec![chance; 15]], 1, row_cost, 99)[0];
        assert_eq!([lengths(0.3, 0.3), lengths(0.6, 0.3), lengths(0.95, 0.3), lengths(0.95, 0.05)], [0, 1, 6, 15]);
        assert_eq!([lengths(0.95, 0.9), lengths(1.0, 1.0)], [0, 15]);
        assert_eq!(draft_lengths(&[vec![0.5; 4], vec![], vec![0.9; 4]], 3, 0.01, 5), [1, 0, 4]);
    }

    #[test]
    fn snapshots_go_before_the_last_message_first_then_along_a_long_prompt() {
        let cuts = |positions, most| cuts(landmarks(&[10, 50, 90, 4990], 5000), &positions, most);
        assert_eq!(
            [cuts(0..5000, 1), cuts(0..5000, 4), cuts(90..5000, 9)],
            [vec![90], vec![50, 90, 2048, 4096], vec![2048, 4096, 4990]]
        );
    }
}
