//! Which of a layer's experts stay in memory: those used most, lately. Pure logic.

/// Uses are counted twice, each count with its weight and what is left of it after a batch. The first follows the last
/// few tokens, which share a third of their experts, and the second the habits of the whole text.
const COUNTS: [(f32, f32); 2] = [(16.0, 0.5), (1.0, 0.98)];

pub struct Eviction {
    /// The expert that each slot holds, or is about to.
    cached: Vec<Option<usize>>,
    counts: Vec<[f32; 2]>,
}

impl Eviction {
    pub fn new(slots: usize, experts: usize) -> Self {
        Self { cached: vec![None; slots], counts: vec![[0.0; 2]; experts] }
    }

    pub fn cached(&self) -> impl Iterator<Item = usize> {
        self.cached.iter().flatten().copied()
    }

    pub fn slot_of(&self, expert: usize) -> Option<usize> {
        self.cached.iter().position(|&cached| cached == Some(expert))
    }

    /// Notes that a batch needs these experts, each for a share of its rows, and gives slots to those that deserve
    /// one. Returns the slots that changed experts. A long prompt counts as one use, so it does not flush the cache.
    pub fn admit(&mut self, wanted: &[(usize, f32)]) -> Vec<usize> {
        let mut shares = vec![0.0; self.counts.len()];
        wanted.iter().for_each(|&(expert, share)| shares[expert] = share);
        for (counts, share) in self.counts.iter_mut().zip(&shares) {
            counts.iter_mut().zip(COUNTS).for_each(|(count, (weight, left))| *count = *count * left + weight * share);
        }
        let scores: Vec<f32> = self.counts.iter().map(|counts| counts.iter().sum()).collect();
        let score = |cached: Option<usize>| cached.map_or(-1.0, |expert| scores[expert]);
        let mut unplaced: Vec<_> =
            wanted.iter().map(|&(expert, _)| expert).filter(|&e| self.slot_of(e).is_none()).collect();
        unplaced.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut slots: Vec<_> =
            (0..self.cached.len()).filter(|&h| self.cached[h].is_none_or(|e| shares[e] == 0.0)).collect();
        slots.sort_by(|&a, &b| score(self.cached[a]).total_cmp(&score(self.cached[b])));

        let moves = slots.into_iter().zip(unplaced).take_while(|&(slot, e)| score(self.cached[slot]) < scores[e]);
        let moves: Vec<_> = moves.collect();
        moves.iter().for_each(|&(slot, expert)| self.cached[slot] = Some(expert));
        moves.into_iter().map(|(slot, _)| slot).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(eviction: &Eviction) -> Vec<usize> {
        (0..eviction.counts.len()).filter(|&expert| eviction.slot_of(expert).is_some()).collect()
    }

    #[test]
    fn frequent_experts_outlast_a_long_prompt_but_not_a_change_of_habit() {
        let mut eviction = Eviction::new(2, 10);
        for other in 2..6 {
            eviction.admit(&[(0, 1.0), (1, 1.0), (other, 1.0)]);
        }
        assert_eq!(eviction.admit(&(2..10).map(|expert| (expert, 0.4)).collect::<Vec<_>>()), [0; 0]);
        assert_eq!(held(&eviction), [0, 1]);
        for _ in 0..4 {
            eviction.admit(&[(1, 1.0), (9, 1.0)]);
        }
        assert_eq!(held(&eviction), [1, 9]);
    }

    #[test]
    fn an_expert_that_the_sweep_needs_is_never_evicted() {
        let mut eviction = Eviction::new(1, 2);
        assert_eq!(eviction.admit(&[(0, 0.01)]), [0]);
        assert_eq!(eviction.admit(&[(0, 0.01), (1, 1.0)]), [0; 0]);
    }
}
