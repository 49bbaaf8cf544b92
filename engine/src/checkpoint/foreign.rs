//! Checkpoints that look like K3's and would give wrong text, or a baffling error, if we tried them.

use moonwell_storage::Source;
use serde_json::Value;

use crate::error::{Error, Result};

/// Layers, width and experts of the published models: only for recognising copies of them.
pub const PUBLISHED: [u64; 3] = [93, 7168, 896];

const MLX: &str = "an MLX conversion, with stacked and requantised weights";
const DRAFT: &str = "a draft model, which only proposes tokens, and belongs after --drafter";

fn refuse(what: &str) -> Result<()> {
    Err(Error::Unsupported(format!(
        "this checkpoint is {what}; use moonshotai/Kimi-K3 or moonshotai/Kimi-K3.1-Pro as it was published"
    )))
}

pub fn check_config(root: &Value) -> Result<()> {
    let text = root.get("text_config").unwrap_or(root);
    let has = |value: &Value, key: &str| !value[key].is_null();
    let kind = root["model_type"].as_str().unwrap_or("unknown");
    let names = format!("{kind} {}", root["architectures"]).to_lowercase();
    let size = ["num_hidden_layers", "hidden_size", "num_experts"].map(|key| text[key].as_u64().unwrap_or(0));

    if ["dspark", "dflash", "draft", "eagle"].iter().any(|name| names.contains(name)) {
        return refuse(DRAFT);
    }
    match (names.contains("k31"), has(text, "dsa_config")) {
        (true, false) => return refuse("named as K3.1, but lacks its dsa_config"),
        (false, true) => return refuse("not named as K3.1, but has its dsa_config"),
        _ => {}
    }
    let has_fewer_experts = size[..2] == PUBLISHED[..2] && (1..PUBLISHED[2]).contains(&size[2]);
    if has_fewer_experts || has(text, "expert_counts") || has(root, "reap") || has(text, "reap") {
        return refuse("a pruned (REAP) copy of K3, which lacks some of the experts");
    }
    if has(root, "quantization") {
        return refuse(MLX);
    }
    for quantization in [root, text].map(|config| &config["quantization_config"]).into_iter().filter(|q| !q.is_null()) {
        let mut groups = quantization["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        if quantization["format"] != "mxfp4-pack-quantized" || groups.any(|group| group["weights"]["group_size"] != 32)
        {
            let format = ["format", "quant_algo", "quant_method"].iter().find_map(|key| quantization[key].as_str());
            let format = format.unwrap_or("unnamed");
            return refuse(&format!("requantised (NVFP4 or the like: {format:?}), not MXFP4 in groups of 32"));
        }
    }
    match kind {
        "kimi_k3" | "kimi_k31" | "kimi_linear" => Ok(()),
        _ => refuse(&format!("a model of type {kind:?}, not kimi_k3, kimi_k31 or kimi_linear")),
    }
}

/// For shards that came without the config that would have given them away.
pub fn check_tensor(name: &str, has_indexer: bool) -> Result<()> {
    if name.contains(".self_attn.indexer.") && !has_indexer {
        refuse("K3.1's shards beside another model's config.json")
    } else if name.contains(".switch_mlp.") {
        refuse(MLX)
    } else {
        Ok(())
    }
}

/// Explains a checkpoint that is one file with no embedding.
pub fn refuse_draft() -> Result<()> {
    refuse(&format!("one file with no embedding: probably {DRAFT}"))
}

/// Explains a folder without the files that we expect, if it holds GGUF instead.
pub fn check_listing(source: &dyn Source) -> Result<()> {
    source.list()?.iter().try_for_each(|name| check_address(name))
}

pub fn check_address(address: &str) -> Result<()> {
    if address.to_lowercase().ends_with(".gguf") { refuse_gguf() } else { Ok(()) }
}

pub fn refuse_gguf() -> Result<()> {
    refuse("a GGUF conversion, for llama.cpp")
}
