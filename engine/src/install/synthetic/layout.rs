//! The published checkpoint's tensors, in its order and with its headers, worked out from a config.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint::{Config, DrafterConfig, IndexerConfig, MlaConfig};
use crate::install::Published;

/// K3's sizes.
pub fn k3() -> Value {
    let kda_layers: Vec<_> = (1..93).filter(|layer| layer % 4 != 0).collect();
    let text = json!({
        "vocab_size": 163_840, "hidden_size": 7168, "num_hidden_layers": 93, "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5, "attn_res_block_size": 12,
        "linear_attn_config": {
            "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0,
            "use_full_rank_gate": true, "kda_layers": kda_layers,
        },
        "num_attention_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "mla_use_output_gate": true,
        "first_k_dense_replace": 1, "intermediate_size": 33_792, "moe_intermediate_size": 3072, "num_experts": 896,
        "num_experts_per_token": 16, "num_shared_experts": 2, "routed_expert_hidden_size": 3584,
        "routed_scaling_factor": 1.0, "quantization_config": {"format": "mxfp4-pack-quantized"},
        "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
    });
    let vision = json!({
        "patch_size": 14, "merge_kernel_size": [2, 2], "init_pos_emb_height": 64, "init_pos_emb_width": 64,
        "vt_num_hidden_layers": 27, "vt_hidden_size": 1024, "vt_intermediate_size": 4096, "qkv_hidden_size": 1536,
        "vt_num_attention_heads": 12, "projector_ln_eps": 1e-5,
    });
    json!({"model_type": "kimi_k3", "eos_token_id": 163_586, "text_config": text, "vision_config": vision})
}

pub fn k31() -> Value {
    let mut root = k3();
    root["model_type"] = "kimi_k31".into();
    root["text_config"]["dsa_config"] = json!({"index_topk": 2048, "index_num_heads": 32, "index_head_dim": 128});
    root
}

/// The sizes of the drafter that is published for a model.
pub fn drafter(target: &Config) -> Value {
    let is_k31 = target.indexer.is_some();
    let rope = json!({
        "factor": 32.0, "original_max_position_embeddings": 32_768, "rope_theta": if is_k31 { 1e6 } else { 5e4 },
        "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
    });
    json!({
        "model_type": "k3_dspark", "vocab_size": target.vocab_size, "hidden_size": target.hidden_size,
        "intermediate_size": 2 * target.hidden_size, "num_hidden_layers": 5, "rms_norm_eps": 1e-5,
        "num_attention_heads": if is_k31 { 96 } else { 64 }, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_parameters": rope,
        "target_hidden_size": target.hidden_size, "target_num_hidden_layers": target.num_hidden_layers,
        "target_layer_ids": Published::for_config(target).taps, "mask_token_id": target.vocab_size - 3,
        "markov_rank": if is_k31 { 512 } else { 256 }, "dflash_config": {"causal": is_k31},
    })
}

/// What a tensor should hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Matrix,
    Head,
    Embedding,
    Norm,
    Floats,
    Zeros,
    /// The first tensor of an expert, and its others.
    Expert,
    MoreOfExpert,
}

#[derive(Default)]
pub struct Tensors(Vec<(Dtype, String, Vec<usize>, Kind)>);

pub struct Header {
    /// A shard's first bytes.
    pub bytes: Vec<u8>,
    /// Each tensor's kind and length, in order.
    pub tensors: Vec<(Kind, usize)>,
}

