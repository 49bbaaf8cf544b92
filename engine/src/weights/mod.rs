//! Gets each weight into memory that kernels can read, just in time, within a plan.

mod cache;
mod catalog;
mod experts;
mod machine;
mod movers;
mod plan;
mod pool;
mod shelves;
mod spine;
mod supply;
#[cfg(test)]
mod tests;
mod work;

use std::rc::Rc;
use std::sync::Arc;

pub use catalog::{Band, Catalog, ExpertSet, Loader, Matrix, MatrixEntry, Role, Vector};
pub use experts::Batch;
pub use machine::Machine;
use moonwell_storage::{Source, parallel};
pub use movers::Traffic;
pub use plan::{Plan, RequestMemory};
#[cfg(test)]
pub use supply::room_for;
pub use work::Footprint;

use self::experts::Experts;
use self::spine::Spine;
use self::supply::Supply;
use crate::backend::{Backend, Rows};
use crate::checkpoint::{Dtype, Span};
use crate::error::Result;

pub struct Weights {
    pub spine: Spine,
    pub experts: Experts,
    vectors: Vec<Rows>,
    supply: Rc<Supply>,
}

impl Weights {
    /// Allocates all that the plan has for weights, and reads only the vectors.
    pub fn new(backend: Rc<dyn Backend>, source: Arc<dyn Source>, catalog: Arc<Catalog>, plan: &Plan) -> Result<Self> {
        backend.keep_spare(plan.work.spare_bytes);
        let supply = Rc::new(Supply::new(backend, source.clone())?);
        let mut vectors = Vec::new();
        for entries in catalog.vectors.chunks(256) {
            let values = parallel::map(source.parallelism(), entries, |entry| {
                let parts = entry.parts.iter().map(|(span, dtype)| floats(span, *dtype, Source::read, &*source));
                parts.collect::<Result<Vec<_>>>().map(|parts| parts.concat())
            })?;
            vectors
                .extend(entries.iter().zip(values).map(|(entry, values)| supply.backend.upload(&values, entry.width)));
            supply.movers.count(entries.iter().flat_map(|entry| &entry.parts).map(|(span, _)| span.len).sum());
        }
        let (spine, experts) = (Spine::new(supply.clone(), plan)?, Experts::new(supply.clone(), catalog, plan)?);
        Ok(Self { spine, experts, vectors, supply })
    }

    pub fn vector(&self, vector: Vector) -> &Rows {
        &self.vectors[vector.0]
    }

    /// Some rows of a BF16 table that stays in storage.
    pub fn look_up(&self, table: &Span, width: usize, rows: &[u32]) -> Result<Rows> {
        let source = &*self.supply.source;
        let values = parallel::map(source.parallelism(), rows, |&row| {
            let start = row as usize * 2 * width;
            floats(&table.part(start..start + 2 * width), Dtype::BF16, Source::read_hot, source)
        })?;
        self.supply.movers.count(rows.len() * 2 * width);
        Ok(self.supply.backend.upload(&values.concat(), width))
    }

    /// All of a BF16 tensor that stays in storage.
    pub fn rows(&self, tensor: &Span, width: usize) -> Result<Rows> {
        self.supply.movers.count(tensor.len);
        Ok(self.supply.backend.upload(&floats(tensor, Dtype::BF16, Source::read, &*self.supply.source)?, width))
    }

    pub fn traffic(&self) -> Traffic {
        self.supply.movers.traffic()
    }
}

fn floats<S: Source + ?Sized>(
    span: &Span,
    dtype: Dtype,
    read: fn(&S, &str, u64, &mut [u8]) -> moonwell_storage::Result<()>,
    source: &S,
) -> Result<Vec<f32>> {
    let mut bytes = vec![0; span.len];
    read(source, &span.file, span.offset, &mut bytes)?;
    Ok(match dtype {
        Dtype::F32 => bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
        _ => bytes.as_chunks().0.iter().map(|bytes| half::bf16::from_le_bytes(*bytes).to_f32()).collect(),
    })
}
