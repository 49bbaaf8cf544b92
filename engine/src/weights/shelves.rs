//! The experts of one layer that stay in memory.

use super::cache::Cache;
use super::supply::{Copies, Supply};
use crate::backend::{Place, Tier};

/// An expert may be on each shelf. The one that is nearest to the kernels comes first.
pub struct Shelves(Vec<Shelf>);

struct Shelf {
    cache: Cache,
    homes: Vec<Place>,
    /// Where in each home its expert lies, once it has arrived.
    contents: Vec<Option<Place>>,
}

impl Shelves {
    pub fn new(homes: Vec<Vec<Place>>, experts: usize) -> Self {
        let shelf =
            |homes: Vec<_>| Shelf { cache: Cache::new(homes.len(), experts), contents: vec![None; homes.len()], homes };
        Self(homes.into_iter().map(shelf).collect())
    }

    /// See [`Cache::admit`].
    pub fn admit(&mut self, wanted: &[(usize, f32)]) {
        for shelf in &mut self.0 {
            shelf.cache.admit(wanted).into_iter().for_each(|home| shelf.contents[home] = None);
        }
    }

    pub fn tenants(&self) -> Vec<usize> {
        self.0.last().into_iter().flat_map(|shelf| shelf.cache.tenants()).collect()
    }

    pub fn content(&self, expert: usize) -> Option<&Place> {
        self.0.iter().find_map(|shelf| shelf.contents[shelf.cache.home_of(expert)?].as_ref())
    }

    pub fn home_on_the_host(&self, expert: usize) -> Option<&Place> {
        let mut homes = self.0.iter().filter_map(|shelf| Some(&shelf.homes[shelf.cache.home_of(expert)?]));
        homes.find(|home| home.tier() == Tier::Host)
    }

    /// Fills the homes that an expert has been given.
    pub fn keep(&mut self, expert: usize, copies: &mut Copies, supply: &Supply) {
        for shelf in &mut self.0 {
            if let Some(home) = shelf.cache.home_of(expert).filter(|&home| shelf.contents[home].is_none()) {
                shelf.contents[home] = supply.keep(copies, &mut shelf.homes[home]);
            }
        }
    }
}
