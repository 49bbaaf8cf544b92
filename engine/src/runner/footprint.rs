//! What the forward pass allocates, for the memory plan. Sizes are in f32 until the end.

use crate::checkpoint::Config;
use crate::model::{KdaState, QUERY_BLOCK, Tower};
use crate::text::Grammars;
use crate::weights::{Footprint, LEAST_GROUP_TOKENS};

pub fn footprint(config: &Config, page: usize) -> Footprint {
    let Config { hidden_size: hidden, num_attention_heads: heads, moe_intermediate_size: inner, .. } = *config;
    let kda_inner = config.kda.num_heads * config.kda.head_dim;
    let queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim);
    let key = config.kv_lora_rank + config.qk_rope_head_dim;
    let latent = config.expert_width();
    let permuted = config.num_experts_per_token * latent;
    let blocks = config.residual_blocks() * hidden;

    let kda = 9 * kda_inner + config.kda.num_heads;
    let mla = queries + config.q_lora_rank.unwrap_or(0) + key + 3 * heads * config.v_head_dim;
    let moe = config.num_experts + permuted + 3 * latent + 3 * inner * config.num_shared_experts.max(2) + 2 * hidden;
    // Splitting a batch copies the blocks.
    let busiest = [kda, mla, 3 * config.intermediate_size, moe, blocks];
    let widest = [3 * kda_inner, queries, config.intermediate_size, permuted, 4 * inner, blocks, hidden];
    let [busiest, widest] = [&busiest[..], &widest].map(|sizes| sizes.iter().copied().max().unwrap_or(0));

    let kda_layers = (0..config.num_hidden_layers).filter(|&layer| config.is_kda(layer)).count();
    let position = (config.num_hidden_layers - kda_layers) * key;
    let state: usize = KdaState::shapes(config).iter().map(|[count, width]| count * width).sum();
    let (image_token, widest_image_token) = config.vision.map_or((0, 0), |vision| Tower::footprint(&vision, hidden));
    Footprint {
        batch: 4 * (state + LEAST_GROUP_TOKENS * 3 * inner),
        token: 4 * (blocks + 4 * hidden + busiest),
        // As it is read, joined to the others, and staged.
        embedded_token: 4 * 3 * hidden,
        suspended_token: 4 * (blocks + hidden),
        draft_token: 4 * (kda_layers * (4 * kda_inner + config.kda.num_heads) + 2 * config.vocab_size),
        query: 4 * heads * (page + key + config.kv_lora_rank + 2),
        query_block: QUERY_BLOCK,
        widest_token: 4 * widest,
        // They are read back, and ranked for sampling.
        logits: 4 * 8 * config.vocab_size,
        // The last page is allocated whole.
        sequence: 4 * (kda_layers * state + page * position),
        position: 4 * position,
        page,
        longest_context: config.longest_context(),
        image_token,
        widest_image_token,
        grammar: Grammars::fixed_bytes(config.vocab_size),
    }
}
