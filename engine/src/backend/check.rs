//! Holds every operation of a back end to a reference, and to itself when the rows are cut into pieces.
//! A GPU must pass this at start-up, in the model's own shapes; the property tests run it with random ones.

use super::trial::{Cut, Trial};
use super::{Backend, Format, cpu};
use crate::error::Result;

/// A GPU compiles a kernel anew for each depth and width, so each that a model has is listed.
#[derive(Clone, Debug)]
pub struct Shapes {
    /// The rows are cut into pieces of these sizes.
    pub pieces: Vec<usize>,
    pub outputs: usize,
    /// Each matrix's format and depth.
    pub matrices: Vec<(Format, usize)>,
    pub norms: Vec<usize>,
    /// The width of the residuals, and how many blocks of them are mixed.
    pub hidden: usize,
    pub blocks: usize,
    pub heads: usize,
    pub kda_dim: usize,
    /// MLA's widths for a head and for the latent, and the positions in a page.
    pub head_dim: usize,
    pub rank: usize,
    pub page: usize,
    pub experts: usize,
    pub chosen: usize,
    pub indexer: Option<IndexerShape>,
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerShape {
    pub heads: usize,
    pub dim: usize,
    pub chosen: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Matmul(Format, usize),
    ChosenMatmul(Format, usize),
    ProductByHead {
        transposed: bool,
    },
    Attention,
    Norm(usize),
    Widen,
    Elementwise,
    /// An expert's, in the range where no number is tiny.
    Activation,
    Rotate,
    Gather,
    MixResiduals,
    Convolve,
    DeltaRule(Option<f32>),
    Route,
    LayerNorm(usize),
    IndexScores(IndexerShape),
    TopK(usize),
    ChosenAttention(usize),
}

impl Shapes {
    pub fn operations(&self) -> Vec<Operation> {
        use Operation::*;
        let matmuls = self.matrices.iter().map(|&(format, depth)| Matmul(format, depth));
        let experts = self.matrices.iter().filter(|(format, _)| *format == Format::Mxfp4);
        let slow = [Attention, DeltaRule(Some(-5.0)), DeltaRule(None)];
        let by_head = [false, true].map(|transposed| ProductByHead { transposed });
        let small = [Widen, Elementwise, Rotate, Gather, MixResiduals, Convolve, Route];
        let indexer = self.indexer.into_iter().flat_map(|shape| {
            [ChosenAttention(shape.chosen), IndexScores(shape), TopK(shape.chosen), LayerNorm(shape.dim)]
        });
        // The longest first, for when threads share them.
        slow.into_iter()
            .chain(indexer)
            .chain(by_head)
            .chain(matmuls)
            .chain(experts.map(|&(format, depth)| ChosenMatmul(format, depth)))
            .chain(self.norms.iter().copied().map(Norm))
            .chain(small)
            .collect()
    }

    /// With each BF16 matrix packed too, as it may be when it loads.
    pub fn with_packed(&self) -> Self {
        let packed = self.matrices.iter().filter(|(format, _)| *format == Format::Bf16);
        self.with_matrices(packed.map(|&(_, depth)| (Format::Packed { escapes: 0 }, depth)))
    }

    pub fn with_matrices(&self, more: impl IntoIterator<Item = (Format, usize)>) -> Self {
        let new = more.into_iter().filter(|matrix| !self.matrices.contains(matrix));
        Self { matrices: self.matrices.iter().copied().chain(new).collect(), ..self.clone() }
    }

