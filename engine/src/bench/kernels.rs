//! The matrix kernels alone, on seeded weights in a model's shapes.

use super::hardware::FORMS;
use super::probe::Probe;
use super::{Measurement, medians};
use crate::backend::seeded::Seeded;
use crate::backend::{Format, Job, Tensor};
use crate::checkpoint::Config;
use crate::error::{Error, Result};

const MANY_ROWS: usize = 512;
/// Of a matrix of the spine, and of each expert, which a prompt of 3,584 tokens gives the last on average.
const SPINE_ROWS: [usize; 6] = [1, 4, 8, 16, 24, MANY_ROWS];
const EXPERT_ROWS: [usize; 6] = [1, 4, 8, 16, 24, 64];

/// Weights that fill a probe's pool, and the work that uses one copy of them.
pub struct Kernel<'a> {
    name: String,
    rows: usize,
    pub bytes: usize,
    pub operations: usize,
    copies: usize,
    work: Box<dyn Fn(usize) + 'a>,
}

impl Kernel<'_> {
    pub fn seconds(&self, probe: &Probe) -> Result<f64> {
        probe.time(|turn| (self.work)(turn % self.copies * self.bytes))
    }
}

fn counted(rows: usize) -> String {
    format!("{rows} row{}", if rows == 1 { "" } else { "s" })
}

impl Probe {
    pub fn kernels(&self, config: &Config, rounds: usize) -> Result<Vec<Measurement>> {
        let outputs = (config.kda.num_heads * config.kda.head_dim).min(self.pool_bytes / (2 * config.hidden_size));
        let mut measurements = Vec::new();
        for form in FORMS {
            let matrix = self.matrix(form.usual_format(0), outputs, config.hidden_size)?;
            let mut kernels = SPINE_ROWS.map(|rows| matrix.kernel(rows));
            kernels[SPINE_ROWS.len() - 1].name += match self.backend.info().is_approximate() {
                true => ", in 16 bits",
                false => matrix.check_bits().map(|()| ", same bits")?,
            };
            measurements.extend(self.against_limits(kernels, rounds)?);
        }
        let experts = self.experts(config)?;
        measurements.extend(self.against_limits(EXPERT_ROWS.map(|rows| experts.kernel(rows)), rounds)?);
        Ok(measurements)
    }

    /// For kernels on the same weights. Each is timed in turn with a plain read of those, and with the peak.
    fn against_limits(&self, kernels: [Kernel; 6], rounds: usize) -> Result<Vec<Measurement>> {
        let Kernel { bytes, copies, .. } = kernels[0];
        let [read, peak, seconds @ ..] = medians::<8>(rounds, || {
            let read = self.time(|turn| self.backend.plain_read(&self.pool.after(turn % copies * bytes), bytes));
            let all = [read, self.peak()].into_iter().chain(kernels.iter().map(|kernel| kernel.seconds(self)));
            Ok(all.collect::<Result<Vec<_>>>()?.try_into().expect("there are eight"))
        })?;
        let measurements = kernels.into_iter().zip(seconds).map(|(Kernel { name, rows, operations, .. }, seconds)| {
            let arithmetic = operations as f64 / peak;
            let (least, limited_by) = if read > arithmetic { (read, "plain read") } else { (arithmetic, "f32 peak") };
            let (amount, unit) =
                if rows > 24 { (operations as f64 / 1e12, "TFLOP/s") } else { (bytes as f64 / 1e9, "GB/s") };
            Measurement::new(name, amount / seconds, amount / least, unit, limited_by)
        });
        Ok(measurements.collect())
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

    /// As many as a token uses in a layer. It replaces what the pool held.
    pub fn experts<'a>(&'a self, config: &'a Config) -> Result<Experts<'a>> {
        let expert = Seeded::new(3)
            .matrix(config.expert_format(), config.moe_intermediate_size, config.expert_width())
            .repeat(3);
        let count = config.num_experts_per_token.min(self.pool_bytes / expert.len());
        Ok(Experts { probe: self, config, count, each: expert.len(), copies: self.fill(&expert)? / count })
    }
}

pub struct Experts<'a> {
    probe: &'a Probe,
    config: &'a Config,
    count: usize,
    /// In bytes.
    each: usize,
    copies: usize,
}

impl<'a> Experts<'a> {
    /// With the activation between their matrices, and so many rows for each.
    pub fn kernel(&self, rows: usize) -> Kernel<'a> {
        let Self { probe: Probe { backend, pool, .. }, config, count, each, copies } = *self;
        let width = config.expert_width();
        let inputs = Seeded::new(4).tensor(&**backend, count * rows, width, 1.0);
        let outputs = backend.tensor(count * rows, width);
        let work = move |offset| {
            let experts: Vec<_> = (0..count).map(|i| (offset + i * each, i * rows..(i + 1) * rows)).collect();
            crate::weights::run_experts(&**backend, config, &pool.buffer, &experts, &inputs, &outputs);
        };
        Kernel {
            name: format!("{}, {count} experts, {}", config.expert_format().name(), counted(rows)),
            rows,
            bytes: count * each,
            operations: 6 * count * rows * width * config.moe_intermediate_size,
            copies,
            work: Box::new(work),
        }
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
        Kernel {
            name: format!("{} [{outputs}, {depth}], {}", self.format.name(), counted(rows)),
            rows,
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
