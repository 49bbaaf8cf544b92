//! Which of a layer's experts stay in memory: those used most, lately. Pure logic.

/// Uses are counted twice, each count with its weight and what is left of it after a sweep. The first follows the last
/// few tokens, which share a third of their experts, and the second the habits of the whole text.
const COUNTS: [(f32, f32); 2] = [(16.0, 0.5), (1.0, 0.98)];

pub struct Cache {
    /// The expert that each home holds, or is about to.
    tenants: Vec<Option<usize>>,
    counts: Vec<[f32; 2]>,
}

impl Cache {
    pub fn new(homes: usize, experts: usize) -> Self {
        Self { tenants: vec![None; homes], counts: vec![[0.0; 2]; experts] }
    }

    pub fn tenants(&self) -> impl Iterator<Item = usize> {
        self.tenants.iter().flatten().copied()
    }

    pub fn home_of(&self, expert: usize) -> Option<usize> {
        self.tenants.iter().position(|&tenant| tenant == Some(expert))
    }

    /// Notes that a sweep needs these experts, each for a share of its rows, and gives homes to those that deserve
    /// one. Returns the homes that changed hands. A long prompt counts as one use, so it does not flush the cache.
    pub fn admit(&mut self, wanted: &[(usize, f32)]) -> Vec<usize> {
        let mut shares = vec![0.0; self.counts.len()];
        wanted.iter().for_each(|&(expert, share)| shares[expert] = share);
        for (counts, share) in self.counts.iter_mut().zip(&shares) {
            counts.iter_mut().zip(COUNTS).for_each(|(count, (weight, left))| *count = *count * left + weight * share);
        }
        let scores: Vec<f32> = self.counts.iter().map(|counts| counts.iter().sum()).collect();
        let score = |tenant: Option<usize>| tenant.map_or(-1.0, |expert| scores[expert]);
        let mut homeless: Vec<_> =
            wanted.iter().map(|&(expert, _)| expert).filter(|&e| self.home_of(e).is_none()).collect();
        homeless.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut homes: Vec<_> =
            (0..self.tenants.len()).filter(|&h| self.tenants[h].is_none_or(|e| shares[e] == 0.0)).collect();
        homes.sort_by(|&a, &b| score(self.tenants[a]).total_cmp(&score(self.tenants[b])));

        let moves = homes.into_iter().zip(homeless).take_while(|&(home, e)| score(self.tenants[home]) < scores[e]);
        let moves: Vec<_> = moves.collect();
        moves.iter().for_each(|&(home, expert)| self.tenants[home] = Some(expert));
        moves.into_iter().map(|(home, _)| home).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(cache: &Cache) -> Vec<usize> {
        (0..cache.counts.len()).filter(|&expert| cache.home_of(expert).is_some()).collect()
    }

    #[test]
    fn frequent_experts_outlast_a_long_prompt_but_not_a_change_of_habit() {
        let mut cache = Cache::new(2, 10);
        for other in 2..6 {
            cache.admit(&[(0, 1.0), (1, 1.0), (other, 1.0)]);
        }
        assert_eq!(cache.admit(&(2..10).map(|expert| (expert, 0.4)).collect::<Vec<_>>()), [0; 0]);
        assert_eq!(held(&cache), [0, 1]);
        for _ in 0..4 {
            cache.admit(&[(1, 1.0), (9, 1.0)]);
        }
        assert_eq!(held(&cache), [1, 9]);
    }

    #[test]
    fn an_expert_that_the_sweep_needs_is_never_evicted() {
        let mut cache = Cache::new(1, 2);
        assert_eq!(cache.admit(&[(0, 0.01)]), [0]);
        assert_eq!(cache.admit(&[(0, 0.01), (1, 1.0)]), [0; 0]);
    }
}
