//! The model's shape, from `config.json`.

use moonwell_storage::Source;
use serde::Deserialize;
use serde_json::{Value, json};

use super::checks::{Checked, LARGEST_SIZE, MOST_LAYERS, check_assumed, check_bounds};
use super::{IndexerConfig, files, foreign};
use crate::backend::{self, Elementwise, Format, WIDTH_MULTIPLE};
use crate::error::{Error, Result};

pub const FILE: &str = "config.json";

/// The fields keep the checkpoint's names. Kimi-Linear is K3 with the optional ones absent.
#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub rms_norm_eps: f32,
    pub attn_res_block_size: Option<usize>,
    #[serde(rename = "linear_attn_config")]
    pub kda: KdaConfig,

    #[serde(flatten)]
    pub mla: MlaConfig,
    /// K3.1's.
    #[serde(skip)]
    pub indexer: Option<IndexerConfig>,

    pub first_k_dense_replace: usize,
    pub intermediate_size: usize,
    pub moe_intermediate_size: usize,
    pub num_experts: usize,
    pub num_experts_per_token: usize,
    pub num_shared_experts: usize,
    pub routed_expert_hidden_size: Option<usize>,
    pub routed_scaling_factor: f32,

    hidden_act: String,
    activation_situ_beta: Option<f32>,
    activation_situ_linear_beta: Option<f32>,
    quantization_config: Option<Value>,
    max_position_embeddings: Option<usize>,
    model_max_length: Option<usize>,

    /// What comes before `model.` and `lm_head` in tensor names.
    #[serde(skip)]
    pub prefix: &'static str,
    #[serde(skip)]
    pub stop_tokens: Vec<u32>,
    /// `None` also if it is not one that we can run, which must not stop the text model.
    #[serde(skip)]
    pub vision: Option<VisionConfig>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct MlaConfig {
    pub num_attention_heads: usize,
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    /// These dimensions are shared by all heads. Only a drafter rotates them.
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    #[serde(default)]
    pub mla_use_output_gate: bool,
}

impl MlaConfig {
    /// Of a position's latent with its shared dimensions.
    pub fn key_width(&self) -> usize {
        self.kv_lora_rank + self.qk_rope_head_dim
    }

    pub fn query_width(&self) -> usize {
        self.qk_nope_head_dim + self.qk_rope_head_dim
    }

