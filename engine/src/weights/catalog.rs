//! The weights that the forward pass uses, checked against the shards and listed in the order of their use.

use std::ops::Range;
use std::sync::Arc;

use moonwell_storage::Source;

use super::Share;
use crate::backend::Format;
use crate::checkpoint::{Config, Dtype, Span, Tensors};
use crate::error::Result;

pub const TILE_BYTES: usize = 64 << 20;

/// A matrix of the spine, or several of one shape, stacked.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub(super) index: usize,
    pub(super) count: usize,
    pub outputs: usize,
}

/// A small tensor that is always in memory, as f32.
#[derive(Clone, Copy, Debug)]
pub struct Vector(pub(super) usize);

/// One layer's routed experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertSet(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Plain,
    /// It stays exact in every form of the spine, as a small change would choose other experts or positions.
    Router,
    /// It is also used transposed, so it stays BF16 and is never cut.
    Whole,
}

/// Which network a matrix is of. A catalog has them in this order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Owner {
    /// Read for each image, and never kept.
    Vision,
    Spine,
    Drafter,
}

/// Whole rows of a matrix, as they are stored.
#[derive(Clone, Debug)]
pub struct RowBlock {
    pub rows: Range<usize>,
    pub span: Span,
    pub format: Format,
}

#[derive(Clone, Debug)]
pub struct MatrixEntry {
    /// As published.
    pub span: Span,
    pub outputs: usize,
    pub layer: usize,
    pub role: Role,
    pub owner: Owner,
    /// Empty unless a converted spine has fixed them.
    pub converted: Vec<RowBlock>,
}

impl MatrixEntry {
    pub fn published(&self, rows: Range<usize>) -> RowBlock {
        let row_bytes = self.span.len / self.outputs;
        RowBlock { span: self.span.part(rows.start * row_bytes..rows.end * row_bytes), rows, format: Format::Bf16 }
    }

    /// As published, in row blocks of about equal size.
    pub fn cut(&self, most_bytes: usize) -> Vec<RowBlock> {
        // A GPU's workgroup takes this many rows of weights.
        const GROUP: usize = 128;
        let outputs = self.outputs;
        let row_bytes = self.span.len / self.outputs;
        let most = if self.role == Role::Whole { outputs } else { (most_bytes / row_bytes).max(1) };
        let height = outputs.div_ceil(outputs.div_ceil(most)).next_multiple_of(GROUP).min(most);
        (0..outputs).step_by(height).map(|first| self.published(first..outputs.min(first + height))).collect()
    }
}

#[derive(Clone, Debug)]
pub struct VectorEntry {
    pub parts: Vec<(Span, Dtype)>,
    pub width: usize,
    pub layer: usize,
    pub owner: Owner,
}

/// An expert is its gate, down and up matrices, each of this many bytes, in that order. As published they lie
/// together, and make one span.
pub type ExpertEntry = Box<[Span]>;

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    pub matrices: Vec<MatrixEntry>,
    pub vectors: Vec<VectorEntry>,
    pub experts: Arc<Vec<Vec<ExpertEntry>>>,
    /// For each set of experts, what scores them and what biases the choice.
    pub gates: Vec<(Matrix, Vector)>,
    pub expert_bytes: usize,
    pub expert_weights: usize,
    pub expert_format: Format,
    /// How many of a layer's experts a row wants.
    pub top_k: usize,
    /// The share of the experts that would have to be downloaded.
    pub remote_experts: f64,
    /// Whether some drive has less of the experts than its speed could take.
    pub has_unequal_drives: bool,
    /// What one member has of it, if there are several. The counts and sizes below are of that alone.
    pub share: Option<Share>,
}

impl Catalog {
    pub fn with_share(&self, share: Share) -> Self {
        Self { share: Some(share), ..self.clone() }
    }

