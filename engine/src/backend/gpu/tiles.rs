//! The shapes that each matrix kernel comes in. They all give the same bits.

use moonwell_shaders::{self as shaders, Shader};
use serde::{Deserialize, Serialize};

use super::Gpu;
use crate::backend::{BatchedGemm, Factor, Format};

/// The rows and the outputs of the largest tile.
pub const TILE: usize = 128;
/// More rows than this are worth a tile of 64.
pub const FEW: usize = 24;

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
    /// Of up to so many rows. Matrix units have only wide ones.
    fn many(shader: &'static Shader, size: Size, most_rows: usize, is_approximate: bool) -> Self {
        let tall = size == Size::Large && most_rows >= TILE;
        let wide = size != Size::Small || is_approximate;
        let mut overrides = vec![("TALL", tall.into())];
        overrides.extend((!is_approximate).then_some(("WIDE", wide.into())));
        let [rows, outputs] = [tall, wide].map(|is_whole| if is_whole { TILE } else { TILE / 2 });
        Self { shader, overrides, rows, outputs }
    }

    fn with(mut self, overrides: &[(&'static str, bool)]) -> Self {
        self.overrides.extend(overrides.iter().map(|&(name, is_on)| (name, is_on.into())));
        self
    }
}

impl Gpu {
    /// For jobs of up to so many rows. One of more than [`FEW`] may be shorter.
    pub(super) fn matmul_tile(&self, format: Format, rows: usize, depth: usize) -> Tile {
        let size = self.sizes.of(Kind::Matmul(format.kind(), if rows > FEW { TILE } else { rows }));
        let decoder = [("F16_SUBNORMALS", self.paths.f16_subnormals)];
        let form = [("PACKED", matches!(format, Format::Packed { .. })), ("INT8", format == Format::Int8)];
        if let Some(units) = self.device.approximation.filter(|_| rows > FEW) {
            let tile = Tile::many(units.matmul, size, rows, true).with(&[("MXFP4", format == Format::Mxfp4)]);
            return tile.with(&decoder).with(&form);
        }
        let few = |shader, overrides: &[_], outputs| Tile { shader, overrides: overrides.into(), rows, outputs };
        let blocks = depth / 32;
        match (format, rows) {
            (Format::Mxfp4, 1) => {
                let (threads, ahead) = size.of([(256, 4), (128, 4), (128, 2)]);
                let teams = (threads / blocks).clamp(1, 16);
                few(&shaders::MXFP4_ONE, &[("BLOCKS", blocks), ("TEAMS", teams), ("AHEAD", ahead)], 16 * teams)
                    .with(&decoder)
            }
            (Format::Mxfp4, ..=FEW) => {
                let (threads, outputs) = size.of([(128, 2), (64, 2), (128, 1)]);
                let shape = [("BLOCKS", blocks), ("THREADS", threads), ("OUTPUTS", outputs)];
                few(&shaders::MXFP4_FEW, &shape, threads * outputs).with(&decoder)
            }
            (Format::Mxfp4, _) => Tile::many(&shaders::MXFP4_MANY, size, rows, false).with(&decoder),
            (_, ..=FEW) => {
                let choices =
                    if rows == 1 { [(4, 4, 2), (4, 2, 4), (1, 2, 4)] } else { [(4, 4, 2), (4, 4, 1), (4, 2, 1)] };
                let (teams, outputs, ahead) = size.of(choices);
                let shape =
                    [("DEPTH", depth), ("ROWS", rows), ("TEAMS", teams), ("OUTPUTS", outputs), ("AHEAD", ahead)];
                few(&shaders::SPINE_FEW, &shape, teams * outputs).with(&form)
            }
            _ => Tile::many(&shaders::SPINE_MANY, size, rows, false).with(&form),
        }
    }

    pub(super) fn gemm_tile(&self, BatchedGemm { x, w, transposed, attending, .. }: &BatchedGemm) -> Tile {
        let rows = if self.paths.many_rows && x.count > TILE { TILE } else { 1 };
        let size = self.sizes.of(Kind::BatchedGemm);
        let tile = match self.device.approximation {
            Some(units) if *attending > FEW => Tile::many(units.batched_gemm, size, rows, true),
            // The size was timed for the other kernel.
            Some(_) => Tile::many(&shaders::PRODUCT, Size::Small, rows, false),
            None => Tile::many(&shaders::PRODUCT, size, rows, false),
        };
        tile.with(&[("BF16", matches!(w, Factor::Bf16 { .. })), ("TRANSPOSED", *transposed)])
    }
}
