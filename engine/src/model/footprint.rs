//! What the forward pass allocates, for the memory plan.

use super::kda::KdaState;
use super::{Tower, mla, moe};
use crate::checkpoint::Config;
use crate::text::Grammars;
use crate::weights::Footprint;

pub fn footprint(config: &Config, page: usize) -> Footprint {
    let (hidden, heads) = (config.hidden_size, config.num_attention_heads);
    let kda_inner = config.kda.num_heads * config.kda.head_dim;
    let queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim);
    let key = config.kv_lora_rank + config.qk_rope_head_dim;
    let (expert, inner) = (config.expert_width(), config.moe_intermediate_size);
    let seats = config.num_experts_per_token * expert;
    let blocks = config.residual_blocks() * hidden;

    let kda = 9 * kda_inner + config.kda.num_heads;
    let mla = queries + config.q_lora_rank.unwrap_or(0) + key + 3 * heads * config.v_head_dim;
    let moe = config.num_experts + seats + 3 * expert + 3 * inner * config.num_shared_experts.max(2) + 2 * hidden;
    // Dropping a segment copies the blocks.
    let busiest = [kda, mla, 3 * config.intermediate_size, moe, blocks];
    let widest = [3 * kda_inner, queries, config.intermediate_size, seats, 4 * inner, blocks, hidden];
    let [busiest, widest] = [&busiest[..], &widest].map(|sizes| sizes.iter().copied().max().unwrap_or(0));

    let kda_layers = (0..config.num_hidden_layers).filter(|&layer| config.is_kda(layer)).count();
    let position = (config.num_hidden_layers - kda_layers) * key;
    let state: usize = KdaState::shapes(config).iter().map(|[count, width]| count * width).sum();
    let (image_token, widest_image_token) = config.vision.map_or((0, 0), |vision| Tower::footprint(&vision, hidden));
    Footprint {
        sweep: 4 * (state + moe::LEAST_SEATS * 3 * inner),
        row: 4 * (blocks + 4 * hidden + busiest),
        // As it is read, joined to the others, and staged.
        embedded_row: 4 * 3 * hidden,
        resting_row: 4 * (blocks + hidden),
        draft_row: 4 * (kda_layers * (4 * kda_inner + config.kda.num_heads) + 2 * config.vocab_size),
        chunk_row: 4 * heads * (page + key + config.kv_lora_rank + 2),
        chunk: mla::CHUNK,
        widest_row: 4 * widest,
        // They are read back, and ranked for sampling.
        logits: 4 * 8 * config.vocab_size,
        // The last page is allocated whole.
        sequence: 4 * (kda_layers * state + page * position),
        position: 4 * position,
        longest_context: config.longest_context(),
        image_token,
        widest_image_token,
        grammar: Grammars::fixed_bytes(config.vocab_size),
    }
}
