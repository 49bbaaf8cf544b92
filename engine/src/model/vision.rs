//! The vision tower and its projector: from pixels to rows that stand in for embeddings. Their weights are read for
//! each image, which is little beside the text model, and never kept.

use crate::backend::{BatchedGemm, Elementwise, Factor, Groups, Mask, Pick, Tensor, attend};
use crate::checkpoint::{Span, VisionConfig};
use crate::error::Result;
use crate::image::{MERGED, Pixels};
use crate::weights::{Executor, Loader, Matrix};

/// The blocks' norms name none, so PyTorch takes this.
const EPSILON: f32 = f32::EPSILON;
/// Attention takes so many queries and so many keys at a time.
const QUERIES: usize = 16_384;
const KEYS: usize = 1024;

pub struct Tower {
    pub config: VisionConfig,
    patch_embed: Span,
    pos_emb: Span,
    blocks: Vec<Block>,
    final_layernorm: Span,
    projector: [Matrix; 2],
    post_norm: Span,
}

struct Block {
    norms: [Span; 2],
    wqkv: Matrix,
    wo: Matrix,
    mlp: [Matrix; 2],
}

impl Tower {
    pub fn load(mut from: Loader, config: VisionConfig) -> Result<Self> {
        let VisionConfig {
            vt_hidden_size: hidden,
            vt_intermediate_size: inner,
            qkv_hidden_size: qkv,
            patch_size: patch,
            ..
        } = config;
        let merged = MERGED * MERGED * hidden;
        let text = from.config.hidden_size;
        let mut blocks = Vec::new();
        for block in 0..config.vt_num_hidden_layers {
            let mut from = from.under(&format!("vision_tower.encoder.blocks.{block}"));
            let norms = [from.tensor("norm0", &[hidden])?, from.tensor("norm1", &[hidden])?];
            let mut matrix = |name, outputs, depth| from.matrix(name, outputs, depth);
            let wqkv = matrix("wqkv", 3 * qkv, hidden)?;
            let wo = matrix("wo", hidden, qkv)?;
            blocks.push(Block {
                norms,
                wqkv,
                wo,
                mlp: [matrix("mlp.fc0", inner, hidden)?, matrix("mlp.fc1", hidden, inner)?],
            });
        }
        let grid = [config.init_pos_emb_height, config.init_pos_emb_width, hidden];
        Ok(Self {
            patch_embed: from.tensor("vision_tower.patch_embed.proj", &[hidden, 3, patch, patch])?,
            pos_emb: from.tensor("vision_tower.patch_embed.pos_emb", &grid)?,
            blocks,
            final_layernorm: from.tensor("vision_tower.encoder.final_layernorm", &[hidden])?,
            projector: [
                from.matrix("mm_projector.proj.0", merged, merged)?,
                from.matrix("mm_projector.proj.2", text, merged)?,
            ],
            post_norm: from.tensor("mm_projector.post_norm", &[text])?,
            config,
        })
    }

    /// The bytes that it allocates for each token of an image: in all, and in the largest buffer.
    pub fn footprint(config: &VisionConfig, text: usize) -> (usize, usize) {
        let hidden = config.vt_hidden_size;
        let inner = config.vt_intermediate_size;
        let qkv = config.qkv_hidden_size;
        let dim = qkv / config.vt_num_attention_heads;
        let patch = 3 * config.patch_size.pow(2);
        let each = MERGED * MERGED;
        let busiest = (4 * qkv + 2 * dim + KEYS + 2).max(2 * inner).max(2 * patch).max(hidden + 2 * text / each);
        (4 * each * (3 * hidden + dim + busiest), 4 * text.max(each * (3 * qkv).max(inner).max(patch).max(KEYS)))
    }

    /// `None` if it `is_wanted` no longer, which is asked after each block.
    pub fn encode(&self, ex: &mut Executor, pixels: &Pixels, is_wanted: impl Fn() -> bool) -> Result<Option<Tensor>> {
        // Patches that will be merged lie together from the start, as attention does not mind their order.
        let [across, down] = [pixels.width, pixels.height].map(|len| len / self.config.patch_size);
        let squares = (0..down).step_by(MERGED).flat_map(|y| (0..across).step_by(MERGED).map(move |x| [x, y]));
        let places: Vec<_> =
            squares.flat_map(|[x, y]| (0..MERGED * MERGED).map(move |i| [x + i % MERGED, y + i / MERGED])).collect();
        let mut x = self.embed(ex, pixels, &places, [across, down])?; // [patches, hidden]
        let turns = self.turns(ex, &places); // [patches, head_dim]
        for block in &self.blocks {
            let y = self.attention(ex, block, &norm(ex, &x, &block.norms[0], EPSILON)?, &turns)?;
            x = ex.elementwise(Elementwise::Add, &x, &y);
            drop(y);
            let y = mlp(ex, &norm(ex, &x, &block.norms[1], EPSILON)?, block.mlp, Elementwise::GeluTanh)?;
            x = ex.elementwise(Elementwise::Add, &x, &y);
            // Also keeps several blocks' tensors from being held at once.
            ex.backend.finish()?;
            if !is_wanted() {
                return Ok(None);
            }
        }
        x = norm(ex, &x, &self.final_layernorm, EPSILON)?.reshape(MERGED * MERGED * x.width);
        x = mlp(ex, &x, self.projector, Elementwise::Gelu)?; // [tokens, text hidden]
        let y = norm(ex, &x, &self.post_norm, self.config.projector_ln_eps)?;
        ex.end_span("vision").map(|()| Some(y))
    }