impl Tensors {
    fn add(&mut self, dtype: Dtype, name: &str, shape: &[usize], kind: Kind) -> &mut Self {
        self.0.push((dtype, name.into(), shape.into(), kind));
        self
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> &mut Self {
        self.add(Dtype::BF16, &format!("{name}.weight"), shape, Kind::Matrix)
    }

    fn norm(&mut self, name: &str, width: usize) -> &mut Self {
        self.add(Dtype::BF16, &format!("{name}.weight"), &[width], Kind::Norm)
    }

    /// All its scores are 0, so no block of layers drowns the embedding.
    fn scorer(&mut self, name: &str, width: usize) -> &mut Self {
        self.norm(&format!("{name}_norm"), width);
        self.add(Dtype::BF16, &format!("{name}_proj.weight"), &[1, width], Kind::Zeros)
    }

    fn mlp(&mut self, name: &str, hidden: usize, inner: usize) {
        self.matrix(&format!("{name}.gate_proj"), &[inner, hidden])
            .matrix(&format!("{name}.up_proj"), &[inner, hidden]);
        self.matrix(&format!("{name}.down_proj"), &[hidden, inner]);
    }

    pub fn layer(config: &Config, layer: usize) -> Self {
        let mut all = Self::default();
        let hidden = config.hidden_size;
        all.norm("input_layernorm", hidden).norm("post_attention_layernorm", hidden);
        all.scorer("self_attention_res", hidden).scorer("mlp_res", hidden);
        let inner = if config.is_kda(layer) { all.kda(config) } else { all.mla(&config.mla, hidden) };
        if let Some(sizes) = config.indexer.filter(|_| !config.is_kda(layer)) {
            all.indexer(sizes, config);
        }
        all.matrix("self_attn.g_proj", &[inner, hidden]).matrix("self_attn.o_proj", &[hidden, inner]);
        if layer < config.first_k_dense_replace {
            all.mlp("mlp", hidden, config.intermediate_size);
        } else {
            all.moe(config);
        }
        all
    }

    /// Returns the width of its output, as `mla` does.
    fn kda(&mut self, Config { kda, hidden_size: hidden, .. }: &Config) -> usize {
        let dim = kda.head_dim;
        let inner = kda.num_heads * kda.head_dim;
        let taps = kda.short_conv_kernel_size;
        for part in ["q", "k", "v"] {
            self.matrix(&format!("self_attn.{part}_proj"), &[inner, *hidden]);
            self.add(Dtype::F32, &format!("self_attn.{part}_conv1d.weight"), &[inner, 1, taps], Kind::Floats);
        }
        for (name, len) in [("A_log", dim), ("dt_bias", inner), ("o_norm.weight", dim)] {
            self.add(Dtype::F32, &format!("self_attn.{name}"), &[len], Kind::Floats);
        }
        self.matrix("self_attn.f_a_proj", &[dim, *hidden]).matrix("self_attn.f_b_proj", &[inner, dim]);
        self.matrix("self_attn.b_proj", &[kda.num_heads, *hidden]);
        inner
    }

    fn mla(&mut self, mla: &MlaConfig, hidden: usize) -> usize {
        let MlaConfig { num_attention_heads: heads, kv_lora_rank: rank, .. } = *mla;
        let query = mla.q_lora_rank.unwrap_or(0);
        self.matrix("self_attn.q_a_proj", &[query, hidden]).norm("self_attn.q_a_layernorm", query);
        self.matrix("self_attn.q_b_proj", &[heads * mla.query_width(), query]);
        self.matrix("self_attn.kv_a_proj_with_mqa", &[mla.key_width(), hidden]).norm("self_attn.kv_a_layernorm", rank);
        self.matrix("self_attn.kv_b_proj", &[heads * (mla.qk_nope_head_dim + mla.v_head_dim), rank]);
        heads * mla.v_head_dim
    }

    fn indexer(&mut self, sizes: IndexerConfig, Config { mla, hidden_size: hidden, .. }: &Config) {
        let IndexerConfig { index_num_heads: heads, index_head_dim: dim, .. } = sizes;
        let name = |name: &str| format!("self_attn.indexer.{name}");
        self.matrix(&name("wq_b"), &[heads * dim, mla.q_lora_rank.unwrap_or(0)]).matrix(&name("wk"), &[dim, *hidden]);
        self.matrix(&name("weights_proj"), &[heads, *hidden]).norm(&name("k_norm"), dim);
        self.add(Dtype::BF16, &name("k_norm.bias"), &[dim], Kind::Zeros);
    }

    fn moe(&mut self, config: &Config) {
        let Config { hidden_size: hidden, num_experts: count, moe_intermediate_size: inner, .. } = *config;
        let width = config.expert_width();
        let name = |name: &str| format!("block_sparse_moe.{name}");
        self.matrix(&name("gate"), &[count, hidden]).norm(&name("routed_expert_norm"), width);
        self.add(Dtype::F32, &name("gate.e_score_correction_bias"), &[count], Kind::Zeros);
        self.matrix(&name("routed_expert_down_proj"), &[width, hidden]);
        self.matrix(&name("routed_expert_up_proj"), &[hidden, width]);
        self.mlp(&name("shared_experts"), hidden, inner * config.num_shared_experts);
        for expert in 0..count {
            let mut kind = Kind::Expert;
            for (matrix, rows, columns) in [("w1", inner, width), ("w2", width, inner), ("w3", inner, width)] {
                for (field, each) in [("packed", 2), ("scale", 32)] {
                    let name = name(&format!("experts.{expert}.{matrix}.weight_{field}"));
                    self.add(Dtype::U8, &name, &[rows, columns / each], kind);
                    kind = Kind::MoreOfExpert;
                }
            }
        }
    }

    pub fn ends(config: &Config) -> Self {
        let mut all = Self::default();
        let shape = [config.vocab_size, config.hidden_size];
        all.add(Dtype::BF16, "lm_head.weight", &shape, Kind::Head);
        all.add(Dtype::BF16, "model.embed_tokens.weight", &shape, Kind::Embedding);
        all.norm("model.norm", shape[1]).scorer("model.output_attn_res", shape[1]);
        all
    }

    pub fn drafter(config: &DrafterConfig, Config { hidden_size: hidden, vocab_size, .. }: &Config) -> Self {
        let mut all = Self::default();
        let markov = [*vocab_size, config.markov_rank];
        all.matrix("context_proj", &[*hidden, config.target_layer_ids.len() * hidden]);
        all.norm("context_norm", *hidden).norm("final_norm", *hidden);
        all.matrix("markov_head.markov_w1", &markov).matrix("markov_head.markov_w2", &markov);
        all.matrix("confidence_head.proj", &[1, hidden + config.markov_rank]);
        all.add(Dtype::BF16, "confidence_head.proj.bias", &[1], Kind::Zeros);
        for index in 0..config.num_hidden_layers {
            let mut layer = Self::default();
            let inner = layer.mla(&config.mla, *hidden);
            layer.norm("input_layernorm", *hidden).norm("post_attention_layernorm", *hidden);
            layer.matrix("self_attn.o_proj", &[*hidden, inner]).mlp("mlp", *hidden, config.intermediate_size);
            layer.0.iter_mut().for_each(|(_, name, ..)| *name = format!("layers.{index}.{name}"));
            all.0.extend(layer.0);
        }
        all
    }

    /// The projector and the tower.
    pub fn vision(vision: &Value, text_width: usize) -> [Self; 2] {
        let size = |key: &str| vision[key].as_u64().unwrap_or(0) as usize;
        let [hidden, inner, qkv, patch] =
            ["vt_hidden_size", "vt_intermediate_size", "qkv_hidden_size", "patch_size"].map(size);
        let mut projector = Self::default();
        let mut tower = Self::default();
        projector.matrix("proj.0", &[4 * hidden; 2]).matrix("proj.2", &[text_width, 4 * hidden]);
        projector.norm("post_norm", text_width);
        tower.matrix("patch_embed.proj", &[hidden, 3, patch, patch]).norm("encoder.final_layernorm", hidden);
        tower.matrix("patch_embed.pos_emb", &[size("init_pos_emb_height"), size("init_pos_emb_width"), hidden]);
        for block in 0..size("vt_num_hidden_layers") {
            let name = |name: &str| format!("encoder.blocks.{block}.{name}");
            tower
                .norm(&name("norm0"), hidden)
                .matrix(&name("wqkv"), &[3 * qkv, hidden])
                .matrix(&name("wo"), &[hidden, qkv]);
            tower.norm(&name("norm1"), hidden).matrix(&name("mlp.fc0"), &[inner, hidden]);
            tower.matrix(&name("mlp.fc1"), &[hidden, inner]);
        }
        [projector, tower]
    }

    /// As the safetensors library writes it: the widest type first, then by name, and padded to a multiple of 8.
    pub fn header(mut self, prefix: &str) -> Header {
        self.0.sort_by(|a, b| (b.0.bitsize(), &a.1).cmp(&(a.0.bitsize(), &b.1)));
        let mut text = String::new();
        let mut kinds = Vec::new();
        let mut end = 0;
        for (dtype, name, shape, kind) in self.0 {
            let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            let entry = json!({"dtype": dtype.to_string(), "shape": shape, "data_offsets": [end, end + len]});
            text += &format!(r#"{}"{prefix}{name}":{entry}"#, if end == 0 { '{' } else { ',' });
            kinds.push((kind, len));
            end += len;
        }
        let mut text = (text + "}").into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        Header { bytes: [&(text.len() as u64).to_le_bytes(), &text[..]].concat(), tensors: kinds }
    }
}