    pub fn count_remote(&mut self, source: &dyn Source) {
        let remote = self.owned().filter(|spans| !spans[0].is_held_by(source)).count();
        self.remote_experts = remote as f64 / self.expert_count().max(1) as f64;
    }

    pub fn holds(&self, owner: Owner, layer: usize) -> bool {
        self.share.as_ref().is_none_or(|share| share.holds(owner, layer))
    }

    pub fn has_head(&self) -> bool {
        self.share.as_ref().is_none_or(|share| share.has_head)
    }

    pub fn owns(&self, expert: usize) -> bool {
        self.share.as_ref().is_none_or(|share| share.experts.get(expert) == Some(&true))
    }

    pub fn layers(&self) -> Range<usize> {
        self.share.as_ref().map_or(0..self.matrices[self.head()].layer, |share| share.layers.clone())
    }

    pub fn held(&self) -> impl Iterator<Item = &MatrixEntry> {
        self.matrices.iter().filter(|matrix| self.holds(matrix.owner, matrix.layer))
    }

    pub fn owned(&self) -> impl Iterator<Item = &ExpertEntry> {
        self.experts.iter().flat_map(|set| set.iter().enumerate().filter(|(id, _)| self.owns(*id)).map(|(_, own)| own))
    }

    pub fn expert_count(&self) -> usize {
        self.experts.len() * self.experts.first().map_or(0, |set| (0..set.len()).filter(|&id| self.owns(id)).count())
    }

    /// The share of a layer's experts that a row wants.
    pub fn chosen(&self) -> f64 {
        self.experts.first().map_or(1.0, |set| self.top_k as f64 / set.len() as f64)
    }

    pub fn spine(&self) -> impl Iterator<Item = &MatrixEntry> {
        self.held().filter(|matrix| matrix.owner == Owner::Spine)
    }

    /// Where the spine's last matrix is among them all.
    pub fn head(&self) -> usize {
        self.matrices.partition_point(|matrix| matrix.owner <= Owner::Spine) - 1
    }

    /// How many weights a row of a drafter's block meets, the head's among them.
    pub fn weights_of_a_draft(&self) -> usize {
        self.matrices[self.head()..].iter().map(|matrix| matrix.span.len / 2).sum()
    }

    /// How many weights a row meets, the head's among them.
    pub fn weights_of_a_row(&self) -> usize {
        self.spine().map(|matrix| matrix.span.len / 2).sum::<usize>()
            + (self.expert_count() as f64 * self.chosen()).round() as usize * self.expert_weights
    }

    /// In its form.
    pub fn spine_bytes(&self) -> usize {
        let converted =
            |matrix: &MatrixEntry| matrix.converted.iter().map(|row_block| row_block.span.len).reduce(|a, b| a + b);
        self.spine().map(|matrix| converted(matrix).unwrap_or(matrix.span.len)).sum()
    }

    /// Of the spine and the experts.
    pub fn bytes(&self) -> usize {
        self.spine_bytes() + self.expert_count() * self.expert_bytes
    }
}

/// Fills a [`Catalog`] from the tensors under a prefix.
pub struct Loader<'a> {
    pub config: &'a Config,
    pub layer: usize,
    owner: Owner,
    tensors: &'a Tensors,
    catalog: &'a mut Catalog,
    prefix: String,
}

impl<'a> Loader<'a> {
    pub fn new(config: &'a Config, tensors: &'a Tensors, catalog: &'a mut Catalog) -> Self {
        Self { config, layer: 0, owner: Owner::Spine, tensors, catalog, prefix: config.prefix.into() }
    }

