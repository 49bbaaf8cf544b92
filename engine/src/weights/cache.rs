//! Which of a layer's experts stay in memory: those used most, lately. Pure logic.

/// A use counts half as much after about 35 sweeps.
const FADE: f32 = 0.98;

pub struct Cache {
    /// The expert that each home holds, or is about to.
    tenants: Vec<Option<usize>>,
    scores: Vec<f32>,
}

impl Cache {
    pub fn new(homes: usize, experts: usize) -> Self {
        Self { tenants: vec![None; homes], scores: vec![0.0; experts] }
    }

    pub fn home_of(&self, expert: usize) -> Option<usize> {
        self.tenants.iter().position(|&tenant| tenant == Some(expert))
    }

    /// Notes that a sweep needs these experts, each for a share of its rows, and gives homes to those that deserve
    /// one. Returns the homes that changed hands. A long prompt counts as one use, so it does not flush the cache.
    pub fn admit(&mut self, wanted: &[(usize, f32)]) -> Vec<usize> {
        self.scores.iter_mut().for_each(|score| *score *= FADE);
        let mut is_wanted = vec![false; self.scores.len()];
        for &(expert, share) in wanted {
            self.scores[expert] += share;
            is_wanted[expert] = true;
        }
        let score = |tenant: Option<usize>| tenant.map_or(-1.0, |expert| self.scores[expert]);
        let mut homeless: Vec<_> =
            wanted.iter().map(|&(expert, _)| expert).filter(|&e| self.home_of(e).is_none()).collect();
        homeless.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        let mut homes: Vec<_> =
            (0..self.tenants.len()).filter(|&h| self.tenants[h].is_none_or(|e| !is_wanted[e])).collect();
        homes.sort_by(|&a, &b| score(self.tenants[a]).total_cmp(&score(self.tenants[b])));

        let moves = homes.into_iter().zip(homeless).take_while(|&(home, e)| score(self.tenants[home]) < self.scores[e]);
        let moves: Vec<_> = moves.collect();
        moves.iter().for_each(|&(home, expert)| self.tenants[home] = Some(expert));
        moves.into_iter().map(|(home, _)| home).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(cache: &Cache) -> Vec<usize> {
        (0..cache.scores.len()).filter(|&expert| cache.home_of(expert).is_some()).collect()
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
