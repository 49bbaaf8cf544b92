//! The matrices that every row uses. Resident tiles are read at their first use; the rest stream past in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use super::catalog::Matrix;
use super::plan::{Plan, SpineTile};
use super::readers::Urgency;
use super::supply::{Arriving, Ring, Supply, Tile};
use crate::backend::{Place, Tier};
use crate::error::Result;

/// Resident neighbours are used as one tile up to this size: fewer dispatches, yet none long enough to look hung.
const LONGEST_RUN: usize = 512 << 20;

pub struct Spine {
    supply: Rc<Supply>,
    tiles: Vec<SpineTile>,
    homes: Vec<Option<Place>>,
    is_home: Vec<bool>,
    ring: Ring,
    /// The most reads to have under way.
    window: usize,
    arriving: VecDeque<(usize, Arriving)>,
    /// The tile after the last one used, and the first that has not been considered for reading.
    expected: usize,
    unread: usize,
}

impl Spine {
    pub fn new(supply: Rc<Supply>, plan: &Plan) -> Result<Self> {
        let tiles = plan.tiles.clone();
        let mut homes = vec![None; tiles.len()];
        for tier in [Tier::Device, Tier::Host] {
            let mut waiting = tiles.iter().zip(&mut homes).filter(|(tile, _)| tile.home == Some(tier)).peekable();
            while waiting.peek().is_some() {
                let (mut members, mut free) = (Vec::new(), 0);
                let end = |free, tile: &SpineTile| supply.align(free, &tile.span, tier) + tile.span.len;
                let largest = supply.backend.info().largest_buffer;
                while let Some((tile, home)) = waiting.next_if(|(tile, _)| free == 0 || end(free, tile) <= largest) {
                    free = end(free, tile);
                    members.push((home, free - tile.span.len));
                }
                let slab = Rc::new(supply.backend.slab(free, tier)?);
                members.into_iter().for_each(|(home, offset)| *home = Some(Place { slab: slab.clone(), offset }));
            }
        }
        let ring = supply.ring(plan.spine_slots, plan.tile_bytes)?;
        let (is_home, window) = (vec![false; tiles.len()], plan.spine_slots);
        Ok(Self { supply, tiles, homes, is_home, ring, window, arriving: VecDeque::new(), expected: 0, unread: 0 })
    }

    /// Calls `use_tile` with each tile of a matrix and the rows that it holds.
    pub fn each_tile(&mut self, matrix: Matrix, mut use_tile: impl FnMut(&Place, Range<usize>)) -> Result<()> {
        let mut index = self.tiles.partition_point(|tile| tile.matrix < matrix.index);
        if index != self.expected {
            // A sweep has ended, been dropped, or given way to another. The last reads are still easy to cancel.
            while self.arriving.pop_back().is_some() {}
            self.unread = index;
        }
        while self.tiles.get(index).is_some_and(|tile| tile.matrix == matrix.index) {
            // Should the read fail, whatever comes next starts afresh.
            self.expected = usize::MAX;
            let (tile, end) =
                if self.is_home[index] { self.resident_run(index) } else { (self.next(index)?, index + 1) };
            // Reads go on while this tile is used, and again with the slot that it frees.
            self.read_ahead(self.window - 1);
            use_tile(&self.supply.usable(&tile, 0), self.tiles[index].rows.start..self.tiles[end - 1].rows.end);
            drop(tile);
            self.read_ahead(self.window - 1);
            (index, self.expected) = (end, end);
        }
        Ok(())
    }

    fn resident_run(&self, first: usize) -> (Tile, usize) {
        let home = self.homes[first].clone().expect("a tile at home has one");
        let (mut end, mut bytes) = (first + 1, self.tiles[first].span.len);
        while let Some((tile, Some(next))) = self.tiles.get(end).zip(self.homes.get(end))
            && tile.matrix == self.tiles[first].matrix
            && self.is_home[end]
            && Rc::ptr_eq(&next.slab, &home.slab)
            && next.offset == home.offset + bytes
            && bytes + tile.span.len <= LONGEST_RUN
            && !self.supply.needs_staging(&home)
        {
            (end, bytes) = (end + 1, bytes + tile.span.len);
        }
        (Tile::at_home(home, bytes), end)
    }

    fn next(&mut self, index: usize) -> Result<Tile> {
        self.read_ahead(self.window);
        let (first, arriving) = self.arriving.pop_front().expect("with nothing under way, a slot is free");
        assert_eq!(first, index, "tiles are read in the order of their use");
        let tile = self.supply.receive(arriving)?;
        self.is_home[index] = self.homes[index].is_some();
        Ok(tile)
    }

    fn read_ahead(&mut self, window: usize) {
        while self.arriving.len() < window && self.unread < self.tiles.len() {
            if !self.is_home[self.unread] {
                let (spans, home) = (std::slice::from_ref(&self.tiles[self.unread].span), &self.homes[self.unread]);
                let Some(arriving) = self.supply.fetch(spans, home.as_ref(), &self.ring, Urgency::Ahead) else {
                    return;
                };
                self.arriving.push_back((self.unread, arriving));
            }
            self.unread += 1;
        }
    }
}
