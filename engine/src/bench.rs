//! Measurements for `moonwell bench`, which alone may call this. Each result is taken in turn with its limit, and is
//! the median of several rounds.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::synthetic::{Synthetic, place};
use crate::backend::{Backend, Format, Job, Memory, Place, Tier};
use crate::checkpoint::Config;
use crate::engine::{open_backend, shapes};
use crate::error::{Error, Result};
use crate::{Engine, Event, Model, Prompt, Request, Settings, Stats};

/// Weights are used in rotation over this many bytes, so that no cache holds them.
const ROTATION: usize = 1 << 30;
/// A GPU needs this long to reach its full speed, and its read-back is small beside this.
const WARM_UP: Duration = Duration::from_millis(400);
const SAMPLE: Duration = Duration::from_millis(60);
const MANY_ROWS: usize = 512;

#[derive(Clone, Debug, serde::Serialize)]
pub struct Measurement {
    pub name: String,
    pub result: f64,
    pub limit: f64,
    pub unit: &'static str,
    pub limited_by: &'static str,
}

pub struct Bench {
    model: Arc<Model>,
    settings: Settings,
    rounds: usize,
    backend: Rc<dyn Backend>,
    /// Seeded weights, which are also what the plain read reads.
    pool: Place,
    pool_bytes: usize,
    pub warnings: Vec<String>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The medians of what `round` returns.
fn medians<const N: usize>(rounds: usize, round: impl FnMut(usize) -> Result<[f64; N]>) -> Result<[f64; N]> {
    let samples = (0..rounds.max(1)).map(round).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| median(samples.iter().map(|sample| sample[index]).collect())))
}

impl Bench {
    pub fn new(model: Arc<Model>, settings: &Settings, rounds: usize) -> Result<Self> {
        settings.check()?;
        let mut warnings = Vec::new();
        let backend = open_backend(&shapes(&model.config), settings, &mut warnings)?;
        let tier = if matches!(backend.info().memory, Memory::Discrete(_)) { Tier::Device } else { Tier::Host };
        let pool_bytes = ROTATION.min(backend.info().largest_buffer);
        let pool = Place { slab: Rc::new(backend.slab(pool_bytes, tier)?), offset: 0 };
        backend.keep_spare(ROTATION);
        let bench = Self { model, settings: settings.clone(), rounds, backend, pool, pool_bytes, warnings };
        bench.fill(&Synthetic::new(1).matrix(Format::Bf16, 1024, 4096))?;
        Ok(bench)
    }

    pub fn device(&self) -> &str {
        &self.backend.info().name
    }

    /// The matrix kernels alone, on seeded weights in the model's shapes.
    pub fn kernels(&self) -> Result<Vec<Measurement>> {
        let config = &self.model.config;
        let mut measurements = self.spine_kernels(config)?;
        measurements.push(self.expert_kernels(config)?);
        Ok(measurements)
    }

    fn spine_kernels(&self, config: &Config) -> Result<Vec<Measurement>> {
        let (backend, mut data, depth) = (&*self.backend, Synthetic::new(2), config.hidden_size);
        let outputs = (config.kda.num_heads * config.kda.head_dim).min(self.pool_bytes / (2 * depth));
        let bytes = 2 * outputs * depth;
        let copies = self.fill(&data.matrix(Format::Bf16, outputs, depth))?;
        let (x, y) = (data.rows(backend, MANY_ROWS, depth, 1.0), backend.rows(MANY_ROWS, outputs));
        let multiply = |copy: usize, first, rows| {
            let job = Job { weights: copy % copies * bytes, x_row: first, y_row: first, rows };
            backend.matmul(&x, &self.pool.slab, Format::Bf16, &[job], &y);
        };
        let one =
            self.against_read(format!("BF16 [{outputs}, {depth}], 1 row"), bytes, copies, |turn| multiply(turn, 0, 1))?;

        let operations = 2.0 * (MANY_ROWS * outputs * depth) as f64;
        let [result, limit] = medians(self.rounds, |round| {
            Ok([operations / self.time(round, |turn| multiply(turn, 0, MANY_ROWS))? / 1e12, self.peak(round)? / 1e12])
        })?;
        let together = backend.read(&y)?;
        (0..MANY_ROWS).for_each(|row| multiply(0, row, 1));
        if backend.read(&y)?.iter().zip(together).any(|(alone, together)| alone.to_bits() != together.to_bits()) {
            return Err(Error::Device("the many-row kernel gave other bits than the one-row kernel".into()));
        }
        let name = format!("BF16 [{outputs}, {depth}], {MANY_ROWS} rows, same bits");
        Ok(vec![one, Measurement { name, result, limit, unit: "TFLOP/s", limited_by: "f32 peak" }])
    }

    /// One layer's experts for one row, with the activation between their matrices.
    fn expert_kernels(&self, config: &Config) -> Result<Measurement> {
        let (backend, mut data, format) = (&*self.backend, Synthetic::new(3), config.expert_format());
        let (width, inner) = (config.expert_width(), config.moe_intermediate_size);
        let expert = [(inner, width), (width, inner), (inner, width)].map(|(a, b)| data.matrix(format, a, b)).concat();
        let count = config.num_experts_per_token.min(self.pool_bytes / expert.len());
        let copies = self.fill(&expert)? / count;
        let inputs = data.rows(backend, count, width, 1.0);
        let outputs = backend.rows(count, width);
        self.against_read(
            format!("{format:?}, {count} experts, 1 row").replace("Mxfp4", "MXFP4"),
            count * expert.len(),
            copies,
            |turn| {
                let experts: Vec<_> =
                    (0..count).map(|i| ((turn % copies * count + i) * expert.len(), i..i + 1)).collect();
                crate::model::run_experts(backend, config, &self.pool.slab, &experts, &inputs, &outputs);
            },
        )
    }

