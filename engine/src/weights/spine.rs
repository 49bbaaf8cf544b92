//! The matrices that every row uses. Resident tiles are read at their first use; the rest stream past in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use super::catalog::{Matrix, Owner};
use super::io::Priority;
use super::plan::{Plan, SpineTile};
use super::streamer::{PendingTile, StagingBuffers, Streamer, Tile};
use crate::backend::{Format, Memory, Tier, WeightSlice};
use crate::error::Result;

/// Resident neighbours are used as one tile up to this size: fewer dispatches, yet none long enough to look hung.
const LONGEST_RUN: usize = 512 << 20;

pub struct Spine {
    streamer: Rc<Streamer>,
    tiles: Vec<SpineTile>,
    slots: Vec<Option<WeightSlice>>,
    is_loaded: Vec<bool>,
    staging: StagingBuffers,
    /// The most tiles to have on their way.
    window: usize,
    in_flight: VecDeque<(usize, PendingTile)>,
    /// The tile after the last one used, and the first that has not been considered for reading.
    expected: usize,
    unread: usize,
    /// Reading ahead stops here. It never leads into the drafter, which a sweep may not need.
    end: usize,
}

impl Spine {
    pub fn new(streamer: Rc<Streamer>, plan: &Plan) -> Result<Self> {
        let tiles = plan.tiles.clone();
        let mut slots = vec![None; tiles.len()];
        for tier in [Tier::Device, Tier::Host] {
            let mut waiting = tiles.iter().zip(&mut slots).filter(|(tile, _)| tile.tier == Some(tier)).peekable();
            while waiting.peek().is_some() {
                let mut members = Vec::new();
                let mut free = 0;
                let end =
                    |free, tile: &SpineTile| streamer.align(free, &tile.row_block.span, tier) + tile.row_block.span.len;
                let largest = streamer.backend.info().largest_buffer;
                while let Some((tile, slot)) = waiting.next_if(|(tile, _)| free == 0 || end(free, tile) <= largest) {
                    free = end(free, tile);
                    members.push((slot, free - tile.row_block.span.len));
                }
                let buffer = Rc::new(streamer.backend.weight_buffer(free, tier)?);
                members
                    .into_iter()
                    .for_each(|(slot, offset)| *slot = Some(WeightSlice { buffer: buffer.clone(), offset }));
            }
        }
        let staging = streamer.staging(plan.spine_staging, plan.tile_bytes)?;
        let head = tiles.iter().rfind(|tile| tile.owner == Owner::Spine).map(|tile| &tile.row_block);
        if let Some(head) =
            head.filter(|head| head.format != Format::Bf16 || streamer.backend.info().memory != Memory::Host)
        {
            streamer.try_reading(&head.span, &staging);
        }
        let is_loaded = vec![false; tiles.len()];
        let window = plan.spine_staging.host.max(plan.spine_staging.device);
        Ok(Self {
            streamer,
            tiles,
            slots,
            is_loaded,
            staging,
            window,
            in_flight: VecDeque::new(),
            expected: 0,
            unread: 0,
            end: 0,
        })
    }

    /// Calls `use_tile` with each tile of a matrix and the rows that it holds.
    pub fn each_tile(
        &mut self,
        matrix: Matrix,
        mut use_tile: impl FnMut(&WeightSlice, Format, Range<usize>),
    ) -> Result<()> {
        let mut index = self.tiles.partition_point(|tile| tile.matrix < matrix.index);
        let last_owner = if self.tiles[index].owner == Owner::Drafter { Owner::Drafter } else { Owner::Spine };
        self.end = self.tiles.partition_point(|tile| tile.owner <= last_owner);
        if index != self.expected {
            // A batch has ended, been dropped, or given way to another. The last reads are still easy to cancel.
            while self.in_flight.pop_back().is_some() {}
            self.unread = index;
        }
        while self.tiles.get(index).is_some_and(|tile| tile.matrix == matrix.index) {
            // Should the read fail, whatever comes next starts afresh.
            self.expected = usize::MAX;
            let (tile, end) =
                if self.is_ready(index) { self.resident_run(index) } else { (self.next(index)?, index + 1) };
            // Reads go on while this tile is used, and again with the staging buffer that it frees.
            self.read_ahead(self.window - 1);
            let first = &self.tiles[index].row_block;
            let last = &self.tiles[end - 1].row_block;
            use_tile(&tile.slice, first.format, first.rows.start..last.rows.end);
            drop(tile);
            self.read_ahead(self.window - 1);
            index = end;
            self.expected = end;
        }
        Ok(())
    }

