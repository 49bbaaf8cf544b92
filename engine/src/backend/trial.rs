//! Running one operation on seeded operands.

use std::ops::Range;
use std::rc::Rc;

use super::check::{Operation, Shapes};
use super::formats::packed;
use super::seeded::{Seeded, slice};
use super::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    Whole,
    /// A call for each piece of the rows.
    Pieces,
    /// One matrix product, with a job for each piece.
    Jobs,
}

pub struct Trial<'a> {
    operation: Operation,
    shapes: &'a Shapes,
    seed: u64,
    /// A matrix product's, which take a while to make.
    weights: Vec<u8>,
}

/// BF16 with scattered zeros, whose units escape when it is packed.
fn escaping(shapes: &Shapes, depth: usize, seed: u64) -> Vec<u8> {
    let mut weights = Seeded::new(!seed).matrix(Format::Bf16, shapes.outputs, depth);
    weights.chunks_mut(2 * 149).for_each(|stretch| stretch[..2].fill(0));
    weights
}

impl<'a> Trial<'a> {
    pub fn new(operation: Operation, shapes: &'a Shapes, seed: u64) -> Self {
        let (operation, weights) = match operation {
            Operation::Matmul(Format::Packed { .. }, depth) => {
                let (weights, escapes) = packed::encode(&escaping(shapes, depth, seed));
                (Operation::Matmul(Format::Packed { escapes }, depth), weights)
            }
            Operation::Matmul(format, depth) => (operation, Seeded::new(!seed).matrix(format, shapes.outputs, depth)),
            _ => (operation, Vec::new()),
        };
        Self { operation, shapes, seed, weights }
    }

    /// For a packed product, the same one in BF16.
    pub fn unpacked(&self) -> Option<Self> {
        let Operation::Matmul(Format::Packed { .. }, depth) = self.operation else { return None };
        let weights = escaping(self.shapes, depth, self.seed);
        Some(Self { operation: Operation::Matmul(Format::Bf16, depth), weights, ..*self })
    }

    pub fn run(&self, backend: &dyn Backend, cut: Cut) -> Result<Vec<f32>> {
        use Elementwise::*;
        const SITU: Elementwise = Situ { gate_limit: 4.0, up_limit: 25.0 };
        let shapes = self.shapes;
        let count = shapes.pieces.iter().sum();
        let pieces = if cut == Cut::Whole { &[count][..] } else { &shapes.pieces };
        let mut run = Run { backend, shapes, count, pieces, data: Seeded::new(self.seed) };
        let y = match self.operation {
            Operation::Matmul(format, depth) => run.matmul(format, &self.weights, depth, cut),
            Operation::ChosenMatmul(format, depth) => run.matmul_chosen(format, depth),
            Operation::ProductByHead { transposed } => run.product_by_head(transposed),
            Operation::Attention => run.attention(),
            Operation::Norm(width) => run.norm(width),
            Operation::Widen => run.widen(),
            // Half of the arguments are large enough to break a careless tanh or exp.
            Operation::Elementwise => run.elementwise(&[First, Add, Gate, Silu, SITU, GeluTanh, Gelu], 3000.0),
            Operation::Activation => run.elementwise(&[Silu, SITU, Situ { gate_limit: 7.0, up_limit: 3.0 }], 40.0),
            Operation::Rotate => run.rotate(),
            Operation::Gather => run.gather(),
            Operation::MixResiduals => run.mix_residuals(),
            Operation::Convolve => run.convolve(),
            Operation::DeltaRule(lower_bound) => run.delta_rule(lower_bound),
            Operation::Route => run.route(),
            Operation::LayerNorm(width) => run.layer_norm(width),
            Operation::IndexScores(shape) => run.index_scores(shape),
            Operation::TopK(chosen) => run.top_k(chosen),
            Operation::ChosenAttention(chosen) => run.chosen_attention(chosen),
        };
        backend.read(&y?)
    }
}

struct Run<'a> {
    backend: &'a dyn Backend,
    shapes: &'a Shapes,
    count: usize,
    pieces: &'a [usize],
    data: Seeded,
}

