//! Holds every operation of a back end to a twin, and to itself when the rows are cut into pieces.
//! A GPU must pass this at start-up; the property tests run it with random shapes.

use std::ops::Range;
use std::rc::Rc;

use super::formats::packed;
use super::seeded::{Seeded, place};
use super::*;

#[derive(Clone, Debug)]
pub struct Shapes {
    /// The rows are cut into pieces of these sizes.
    pub pieces: Vec<usize>,
    pub width: usize,
    pub outputs: usize,
    /// The depths of MXFP4 products.
    pub expert_widths: [usize; 2],
    pub heads: usize,
    pub head_dim: usize,
    pub experts: usize,
    pub chosen: usize,
    /// The forms of the spine to try beside BF16.
    pub converted: Vec<Format>,
}

/// The first operation that fails, and how.
pub fn check(backend: &dyn Backend, twin: &dyn Backend, shapes: &Shapes, seed: u64) -> Result<Option<String>> {
    let count = shapes.pieces.iter().sum();
    let is_exact = !backend.info().is_approximate();
    let converted = shapes.converted.iter().map(|format| if *format == Format::Int8 { &INT8 } else { &PACKED });
    for &(name, operation) in OPERATIONS.iter().chain(converted) {
        let run_with = |backend, pieces, operation: Operation| {
            let y = operation(&mut Trial { backend, shapes, count, pieces, data: Seeded::new(seed) })?;
            backend.read(&y)
        };
        let (run, whole) = (|backend, pieces| run_with(backend, pieces, operation), [count]);
        let (expected, together, apart) = (run(twin, &whole)?, run(backend, &whole)?, run(backend, &shapes.pieces)?);
        // Rounding both operands to f16 moves a sum of about 1 by some 4e-4.
        let tolerance = if is_exact { 1e-4 } else { 3e-2 };
        let is_close = |(ours, twins): (&f32, &f32)| (ours - twins).abs() <= tolerance * (twins.abs() + 0.1);
        if !together.iter().zip(&expected).all(is_close) {
            return Ok(Some(format!("{name} differs from its CPU twin")));
        }
        if is_exact && together.iter().zip(&apart).any(|(a, b)| a.to_bits() != b.to_bits()) {
            return Ok(Some(format!("{name} gives a row other bits in other company")));
        }
        if name == PACKED.0 && run_with(backend, &whole, |trial| trial.escaping(false))? != together {
            return Ok(Some(format!("{name} gives other bits than BF16")));
        }
    }
    Ok(None)
}

type Operation = fn(&mut Trial) -> Result<Rows>;

const OPERATIONS: &[(&str, Operation)] = &[
    ("the BF16 product", |trial| trial.matmul(Format::Bf16, trial.shapes.width)),
    ("the BF16 product of whole steps", |trial| trial.matmul(Format::Bf16, 1024)),
    ("the MXFP4 product into an expert", |trial| trial.matmul(Format::Mxfp4, trial.shapes.expert_widths[0])),
    ("the MXFP4 product out of an expert", |trial| trial.matmul(Format::Mxfp4, trial.shapes.expert_widths[1])),
    ("the product by head", |trial| trial.product_by_head(false)),
    ("the transposed product by head", |trial| trial.product_by_head(true)),
    ("attention", |trial| trial.attention()),
    ("the norm", |trial| trial.norm()),
    ("an elementwise function", |trial| trial.pairwise()),
    ("the rotation", |trial| trial.rotate()),
    ("the sum of experts", |trial| trial.gather()),
    ("the mixture of residuals", |trial| trial.mix_residuals()),
    ("the convolution", |trial| trial.convolve()),
    ("the delta rule", |trial| trial.delta_rule(Some(-5.0))),
    ("the unbounded delta rule", |trial| trial.delta_rule(None)),
    ("routing", |trial| trial.route()),
];

const PACKED: (&str, Operation) = ("the packed product", |trial| trial.escaping(true));
const INT8: (&str, Operation) = ("the int8 product", |trial| trial.matmul(Format::Int8, trial.shapes.width));

struct Trial<'a> {
    backend: &'a dyn Backend,
    shapes: &'a Shapes,
    count: usize,
    pieces: &'a [usize],
    data: Seeded,
}