    /// The same out of turn, if kernels can read all of the matrix where it is. Returns whether they can.
    pub fn each_resident_tile(
        &self,
        matrix: Matrix,
        mut use_tile: impl FnMut(&WeightSlice, Format, Range<usize>),
    ) -> bool {
        let [first, end] = [0, 1].map(|next| self.tiles.partition_point(|tile| tile.matrix < matrix.index + next));
        let is_resident = (first..end).all(|index| self.is_ready(index));
        let slots = self.tiles[first..end].iter().zip(self.slots[first..end].iter().flatten()).filter(|_| is_resident);
        slots.for_each(|(tile, slot)| use_tile(slot, tile.row_block.format, tile.row_block.rows.clone()));
        is_resident
    }

    /// Whether kernels can read a tile where it is.
    fn is_ready(&self, index: usize) -> bool {
        self.is_loaded[index] && self.slots[index].as_ref().is_some_and(|slot| self.streamer.is_usable(slot))
    }

    fn resident_run(&self, first: usize) -> (Tile, usize) {
        let slot = self.slots[first].clone().expect("a resident tile has a slot");
        let mut end = first + 1;
        let mut bytes = self.tiles[first].row_block.span.len;
        while let Some((tile, Some(next))) = self.tiles.get(end).zip(self.slots.get(end))
            && tile.matrix == self.tiles[first].matrix
            && [tile, &self.tiles[first]].iter().all(|tile| tile.row_block.format == Format::Bf16)
            && self.is_loaded[end]
            && Rc::ptr_eq(&next.buffer, &slot.buffer)
            && next.offset == slot.offset + bytes
            && bytes + tile.row_block.span.len <= LONGEST_RUN
        {
            end += 1;
            bytes += tile.row_block.span.len;
        }
        (Tile::resident(slot, bytes), end)
    }

    fn next(&mut self, index: usize) -> Result<Tile> {
        self.read_ahead(self.window);
        let (first, in_flight) = self.in_flight.pop_front().expect("with nothing under way, a staging buffer is free");
        assert_eq!(first, index, "tiles are read in the order of their use");
        let mut copies = self.streamer.receive(in_flight)?;
        if let Some(slot) = self.slots[index].as_mut().filter(|_| !self.is_loaded[index]) {
            self.is_loaded[index] = self.streamer.keep(&mut copies, slot).is_some();
        }
        Ok(copies.furthest())
    }

    fn read_ahead(&mut self, window: usize) {
        while self.in_flight.len() < window && self.unread < self.end {
            if !self.is_ready(self.unread) {
                let Some(in_flight) = self.start(self.unread) else { return };
                self.in_flight.push_back((self.unread, in_flight));
            }
            self.unread += 1;
        }
    }

    /// `None` if a staging buffer that it needs is not free.
    fn start(&self, index: usize) -> Option<PendingTile> {
        let Self { streamer, staging, .. } = self;
        let span = &self.tiles[index].row_block.span;
        match &self.slots[index] {
            _ if streamer.is_discrete() && !staging.has_one_on_the_device() => None,
            Some(slot) if self.is_loaded[index] => {
                Some(streamer.send(Tile::resident(slot.clone(), span.len), staging, Priority::Ahead))
            }
            slot => streamer.fetch(std::slice::from_ref(span), slot.as_ref(), staging, Priority::Ahead, true),
        }
    }
}