    /// Each patch through the kernel, plus its place's share of the four nearest learnt positions.
    fn embed(&self, ex: &Executor, pixels: &Pixels, places: &[[usize; 2]], size: [usize; 2]) -> Result<Tensor> {
        let backend = &ex.backend;
        let side = self.config.patch_size;
        let hidden = self.config.vt_hidden_size;
        let patches = places.iter().flat_map(|[x, y]| {
            let level = move |i: usize| {
                pixels.rgb[3 * ((y * side + i / side % side) * pixels.width + x * side + i % side) + i / side / side]
            };
            (0..3 * side * side).map(move |i| f32::from(level(i)) / 127.5 - 1.0)
        });
        let x = &backend.upload(&patches.collect::<Vec<_>>(), 3 * side * side);
        let kernel = &ex.load(&self.patch_embed, x.width)?;
        let y = &backend.tensor(x.count, hidden);

        let grid = [self.config.init_pos_emb_width, self.config.init_pos_emb_height];
        let picks = places.iter().flat_map(|place| {
            let [columns, rows] = [0, 1].map(|axis| {
                let last = grid[axis] - 1;
                let scale = grid[axis] as f64 / size[axis] as f64;
                let at = ((place[axis] as f64 + 0.5) * scale - 0.5).clamp(0.0, last as f64);
                [(at as usize, 1.0 - at.fract()), (last.min(at as usize + 1), at.fract())]
            });
            rows.into_iter().flat_map(move |(y, a)| {
                columns.map(|(x, b)| Pick { row: (y * grid[0] + x) as u32, weight: (a * b) as f32 })
            })
        });
        backend.gather(&ex.load(&self.pos_emb, hidden)?, &picks.collect::<Vec<_>>(), y);
        backend.batched_gemm(BatchedGemm {
            x,
            w: Factor::F32(kernel),
            y,
            transposed: false,
            accumulate: true,
            attending: 0,
            groups: Groups::ONE,
        });
        Ok(y.clone())
    }

    /// The cosine and sine for each pair of a head's dimensions. The pairs follow the column and the row in turn.
    fn turns(&self, ex: &Executor, places: &[[usize; 2]]) -> Tensor {
        let dim = self.config.qkv_hidden_size / self.config.vt_num_attention_heads;
        let rates: Vec<_> = (0..dim).step_by(4).map(|first| 10_000f64.powf(-(first as f64) / dim as f64)).collect();
        let angles =
            places.iter().flat_map(|place| rates.iter().flat_map(move |rate| place.map(|at| at as f64 * rate)));
        ex.backend.upload(&angles.flat_map(|angle| [angle.cos() as f32, angle.sin() as f32]).collect::<Vec<_>>(), dim)
    }

    fn attention(&self, ex: &mut Executor, block: &Block, x: &Tensor, turns: &Tensor) -> Result<Tensor> {
        let qkv = ex.linear(x, block.wqkv)?;
        let width = self.config.qkv_hidden_size;
        let dim = turns.width;
        let y = ex.backend.tensor(x.count, width);
        let chunks = |len| (0..x.count).step_by(len).map(move |first| first..x.count.min(first + len));
        for first in (0..width).step_by(dim) {
            let [q, k, v] = [0, 1, 2].map(|part| qkv.columns(part * width + first..part * width + first + dim));
            let [q, k] = [q, k].map(|x| ex.elementwise(Elementwise::Rotate, &x, turns));
            let pages: Vec<_> = chunks(KEYS).map(|rows| [k.rows(rows.clone()), v.rows(rows)]).collect();
            for rows in chunks(QUERIES) {
                let context = y.rows(rows.clone()).columns(first..first + dim);
                attend(&*ex.backend, &q.rows(rows), &pages, Mask::All, (dim as f32).sqrt().recip(), &context);
            }
        }
        drop(qkv);
        ex.linear(&y, block.wo)
    }
}

fn norm(ex: &Executor, x: &Tensor, weight: &Span, epsilon: f32) -> Result<Tensor> {
    let y = ex.backend.tensor(x.count, x.width);
    ex.backend.norm(x, &ex.load(weight, x.width)?, epsilon, &y);
    Ok(y)
}

fn mlp(ex: &mut Executor, x: &Tensor, [up, down]: [Matrix; 2], activation: Elementwise) -> Result<Tensor> {
    let mut inner = ex.linear(x, up)?;
    inner = ex.elementwise(activation, &inner, &inner);
    ex.linear(&inner, down)
}
