//! The matrices that every row uses. Resident tiles are read at their first use; the rest stream past in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use super::catalog::{Matrix, Owner, Role, RowBlock};
use super::helper::{ROUND_TRIP, Work, may_be_tiny};
use super::io::Priority;
use super::plan::{Plan, SpineTile};
use super::streamer::{PendingTile, StagingBuffers, Streamer, Tile};
use crate::backend::{Block, Format, Memory, Tier, WeightBuffer, WeightSlice};
use crate::error::Result;

pub struct Spine {
    streamer: Rc<Streamer>,
    tiles: Vec<SpineTile>,
    slots: Vec<Option<WeightSlice>>,
    is_loaded: Vec<bool>,
    /// The buffers of the tiles that are [lent](SpineTile::is_lent), with their sizes, and whether they are so now.
    lent: Vec<(Rc<WeightBuffer>, usize)>,
    pub is_lending: bool,
    /// Once it has been looked at.
    may_be_tiny: Vec<Option<bool>>,
    packs: bool,
    staging: StagingBuffers,
    /// The most tiles to have on their way.
    window: usize,
    in_flight: VecDeque<(usize, PendingTile)>,
    /// The tiles up to `unread` that are left to the CPU, and the tokens that it is expected to have for them.
    for_cpu: VecDeque<usize>,
    pub tokens: usize,
    /// A matrix that the CPU must not be given.
    for_gpu: Option<usize>,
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
        let mut lent = Vec::new();
        for (tier, is_lent) in [(Tier::Device, false), (Tier::Device, true), (Tier::Host, false)] {
            let is_due = |tile: &SpineTile| (tile.tier, tile.is_lent) == (Some(tier), is_lent);
            let mut waiting = tiles.iter().zip(&mut slots).filter(|(tile, _)| is_due(tile)).peekable();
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
                lent.extend(is_lent.then_some((buffer, free)));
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
            may_be_tiny: vec![None; tiles.len()],
            packs: plan.packs,
            for_cpu: VecDeque::new(),
            tokens: 0,
            for_gpu: None,
            streamer,
            tiles,
            slots,
            is_loaded,
            lent,
            is_lending: false,
            staging,
            window,
            in_flight: VecDeque::new(),
            expected: 0,
            unread: 0,
            end: 0,
        })
    }

    /// Calls `use_tiles` with all the tiles of a matrix, several at once only if they are resident. One that is left to
    /// the CPU is given where it lies, and is given again on the device if `use_tiles` then says that it was not done.
    pub fn each_tile(
        &mut self,
        matrix: Matrix,
        tokens: usize,
        mut use_tiles: impl FnMut(&[Block]) -> Result<bool>,
    ) -> Result<()> {
        let Range { start: mut index, end: last } = self.tiles_of(matrix);
        let last_owner = if self.tiles[index].owner == Owner::Drafter { Owner::Drafter } else { Owner::Spine };
        self.end = self.tiles.partition_point(|tile| tile.owner <= last_owner);
        (self.tokens, self.for_gpu) = (tokens, None);
        // Should anything fail, whatever comes next starts afresh.
        if index != std::mem::replace(&mut self.expected, usize::MAX) {
            // A batch has ended, been dropped, or given way to another.
            self.start_again(index);
        }
        while index < last {
            self.read_ahead(self.window);
            let arrived = if self.is_ready(index) { None } else { Some(self.next(index)?) };
            let (blocks, end) = match &arrived {
                Some(tile) => (vec![self.block(matrix, index, &tile.slice)], index + 1),
                None => self.resident_run(matrix, index..last),
            };
            if use_tiles(&blocks)? {
                index = end;
            } else {
                self.for_gpu = Some(self.tiles[index].matrix);
                self.start_again(index);
            }
        }
        // With the staging buffer that the last tile has freed, if there are more.
        self.read_ahead(if self.window > 1 { self.window } else { 0 });
        self.expected = index;
        Ok(())
    }

    /// Begins or ends the loan of some tiles' slots. If that is a change, returns the areas of so many bytes now on loan.
    pub fn lend(&mut self, is_lending: bool, bytes: usize) -> Option<Vec<WeightSlice>> {
        if self.lent.is_empty() || std::mem::replace(&mut self.is_lending, is_lending) == is_lending {
            return None;
        } else if !is_lending {
            return Some(Vec::new());
        }
        self.is_loaded.iter_mut().zip(&self.tiles).for_each(|(is_loaded, tile)| *is_loaded &= !tile.is_lent);
        // Reading ahead may have passed some of them.
        self.expected = usize::MAX;
        let areas = self.lent.iter().flat_map(|(buffer, size)| {
            (0..size / bytes).map(move |index| WeightSlice { buffer: buffer.clone(), offset: index * bytes })
        });
        Some(areas.collect())
    }

    /// The last reads are still easy to cancel.
    fn start_again(&mut self, index: usize) {
        while self.in_flight.pop_back().is_some() {}
        self.for_cpu.clear();
        self.unread = index;
    }

    /// The same out of turn, if kernels can read all of the matrix where it is.
    pub fn resident_tiles(&self, matrix: Matrix) -> Option<Vec<Block>> {
        let tiles = self.tiles_of(matrix);
        let is_resident = !tiles.is_empty() && tiles.clone().all(|index| self.is_ready(index));
        is_resident.then(|| self.resident_run(matrix, tiles).0)
    }

    fn tiles_of(&self, Matrix { index, count, .. }: Matrix) -> Range<usize> {
        let first_of = |matrix| self.tiles.partition_point(|tile| tile.matrix < matrix);
        first_of(index)..first_of(index + count)
    }

    /// Whether kernels can read a tile where it is.
    fn is_ready(&self, index: usize) -> bool {
        self.is_loaded[index] && self.slots[index].as_ref().is_some_and(|slot| self.streamer.is_usable(slot))
    }

    fn block(&self, of: Matrix, index: usize, weights: &WeightSlice) -> Block {
        let SpineTile { matrix, row_block: RowBlock { rows, format, .. }, .. } = &self.tiles[index];
        let first = (matrix - of.index) * of.outputs / of.count;
        Block { weights: weights.clone(), format: *format, outputs: first + rows.start..first + rows.end }
    }

    /// As many of some tiles as are ready in a row, and the index after them. Those of BF16 that lie together are one block.
    fn resident_run(&self, matrix: Matrix, tiles: Range<usize>) -> (Vec<Block>, usize) {
        let mut blocks: Vec<Block> = Vec::new();
        let mut index = tiles.start;
        while index < tiles.end && self.is_ready(index) {
            let next = self.block(matrix, index, &self.resident(index).slice);
            let row_bytes = 2 * self.tiles[index].weights / next.outputs.len();
            let is_continued = |last: &&mut Block| {
                [last.format, next.format] == [Format::Bf16; 2]
                    && Rc::ptr_eq(&last.weights.buffer, &next.weights.buffer)
                    && last.weights.offset + last.outputs.len() * row_bytes == next.weights.offset
            };
            match blocks.last_mut().filter(is_continued) {
                Some(last) => last.outputs.end = next.outputs.end,
                None => blocks.push(next),
            }
            index += 1;
        }
        (blocks, index)
    }

    fn next(&mut self, index: usize) -> Result<Tile> {
        if self.for_cpu.pop_front_if(|first| *first == index).is_some() {
            return Ok(self.resident(index));
        }
        let (first, in_flight) = self.in_flight.pop_front().expect("with nothing under way, a staging buffer is free");
        assert_eq!(first, index, "tiles are read in the order of their use");
        let packed_as = in_flight.packed_as();
        let mut copies = self.streamer.receive(in_flight)?;
        let is_away = self.is_lending && self.tiles[index].is_lent;
        if let Some(slot) = self.slots[index].as_mut().filter(|_| !self.is_loaded[index] && !is_away) {
            self.is_loaded[index] = self.streamer.keep(&mut copies, slot).is_some();
        }
        if let Some(&format) = packed_as.as_ref().and_then(|format| format.get()) {
            let row_block = &mut self.tiles[index].row_block;
            row_block.span.len = format.bytes(row_block.span.len / 2);
            row_block.format = format;
        }
        Ok(copies.furthest())
    }

    fn resident(&self, index: usize) -> Tile {
        Tile::resident(self.slots[index].clone().expect("it has a slot"), self.tiles[index].row_block.span.len)
    }

    fn read_ahead(&mut self, window: usize) {
        while self.in_flight.len() < window && self.unread < self.end {
            if !self.is_ready(self.unread) && self.is_for_the_cpu(self.unread) {
                self.for_cpu.push_back(self.unread);
            } else if !self.is_ready(self.unread) {
                let Some(in_flight) = self.start(self.unread) else { return };
                self.in_flight.push_back((self.unread, in_flight));
            }
            self.unread += 1;
        }
    }

    /// The CPU can begin a tile only when its input is there, after those before it. The link can begin at once.
    fn is_for_the_cpu(&mut self, index: usize) -> bool {
        let SpineTile { matrix, role, weights, ref row_block, .. } = self.tiles[index];
        let is_allowed = self.is_loaded[index] && role != Role::Whole && self.for_gpu != Some(matrix);
        let Some(helper) = self.streamer.helper_for(self.tokens).filter(|_| is_allowed) else { return false };
        let seconds = |&index: &usize| {
            ROUND_TRIP + helper.seconds(Work::Spine, self.tiles[index].row_block.span.len, self.tokens)
        };
        let own = self.for_cpu.iter().chain([&index]).map(seconds).sum();
        let slot = self.resident(index).slice;
        helper.takes(Work::Spine, self.tokens, [own, self.streamer.io.seconds_to_send(row_block.span.len)])
            && !*self.may_be_tiny[index].get_or_insert_with(|| may_be_tiny(&slot, row_block.format, weights))
    }

    /// `None` if a staging buffer that it needs is not free.
    fn start(&self, index: usize) -> Option<PendingTile> {
        let Self { streamer, staging, .. } = self;
        let SpineTile { row_block: RowBlock { span, format, .. }, role, .. } = &self.tiles[index];
        // A copy holds its thread until kernels are done with the staging buffer, so these must not pass the experts'.
        let priority = Priority::Ahead;
        match &self.slots[index] {
            _ if streamer.is_discrete() && !staging.has_one_on_the_device() => None,
            Some(_) if self.is_loaded[index] => Some(streamer.send(self.resident(index), staging, priority)),
            Some(slot)
                if self.packs && slot.tier() == Tier::Host && (*format, *role) == (Format::Bf16, Role::Plain) =>
            {
                streamer.fetch_packed(span, slot, staging)
            }
            slot => streamer.fetch(std::slice::from_ref(span), slot.as_ref(), staging, priority, true),
        }
    }
}