    pub fn under(&mut self, name: &str) -> Loader<'_> {
        Loader { prefix: format!("{}{name}.", self.prefix), catalog: self.catalog, ..*self }
    }

    /// For another network than the text model, whose tensors lack that one's prefix.
    pub fn owned_by(self, owner: Owner) -> Self {
        Self { prefix: String::new(), owner, ..self }
    }

    /// A BF16 tensor that is read when it is needed, and so is not part of the catalog.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Span> {
        let name = format!("{}{name}.weight", self.prefix);
        Ok(self.tensors.expect(&name, &[Dtype::BF16], &[shape])?.span.clone())
    }

    /// Matrices are read ahead in the order in which they are asked for here.
    pub fn matrix(&mut self, name: &str, outputs: usize, depth: usize) -> Result<Matrix> {
        self.matrix_as(Role::Plain, name, outputs, depth)
    }

    pub fn matrix_as(&mut self, role: Role, name: &str, outputs: usize, depth: usize) -> Result<Matrix> {
        let span = self.tensor(name, &[outputs, depth])?;
        let Self { layer, owner, .. } = *self;
        self.catalog.matrices.push(MatrixEntry { span, outputs, layer, role, owner, converted: Vec::new() });
        Ok(Matrix { index: self.catalog.matrices.len() - 1, count: 1, outputs })
    }

    pub fn stacked(&mut self, names: &[&str], outputs: usize, depth: usize) -> Result<Matrix> {
        let index = self.catalog.matrices.len();
        names.iter().try_for_each(|name| self.matrix(name, outputs, depth).map(drop))?;
        Ok(Matrix { index, count: names.len(), outputs: names.len() * outputs })
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Vector> {
        self.vector(&[&format!("{name}.weight")], &[&[width]], width)
    }

    /// Tensors joined into rows of `width`. Each has one of the shapes, and is cut to the size of the first.
    pub fn vector(&mut self, names: &[&str], shapes: &[&[usize]], width: usize) -> Result<Vector> {
        let parts = names.iter().map(|name| {
            let tensor = self.tensors.expect(&format!("{}{name}", self.prefix), &[Dtype::BF16, Dtype::F32], shapes)?;
            let bytes = shapes[0].iter().product::<usize>() * tensor.dtype.bitsize() / 8;
            Ok((tensor.span.part(0..bytes), tensor.dtype))
        });
        let parts = parts.collect::<Result<_>>()?;
        self.catalog.vectors.push(VectorEntry { parts, width, layer: self.layer, owner: self.owner });
        Ok(Vector(self.catalog.vectors.len() - 1))
    }

    pub fn experts(&mut self, gate: Matrix, bias: Vector) -> Result<ExpertSet> {
        let width = self.config.expert_width();
        let inner = self.config.moe_intermediate_size;
        let format = self.config.expert_format();
        let fields: &[_] = match format {
            Format::Mxfp4 => &[("weight_packed", Dtype::U8, 2), ("weight_scale", Dtype::U8, 32)],
            _ => &[("weight", Dtype::BF16, 1)],
        };
        let experts = (0..self.config.num_experts).map(|expert| {
            let mut spans: Vec<Span> = Vec::new();
            for (matrix, rows, columns) in [("w1", inner, width), ("w2", width, inner), ("w3", inner, width)] {
                for &(field, dtype, weights_each) in fields {
                    let name = format!("{}experts.{expert}.{matrix}.{field}", self.prefix);
                    let span = &self.tensors.expect(&name, &[dtype], &[&[rows, columns / weights_each]])?.span;
                    match spans.last_mut() {
                        Some(last) if last.is_followed_by(span) => last.len += span.len,
                        _ => spans.push(span.clone()),
                    }
                }
            }
            Ok(spans.into())
        });
        let experts = experts.collect::<Result<_>>()?;
        Arc::make_mut(&mut self.catalog.experts).push(experts);
        self.catalog.gates.push((gate, bias));
        self.catalog.expert_bytes = 3 * format.bytes(width * inner);
        self.catalog.expert_weights = 3 * width * inner;
        self.catalog.expert_format = format;
        self.catalog.top_k = self.config.num_experts_per_token;
        Ok(ExpertSet(self.catalog.experts.len() - 1))
    }
}