impl Run<'_> {
    fn random(&mut self, count: usize, width: usize, largest: f32) -> Tensor {
        self.data.tensor(self.backend, count, width, largest)
    }

    /// Rows that start inside a wider buffer, as most operands do.
    fn input(&mut self, width: usize, largest: f32) -> Tensor {
        self.random(self.count, width + 8, largest).columns(4..width + 4)
    }

    /// Rows of this width, filled a piece at a time. They start as NaN, or what an earlier run left could pass for them.
    fn output(&self, width: usize, mut fill: impl FnMut(Range<usize>, &Tensor)) -> Result<Tensor> {
        let y = self.backend.upload(&vec![f32::NAN; self.count * width], width);
        let mut first = 0;
        for piece in self.pieces {
            fill(first..first + piece, &y.rows(first..first + piece));
            first += piece;
        }
        Ok(y)
    }

    /// Brings weights to the kernels by the way that a model's come, so that a device's copies are checked too.
    fn deliver(&self, weights: &[u8]) -> Result<WeightSlice> {
        let host = slice(self.backend, weights)?;
        let bytes = weights.len().next_multiple_of(16);
        if self.backend.info().memory.kernels_tier() == Tier::Host {
            return Ok(host);
        }
        let on_device = WeightSlice {
            buffer: Rc::new(self.backend.weight_buffer(host.offset + bytes, Tier::Device)?),
            offset: host.offset,
        };
        self.backend.send(&host, &on_device, bytes)()?;
        Ok(on_device)
    }

    fn matmul(&mut self, format: Format, weights: &[u8], depth: usize, cut: Cut) -> Result<Tensor> {
        let x = self.input(depth, 1.0);
        let weights = self.deliver(weights)?;
        let mut jobs = Vec::new();
        let y = self.output(self.shapes.outputs, |rows, _| {
            jobs.push(Job { weights: weights.offset, x_row: rows.start, y_row: rows.start, rows: rows.len() });
        })?;
        for jobs in jobs.chunks(if cut == Cut::Jobs { jobs.len() } else { 1 }) {
            self.backend.matmul(&x, &weights.buffer, format, jobs, &y);
        }
        Ok(y)
    }

    /// Three experts of two matrices each. They are given a row each, and then one row for all.
    fn matmul_chosen(&mut self, format: Format, depth: usize) -> Result<Tensor> {
        let outputs = 16;
        let matrices = [(); 6].map(|()| self.data.matrix(format, outputs, depth));
        let weights = self.deliver(&matrices.concat())?;
        let places = [3, 0, 5, 1, 4, 2].map(|index| Chosen::place(weights.offset + index * matrices[0].len()));
        let places = &self.backend.upload(&places, 3);
        let ids = &self.backend.upload(&[1.0, 2.0, 0.0], 3).columns(1..3);
        let [x, y] = [self.random(2, depth, 1.0), self.backend.upload(&vec![f32::NAN; 8 * outputs], outputs)];
        let chosen = Chosen { ids, places, buffer: &weights.buffer, format };
        self.backend.matmul_chosen(&x, chosen, &y.rows(0..4));
        self.backend.matmul_chosen(&x.rows(1..2), chosen, &y.rows(4..8));
        Ok(y)
    }

    fn product_by_head(&mut self, transposed: bool) -> Result<Tensor> {
        let Shapes { heads, head_dim, rank: width, .. } = *self.shapes;
        let (depth, outputs) = if transposed { (head_dim, width) } else { (width, head_dim) };
        let x = self.input(heads * depth, 1.0);
        let weights = self.data.matrix(Format::Bf16, heads * head_dim, width);
        let weights = self.deliver(&weights)?;
        self.output(heads * outputs, |rows, y| {
            self.backend.batched_gemm(BatchedGemm {
                x: &x.rows(rows).columns(0..depth),
                w: Factor::Bf16 { slice: &weights, width },
                y: &y.columns(0..outputs),
                transposed,
                accumulate: false,
                attending: 0,
                groups: Groups { count: heads, x_step: depth, w_step: head_dim * width, y_step: outputs },
            });
        })
    }

    /// Three pages: a full one and a short one that every row sees, and the rows' own.
    fn attention(&mut self) -> Result<Tensor> {
        let Shapes { heads, rank, page, .. } = *self.shapes;
        let queries = self.random(self.count, heads * rank, 2.0);
        let earlier = [page, page / 8 + 1].map(|positions| self.random(positions, rank, 2.0));
        let own = self.input(rank, 2.0);
        let scale = (rank as f32).sqrt().recip();
        self.output(heads * rank, |rows, y| {
            let pages = earlier.iter().cloned().chain([own.rows(0..rows.end)]);
            let pages: Vec<_> = pages.map(|page| [page.clone(), page]).collect();
            let queries = queries.rows(rows).reshape(rank);
            attend(self.backend, &queries, &pages, Mask::Causal { heads }, scale, &y.reshape(rank));
        })
    }

    fn norm(&mut self, width: usize) -> Result<Tensor> {
        let x = self.input(width, 0.01);
        let weight = self.random(1, width, 2.0);
        self.output(width, |rows, y| self.backend.norm(&x.rows(rows), &weight, 1e-5, y))
    }

    fn widen(&mut self) -> Result<Tensor> {
        let width = 2 * self.shapes.outputs;
        let bytes = self.data.matrix(Format::Bf16, self.count, width);
        self.output(width, |rows, y| self.backend.write_bf16(&bytes[2 * width * rows.start..2 * width * rows.end], y))
    }

    fn elementwise(&mut self, functions: &[Elementwise], largest: f32) -> Result<Tensor> {
        let width = self.shapes.outputs;
        let arguments = [3.0, largest].map(|largest| [self.input(width, largest), self.input(width, largest)]);
        self.output(2 * functions.len() * width, |rows, y| {
            let cases = functions.iter().flat_map(|function| arguments.iter().map(move |pair| (*function, pair)));
            for (index, (function, [a, b])) in cases.enumerate() {
                let y = y.columns(index * width..(index + 1) * width);
                self.backend.elementwise(function, &a.rows(rows.clone()), &b.rows(rows.clone()), &y);
            }
        })
    }

    fn rotate(&mut self) -> Result<Tensor> {
        let [x, turns] = [(); 2].map(|()| self.input(self.shapes.kda_dim, 1.0));
        self.output(x.width, |rows, y| {
            self.backend.elementwise(Elementwise::Rotate, &x.rows(rows.clone()), &turns.rows(rows), y)
        })
    }

    fn gather(&mut self) -> Result<Tensor> {
        let x = self.input(self.shapes.outputs, 1.0);
        let chosen = self.shapes.chosen;
        let weights = self.data.floats(self.count * chosen, 1.0).into_iter();
        let picks: Vec<_> = weights.map(|weight| Pick { row: self.data.below(x.count) as u32, weight }).collect();
        self.output(x.width, |rows, y| self.backend.gather(&x, &picks[rows.start * chosen..rows.end * chosen], y))
    }

    fn mix_residuals(&mut self) -> Result<Tensor> {
        // A model that has no attention residuals may be wider.
        let width = self.shapes.hidden.min(WIDEST_RESIDUAL);
        let blocks = self.input(self.shapes.blocks * width, 1.0);
        let running = self.input(width, 0.01);
        let scorer = self.random(2, width, 2.0 / (width as f32).sqrt().sqrt());
        let weight = &self.random(1, width, 2.0);
        self.output(width, |rows, y| {
            let [blocks, running] = &[&blocks, &running].map(|all| all.rows(rows.clone()));
            self.backend.mix_residuals(Mixture { blocks, running, scorer: &scorer, weight, epsilon: 1e-5 }, y);
        })
    }

    fn convolve(&mut self) -> Result<Tensor> {
        let width = self.shapes.outputs;
        let x = self.input(width, 2.0);
        let taps = self.random(width, 4, 1.0);
        let mut history = self.random(3, width, 2.0);
        self.output(width, |rows, y| {
            let next_history = &self.backend.tensor(3, width);
            self.backend.convolve(Convolution { x: &x.rows(rows), history: &history, taps: &taps, y, next_history });
            history = next_history.clone();
        })
    }

    fn delta_rule(&mut self, lower_bound: Option<f32>) -> Result<Tensor> {
        let heads = self.shapes.heads;
        let dim = self.shapes.kda_dim;
        let inner = heads * dim;
        let qkv = self.input(3 * inner, 2.0);
        let forget = self.input(inner, 8.0);
        let beta = self.input(heads, 3.0);
        let bias = self.random(1, inner, 4.0);
        let log_rate = self.random(1, heads, 1.0);
        let mut state = self.random(inner, dim, 1.0);
        self.output(inner, |rows, y| {
            let [qkv, forget, beta] = &[&qkv, &forget, &beta].map(|input| input.rows(rows.clone()));
            let bias = &bias;
            let log_rate = &log_rate;
            let epsilon = 1e-6;
            let next_state = &self.backend.tensor(inner, dim);
            let rule =
                DeltaRule { qkv, forget, beta, bias, log_rate, lower_bound, epsilon, state: &state, y, next_state };
            self.backend.delta_rule(rule);
            state = next_state.clone();
        })
    }

    /// The logits take few values, so that there are exact ties and no near ones.
    fn route(&mut self) -> Result<Tensor> {
        let experts = self.shapes.experts;
        let logits: Vec<_> = self.data.floats(self.count * experts, 3.0).into_iter().map(f32::round).collect();
        let bias: Vec<_> = (0..experts).map(|_| 0.1 * self.data.below(3) as f32).collect();
        let logits = self.backend.upload(&logits, experts);
        let bias = self.backend.upload(&bias, experts);
        self.output(2 * self.shapes.chosen, |rows, y| self.backend.route(&logits.rows(rows), &bias, 2.5, y))
    }

    fn layer_norm(&mut self, width: usize) -> Result<Tensor> {
        let x = self.input(width, 0.01);
        let affine = self.random(2, width, 2.0);
        self.output(width, |rows, y| self.backend.layer_norm(&x.rows(rows), &affine, 1e-5, y))
    }

    fn index_scores(&mut self, IndexerShape { heads, dim, .. }: IndexerShape) -> Result<Tensor> {
        let queries = self.input(heads * dim, ((heads * dim) as f32).sqrt().recip());
        let weights = self.input(heads, 2.0);
        let keys = self.random(self.shapes.outputs, dim + 8, 2.0).columns(8..dim + 8);
        self.output(keys.count, |rows, y| {
            self.backend.index_scores(&queries.rows(rows.clone()), &weights.rows(rows), &keys, y);
        })
    }

    /// Half of the scores are whole numbers, so that there are ties, and zeros of both signs.
    fn top_k(&mut self, chosen: usize) -> Result<Tensor> {
        let width = 2 * chosen + self.count - 1;
        let mut scores = self.data.floats(self.count * width, 3.0);
        scores.iter_mut().step_by(2).for_each(|score| *score = score.round());
        let scores = self.backend.upload(&scores, width);
        self.output(chosen, |rows, y| self.backend.top_k(&scores.columns(0..2 * chosen + rows.end - 1).rows(rows), y))
    }

    /// With narrow keys, as each row has a copy of its own.
    fn chosen_attention(&mut self, chosen: usize) -> Result<Tensor> {
        let Shapes { heads, page, .. } = *self.shapes;
        let (chosen, width, value) = (chosen.min(150), 136, 40);
        let queries = self.random(self.count, heads * width, 2.0);
        let pages = [page, page / 8 + 1].map(|positions| self.random(positions, width + 8, 2.0).columns(0..width));
        let held = pages.iter().map(|page| page.count).sum();
        let positions: Vec<_> = (0..self.count * chosen).map(|_| self.data.below(held) as f32).collect();
        let positions = self.backend.upload(&positions, chosen);
        self.output(heads * value, |rows, y| {
            let queries = queries.rows(rows.clone()).reshape(width);
            attend_to_chosen(self.backend, &queries, &pages, &positions.rows(rows), 0.1, &y.reshape(value));
        })
    }
}
