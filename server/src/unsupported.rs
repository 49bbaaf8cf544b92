//! Other servers' fields that would change a reply. Ignoring one would give an answer that was not asked for.

use serde_json::json;

use crate::error::{ApiError, Result};
use crate::fields::Fields;

const CONSTRAINTS: &str = "grammar grammar_lazy grammar_triggers json_schema guided_json guided_regex guided_choice \
    guided_grammar guided_decoding structured_outputs structural_tag regex ebnf format output_format output_config \
    response_schema allowed_token_ids bad_words banned_tokens banned_strings logits_processors custom_logit_processor";
const LENGTHS: &str = "min_tokens min_new_tokens min_length ignore_eos stop_token_ids stop_sequences stopping_strings \
    stop_regex include_stop_str_in_output no_stop_trim max_new_tokens num_predict max_length";
/// Samplers that are off at 0, and those that are off at 1.
const OFF_AT_ZERO: &str = "top_a mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range smoothing_factor \
    no_repeat_ngram_size epsilon_cutoff eta_cutoff penalty_alpha use_beam_search";
const OFF_AT_ONE: &str = "typical_p typ_p tfs_z tfs length_penalty repeat_penalty num_beams guidance_scale";
/// Some clients' own wrappers, sent as they are.
const NESTS: &str = "extra_body options nvext sampling_params";
const PROMPTS: &str = "chat_template documents truncate_prompt_tokens prompt_logprobs prompt_embeds lora lora_path";

/// `format` is the route's own field for a schema.
pub fn refuse(fields: &Fields, format: &str, own: &[&str]) -> Result<()> {
    let constrain = format!("give a JSON Schema in `{format}`");
    let samplers = "use `temperature`, `top_k`, `top_p`, `min_p` and the three penalties";
    let formats =
        ["response_format", "text.format"].into_iter().filter(|name| *name != format).collect::<Vec<_>>().join(" ");
    for (names, idle, remedy) in [
        (CONSTRAINTS, json!(null), &constrain[..]),
        (&formats, json!({"type": "text"}), &constrain),
        (LENGTHS, json!(0), "a reply ends where the model ends it, at `stop`, or at `max_tokens`"),
        ("n_predict", json!(-1), "use `max_tokens`"),
        (OFF_AT_ZERO, json!(0), samplers),
        (OFF_AT_ONE, json!(1), samplers),
        ("top_n_sigma", json!(-1), samplers),
        (NESTS, json!(null), "put its fields in the body itself"),
        (PROMPTS, json!(null), "leave it out"),
        ("reasoning.exclude", json!(null), "leave out what the reply has of it, or turn thinking off"),
    ] {
        let idle = [idle];
        let names = names.split_whitespace().filter(|name| !own.contains(name));
        fields.refuse(&names.map(|name| (name, &idle[..], remedy)).collect::<Vec<_>>())?;
    }
    fields.refuse(&[("best_of", &[json!(1), fields.at("n").clone()], "use `n`, with `logprobs` to choose by")])?;
    if *fields.at("include_reasoning") == false {
        return Err(ApiError::unsupported(
            "include_reasoning",
            "leave out what the reply has of it, or turn thinking off",
        ));
    }
    Ok(())
}
