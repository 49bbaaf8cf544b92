//! Shares the rows of a matrix product among the kernels. They all give the same bits, so only speed decides.

use std::ops::Range;

use moonwell_shaders::CHOSEN_JOBS;

use super::pace::{arithmetic, traffic};
use super::tiles::{FEW, TILE, Tile};
use super::{Gpu, MOST_GROUPS, buffer, parameters, weights};
use crate::backend::{Backend, BatchedGemm, Chosen, Factor, Format, Groups, Job, Tensor, WeightBuffer};

/// In place of an index into the table: the one job is among the parameters, which spares an upload and a load.
const NO_TABLE: usize = u32::MAX as usize;

/// With the columns of `y` that it fills.
type PlacedJob = (Job, Range<usize>);

/// The same as the kernels have it.
type Piece = [u32; 6];

enum Pieces<'a> {
    Given(&'a [Piece]),
    /// A kernel has written them, one to a row.
    Written(&'a Tensor),
}

impl Gpu {
    pub(super) fn multiply(
        &self,
        x: &Tensor,
        weight_buffer: &WeightBuffer,
        format: Format,
        jobs: &[PlacedJob],
        y: &Tensor,
    ) {
        let (raw, origin) = weights(weight_buffer);
        let outputs = jobs.iter().map(|(_, columns)| columns.len()).max().unwrap_or(0);
        let kernels = self.kernels(format, &Vec::from_iter(jobs.iter().map(|(job, _)| *job)), x.width, outputs);
        let mut shares = vec![Vec::new(); kernels.len()];
        for (job, columns) in jobs {
            let mut done = 0;
            while done < job.rows {
                let left = job.rows - done;
                let index = kernels.iter().take_while(|(_, least)| left < *least).count();
                let height = kernels[index].0.rows;
                // A few rows stay in one dispatch, where their pieces run side by side and share each read of a weight.
                let end = if left > FEW { job.rows.min(done + height) } else { job.rows };
                shares[index].extend((done..end).step_by(height).map(|first| {
                    let (weights, rows) = ((origin + job.weights) / 16, height.min(end - first));
                    [weights, job.x_row + first, job.y_row + first, rows, columns.start, columns.len()]
                        .map(|n| n as u32)
                }));
                done = end;
            }
        }
        for ((tile, _), pieces) in kernels.iter().zip(shares).filter(|(_, pieces)| !pieces.is_empty()) {
            self.multiply_pieces(tile, Pieces::Given(&pieces), x, raw, &y.columns(0..outputs));
        }
    }

    pub(super) fn multiply_chosen(&self, x: &Tensor, chosen: Chosen, y: &Tensor) {
        let Chosen { ids, places, format, .. } = chosen;
        let (raw, origin) = weights(chosen.buffer);
        let pieces = &self.tensor(y.count, size_of::<Piece>() / 4);
        let parameters = parameters![places, ids.offset, ids.width, places.width, x.count, origin, y.width];
        let size = ([places.count, 1, 1], 0);
        let inputs = [ids, places].map(buffer);
        self.recorder.borrow_mut().dispatch((&CHOSEN_JOBS, &[]), &inputs, &[buffer(pieces)], &parameters, size);
        self.multiply_pieces(&self.matmul_tile(format, 1, x.width), Pieces::Written(pieces), x, raw, y);
    }

    /// `y` is as wide as the widest piece, and each starts at its own column.
    fn multiply_pieces(&self, tile: &Tile, pieces: Pieces, x: &Tensor, weights: &wgpu::Buffer, y: &Tensor) {
        let mut recorder = self.recorder.borrow_mut();
        let each_group = tile.outputs * x.width * traffic(2).max(arithmetic(2 * tile.rows));
        let groups = y.width.div_ceil(tile.outputs);
        let count = match pieces {
            Pieces::Given(pieces) => pieces.len(),
            Pieces::Written(pieces) => pieces.count,
        };
        let most = self.device.pace.most(groups * each_group).min(MOST_GROUPS);
        for part in (0..count).step_by(most).map(|first| first..count.min(first + most)) {
            for (groups, work) in self.cut(groups, each_group) {
                let (only, first, table) = match pieces {
                    Pieces::Given(all) if part.len() == 1 => (all[part.start], NO_TABLE, recorder.table_buffer.clone()),
                    Pieces::Given(all) => ([0; _], recorder.table(&all[part.clone()]), recorder.table_buffer.clone()),
                    Pieces::Written(all) => ([0; _], part.start, buffer(all).clone()),
                };
                let parameters = [&only[..], &parameters![x, y, x.width, first, groups.start]].concat();
                let inputs = [buffer(x), weights, weights, weights, &table];
                let [along, across] = self.fold(groups.len());
                let size = ([part.len(), along, across], part.len() * work);
                recorder.dispatch((tile.shader, &tile.overrides), &inputs, &[buffer(y)], &parameters, size);
            }
        }
    }

    /// Those that are of use, the tallest first, each with the fewest rows that are worth it.
    fn kernels(&self, format: Format, jobs: &[Job], depth: usize, outputs: usize) -> Vec<(Tile, usize)> {
        let one = (self.matmul_tile(format, 1, depth), 1);
        if !self.paths.many_rows || jobs.iter().all(|job| job.rows == 1) {
            return vec![one];
        }
        let tile = self.matmul_tile(format, TILE, depth);
        let is_approximate = self.device.approximation.is_some();
        let tall = jobs.iter().filter(|job| job.rows > FEW).map(|job| job.rows.div_ceil(tile.rows));
        let tiles = tall.sum::<usize>() * outputs.div_ceil(tile.outputs);
        // What is approximate must not depend on a timing. The matrix units make up for being mostly idle, unless a
        // matrix is as thin as a gate's.
        let has_tiles = tiles > 0 && if is_approximate { 32 * outputs >= depth } else { tiles >= self.busy() };

        // An expert's tile is short. Its kernel for few rows takes 8, as with more it needs too many registers to gain.
        let most = if format == Format::Mxfp4 { 8 } else { FEW };
        let left_over = jobs.iter().map(|job| if has_tiles { job.rows % tile.rows } else { job.rows });
        let left_over = left_over.filter(|&rows| !has_tiles || rows <= most);
        let [rows, pieces] = left_over.fold([0; 2], |[rows, pieces], more| [rows + more, pieces + more.div_ceil(8)]);
        // To be busy, the kernels for few rows need so many eighths of the tiles that others do, of 128 outputs each.
        let fills = |eighths: usize| 8 * pieces * outputs.div_ceil(TILE) >= eighths * self.busy();
        let few: &[_] = match format {
            _ if has_tiles && is_approximate => &[],
            // A single row is quicker in its own kernel, but two kernels would each leave the GPU half idle.
            Format::Mxfp4 if fills(32) && rows >= 2 * pieces => &[(8, 1)],
            Format::Mxfp4 => &[],
            _ if fills(1) => &[(FEW, 17), (16, 9), (8, 5), (4, 2)],
            _ => &[],
        };
        let tiles = has_tiles.then_some((tile, if few.is_empty() { 3 } else { most + 1 }));
        let few = few.iter().map(|&(rows, least)| (self.matmul_tile(format, rows, depth), least));
        tiles.into_iter().chain(few).chain([one]).collect()
    }

    pub(super) fn multiply_groups(&self, product: BatchedGemm) {
        let tile = self.gemm_tile(&product);
        let BatchedGemm { x, w, y, accumulate, groups, .. } = product;
        let (w, offset, stride) = match w {
            Factor::F32(rows) => (buffer(rows), rows.offset, rows.stride),
            Factor::Bf16 { slice, width } => {
                let (buffer, origin) = weights(&slice.buffer);
                (buffer, (origin + slice.offset) / 2, width)
            }
        };
        let Groups { count, x_step, w_step, y_step } = groups;
        let accumulate = usize::from(accumulate);
        let across = y.width.div_ceil(tile.outputs);
        let each = arithmetic(2 * tile.rows * across * tile.outputs * x.width * count);
        for (tiles, work) in self.cut(x.count.div_ceil(tile.rows), each) {
            let [x, y] = &[x, y].map(|all| all.rows(tiles.start * tile.rows..x.count.min(tiles.end * tile.rows)));
            let parameters =
                parameters![x, offset, stride, y, x_step, w_step, y_step, x.count, y.width, x.width, accumulate];
            let (kernel, size) = ((tile.shader, &tile.overrides[..]), ([tiles.len(), across, count], work));
            self.recorder.borrow_mut().dispatch(kernel, &[buffer(x), w], &[buffer(y)], &parameters, size);
        }
    }
}
