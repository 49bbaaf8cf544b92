//! A drafter's `config.json`, in the `k3_dspark` format.

use std::f64::consts::TAU;

use moonwell_storage::Source;
use serde::Deserialize;
use serde_json::{Value, json};

use super::checks::{Checked, LARGEST_SIZE, MOST_LAYERS, check_assumed, check_bounds};
use super::config::FILE;
use super::{Config, MlaConfig, files};
use crate::backend::WIDTH_MULTIPLE;
use crate::error::{Error, Result};

const FORMAT: &str = "k3_dspark";
const LONGEST_BLOCK: usize = 32;

#[derive(Clone, Debug, Deserialize)]
pub struct DrafterConfig {
    vocab_size: usize,
    hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub rms_norm_eps: f32,
    #[serde(flatten)]
    pub mla: MlaConfig,
    pub rope_parameters: Yarn,

    target_hidden_size: usize,
    target_num_hidden_layers: usize,
    /// The target's layers after which its running sum is read: the *taps*.
    pub target_layer_ids: Vec<usize>,
    /// How many drafts it makes at once.
    #[serde(default = "usual_block")]
    pub block_size: usize,
    pub mask_token_id: u32,
    pub markov_rank: usize,
    /// Whether a block's rows see only those before them.
    #[serde(skip)]
    pub is_causal: bool,
}

fn usual_block() -> usize {
    7
}

impl DrafterConfig {
    pub fn read(source: &dyn Source, target: &Config) -> Result<Self> {
        let root = files::read_json::<Value>(source, FILE)?;
        let root = root.ok_or_else(|| Error::Checkpoint(format!("{source} has no {FILE}")))?;
        let refuse = |cause| refuse(source, cause);
        check_format(&root).map_err(refuse)?;
        let config = Self::deserialize(&root).map_err(|cause| files::damaged(FILE, cause))?;
        config.check_target(target).and_then(|()| config.check_sizes()).map_err(refuse)?;
        Ok(Self { is_causal: root["dflash_config"]["causal"] == true, ..config })
    }

    fn check_target(&self, target: &Config) -> Checked {
        let sizes = [
            ("target_num_hidden_layers", self.target_num_hidden_layers, target.num_hidden_layers),
            ("target_hidden_size", self.target_hidden_size, target.hidden_size),
            // It borrows the embedding and the head.
            ("hidden_size", self.hidden_size, target.hidden_size),
            ("vocab_size", self.vocab_size, target.vocab_size),
        ];
        match sizes.into_iter().find(|(_, own, needed)| own != needed) {
            Some((name, own, needed)) => Err(format!("it was made for another target ({name} is {own}, not {needed})")),
            None => Ok(()),
        }
    }

    fn check_sizes(&self) -> Checked {
        let last_tap = self.target_layer_ids.iter().max().map_or(0, |layer| layer.saturating_add(1));
        check_bounds(&[
            ("intermediate_size", self.intermediate_size, WIDTH_MULTIPLE, LARGEST_SIZE),
            ("num_hidden_layers", self.num_hidden_layers, 1, MOST_LAYERS),
            ("markov_rank", self.markov_rank, WIDTH_MULTIPLE, LARGEST_SIZE),
            ("block_size", self.block_size, 1, LONGEST_BLOCK),
            ("mask_token_id + 1", self.mask_token_id as usize + 1, 1, self.vocab_size),
            ("the last of target_layer_ids + 1", last_tap, 1, self.target_num_hidden_layers),
        ])?;
        self.mla.check()
    }
}

pub fn refuse(drafter: &dyn Source, cause: String) -> Error {
    Error::Unsupported(format!("{drafter} cannot draft for this model: {cause}; name another, or --drafter none"))
}

fn check_format(root: &Value) -> Checked {
    if root["model_type"] != FORMAT {
        let names = ["model_type", "speculators_model_type", "architectures"].map(|key| &root[key]);
        let names: Vec<_> = names.iter().filter(|name| !name.is_null()).map(ToString::to_string).collect();
        let format = if names.is_empty() { "unnamed".into() } else { names.join(" ") };
        return Err(format!("its format is {format}, not {FORMAT}"));
    }
    let stream = [("aux_hidden_stream", json!("prefix"))];
    check_assumed(root, &stream)?;
    check_assumed(&root["dflash_config"], &stream)?;
    check_assumed(&root["rope_parameters"], &[("rope_type", json!("yarn"))])?;
    let assumptions = [
        ("fc_norm", json!(false)),
        ("hidden_act", json!("silu")),
        ("mla_use_nope", json!(false)),
        ("markov_head_type", json!("vanilla")),
        ("enable_confidence_head", json!(true)),
        ("confidence_head_with_markov", json!(true)),
        ("sample_from_anchor", json!(true)),
        ("draft_vocab_size", root["vocab_size"].clone()),
    ];
    check_assumed(root, &assumptions)
}

/// A rotary embedding whose slow pairs are slowed further, at every position.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Yarn {
    rope_theta: f64,
    factor: f64,
    original_max_position_embeddings: f64,
    beta_fast: f64,
    beta_slow: f64,
    mscale: f64,
    mscale_all_dim: f64,
    attn_factor: Option<f64>,
}

impl Yarn {
    fn magnitude(&self, mscale: f64) -> f64 {
        1.0 + 0.1 * mscale * self.factor.ln()
    }

    /// What attention's usual scale is multiplied by.
    pub fn score_factor(&self) -> f64 {
        self.magnitude(self.mscale_all_dim).powi(2)
    }

    /// The cosine and the sine for each pair of so many dimensions, at each position.
    pub fn turns(&self, dim: usize, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let pairs = (dim / 2) as f64;
        let pair_that_turns =
            |times: f64| pairs * (self.original_max_position_embeddings / (TAU * times)).log(self.rope_theta);
        let low = pair_that_turns(self.beta_fast).floor().max(0.0);
        let high = pair_that_turns(self.beta_slow).ceil().min(dim as f64 - 1.0);
        let frequency = |pair: f64| {
            let slowed = ((pair - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            self.rope_theta.powf(-pair / pairs) * (1.0 - slowed + slowed / self.factor)
        };
        let frequencies: Vec<_> = (0..dim / 2).map(|pair| frequency(pair as f64)).collect();
        let length =
            self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim) * self.attn_factor.unwrap_or(1.0);
        let angles =
            positions.flat_map(|position| frequencies.iter().map(move |frequency| position as f64 * frequency));
        angles.flat_map(|angle| [angle.cos(), angle.sin()]).map(|part| (part * length) as f32).collect()
    }
}