    /// The arithmetic of the first of the CPU's back ends that gives the same bits in all that it may be given to do.
    /// Nothing promises that a GPU fuses its multiply-adds, or keeps the order of a sum.
    pub fn matching_cpu(&self, gpu: &dyn Backend) -> Result<Option<String>> {
        let shapes = Self { pieces: vec![1, 3], outputs: 40, ..self.clone() };
        let products = self.matrices.iter().map(|&(format, depth)| Operation::Matmul(format, depth));
        let trials: Vec<_> = products.chain([Operation::Activation]).map(|it| Trial::new(it, &shapes, 1)).collect();
        let bits = |backend: &dyn Backend| -> Result<Vec<u32>> {
            let results = trials.iter().map(|trial| trial.run(backend, Cut::Pieces)).collect::<Result<Vec<_>>>()?;
            Ok(results.into_iter().flatten().map(f32::to_bits).collect())
        };
        let expected = bits(gpu)?;
        let is_match = |cpu: &&dyn Backend| bits(*cpu).is_ok_and(|ours| ours == expected);
        Ok(cpu::open_each(1)?.iter().map(|cpu| &**cpu).find(is_match).map(|cpu| cpu.info().arithmetic.clone()))
    }
}

impl Operation {
    fn name(self) -> String {
        match self {
            Self::Matmul(format, depth) => return format!("the {} product of depth {depth}", format.name()),
            Self::Norm(width) => return format!("the norm of width {width}"),
            Self::ProductByHead { transposed: false } => "the product by head",
            Self::ProductByHead { transposed: true } => "the transposed product by head",
            Self::ChosenMatmul(..) => "the product of chosen experts",
            Self::Attention => "attention",
            Self::Widen => "widening BF16",
            Self::Elementwise => "an elementwise function",
            Self::Activation => "the activation",
            Self::Rotate => "the rotation",
            Self::Gather => "the sum of experts",
            Self::MixResiduals => "the mixture of residuals",
            Self::Convolve => "the convolution",
            Self::DeltaRule(Some(_)) => "the delta rule",
            Self::DeltaRule(None) => "the unbounded delta rule",
            Self::Route => "routing",
            Self::LayerNorm(_) => "the layer norm",
            Self::IndexScores(_) => "the indexer's scoring",
            Self::TopK(_) => "the choice of positions",
            Self::ChosenAttention(_) => "attention to chosen positions",
        }
        .into()
    }

    /// How it fails, if it does.
    pub fn check(
        self,
        backend: &dyn Backend,
        twin: &dyn Backend,
        shapes: &Shapes,
        seed: u64,
    ) -> Result<Option<String>> {
        let trial = Trial::new(self, shapes, seed);
        let expected = trial.run(twin, Cut::Whole)?;
        let together = trial.run(backend, Cut::Whole)?;
        let is_matmul = matches!(self, Self::Matmul(..));
        let is_exact = !(matches!(self, Self::Matmul(..) | Self::Attention) && backend.info().is_approximate());
        // Rounding both operands to f16 moves a sum of about 1 by some 4e-4.
        let tolerance = if is_exact { 1e-4 } else { 3e-2 };
        let is_close = |ours: &[f32]| {
            ours.iter().zip(&expected).all(|(ours, twins)| (ours - twins).abs() <= tolerance * (twins.abs() + 0.1))
        };
        let is_same = |other: &[f32]| together.iter().zip(other).all(|(a, b)| a.to_bits() == b.to_bits());
        let fault = |how| Ok(Some(format!("{} {how}", self.name())));

        if !is_close(&together) {
            return fault("differs from the CPU's");
        }
        for cut in [Cut::Pieces].into_iter().chain(is_matmul.then_some(Cut::Jobs)) {
            let apart = trial.run(backend, cut)?;
            if !is_close(&apart) || (is_exact && !is_same(&apart)) {
                return fault("gives a row other bits in another batch");
            }
        }
        match trial.unpacked() {
            Some(unpacked) if !is_same(&unpacked.run(backend, Cut::Whole)?) => fault("gives other bits than BF16"),
            _ => Ok(None),
        }
    }
}

/// The first operation that fails, and how.
#[cfg(test)]
pub fn check(backend: &dyn Backend, twin: &dyn Backend, shapes: &Shapes, seed: u64) -> Result<Option<String>> {
    shapes
        .operations()
        .into_iter()
        .find_map(|operation| operation.check(backend, twin, shapes, seed).transpose())
        .transpose()
}
