//! Shares the rows of a matrix product among the kernels. They all give the same bits, so only speed decides.

use moonwell_shaders as shaders;

use super::pace::{arithmetic, traffic};
use super::{Gpu, MOST_GROUPS, THREADS, buffer, parameters, weights};
use crate::backend::{Format, Job, Tensor, WeightBuffer};

pub const TILE: usize = 128;
/// More rows than this are worth a tile of 64.
const FEW: usize = 24;
/// In place of an index into the table: the one job is among the parameters, which spares an upload and a load.
const NO_TABLE: usize = u32::MAX as usize;

impl Gpu {
    pub(super) fn multiply(&self, x: &Tensor, weight_buffer: &WeightBuffer, format: Format, jobs: &[Job], y: &Tensor) {
        let (raw, origin) = weights(weight_buffer);
        let mut by_height = [TILE, TILE / 2, 4, 1].map(|height| (height, Vec::new()));
        for job in jobs {
            let mut done = 0;
            while done < job.rows {
                let kind = match job.rows - done {
                    left if self.paths.many_rows && left > TILE / 2 + FEW => 0,
                    left if self.paths.many_rows && left > FEW => 1,
                    2.. if self.paths.many_rows && format != Format::Mxfp4 => 2,
                    _ => 3,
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
                let teams = (THREADS / blocks).min(16);
                (&shaders::MXFP4_ONE, vec![("BLOCKS", blocks), ("TEAMS", teams), decoder], 16 * teams)
            }
            (Format::Mxfp4, _) => (&shaders::MXFP4_MANY, vec![tall, decoder], TILE),
            (_, ..=4) => {
                let (teams, outputs) = if height == 1 { (1, 2) } else { (4, 4) };
                let shape = [("DEPTH", depth), ("ROWS", height), ("TEAMS", teams), ("OUTPUTS", outputs)];
                (&shaders::SPINE_FEW, [&shape[..], &form].concat(), teams * outputs)
            }
            _ => (&shaders::SPINE_MANY, [&[tall][..], &form].concat(), TILE),
        }
    }
}