impl Trial<'_> {
    fn random(&mut self, count: usize, width: usize, largest: f32) -> Rows {
        self.data.rows(self.backend, count, width, largest)
    }

    /// Rows that start inside a wider buffer, as most operands do.
    fn input(&mut self, width: usize, largest: f32) -> Rows {
        self.random(self.count, width + 8, largest).columns(4..width + 4)
    }

    /// Rows of this width, filled a piece at a time.
    fn output(&self, width: usize, mut fill: impl FnMut(Range<usize>, &Rows)) -> Result<Rows> {
        let (y, mut first) = (self.backend.rows(self.count, width), 0);
        for piece in self.pieces {
            fill(first..first + piece, &y.rows(first..first + piece));
            first += piece;
        }
        Ok(y)
    }

    /// Brings weights to the kernels by the way that a model's come, so that a card's copies are checked too.
    fn deliver(&self, weights: &[u8]) -> Result<Place> {
        let (host, bytes) = (place(self.backend, weights)?, weights.len().next_multiple_of(16));
        if self.backend.info().memory.kernels_tier() == Tier::Host {
            return Ok(host);
        }
        let card = Place { slab: Rc::new(self.backend.slab(host.offset + bytes, Tier::Device)?), offset: host.offset };
        self.backend.send(&host, &card, bytes)()?;
        Ok(card)
    }

    fn matmul(&mut self, format: Format, depth: usize) -> Result<Rows> {
        let weights = self.data.matrix(format, self.shapes.outputs, depth);
        self.multiply(format, &weights, depth)
    }

    /// A matrix with scattered zeros, whose units escape when it is packed.
    fn escaping(&mut self, is_packed: bool) -> Result<Rows> {
        let Shapes { outputs, width, .. } = *self.shapes;
        let mut weights = self.data.matrix(Format::Bf16, outputs, width);
        weights.chunks_mut(2 * 149).for_each(|stretch| stretch[..2].fill(0));
        match packed::encode(&weights) {
            (packed, escapes) if is_packed => self.multiply(Format::Packed { escapes }, &packed, width),
            _ => self.multiply(Format::Bf16, &weights, width),
        }
    }

    fn multiply(&mut self, format: Format, weights: &[u8], depth: usize) -> Result<Rows> {
        let (x, outputs, weights) = (self.input(depth, 1.0), self.shapes.outputs, self.deliver(weights)?);
        self.output(outputs, |rows, y| {
            let job = Job { weights: weights.offset, x_row: rows.start, y_row: 0, rows: rows.len() };
            self.backend.matmul(&x, &weights.slab, format, &[job], y);
        })
    }

    fn product_by_head(&mut self, transposed: bool) -> Result<Rows> {
        let Shapes { heads, head_dim, width, .. } = *self.shapes;
        let (depth, outputs) = if transposed { (head_dim, width) } else { (width, head_dim) };
        let x = self.input(heads * depth, 1.0);
        let weights = self.data.matrix(Format::Bf16, heads * head_dim, width);
        let weights = self.deliver(&weights)?;
        self.output(heads * outputs, |rows, y| {
            self.backend.product(Product {
                x: &x.rows(rows).columns(0..depth),
                w: Factor::Bf16 { place: &weights, width },
                y: &y.columns(0..outputs),
                transposed,
                accumulate: false,
                groups: Groups { count: heads, x_step: depth, w_step: head_dim * width, y_step: outputs },
            });
        })
    }

    /// Two pages: an earlier one that every row sees, and the rows' own.
    fn attention(&mut self) -> Result<Rows> {
        let (backend, Shapes { heads, head_dim: dim, outputs: earlier, .. }) = (self.backend, self.shapes.clone());
        let queries = self.random(self.count, heads * dim, 2.0);
        let (earlier, own) = (self.random(earlier, dim, 2.0), self.input(dim, 2.0));
        self.output(heads * dim, |rows, y| {
            let pages = [earlier.clone(), own.rows(0..rows.end)].map(|page| [page.clone(), page]);
            let queries = queries.rows(rows).reshape(dim);
            attend(backend, &queries, &pages, Sight::Causal { heads }, (dim as f32).sqrt().recip(), &y.reshape(dim));
        })
    }

    fn norm(&mut self) -> Result<Rows> {
        let width = self.shapes.width;
        let (x, weight) = (self.input(width, 0.01), self.random(1, width, 2.0));
        self.output(width, |rows, y| self.backend.norm(&x.rows(rows), &weight, 1e-5, y))
    }

    /// Half of the arguments are large enough to break a careless tanh or exp.
    fn pairwise(&mut self) -> Result<Rows> {
        use Pairwise::*;
        let functions = [First, Add, Gate, Silu, Situ { gate_limit: 4.0, up_limit: 25.0 }, GeluTanh, Gelu];
        let width = self.shapes.outputs;
        let arguments = [3.0, 3000.0].map(|largest| [self.input(width, largest), self.input(width, largest)]);
        self.output(2 * functions.len() * width, |rows, y| {
            let cases = functions.iter().flat_map(|function| arguments.iter().map(move |pair| (*function, pair)));
            for (index, (function, [a, b])) in cases.enumerate() {
                let y = y.columns(index * width..(index + 1) * width);
                self.backend.pairwise(function, &a.rows(rows.clone()), &b.rows(rows.clone()), &y);
            }
        })
    }

    fn rotate(&mut self) -> Result<Rows> {
        let [x, turns] = [(); 2].map(|()| self.input(self.shapes.head_dim, 1.0));
        self.output(x.width, |rows, y| {
            self.backend.pairwise(Pairwise::Rotate, &x.rows(rows.clone()), &turns.rows(rows), y)
        })
    }

    fn gather(&mut self) -> Result<Rows> {
        let (x, chosen) = (self.input(self.shapes.outputs, 1.0), self.shapes.chosen);
        let weights = self.data.floats(self.count * chosen, 1.0).into_iter();
        let picks: Vec<_> = weights.map(|weight| Pick { row: self.data.below(x.count) as u32, weight }).collect();
        self.output(x.width, |rows, y| self.backend.gather(&x, &picks[rows.start * chosen..rows.end * chosen], y))
    }

    fn mix_residuals(&mut self) -> Result<Rows> {
        let width = self.shapes.width;
        let (blocks, running) = (self.input(self.shapes.heads * width, 1.0), self.input(width, 0.01));
        let scorer = self.random(2, width, 2.0 / (width as f32).sqrt().sqrt());
        self.output(width, |rows, y| {
            self.backend.mix_residuals(&blocks.rows(rows.clone()), &running.rows(rows), &scorer, 1e-5, y);
        })
    }

    fn convolve(&mut self) -> Result<Rows> {
        let width = self.shapes.outputs;
        let (x, taps, mut history) = (self.input(width, 2.0), self.random(width, 4, 1.0), self.random(3, width, 2.0));
        self.output(width, |rows, y| {
            let next_history = &self.backend.rows(3, width);
            self.backend.convolve(Convolution { x: &x.rows(rows), history: &history, taps: &taps, y, next_history });
            history = next_history.clone();
        })
    }

    fn delta_rule(&mut self, lower_bound: Option<f32>) -> Result<Rows> {
        let (heads, dim) = (self.shapes.heads, self.shapes.head_dim);
        let inner = heads * dim;
        let (qkv, forget, beta) = (self.input(3 * inner, 2.0), self.input(inner, 8.0), self.input(heads, 3.0));
        let (bias, log_rate) = (self.random(1, inner, 4.0), self.random(1, heads, 1.0));
        let mut state = self.random(inner, dim, 1.0);
        self.output(inner, |rows, y| {
            let [qkv, forget, beta] = &[&qkv, &forget, &beta].map(|input| input.rows(rows.clone()));
            let (bias, log_rate, epsilon, next_state) = (&bias, &log_rate, 1e-6, &self.backend.rows(inner, dim));
            let rule =
                DeltaRule { qkv, forget, beta, bias, log_rate, lower_bound, epsilon, state: &state, y, next_state };
            self.backend.delta_rule(rule);
            state = next_state.clone();
        })
    }

    /// The logits take few values, so that there are exact ties and no near ones.
    fn route(&mut self) -> Result<Rows> {
        let experts = self.shapes.experts;
        let logits: Vec<_> = self.data.floats(self.count * experts, 3.0).into_iter().map(f32::round).collect();
        let bias: Vec<_> = (0..experts).map(|_| 0.1 * self.data.below(3) as f32).collect();
        let (logits, bias) = (self.backend.upload(&logits, experts), self.backend.upload(&bias, experts));
        self.output(2 * self.shapes.chosen, |rows, y| self.backend.route(&logits.rows(rows), &bias, 2.5, y))
    }
}
