//! The matrices that every row uses. Resident tiles are read at their first use; the rest stream past in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use super::catalog::Matrix;
use super::movers::Urgency;
use super::plan::{Plan, SpineTile};
use super::supply::{Arriving, Slots, Supply, Tile};
use crate::backend::{Format, Place, Tier};
use crate::error::Result;

/// Resident neighbours are used as one tile up to this size: fewer dispatches, yet none long enough to look hung.
const LONGEST_RUN: usize = 512 << 20;

pub struct Spine {
    supply: Rc<Supply>,
    tiles: Vec<SpineTile>,
    homes: Vec<Option<Place>>,
    is_home: Vec<bool>,
    slots: Slots,
    /// The most tiles to have on their way.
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
        let slots = supply.slots(plan.spine_slots, plan.tile_bytes)?;
        let (is_home, window) = (vec![false; tiles.len()], plan.spine_slots.host);
        Ok(Self { supply, tiles, homes, is_home, slots, window, arriving: VecDeque::new(), expected: 0, unread: 0 })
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
                if self.is_ready(index) { self.resident_run(index) } else { (self.next(index)?, index + 1) };
            // Reads go on while this tile is used, and again with the slot that it frees.
            self.read_ahead(self.window - 1);
            let (first, last) = (&self.tiles[index].band, &self.tiles[end - 1].band);
            use_tile(&tile.place, first.format, first.rows.start..last.rows.end);
            drop(tile);
            self.read_ahead(self.window - 1);
            (index, self.expected) = (end, end);
        }
        Ok(())
    }

    /// The same out of turn, if kernels can read all of the matrix where it is. Returns whether they can.
    pub fn each_resident_tile(&self, matrix: Matrix, mut use_tile: impl FnMut(&Place, Format, Range<usize>)) -> bool {
        let [first, end] = [0, 1].map(|next| self.tiles.partition_point(|tile| tile.matrix < matrix.index + next));
        let is_resident = (first..end).all(|index| self.is_ready(index));
        let homes = self.tiles[first..end].iter().zip(self.homes[first..end].iter().flatten()).filter(|_| is_resident);
        homes.for_each(|(tile, home)| use_tile(home, tile.band.format, tile.band.rows.clone()));
        is_resident
    }

    /// Whether kernels can read a tile where it is.
    fn is_ready(&self, index: usize) -> bool {
        self.is_home[index] && self.homes[index].as_ref().is_some_and(|home| self.supply.is_usable(home))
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
        {
            (end, bytes) = (end + 1, bytes + tile.band.span.len);
        }
        (Tile::at_home(home, bytes), end)
    }

    fn next(&mut self, index: usize) -> Result<Tile> {
        self.read_ahead(self.window);
        let (first, arriving) = self.arriving.pop_front().expect("with nothing under way, a slot is free");
        assert_eq!(first, index, "tiles are read in the order of their use");
        let mut copies = self.supply.receive(arriving)?;
        if let Some(home) = self.homes[index].as_mut().filter(|_| !self.is_home[index]) {
            self.is_home[index] = self.supply.keep(&mut copies, home).is_some();
        }
        Ok(copies.furthest())
    }

    fn read_ahead(&mut self, window: usize) {
        while self.arriving.len() < window && self.unread < self.tiles.len() {
            if !self.is_ready(self.unread) {
                let Some(arriving) = self.start(self.unread) else { return };
                self.arriving.push_back((self.unread, arriving));
            }
            self.unread += 1;
        }
    }

    /// `None` if a slot that it needs is not free.
    fn start(&self, index: usize) -> Option<Arriving> {
        let Self { supply, slots, .. } = self;
        let span = &self.tiles[index].band.span;
        match &self.homes[index] {
            _ if supply.has_card() && !slots.has_one_on_the_card() => None,
            Some(home) if self.is_home[index] => {
                Some(supply.send(Tile::at_home(home.clone(), span.len), slots, Urgency::Ahead))
            }
            home => supply.fetch(std::slice::from_ref(span), home.as_ref(), slots, Urgency::Ahead, true),
        }
    }
}
