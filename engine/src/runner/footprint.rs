//! What the forward pass allocates, for the memory plan. Sizes are in f32 until the end.

use crate::checkpoint::{Config, DrafterConfig, MlaConfig};
use crate::model::{CHOSEN_BLOCK, KdaState, QUERY_BLOCK, Tower};
use crate::text::Grammars;
use crate::weights::{Footprint, GROUP_TOKENS_EACH, LEAST_GROUP_TOKENS};

fn mla_token(mla: &MlaConfig) -> usize {
    mla.num_attention_heads * (mla.query_width() + 3 * mla.v_head_dim)
        + mla.q_lora_rank.unwrap_or(0)
        + 2 * mla.key_width()
}

fn mla_query(mla: &MlaConfig, page: usize) -> usize {
    mla.num_attention_heads * (page + mla.key_width() + mla.kv_lora_rank + 2)
}

pub fn footprint(config: &Config, drafter: Option<&DrafterConfig>, page: usize) -> Footprint {
    let Config { hidden_size: hidden, moe_intermediate_size: inner, num_experts_per_token: top_k, indexer, .. } =
        *config;
    let kda_inner = config.kda.num_heads * config.kda.head_dim;
    let queries = config.mla.num_attention_heads * config.mla.query_width();
    let latent = config.expert_width();
    let permuted = top_k * latent;
    let of_drafter = |size: &dyn Fn(&DrafterConfig) -> usize| drafter.map_or(0, size);
    let taps = of_drafter(&|drafter| drafter.target_layer_ids.len() * hidden);
    // What a token keeps from layer to layer.
    let blocks = config.residual_blocks() * hidden + taps;
    let block = of_drafter(&|drafter| drafter.block_size);
    let drafted = of_drafter(&|DrafterConfig { mla, intermediate_size, markov_rank, .. }| {
        let attention = mla_token(mla) + mla_query(mla, page) + 2 * mla.num_attention_heads * mla.qk_rope_head_dim;
        4 * hidden + attention.max(3 * intermediate_size).max(3 * config.vocab_size + 2 * markov_rank)
    });

    let kda = 9 * kda_inner + config.kda.num_heads;
    let mla =
        mla_token(&config.mla) + indexer.map_or(0, |sizes| (sizes.index_num_heads + 2) * (sizes.index_head_dim + 1));
    let gated = inner * config.num_shared_experts.max(GROUP_TOKENS_EACH.min(top_k));
    let least_group = if top_k > GROUP_TOKENS_EACH { LEAST_GROUP_TOKENS * 3 * inner } else { 0 };
    let moe = config.num_experts + permuted + 3 * latent + 3 * gated + 2 * hidden;
    // Splitting a batch copies the blocks.
    let busiest = [kda, mla, 3 * config.intermediate_size, moe, blocks];
    let widest = [3 * kda_inner, queries, config.intermediate_size, permuted, 2 * gated + 2 * inner, blocks, hidden];
    let [busiest, widest] = [&busiest[..], &widest].map(|sizes| sizes.iter().copied().max().unwrap_or(0));

    let mla_layers = config.mla_layers().count();
    let kda_layers = config.num_hidden_layers - mla_layers;
    let position = mla_layers * config.cached_width() + of_drafter(&|own| own.num_hidden_layers * own.mla.key_width());
    // A block of tokens scores every position, and has copies of those that it chooses.
    let scored = indexer.map_or(0, |_| CHOSEN_BLOCK);
    let chosen = indexer.map_or(0, |sizes| CHOSEN_BLOCK * sizes.index_topk);
    let chosen = chosen * (config.mla.key_width() + config.mla.num_attention_heads + 1);
    let state: usize = KdaState::shapes(config).iter().map(|[count, width]| count * width).sum();
    let (image_token, widest_image_token) = config.vision.map_or((0, 0), |vision| Tower::footprint(&vision, hidden));
    Footprint {
        batch: 4 * (state + chosen.max(least_group).max(block * drafted)),
        token: 4 * (blocks + 4 * hidden + busiest),
        // In BF16, as it is read and as it is staged.
        embedded_token: 2 * 2 * hidden,
        suspended_token: 4 * (blocks + hidden),
        // A drafter's blocks are made between sweeps, in the memory of their drafts.
        draft_token: 4 * drafted.max(kda_layers * (4 * kda_inner + config.kda.num_heads) + 2 * config.vocab_size),
        block,
        query: 4 * mla_query(&config.mla, page),
        query_block: QUERY_BLOCK,
        widest_token: 4 * widest,
        // They are read back, and ranked for sampling.
        logits: 4 * 8 * config.vocab_size,
        // The last page is allocated whole.
        sequence: 4 * (kda_layers * state + page * position),
        position: 4 * (position + scored),
        page,
        longest_context: config.longest_context(),
        image_token,
        widest_image_token,
        grammar: Grammars::fixed_bytes(config.vocab_size),
    }
}
