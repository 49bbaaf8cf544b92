//! The shapes that each matrix kernel comes in. They all give the same bits.

use moonwell_shaders::{self as shaders, Shader};
use serde::{Deserialize, Serialize};

use super::Gpu;
use crate::backend::{BatchedGemm, Factor, Format};

/// Raise this with any change to the shapes, so that their sizes are timed again.
pub const REVISION: u32 = 4;
/// The rows and the outputs of the largest tile.
pub const TILE: usize = 128;
/// More rows than this are worth a tile of the spine.
pub const FEW: usize = 24;
/// A GPU is kept busy enough by a tile for each so many operations a second of its peak: an H100 by 64.
const PEAK_OF_A_TILE: f64 = 8e11;

/// How much a thread takes on. A small one needs no more than the 128 registers that Apple's GPUs have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Size {
    Large,
    Medium,
    #[default]
    Small,
}

impl Size {
    pub const ALL: [Self; 3] = [Self::Large, Self::Medium, Self::Small];

    fn of<T: Copy>(self, choices: [T; 3]) -> T {
        choices[self as usize]
    }
}

/// What a size is chosen for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// For jobs of up to so many rows.
    Matmul(Format, usize),
    BatchedGemm,
}

#[derive(Clone, Default)]
pub struct Sizes {
    pub chosen: Vec<(Kind, Size)>,
    pub otherwise: Size,
}

impl Sizes {
    pub fn all(size: Size) -> Self {
        Self { chosen: Vec::new(), otherwise: size }
    }

    fn of(&self, kind: Kind) -> Size {
        self.chosen.iter().find(|(own, _)| *own == kind).map_or(self.otherwise, |(_, size)| *size)
    }
}

/// A kernel, and what one of its workgroups gives.
pub struct Tile {
    pub shader: &'static Shader,
    pub overrides: Vec<(&'static str, usize)>,
    pub rows: usize,
    pub outputs: usize,
}

impl Tile {
    fn many(shader: &'static Shader, size: Size, rows: usize) -> Self {
        let [tall, wide] = size.of([[true, true], [false, true], [false, false]]);
        let outputs = if wide { TILE } else { TILE / 2 };
        Self { shader, overrides: vec![("ROWS", rows)], rows, outputs }.with(&[("TALL", tall), ("WIDE", wide)])
    }

    /// For the matrix units.
    fn approximate(shader: &'static Shader, device: &wgpu::Device, size: Size) -> Self {
        let rows = size.of([TILE, TILE / 2, TILE / 2]);
        // In units. A step of 8 needs 44 KiB for a workgroup.
        let step = if rows == TILE && device.limits().max_compute_workgroup_storage_size >= 44 << 10 { 8 } else { 4 };
        let overrides = vec![("ROWS", rows), ("STEP", step)];
        Self { shader, overrides, rows, outputs: TILE }.with(&[("TALL", size != Size::Small)])
    }

