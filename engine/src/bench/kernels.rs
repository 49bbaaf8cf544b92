//! The matrix kernels alone, on seeded weights in a model's shapes.

use super::probe::Probe;
use super::{Measurement, medians};
use crate::backend::seeded::Seeded;
use crate::backend::{Format, Job, Tensor};
use crate::checkpoint::Config;
use crate::error::{Error, Result};

const MANY_ROWS: usize = 512;

/// Weights that fill a probe's pool, and the work that uses one copy of them.
pub struct Kernel<'a> {
    name: String,
    pub bytes: usize,
    pub operations: usize,
    copies: usize,
    work: Box<dyn Fn(usize) + 'a>,
}

impl Kernel<'_> {
    pub fn seconds(&self, probe: &Probe) -> Result<f64> {
        probe.time(|turn| (self.work)(turn % self.copies * self.bytes))
    }

    fn against_read(self, probe: &Probe, rounds: usize) -> Result<Measurement> {
        let read = |turn| probe.backend.plain_read(&probe.pool.after(turn % self.copies * self.bytes), self.bytes);
        let seconds = medians(rounds, || Ok([self.seconds(probe)?, probe.time(read)?]))?;
        let [result, limit] = seconds.map(|seconds| self.bytes as f64 / seconds / 1e9);
        Ok(Measurement::new(self.name, result, limit, "GB/s", "plain read"))
    }
}

impl Probe {
    pub fn kernels(&self, config: &Config, format: Format, rounds: usize) -> Result<Vec<Measurement>> {
        let outputs = (config.kda.num_heads * config.kda.head_dim).min(self.pool_bytes / (2 * config.hidden_size));
        let matrix = self.matrix(format, outputs, config.hidden_size)?;
        let one = matrix.kernel(1).against_read(self, rounds)?;
        let many = matrix.kernel(MANY_ROWS);
        let [result, limit] =
            medians(rounds, || Ok([many.operations as f64 / many.seconds(self)? / 1e12, self.peak()? / 1e12]))?;
        let name = match self.backend.info().is_approximate() {
            true => many.name + ", in 16 bits",
            false => matrix.check_bits().map(|()| many.name + ", same bits")?,
        };
        let many = Measurement::new(name, result, limit, "TFLOP/s", "f32 peak");
        Ok(vec![one, many, self.experts(config)?.against_read(self, rounds)?])
    }

    /// It replaces what the pool held.
    pub fn matrix(&self, format: Format, outputs: usize, depth: usize) -> Result<Matrix<'_>> {
        let mut data = Seeded::new(2);
        let weights = data.matrix(format, outputs, depth);
        let format = format.sized(outputs * depth, weights.len()).expect("it was just encoded");
        let x = data.tensor(&*self.backend, MANY_ROWS, depth, 1.0);
        let y = self.backend.tensor(MANY_ROWS, outputs);
        Ok(Matrix { probe: self, format, bytes: weights.len(), copies: self.fill(&weights)?, x, y })
    }

    /// One layer's experts for one row, with the activation between their matrices. It replaces what the pool held.
    pub fn experts<'a>(&'a self, config: &'a Config) -> Result<Kernel<'a>> {
        let backend = &*self.backend;
        let mut data = Seeded::new(3);
        let format = config.expert_format();
        let width = config.expert_width();
        let inner = config.moe_intermediate_size;
        let expert = data.matrix(format, inner, width).repeat(3);
        let each = expert.len();
        let count = config.num_experts_per_token.min(self.pool_bytes / expert.len());
        let inputs = data.tensor(backend, count, width, 1.0);
        let outputs = backend.tensor(count, width);
        let work = move |offset| {
            let experts: Vec<_> = (0..count).map(|i| (offset + i * each, i..i + 1)).collect();
            crate::weights::run_experts(backend, config, &self.pool.buffer, &experts, &inputs, &outputs);
        };
        Ok(Kernel {
            name: format!("{}, {count} experts, 1 row", format.name()),
            bytes: count * each,
            operations: 6 * count * width * inner,
            copies: self.fill(&expert)? / count,
            work: Box::new(work),
        })
    }
}

pub struct Matrix<'a> {
    probe: &'a Probe,
    format: Format,
    bytes: usize,
    copies: usize,
    x: Tensor,
    y: Tensor,
}

impl Matrix<'_> {
    fn multiply(&self, weights: usize, first: usize, rows: usize) {
        let job = Job { weights, x_row: first, y_row: first, rows };
        self.probe.backend.matmul(&self.x, &self.probe.pool.buffer, self.format, &[job], &self.y);
    }

    pub fn kernel(&self, rows: usize) -> Kernel<'_> {
        let outputs = self.y.width;
        let depth = self.x.width;
        let plural = if rows == 1 { "" } else { "s" };
        Kernel {
            name: format!("{} [{outputs}, {depth}], {rows} row{plural}", self.format.name()),
            bytes: self.bytes,
            operations: 2 * rows * outputs * depth,
            copies: self.copies,
            work: Box::new(move |weights| self.multiply(weights, 0, rows)),
        }
    }

    fn check_bits(&self) -> Result<()> {
        self.multiply(0, 0, MANY_ROWS);
        let together = self.probe.backend.read(&self.y)?;
        (0..MANY_ROWS).for_each(|row| self.multiply(0, row, 1));
        let alone = self.probe.backend.read(&self.y)?;
        if alone.iter().zip(together).any(|(alone, together)| alone.to_bits() != together.to_bits()) {
            return Err(Error::Device("the many-row kernel gave other bits than the one-row kernel".into()));
        }
        Ok(())
    }
}
