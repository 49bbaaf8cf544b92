//! Drafts and drafters, from the command line.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Finish, edit_bytes, edit_json, moonwell, run, tiny};
use crate::support::{copy_of, fixture};

const WORDS: &str = "--json --tokens 72,266,106 --max-new 9";

fn output(reply: &Value) -> [&Value; 2] {
    [&reply["tokens"], &reply["logprobs"]]
}

fn sweeps(reply: &Value) -> u64 {
    reply["stats"]["sweeps"].as_u64().unwrap()
}

#[test]
fn drafts_save_sweeps_and_change_no_bit() {
    let repeat = "Repeat after me: the quick brown fox jumps over the lazy dog by the river";
    for words in ["", "--temperature 0.7 --seed 3", "--max-new 12"] {
        let ask =
            |draft| run("demo", &format!("--json --chat --weight-memory 0 {words} --draft {draft}")).arg(repeat).json();
        let [both, copied, plain] = ["auto", "ngram", "off"].map(ask);
        assert!(output(&both) == output(&plain) && output(&copied) == output(&plain), "{words}");
        assert!(sweeps(&both) < sweeps(&copied) && plain["stats"]["drafted_tokens"] == 0, "{words}: {both}");
        assert!(sweeps(&copied) < sweeps(&plain) || words.contains("max-new"), "{words}: {copied}");
    }
}

#[test]
fn a_drafter_changes_no_bit_under_a_schema() {
    let schema = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &schema,
        json!({"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}).to_string(),
    )
    .unwrap();
    let [drafted, plain] = ["auto", "off"].map(|draft| {
        let mut command = run("demo", &format!("--json --chat --max-new 150 --draft {draft} --schema"));
        command.arg(schema.path()).arg("What is 17 + 25?").json()
    });
    assert!(output(&drafted) == output(&plain) && sweeps(&drafted) < sweeps(&plain), "{drafted}");
}

#[test]
fn a_drafter_that_is_damaged_or_missing_costs_only_speed() {
    let expected = tiny(WORDS).json();
    let weights = |folder: &Path| folder.join("model.safetensors");
    let damages: [&dyn Fn(&Path); 7] = [
        &|folder| fs::remove_dir_all(folder).unwrap(),
        &|folder| fs::remove_file(weights(folder)).unwrap(),
        &|folder| fs::write(folder.join("config.json"), "{").unwrap(),
        &|folder| edit_json(&folder.join("config.json"), |config| config["markov_rank"] = 64.into()),
        &|folder| edit_bytes(&weights(folder), |bytes| bytes.truncate(500_000)),
        // In `context_proj`, and in the Markov head.
        &|folder| edit_bytes(&weights(folder), |bytes| bytes[20_000..30_000].fill(0xff)),
        &|folder| edit_bytes(&weights(folder), |bytes| bytes.iter_mut().rev().take(1000).for_each(|byte| *byte = 0xff)),
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        // Narrowed, and streamed.
        for memory in ["2MB", "0"] {
            let drafter = copy_of(&fixture("dspark-tiny"));
            damage(drafter.path());
            let outcome = tiny(WORDS).args(["--weight-memory", memory, "--drafter"]).arg(drafter.path()).succeeds();
            assert_eq!(output(&serde_json::from_str(&outcome.out).unwrap()), output(&expected));
            assert_eq!(outcome.err.matches("changes only the speed").count(), 1, "{index} {memory}: {}", outcome.err);
        }
    }
}

#[test]
fn other_formats_and_other_targets_are_refused_by_name() {
    for (key, value, phrase) in [
        ("model_type", json!("qwen3_dflash"), "qwen3_dflash"),
        ("aux_hidden_stream", json!("attn_res"), "attn_res"),
        ("dflash_config", json!({"aux_hidden_stream": "attn_res"}), "attn_res"),
        ("fc_norm", json!(true), "fc_norm"),
        ("draft_vocab_size", json!(512), "draft_vocab_size"),
        ("target_num_hidden_layers", json!(93), "another target"),
        ("target_layer_ids", json!([1, 3, 4, 9]), "target_layer_ids"),
        ("mask_token_id", json!(768), "mask_token_id"),
        ("block_size", json!(0), "block_size"),
    ] {
        let drafter = copy_of(&fixture("dspark-tiny"));
        edit_json(&drafter.path().join("config.json"), |config| config[key] = value);
        tiny(WORDS).arg("--drafter").arg(drafter.path()).fails_with(&[phrase, "--drafter none"]);
    }
    tiny(WORDS).arg("--drafter").arg(fixture("k3-tiny")).fails_with(&["kimi_k3", "k3_dspark"]);
    run(fixture("dspark-tiny"), WORDS).fails_with(&["draft model", "--drafter"]);
    let plan = "plan --ram 64GiB --model synthetic:k3.1 --drafter synthetic:k3-drafter";
    moonwell().args(plan.split(' ')).fails_with(&["another target", "moonshotai/Kimi-K3;"]);
}

#[test]
fn plan_forecasts_with_drafts_and_without() {
    let packed = |words: &str| moonwell().arg("plan").args(words.split(' ')).arg("--json").json()["spines"][1].take();
    for model in ["moonshotai/Kimi-K3", "moonshotai/Kimi-K3.1-Pro"] {
        let laptop = packed(&format!("--ram 64GiB --model {model}"));
        let [plain, drafted] = [&laptop, &laptop["with_drafts"]].map(|own| own["seconds_per_token"].as_f64().unwrap());
        assert!((1.4..1.8).contains(&(plain / drafted)), "{laptop}");
    }
    assert!(packed("--ram 64GiB --drafter none")["with_drafts"].is_null());
}

#[test]
fn emulated_acceptance_needs_falling_rates_and_the_synthetic_model() {
    let bench = |rates| moonwell().args(["bench", "--model", "demo", "--acceptance", rates]).with_input(b"").err;
    assert!(bench("50,60").contains("cumulative") && bench("60,50").contains("synthetic:k3"));
}
