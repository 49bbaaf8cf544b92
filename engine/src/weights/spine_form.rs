//! What is known of each form of the spine without converting anything.

use std::ops::Range;

use super::{MatrixEntry, Owner, Role, RowBlock, TILE_BYTES};
use crate::backend::Format;
use crate::backend::formats::{int8, packed};
use crate::checkpoint::Span;

/// The form in which everything but the routed experts is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum SpineForm {
    /// The best exact one: packed if it has been built, or else BF16.
    #[default]
    Auto,
    /// As published.
    Bf16,
    /// Three quarters of the size, and the same bits out.
    Packed,
    /// Half of the size, and not exact.
    Int8,
}

impl SpineForm {
    pub(crate) const CONVERTED: [Self; 2] = [Self::Packed, Self::Int8];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Bf16 => "bf16",
            Self::Packed => "packed",
            Self::Int8 => "int8",
        }
    }

    /// The form of that name, if it is one that `convert` builds.
    pub(crate) fn converted_named(name: &str) -> Option<Self> {
        Self::CONVERTED.into_iter().find(|form| form.name() == name)
    }

    /// The row blocks that it converts a matrix in. None, if it leaves the matrix as it is.
    pub(crate) fn row_blocks(self, matrix: &MatrixEntry) -> Vec<RowBlock> {
        match (self, matrix.role) {
            _ if matrix.owner == Owner::Vision => Vec::new(),
            (Self::Packed, Role::Plain | Role::Router) | (Self::Int8, Role::Plain) => matrix.cut(TILE_BYTES),
            _ => Vec::new(),
        }
    }

    /// The row blocks that a conversion would probably give.
    pub(crate) fn usual_row_blocks(self, matrix: &MatrixEntry) -> Vec<RowBlock> {
        let usual = |row_block: RowBlock| {
            let len = self.usual_len(&row_block.span);
            self.converted(row_block, len)
        };
        self.row_blocks(matrix).into_iter().filter_map(usual).collect()
    }

    /// `None` if the row block is better left as it is.
    pub(crate) fn encode(self, bf16: &[u8]) -> Option<Vec<u8>> {
        let encoded = if self == Self::Int8 { int8::encode(bf16)? } else { packed::encode(bf16).0 };
        (encoded.len() <= packed::worthwhile(bf16.len())).then_some(encoded)
    }

    /// For so many trained weights.
    pub(crate) fn usual_format(self, weights: usize) -> Format {
        match self {
            Self::Packed => Format::Packed { escapes: (weights as f64 / 8.0 * packed::USUAL_ESCAPES) as usize },
            Self::Int8 => Format::Int8,
            _ => Format::Bf16,
        }
    }

    /// The length that a published span would probably have in this form.
    pub(crate) fn usual_len(self, span: &Span) -> usize {
        let weights = span.len / 2;
        self.usual_format(weights).bytes(weights)
    }

    /// The format of a published span that has this length in this form, if it can have.
    pub(crate) fn format(self, span: &Span, len: usize) -> Option<Format> {
        self.usual_format(0).sized(span.len / 2, len)
    }

    /// The file that holds a published span in this form.
    pub(crate) fn row_block_name(self, span: &Span) -> String {
        format!("{}/{}/{}-{}", self.name(), span.file, span.offset, span.range().end)
    }

    pub(crate) fn parse_row_block_name(name: &str) -> Option<(Self, &str, Range<u64>)> {
        let (form, rest) = name.split_once('/')?;
        let (shard, range) = rest.rsplit_once('/')?;
        Some((Self::converted_named(form)?, shard, moonwell_storage::ranges::parse(range)?))
    }

    /// A published row block as this form has it, in so many bytes.
    pub(crate) fn converted(self, row_block: RowBlock, len: usize) -> Option<RowBlock> {
        let format = self.format(&row_block.span, len)?;
        Some(RowBlock {
            span: Span { file: self.row_block_name(&row_block.span).into(), offset: 0, len },
            format,
            ..row_block
        })
    }
}