    fn with(mut self, overrides: &[(&'static str, bool)]) -> Self {
        self.overrides.extend(overrides.iter().map(|&(name, is_on)| (name, is_on.into())));
        self
    }
}

impl Gpu {
    /// With fewer tiles than this, most of the GPU would idle while they walk the depth.
    pub(super) fn busy(&self) -> usize {
        // The self-check must reach every kernel.
        self.info.peak.filter(|_| !self.is_checking).map_or(0, |peak| (peak / PEAK_OF_A_TILE) as usize)
    }

    /// For jobs of up to so many rows. One of more than 8 may be shorter.
    pub(super) fn matmul_tile(&self, format: Format, rows: usize, depth: usize) -> Tile {
        let size = self.sizes.of(Kind::Matmul(format.kind(), if rows > FEW { TILE } else { rows }));
        let decoder = [("F16_SUBNORMALS", self.paths.f16_subnormals)];
        let form = [("PACKED", matches!(format, Format::Packed { .. })), ("INT8", format == Format::Int8)];
        if let Some(units) = self.device.approximation.filter(|_| rows > FEW) {
            let tile =
                Tile::approximate(units.matmul, &self.device.raw, size).with(&[("MXFP4", format == Format::Mxfp4)]);
            return tile.with(&decoder).with(&form);
        }
        let few = |shader, overrides: &[_], rows, outputs| Tile { shader, overrides: overrides.into(), rows, outputs };
        let blocks = depth / 32;
        // Only the depth that was timed is known to suit a size. With no part of a step left over, others compile alike.
        let whole_steps =
            |most: usize| (1..=most).rfind(|&units| depth.div_ceil(256).is_multiple_of(units)).unwrap_or(1);
        match (format, rows) {
            (Format::Mxfp4, 1) => {
                let (outputs, ahead) = size.of([(16, 4), (12, 4), (16, 2)]);
                // The fewest that make whole subgroups of 32.
                let is_whole = |threads: usize| threads >= 64 && threads.is_multiple_of(32);
                let most = (256 / blocks).clamp(1, 16);
                let teams = (1..most).find(|teams| is_whole(teams * blocks)).unwrap_or(most);
                let shape = [("BLOCKS", blocks), ("TEAMS", teams), ("OUTPUTS", outputs), ("AHEAD", ahead)];
                few(&shaders::MXFP4_ONE, &shape, 1, teams * outputs).with(&decoder)
            }
            (Format::Mxfp4, ..=FEW) => {
                let (threads, outputs) = size.of([(128, 2), (64, 2), (64, 1)]);
                let shape = [("BLOCKS", blocks), ("THREADS", threads), ("OUTPUTS", outputs)];
                few(&shaders::MXFP4_FEW, &shape, 8, threads * outputs).with(&decoder)
            }
            // Short, as each expert has its own number of rows, and part of its last tile goes to waste.
            (Format::Mxfp4, _) => Tile::many(&shaders::MXFP4_MANY, size, 32).with(&decoder),
            (_, 1) => {
                let (outputs, ahead) = size.of([(2, 4), (1, 4), (2, 2)]);
                let shape = [("DEPTH", depth), ("OUTPUTS", outputs), ("AHEAD", whole_steps(ahead))];
                few(&shaders::SPINE_ONE, &shape, 1, outputs).with(&form)
            }
            (_, ..=FEW) => {
                let (rows, teams, ahead) = size.of(match rows {
                    ..=4 => [(4, 4, 2), (4, 8, 1), (4, 4, 1)],
                    5..=8 => [(8, 8, 2), (8, 4, 1), (8, 8, 1)],
                    9..=16 => [(16, 8, 1), (8, 8, 2), (8, 8, 1)],
                    _ => [(24, 8, 1), (12, 8, 1), (8, 8, 1)],
                });
                let shape =
                    [("DEPTH", depth), ("OUTPUTS", 4), ("AHEAD", whole_steps(ahead)), ("ROWS", rows), ("TEAMS", teams)];
                few(&shaders::SPINE_FEW, &shape, rows, 4 * teams).with(&form)
            }
            _ => Tile::many(&shaders::SPINE_MANY, size, 64).with(&form),
        }
    }

    pub(super) fn gemm_tile(&self, BatchedGemm { x, w, y, transposed, attending, groups, .. }: &BatchedGemm) -> Tile {
        let size = self.sizes.of(Kind::BatchedGemm);
        let tiles = x.count.div_ceil(64) * y.width.div_ceil(TILE) * groups.count;
        let tile = match self.device.approximation {
            Some(units) if *attending > FEW => Tile::approximate(units.batched_gemm, &self.device.raw, size),
            _ if x.count <= FEW || tiles < self.busy() || !self.paths.many_rows => {
                Tile { shader: &shaders::PRODUCT_FEW, overrides: Vec::new(), rows: 16, outputs: 16 }
            }
            _ => Tile::many(&shaders::PRODUCT, size, 64),
        };
        tile.with(&[("BF16", matches!(w, Factor::Bf16 { .. })), ("TRANSPOSED", *transposed)])
    }
}
