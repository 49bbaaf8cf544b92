//! Shares the rows of a matrix product among the kernels. They all give the same bits, so only speed decides.

use super::pace::{arithmetic, traffic};
use super::tiles::{FEW, TILE, Tile};
use super::{Gpu, MOST_GROUPS, buffer, parameters, weights};
use crate::backend::{BatchedGemm, Factor, Format, Groups, Job, Tensor, WeightBuffer};

/// The rows that a kernel takes at once.
const HEIGHTS: [usize; 5] = [TILE, TILE / 2, 8, 4, 1];
/// A GPU is kept busy enough by a tile for each so many operations a second of its peak: an H100 by 64.
const PEAK_OF_A_TILE: f64 = 8e11;
/// The experts' kernel for few rows needs so many times more of them, counted as 128 outputs each whatever its size.
const FEW_FOR_A_TILE: usize = 4;
/// In place of an index into the table: the one job is among the parameters, which spares an upload and a load.
const NO_TABLE: usize = u32::MAX as usize;

impl Gpu {
    pub(super) fn multiply(&self, x: &Tensor, weight_buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor) {
        let (raw, origin) = weights(weight_buffer);
        let least_rows = self.least_rows(format, jobs, x.width, y.width);
        let mut by_height = HEIGHTS.map(|height| (height, Vec::new()));
        for job in jobs {
            let mut done = 0;
            while done < job.rows {
                let left = job.rows - done;
                let kind = least_rows.iter().take_while(|least| least.is_none_or(|it| left < it)).count();
                let (height, pieces) = &mut by_height[kind];
                let rows = left.min(*height);
                pieces.push([(origin + job.weights) / 16, job.x_row + done, job.y_row + done, rows].map(|n| n as u32));
                done += rows;
            }
        }

        let mut recorder = self.recorder.borrow_mut();
        for (height, pieces) in by_height.iter().filter(|(_, pieces)| !pieces.is_empty()) {
            let Tile { shader, overrides, outputs, .. } = self.matmul_tile(format, *height, x.width);
            let each_group = outputs * x.width * traffic(2).max(arithmetic(2 * height));
            let groups = y.width.div_ceil(outputs);
            for pieces in pieces.chunks(self.device.pace.most(groups * each_group).min(MOST_GROUPS)) {
                for (groups, work) in self.cut(groups, each_group) {
                    let first = if pieces.len() == 1 { NO_TABLE } else { recorder.table(pieces) };
                    let parameters =
                        [&pieces[0][..], &parameters![x, y, y.width, x.width, first, groups.start]].concat();
                    let inputs = [buffer(x), raw, raw, raw, &recorder.table_buffer.clone()];
                    let [along, across] = self.fold(groups.len());
                    let size = ([pieces.len(), along, across], pieces.len() * work);
                    recorder.dispatch((shader, &overrides), &inputs, &[buffer(y)], &parameters, size);
                }
            }
        }
    }

    /// For each of the [`HEIGHTS`] above 1 that is of use, the fewest rows that are worth it. A kernel is of none if it
    /// has so few workgroups that most of the GPU would idle while they walk the depth.
    fn least_rows(&self, format: Format, jobs: &[Job], depth: usize, outputs: usize) -> [Option<usize>; 4] {
        if !self.paths.many_rows || jobs.iter().all(|job| job.rows == 1) {
            return [None; 4];
        }
        // The self-check must reach every kernel.
        let busy = self.info.peak.filter(|_| !self.is_checking).map_or(0, |peak| (peak / PEAK_OF_A_TILE) as usize);
        let groups = |least: usize, [rows, of_a_group]: [usize; 2]| {
            let pieces = jobs.iter().filter(|job| job.rows >= least).map(|job| job.rows.div_ceil(rows));
            pieces.sum::<usize>() * outputs.div_ceil(of_a_group)
        };
        let tile = self.matmul_tile(format, TILE, depth);
        let has_tiles = self.device.approximation.is_some() || groups(FEW + 1, [tile.rows, tile.outputs]) >= busy;
        let [eight, four] = match format {
            Format::Mxfp4 => [(groups(3, [8, TILE]) >= FEW_FOR_A_TILE * busy).then_some(3), None],
            _ => [Some(5), Some(2)],
        };
        [(has_tiles && tile.rows == TILE).then_some(TILE / 2 + FEW + 1), has_tiles.then_some(FEW + 1), eight, four]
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
