//! The matrices that every row uses. Resident tiles are read at their first use; the rest stream past in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use super::catalog::Matrix;
use super::plan::{Plan, SpineTile};
use super::readers::Urgency;
use super::supply::{Arriving, Ring, Supply, Tile};
use crate::backend::{Format, Place, Tier};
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
                let end = |free, tile: &SpineTile| supply.align(free, &tile.band.span, tier) + tile.band.span.len;
                let largest = supply.backend.info().largest_buffer;
                while let Some((tile, home)) = waiting.next_if(|(tile, _)| free == 0 || end(free, tile) <= largest) {
                    free = end(free, tile);
                    members.push((home, free - tile.band.span.len));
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
    pub fn each_tile(&mut self, matrix: Matrix, mut use_tile: impl FnMut(&Place, Format, Range<usize>)) -> Result<()> {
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
            let (first, last) = (&self.tiles[index].band, &self.tiles[end - 1].band);
            use_tile(&self.supply.usable(&tile, 0), first.format, first.rows.start..last.rows.end);
            drop(tile);
            self.read_ahead(self.window - 1);
            (index, self.expected) = (end, end);
        }
        Ok(())
    }

    /// The same out of turn, if the matrix is all at home. Returns whether it is.
    pub fn each_resident_tile(&self, matrix: Matrix, mut use_tile: impl FnMut(&Place, Format, Range<usize>)) -> bool {
        let [first, end] = [0, 1].map(|next| self.tiles.partition_point(|tile| tile.matrix < matrix.index + next));
        let is_resident = self.is_home[first..end].iter().all(|is_home| *is_home);
        for (tile, home) in self.tiles[first..end].iter().zip(self.homes[first..end].iter().flatten()) {
            if is_resident {
                let place = self.supply.usable(&Tile::at_home(home.clone(), tile.band.span.len), 0);
                use_tile(&place, tile.band.format, tile.band.rows.clone());
            }
        }
        is_resident
    }

    fn resident_run(&self, first: usize) -> (Tile, usize) {
        let home = self.homes[first].clone().expect("a tile at home has one");
        let (mut end, mut bytes) = (first + 1, self.tiles[first].band.span.len);
        while let Some((tile, Some(next))) = self.tiles.get(end).zip(self.homes.get(end))
            && tile.matrix == self.tiles[first].matrix
            && [tile, &self.tiles[first]].iter().all(|tile| tile.band.format == Format::Bf16)
            && self.is_home[end]
            && Rc::ptr_eq(&next.slab, &home.slab)
            && next.offset == home.offset + bytes
            && bytes + tile.band.span.len <= LONGEST_RUN
            && !self.supply.needs_staging(&home)
        {
            (end, bytes) = (end + 1, bytes + tile.band.span.len);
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
                let (spans, home) =
                    (std::slice::from_ref(&self.tiles[self.unread].band.span), &self.homes[self.unread]);
                let Some(arriving) = self.supply.fetch(spans, home.as_ref(), &self.ring, Urgency::Ahead) else {
                    return;
                };
                self.arriving.push_back((self.unread, arriving));
            }
            self.unread += 1;
        }
    }
}
