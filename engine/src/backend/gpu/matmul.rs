//! Shares the rows of a matrix product among the kernels. They all give the same bits, so only speed decides.

use moonwell_shaders as shaders;

use super::pace::{arithmetic, traffic};
use super::{Gpu, MOST_GROUPS, THREADS, buffer, parameters, weights};
use crate::backend::{Format, Job, Tensor, WeightBuffer};

pub const TILE: usize = 128;
/// More rows than this are worth a tile of 64.
const FEW: usize = 24;
/// The rows that a kernel takes at once.
const HEIGHTS: [usize; 5] = [TILE, TILE / 2, 8, 4, 1];
/// A GPU is kept busy enough by a tile for each so many operations a second of its peak: an H100 by 64.
const PEAK_OF_A_TILE: f64 = 8e11;
/// In place of an index into the table: the one job is among the parameters, which spares an upload and a load.
const NO_TABLE: usize = u32::MAX as usize;

impl Gpu {
    pub(super) fn multiply(&self, x: &Tensor, weight_buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor) {
        let (raw, origin) = weights(weight_buffer);
        let mut by_height = HEIGHTS.map(|height| (height, Vec::new()));
        let is_mxfp4 = format == Format::Mxfp4;
        let fills = |least, height, tiles| self.paths.many_rows && self.is_filled(jobs, (least, height), y, tiles);
        let has_tiles = fills(FEW + 1, TILE, usize::from(self.device.approximation.is_none()));
        let has_few = fills(3, 8, if is_mxfp4 { 4 } else { 0 });
        for job in jobs {
            let mut done = 0;
            while done < job.rows {
                let kind = match job.rows - done {
                    left if has_tiles && left > TILE / 2 + FEW => 0,
                    left if has_tiles && left > FEW => 1,
                    left if has_few && left > if is_mxfp4 { 2 } else { 4 } => 2,
                    2.. if has_few && !is_mxfp4 => 3,
                    _ => 4,
                };
                let (height, pieces) = &mut by_height[kind];
                let rows = (job.rows - done).min(*height);
                pieces.push([(origin + job.weights) / 16, job.x_row + done, job.y_row + done, rows].map(|n| n as u32));
                done += rows;
            }
        }

        let mut recorder = self.recorder.borrow_mut();
        for (height, pieces) in by_height.iter().filter(|(_, pieces)| !pieces.is_empty()) {
            let (shader, overrides, group_outputs) = self.kernel(format, *height, x.width);
            let each_group = group_outputs * x.width * traffic(2).max(arithmetic(2 * height));
            let groups = y.width.div_ceil(group_outputs);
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

    /// Whether the jobs of at least so many rows, cut to a height, give each place for a tile so many workgroups.
    /// With fewer, most of the GPU would idle while they walk the depth. The self-check must reach every kernel.
    fn is_filled(&self, jobs: &[Job], (least, height): (usize, usize), y: &Tensor, each: usize) -> bool {
        let places = self.info.peak.filter(|_| !self.is_checking).map_or(0, |peak| (peak / PEAK_OF_A_TILE) as usize);
        let pieces: usize = jobs.iter().filter(|job| job.rows >= least).map(|job| job.rows.div_ceil(height)).sum();
        pieces * y.width.div_ceil(TILE) >= each * places
    }

    /// The shader for jobs of this many rows, its overrides, and how many outputs a workgroup gives.
    fn kernel(
        &self,
        format: Format,
        height: usize,
        depth: usize,
    ) -> (&'static shaders::Shader, Vec<(&'static str, usize)>, usize) {
        let tall = ("TALL", usize::from(height == TILE));
        let decoder = ("F16_SUBNORMALS", usize::from(self.paths.f16_subnormals));
        let is_packed = matches!(format, Format::Packed { .. });
        let form = [("PACKED", usize::from(is_packed)), ("INT8", usize::from(format == Format::Int8))];
        if let Some(shader) = self.device.approximation.filter(|_| height > FEW) {
            let mxfp4 = ("MXFP4", usize::from(format == Format::Mxfp4));
            return (shader, [&[tall, decoder, mxfp4][..], &form].concat(), TILE);
        }
        match (format, height) {
            (Format::Mxfp4, 1) => {
                let blocks = depth / 32;
                let teams = (THREADS / 2 / blocks).clamp(1, 16);
                (&shaders::MXFP4_ONE, vec![("BLOCKS", blocks), ("TEAMS", teams), decoder], 16 * teams)
            }
            (Format::Mxfp4, 8) => (&shaders::MXFP4_FEW, vec![("BLOCKS", depth / 32), decoder], TILE),
            (Format::Mxfp4, _) => (&shaders::MXFP4_MANY, vec![tall, decoder], TILE),
            (_, ..=8) => {
                let (teams, outputs, ahead) = if height == 1 && !is_packed { (1, 2, 4) } else { (4, 4, 2) };
                let shape =
                    [("DEPTH", depth), ("ROWS", height), ("TEAMS", teams), ("OUTPUTS", outputs), ("AHEAD", ahead)];
                (&shaders::SPINE_FEW, [&shape[..], &form].concat(), teams * outputs)
            }
            _ => (&shaders::SPINE_MANY, [&[tall][..], &form].concat(), TILE),
        }
    }
}
