//! K3.1's `dsa_config`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Config;
use super::checks::{Checked, check_assumed, check_bounds};
use crate::backend::WIDTH_MULTIPLE;

/// The sizes, and an offset that has no effect while every layer makes its own choice.
const FREE_KEYS: [&str; 4] = ["index_topk", "index_num_heads", "index_head_dim", "index_skip_topk_offset"];

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct IndexerConfig {
    /// How many positions a token attends to.
    pub index_topk: usize,
    pub index_num_heads: usize,
    pub index_head_dim: usize,
}

impl IndexerConfig {
    pub(super) fn parse(dsa_config: &Value, model: &Config) -> Checked<Option<Self>> {
        let config = Option::<Self>::deserialize(dsa_config).map_err(|cause| format!("in dsa_config, {cause}"))?;
        let Some(config) = config else { return Ok(None) };
        let assumptions = [
            ("dsa_layers", model.mla_layers().map(|layer| layer + 1).collect()),
            ("index_rope_dim", json!(0)),
            ("index_k_norm_type", json!("layernorm")),
            ("index_topk_freq", json!(1)),
        ];
        let is_known = |key: &&String| FREE_KEYS.contains(&&key[..]) || assumptions.iter().any(|(own, _)| own == key);
        if let Some(key) = dsa_config.as_object().into_iter().flat_map(|all| all.keys()).find(|key| !is_known(key)) {
            return Err(format!("dsa_config has the unknown key {key:?}"));
        }
        check_assumed(dsa_config, &assumptions)?;
        check_bounds(&[
            ("index_topk", config.index_topk, 1, 16_384),
            ("index_num_heads", config.index_num_heads, 1, 256),
            ("index_head_dim", config.index_head_dim, WIDTH_MULTIPLE, 1024),
            ("q_lora_rank", model.mla.q_lora_rank.unwrap_or(0), 1, usize::MAX),
        ])?;
        Ok(Some(config))
    }
}
