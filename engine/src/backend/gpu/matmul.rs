//! Shares the rows of a matrix product among the kernels. They all give the same bits, so only speed decides.

use moonwell_shaders as shaders;

use super::recorder::Binding::{Read, Table, Write};
use super::{Gpu, buffer, parameters, weights};
use crate::backend::{Format, Job, Rows, Slab};

pub const TILE: usize = 128;
/// More rows than this are worth a tile of 64.
const FEW: usize = 24;
const MOST_GROUPS: usize = 65_535;

pub fn knob(name: &str, default: usize) -> usize {
    KNOBS.with_borrow(|knobs| knobs.iter().find(|k| k.0 == name).map_or(default, |k| k.1))
}
thread_local!(pub static KNOBS: std::cell::RefCell<Vec<(String, usize)>> = const { std::cell::RefCell::new(Vec::new()) });

impl Gpu {
    pub(super) fn multiply(&self, x: &Rows, slab: &Slab, format: Format, jobs: &[Job], y: &Rows) {
        let (slab, origin) = weights(slab);
        let mut by_height = [TILE, TILE / 2, 4, 1].map(|height| (height, Vec::new()));
        for job in jobs {
            let mut done = 0;
            while done < job.rows {
                let kind = match job.rows - done {
                    left if self.paths.many_rows && left > TILE / 2 + FEW && knob("TALL", 1) == 1 => 0,
                    left if self.paths.many_rows && left > knob("FEW", FEW) => 1,
                    2.. if self.paths.many_rows && format == Format::Bf16 => 2,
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
            for pieces in pieces.chunks(MOST_GROUPS) {
                let first = recorder.table(pieces);
                let bindings = [Read(buffer(x)), Read(slab), Read(slab), Table, Write(buffer(y))];
                let groups = [pieces.len(), y.width.div_ceil(group_outputs), 1];
                recorder.dispatch((shader, &overrides), &bindings, &parameters![x, y, y.width, x.width, first], groups);
                recorder.count_work(pieces.len() * x.width * y.width);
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
        match (format, height) {
            (Format::Bf16, ..=4) => {
                let teams = knob("TEAMS", 4);
                let ahead = knob("AHEAD", if height == 1 { 4 } else { 2 });
                (&shaders::BF16_FEW, vec![("ROWS", height), ("TEAMS", teams), ("AHEAD", ahead)], 4 * teams)
            }
            (Format::Bf16, _) => (&shaders::BF16_MANY, vec![tall], TILE),
            (Format::Mxfp4, 1) => {
                let columns = (depth / 32).clamp(16, 128);
                let (teams, quads) = (knob("THREADS", 256) / columns, knob("QUADS", 4));
                let overrides = vec![("COLUMNS", columns), ("TEAMS", teams), ("QUADS", quads), decoder];
                (&shaders::MXFP4_ONE, overrides, 4 * teams * quads)
            }
            (Format::Mxfp4, _) => (&shaders::MXFP4_MANY, vec![tall, decoder], TILE),
        }
    }
}
