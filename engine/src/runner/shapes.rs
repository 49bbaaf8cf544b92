//! The shapes that the forward pass gives its kernels, for the self-check.

use std::collections::BTreeSet;

use crate::backend::{Format, IndexerShape, Shapes};
use crate::checkpoint::Config;
use crate::weights::{Catalog, Role};

pub fn shapes(config: &Config, catalog: &Catalog, page: usize) -> Shapes {
    let mut matrices = Vec::new();
    for matrix in catalog.matrices.iter().filter(|matrix| matrix.role != Role::Whole) {
        let depth = matrix.span.len / 2 / matrix.outputs;
        let converted = matrix.converted.iter().map(|row_block| row_block.format.kind());
        matrices
            .extend(converted.chain(matrix.converted.is_empty().then_some(Format::Bf16)).map(|format| (format, depth)));
    }
    if !catalog.experts.is_empty() {
        matrices
            .extend([config.expert_width(), config.moe_intermediate_size].map(|depth| (config.expert_format(), depth)));
    }
    matrices.sort_by_key(|&(format, depth)| (std::cmp::Reverse(depth), format.name()));
    matrices.dedup();

    let always = [config.hidden_size, config.kda.head_dim, config.mla.kv_lora_rank];
    let optional =
        [config.mla.q_lora_rank, config.routed_expert_hidden_size, config.vision.map(|vision| vision.vt_hidden_size)];
    Shapes {
        // Two for each of a matrix product's kernels, so that every one also reads a table of jobs.
        pieces: vec![1, 4, 30, 78, 1, 7, 2, 6, 13, 17, 22],
        // More than the widest tile, and a multiple of none.
        outputs: 300,
        matrices,
        norms: always.into_iter().chain(optional.into_iter().flatten()).collect::<BTreeSet<_>>().into_iter().collect(),
        hidden: config.hidden_size,
        blocks: config.residual_blocks().max(1),
        heads: 2,
        kda_dim: config.kda.head_dim,
        head_dim: config.mla.qk_nope_head_dim,
        rank: config.mla.kv_lora_rank,
        page,
        experts: config.num_experts,
        chosen: config.num_experts_per_token,
        indexer: config.indexer.map(|sizes| IndexerShape {
            heads: sizes.index_num_heads,
            dim: sizes.index_head_dim,
            chosen: sizes.index_topk,
        }),
    }
}