    /// Decoding and prefill through the whole engine, with the weights already loaded as far as they fit.
    pub fn model(&self, prompt: usize, decoded: usize) -> Result<(String, Vec<Measurement>)> {
        let mut settings = self.settings.clone();
        (settings.context, settings.sweep_rows) = (Some(prompt.max(decoded) + 2), settings.sweep_rows.or(Some(prompt)));
        let engine = Engine::start(self.model.clone(), &settings)?;
        let mut data = Synthetic::new(4);
        let tokens: Vec<_> = (0..prompt).map(|_| data.below(self.model.config.vocab_size) as u32).collect();
        let generate = |tokens: &[u32], count| -> Result<Stats> {
            let request =
                Request { max_tokens: Some(count), is_endless: true, ..Request::new(Prompt::raw(tokens.into())) };
            let (mut reply, mut arrivals) = (engine.submit(request)?, Vec::new());
            loop {
                match reply.wait()? {
                    Event::Token(_) => arrivals.push(Instant::now()),
                    // From token to token, so that sampling counts too.
                    Event::Finished(_, stats) => {
                        return Ok(Stats { decode: arrivals[count - 1] - arrivals[0], ..stats });
                    }
                    _ => {}
                }
            }
        };
        generate(&tokens, 1)?;
        generate(&tokens[..1], decoded + 1)?;

        let (catalog, config) = (&self.model.catalog, &self.model.config);
        let spine: usize = catalog.matrices.iter().map(|matrix| matrix.span.len).sum();
        let experts = catalog.experts.len() * config.num_experts_per_token;
        let token_bytes = (spine + experts * catalog.expert_bytes) as f64;
        // Only the last row goes through the head.
        let head = config.vocab_size * config.hidden_size;
        let row_weights = spine / 2 - head + experts * 3 * config.expert_width() * config.moe_intermediate_size;
        let row_operations = 2.0 * (row_weights as f64 + head as f64 / prompt as f64);

        let mut bytes_read = 0;
        let [decode, memory, prefill, peak] = medians(self.rounds, |_| {
            let memory =
                self.pool_bytes as f64 / self.time(0, |_| self.backend.plain_read(&self.pool, self.pool_bytes))?;
            let decoding = generate(&tokens[..1], decoded + 1)?;
            let (peak, prefilling) = (self.peak(0)?, generate(&tokens, 1)?);
            bytes_read +=
                decoding.bytes_read + prefilling.bytes_read - (2 * config.hidden_size * (1 + decoded + prompt)) as u64;
            let rates =
                [decoded as f64 / decoding.decode.as_secs_f64(), prompt as f64 / prefilling.prefill.as_secs_f64()];
            Ok([rates[0], memory / token_bytes, rates[1], peak / row_operations])
        })?;
        let residence = if bytes_read == 0 { "all resident" } else { "partly from storage" };
        let rate = |name, result, limit, limited_by| Measurement { name, result, limit, unit: "tokens/s", limited_by };
        let measurements = vec![
            rate(format!("decode, {decoded} tokens, {residence}"), decode, memory, "plain read"),
            rate(format!("prefill, {prompt} tokens, {residence}"), prefill, peak, "f32 peak"),
        ];
        Ok((engine.setup().summary.clone(), measurements))
    }

    /// Fills the pool with copies of some weights, and returns how many fit.
    fn fill(&self, bytes: &[u8]) -> Result<usize> {
        let (source, copies) = (place(&*self.backend, bytes)?, self.pool_bytes / bytes.len());
        (0..copies).for_each(|copy| self.backend.transfer(&source, &self.pool.after(copy * bytes.len()), bytes.len()));
        self.backend.finish().map(|()| copies)
    }

    fn against_read(&self, name: String, bytes: usize, copies: usize, kernel: impl Fn(usize)) -> Result<Measurement> {
        let read = |turn| self.backend.plain_read(&self.pool.after(turn % copies * bytes), bytes);
        let seconds = medians(self.rounds, |round| Ok([self.time(round, &kernel)?, self.time(round, read)?]))?;
        let [result, limit] = seconds.map(|seconds| bytes as f64 / seconds / 1e9);
        Ok(Measurement { name, result, limit, unit: "GB/s", limited_by: "plain read" })
    }

    /// Operations a second.
    fn peak(&self, round: usize) -> Result<f64> {
        let mut operations = 0;
        let seconds = self.time(round, |_| operations = self.backend.peak())?;
        Ok(operations as f64 / seconds)
    }

    /// Seconds for one call, by the wall clock over many, so that the cost of launching them counts.
    fn time(&self, round: usize, mut work: impl FnMut(usize)) -> Result<f64> {
        let (begun, mut calls, mut turns) = (Instant::now(), 1, 0..);
        loop {
            let started = Instant::now();
            turns.by_ref().take(calls).for_each(&mut work);
            self.backend.finish()?;
            if started.elapsed() < SAMPLE {
                calls *= 2;
            } else if round > 0 || begun.elapsed() >= WARM_UP {
                return Ok(started.elapsed().as_secs_f64() / calls as f64);
            }
        }
    }
}
