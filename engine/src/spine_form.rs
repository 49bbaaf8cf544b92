//! What is known of each form of the spine without converting anything.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::Format;
use crate::backend::formats::{int8, packed};
use crate::checkpoint::Span;
use crate::open::Model;
use crate::settings::{SpineForm, TILE_BYTES};
use crate::weights::{Band, MatrixEntry, Role};

impl SpineForm {
    pub(crate) const CONVERTED: [Self; 2] = [Self::Packed, Self::Int8];

    pub fn name(self) -> &'static str {
        ["auto", "bf16", "packed", "int8"][self as usize]
    }

    /// The form of that name, if it is one that `convert` builds.
    pub(crate) fn converted_named(name: &str) -> Option<Self> {
        Self::CONVERTED.into_iter().find(|form| form.name() == name)
    }

    /// The bands that it converts a matrix in. None, if it leaves the matrix as it is.
    pub(crate) fn bands(self, matrix: &MatrixEntry) -> Vec<Band> {
        match (self, matrix.role) {
            (Self::Packed, Role::Plain | Role::Router) | (Self::Int8, Role::Plain) => matrix.cut(TILE_BYTES),
            _ => Vec::new(),
        }
    }

    /// `None` if the band is better left as it is.
    pub(crate) fn encode(self, bf16: &[u8]) -> Option<Vec<u8>> {
        let encoded = if self == Self::Int8 { int8::encode(bf16)? } else { packed::encode(bf16).0 };
        // With more escapes than this leaves room for, a packed band is also slower.
        (encoded.len() <= bf16.len() / 5 * 4).then_some(encoded)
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
    pub(crate) fn band_name(self, span: &Span) -> String {
        format!("{}/{}/{}-{}", self.name(), span.file, span.offset, span.range().end)
    }

    pub(crate) fn parse_band_name(name: &str) -> Option<(Self, &str, Range<u64>)> {
        let (form, rest) = name.split_once('/')?;
        let (shard, range) = rest.rsplit_once('/')?;
        let (start, end) = range.split_once('-')?;
        Some((Self::converted_named(form)?, shard, start.parse().ok()?..end.parse().ok()?))
    }

    /// A published band as this form has it, in so many bytes.
    pub(crate) fn converted(self, band: Band, len: usize) -> Option<Band> {
        let format = self.format(&band.span, len)?;
        Some(Band { span: Span { file: self.band_name(&band.span).into(), offset: 0, len }, format, ..band })
    }
}

impl Model {
    /// With the spine that a conversion would probably give. Only the synthetic source can be read so.
    pub(crate) fn with_usual_spine(mut self, form: SpineForm) -> Self {
        for matrix in &mut Arc::make_mut(&mut self.catalog).matrices {
            let usual = |band: Band| {
                let len = form.usual_len(&band.span);
                form.converted(band, len)
            };
            matrix.converted = form.bands(matrix).into_iter().filter_map(usual).collect();
        }
        Self { spine: form, ..self }
    }
}
