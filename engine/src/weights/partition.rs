//! How a model is divided among members. Each has a *stage* of consecutive layers of the spine, and the same share of
//! every layer's experts. Pure logic.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Catalog, Owner, share_hit};

/// For each member, where its layers end, and where its experts end in the order of [`place`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub layers: Vec<usize>,
    pub experts: Vec<usize>,
}

/// Of one member, or of a machine's together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub layers: Range<usize>,
    /// With the embedding, the vision tower and the drafter.
    pub has_head: bool,
    pub experts: Vec<bool>,
}

/// What a member brings: bytes for weights, and bytes a second from storage.
#[derive(Clone, Copy)]
pub struct Means {
    pub room: f64,
    pub rate: f64,
}

/// By the golden ratio, so that any run of ids is spread evenly, and a small change of shares moves few experts.
fn place(expert: usize) -> u32 {
    (expert as u32).wrapping_mul(0x9e37_79b9)
}

/// Where each of some parts ends, if they are cut from the items in proportion to their weights.
fn ends(items: &[f64], weights: &[f64]) -> Vec<usize> {
    let scale = items.iter().sum::<f64>() / weights.iter().sum::<f64>();
    let (mut end, mut owed) = (0, 0.0);
    let ends = weights.iter().map(|weight| {
        owed += weight * scale;
        while end < items.len() && items[end] / 2.0 <= owed {
            owed -= items[end];
            end += 1;
        }
        end
    });
    ends.collect()
}

impl Partition {
    /// The spine goes by memory. The experts go so that all take as long to read those that they have not cached.
    pub fn new(catalog: &Catalog, members: &[Means]) -> Self {
        let mut layers = vec![0.0; catalog.layers().end + 1];
        catalog.spine().for_each(|matrix| layers[matrix.layer] += matrix.span.len as f64);
        let rooms: Vec<_> = members.iter().map(|member| member.room.max(1.0)).collect();
        let cache = 1.0 - catalog.spine_bytes() as f64 / rooms.iter().sum::<f64>();
        let all = (catalog.expert_count() * catalog.expert_bytes).max(1) as f64;
        let cached = |member: usize| cache.max(0.0) * rooms[member] / all;

        let mut shares = rooms.clone();
        // Unless they all fit.
        for _ in (0..8).filter(|_| (0..rooms.len()).map(cached).sum::<f64>() < 1.0) {
            let total: f64 = shares.iter().sum();
            for (member, share) in shares.iter_mut().enumerate() {
                let missed = 1.0 - share_hit((cached(member) * total / *share).min(1.0), 1.0);
                *share = (*share / total * members[member].rate / missed.max(0.01)).sqrt();
            }
        }
        let layers = ends(&layers, &rooms).into_iter().map(|end| end.min(catalog.layers().end)).collect();
        Self { layers, experts: ends(&vec![1.0; catalog.experts.first().map_or(0, Vec::len)], &shares) }
    }

    pub fn members(&self) -> usize {
        self.layers.len()
    }

    /// Whether it could be one of this model among so many members.
    pub fn fits(&self, catalog: &Catalog, members: usize) -> bool {
        let counts = [catalog.layers().end, catalog.experts.first().map_or(0, Vec::len)];
        let fits =
            |(ends, count): (&Vec<_>, _)| ends.len() == members && ends.is_sorted() && ends.last() == Some(&count);
        [&self.layers, &self.experts].into_iter().zip(counts).all(fits)
    }

    /// The leader's, for the head's.
    pub fn stage_of(&self, layer: usize) -> usize {
        self.layers.partition_point(|&end| end <= layer).min(self.members() - 1)
    }

    /// Of each expert.
    pub fn owners(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.experts[self.members() - 1]).collect();
        order.sort_by_key(|&expert| place(expert));
        let mut owners = vec![0; order.len()];
        for (rank, expert) in order.into_iter().enumerate() {
            owners[expert] = self.experts.partition_point(|&end| end <= rank);
        }
        owners
    }

    pub fn share(&self, members: Range<usize>) -> Share {
        Share {
            layers: members.start.checked_sub(1).map_or(0, |before| self.layers[before])..self.layers[members.end - 1],
            has_head: members.end == self.members(),
            experts: self.owners().iter().map(|owner| members.contains(owner)).collect(),
        }
    }
}

impl Share {
    pub(super) fn holds(&self, owner: Owner, layer: usize) -> bool {
        if owner == Owner::Spine {
            self.layers.contains(&layer) || (self.has_head && layer == self.layers.end)
        } else {
            self.has_head
        }
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let owned = self.experts.iter().filter(|is_owned| **is_owned).count();
        write!(f, "{} layers, and {owned} of each layer's {} experts", self.layers.len(), self.experts.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spine_follows_memory_and_the_experts_follow_speed() {
        let model = crate::Model::open(crate::registry().open(crate::SYNTHETIC_K3).unwrap()).unwrap();
        let divide = |means: [(f64, f64); 2]| {
            Partition::new(&model.catalog, &means.map(|(room, rate)| Means { room: room * 1e9, rate }))
        };
        assert_eq!(divide([(45.0, 6.6); 2]), Partition { layers: vec![47, 93], experts: vec![448, 896] });
        let unequal = divide([(25.0, 6.0), (75.0, 2.0)]);
        assert!(unequal.layers[0] == 23 && (668..=676).contains(&unequal.experts[0]), "{unequal:?}");
        assert!((400..448).contains(&divide([(100.0, 6.6), (150.0, 6.6)]).experts[0]));
        assert_eq!(divide([(1000.0, 9.0), (3000.0, 1.0)]).experts[0], 224);

        let owners = [448, 450].map(|end| Partition { experts: vec![end, 896], ..unequal.clone() }.owners());
        assert_eq!(owners[0].iter().zip(&owners[1]).filter(|(a, b)| a != b).count(), 2);
        assert!(owners[0].chunks(16).all(|run| (7..=9).contains(&run.iter().sum::<usize>())));
    }
}