    pub(super) fn check(&self) -> Checked {
        check_bounds(&[
            ("num_attention_heads", self.num_attention_heads, 1, 1024),
            ("q_lora_rank", self.q_lora_rank.unwrap_or(WIDTH_MULTIPLE), WIDTH_MULTIPLE, LARGEST_SIZE),
            ("kv_lora_rank", self.kv_lora_rank, WIDTH_MULTIPLE, LARGEST_SIZE),
            ("qk_nope_head_dim", self.qk_nope_head_dim, WIDTH_MULTIPLE, LARGEST_SIZE),
            ("qk_rope_head_dim", self.qk_rope_head_dim, WIDTH_MULTIPLE, LARGEST_SIZE),
            ("v_head_dim", self.v_head_dim, WIDTH_MULTIPLE, LARGEST_SIZE),
        ])
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct VisionConfig {
    pub patch_size: usize,
    merge_kernel_size: [usize; 2],
    pub init_pos_emb_height: usize,
    pub init_pos_emb_width: usize,
    pub vt_num_hidden_layers: usize,
    pub vt_hidden_size: usize,
    pub vt_intermediate_size: usize,
    pub vt_num_attention_heads: usize,
    pub qkv_hidden_size: usize,
    pub projector_ln_eps: f32,
}

impl VisionConfig {
    fn is_supported(&self) -> bool {
        let width = WIDTH_MULTIPLE;
        let heads = self.vt_num_attention_heads.clamp(1, 1024);
        let sizes = [
            (self.patch_size, 2, 64),
            (self.init_pos_emb_height, 1, 1024),
            (self.init_pos_emb_width, 1, 1024),
            (self.vt_num_hidden_layers, 1, MOST_LAYERS),
            (self.vt_hidden_size, width, LARGEST_SIZE),
            (self.vt_intermediate_size, width, LARGEST_SIZE),
            (self.vt_num_attention_heads, 1, heads),
            (self.qkv_hidden_size, heads * width, LARGEST_SIZE),
        ];
        let fits =
            |(size, multiple, most): (usize, usize, usize)| (1..=most).contains(&size) && size.is_multiple_of(multiple);
        self.merge_kernel_size == [crate::image::MERGED; 2] && sizes.into_iter().all(fits)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct KdaConfig {
    pub num_heads: usize,
    pub head_dim: usize,
    pub short_conv_kernel_size: usize,
    pub gate_lower_bound: Option<f32>,
    #[serde(default)]
    pub use_full_rank_gate: bool,
    /// Counted from 1, unlike everything else.
    kda_layers: Vec<usize>,
}

impl Config {
    pub fn read(source: &dyn Source) -> Result<Self> {
        let Some(root) = files::read_json::<Value>(source, FILE)? else {
            foreign::check_listing(source)?;
            return Err(files::missing(source, FILE));
        };
        let mut config = Self::parse(&root)?;
        let generation = files::read_json::<Value>(source, "generation_config.json")?.unwrap_or_default();
        let stop = generation.get("eos_token_id").unwrap_or(&root["eos_token_id"]);
        let stops = stop.as_array().map_or(std::slice::from_ref(stop), Vec::as_slice);
        config.stop_tokens = stops.iter().filter_map(|id| u32::deserialize(id).ok()).collect();
        Ok(config)
    }

    pub fn parse(root: &Value) -> Result<Self> {
        foreign::check_config(root)?;
        let (text, prefix) = root.get("text_config").map_or((root, ""), |text| (text, "language_model."));
        let vision = VisionConfig::deserialize(&root["vision_config"]).ok().filter(VisionConfig::is_supported);
        let config = Self { prefix, vision, ..Self::deserialize(text).map_err(|cause| files::damaged(FILE, cause))? };
        let refuse = |cause| Error::Unsupported(format!("{FILE} describes a model that moonwell cannot run: {cause}"));
        check_assumptions(text).and_then(|()| config.check_sizes()).map_err(refuse)?;
        Ok(Self { indexer: IndexerConfig::parse(&text["dsa_config"], &config).map_err(refuse)?, ..config })
    }

    pub fn has_published_size(&self) -> bool {
        [self.num_hidden_layers, self.hidden_size, self.num_experts].map(|size| size as u64) == foreign::PUBLISHED
    }

    pub fn is_kda(&self, layer: usize) -> bool {
        self.kda.kda_layers.contains(&(layer + 1))
    }

    pub fn mla_layers(&self) -> impl Iterator<Item = usize> {
        (0..self.num_hidden_layers).filter(|&layer| !self.is_kda(layer))
    }

    /// What an MLA layer caches of a position: its key, and then the indexer's.
    pub fn cached_width(&self) -> usize {
        self.mla.key_width() + self.indexer.map_or(0, |indexer| indexer.index_head_dim)
    }

    pub fn longest_context(&self) -> usize {
        self.max_position_embeddings.or(self.model_max_length).unwrap_or(LARGEST_SIZE)
    }

    pub fn residual_blocks(&self) -> usize {
        self.attn_res_block_size.map_or(0, |size| self.num_hidden_layers.div_ceil(size))
    }

    /// The width of what goes into an expert and comes out of it.
    pub fn expert_width(&self) -> usize {
        self.routed_expert_hidden_size.unwrap_or(self.hidden_size)
    }

    pub fn expert_format(&self) -> Format {
        if self.quantization_config.is_some() { Format::Mxfp4 } else { Format::Bf16 }
    }

    pub fn activation(&self) -> Elementwise {
        match (self.hidden_act.as_str(), self.activation_situ_beta, self.activation_situ_linear_beta) {
            ("situ", Some(gate_limit), Some(up_limit)) => Elementwise::Situ { gate_limit, up_limit },
            _ => Elementwise::Silu,
        }
    }

    fn check_sizes(&self) -> Checked {
        let width = WIDTH_MULTIPLE;
        let any = LARGEST_SIZE;
        let widest = if self.attn_res_block_size.is_some() { backend::WIDEST_RESIDUAL } else { any };
        let expert_width = if self.expert_format() == Format::Mxfp4 { 32 } else { width };
        let sizes = [
            ("vocab_size", self.vocab_size, 1, any),
            ("hidden_size", self.hidden_size, width, widest),
            ("num_hidden_layers", self.num_hidden_layers, 1, MOST_LAYERS),
            ("attn_res_block_size", self.attn_res_block_size.unwrap_or(1), 1, any),
            ("num_heads", self.kda.num_heads, 1, 1024),
            ("head_dim", self.kda.head_dim, width, backend::LARGEST_HEAD_DIM),
            ("short_conv_kernel_size", self.kda.short_conv_kernel_size, 1, 64),
            ("intermediate_size", self.intermediate_size, width, any),
            ("moe_intermediate_size", self.moe_intermediate_size, expert_width, backend::WIDEST_EXPERT),
            ("the experts' hidden size", self.expert_width(), expert_width, backend::WIDEST_EXPERT),
            ("num_experts", self.num_experts, 1, backend::MOST_EXPERTS),
            (
                "num_experts_per_token",
                self.num_experts_per_token,
                1,
                self.num_experts.min(backend::MOST_CHOSEN_EXPERTS),
            ),
            ("num_shared_experts", self.num_shared_experts, 1, 1024),
        ];
        check_bounds(&sizes)?;
        self.mla.check()?;
        if self.kda.short_conv_kernel_size < 2 {
            return Err("short_conv_kernel_size must be at least 2".into());
        }
        if self.kda.gate_lower_bound.is_some_and(|bound| bound >= 0.0) {
            return Err("gate_lower_bound must be negative".into());
        }
        if self.activation() == Elementwise::Silu && self.hidden_act != "silu" {
            return Err(format!("hidden_act is {:?}, not silu, or situ with both of its betas", self.hidden_act));
        }
        Ok(())
    }
}

fn check_assumptions(text: &Value) -> Checked {
    let assumptions = [
        ("mla_use_nope", json!(true)),
        ("moe_layer_freq", json!(1)),
        ("moe_renormalize", json!(true)),
        ("moe_router_activation_func", json!("sigmoid")),
        ("num_expert_group", json!(1)),
        ("tie_word_embeddings", json!(false)),
        ("latent_moe_use_norm", json!(!text["routed_expert_hidden_size"].is_null())),
    ];
    check_assumed(text, &assumptions)
}
