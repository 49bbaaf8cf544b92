//! What is refused before generation, and what only looks as if it should be.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Finish, copy_of_tiny, edit_bytes, edit_header, edit_json, moonwell, run, tiny};
use crate::support::fixture;

const FIRST: &str = "model-00001-of-000012.safetensors";
const THIRD: &str = "model-00003-of-000012.safetensors";
const LAST: &str = "model-00012-of-000012.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const WORDS: &str = "--json --tokens 267 --max-new 2";

fn refused(tamper: impl FnOnce(&Path), phrases: &[&str]) {
    let folder = copy_of_tiny();
    tamper(folder.path());
    run(folder.path(), WORDS).fails_with(phrases);
}

fn rename_tensor(folder: &Path, from: &str, to: &str) {
    edit_header(&folder.join(THIRD), 0, |header| {
        let entry = header.remove(&format!("language_model.model.layers.2.{from}")).unwrap();
        header.insert(format!("language_model.model.layers.2.{to}"), entry);
    });
}

#[test]
fn missing_files_are_named() {
    for file in [FIRST, LAST, "config.json", "tiktoken.model", "tokenizer_config.json"] {
        refused(|folder| fs::remove_file(folder.join(file)).unwrap(), &[file, "lacks", "--mirror"]);
    }
    run("no such folder", WORDS).fails_with(&["no such folder", "check the path"]);
    run(fixture("k3-tiny").join(FIRST), WORDS).fails_with(&["it is a file", "name the folder"]);
    moonwell().arg("verify").fails_with(&["--model"]);
}

#[test]
fn damaged_shards_are_named() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, &str); 8] = [
        (|bytes| bytes.truncate(bytes.len() - 4100), "ends 4.1 kB early"),
        (|bytes| bytes.truncate(100), "early"),
        (|bytes| bytes.clear(), "early"),
        (|bytes| bytes.push(0), "after its last tensor"),
        (|bytes| bytes[..8].fill(0xff), "malformed"),
        (|bytes| bytes[20..60].fill(0), "malformed"),
        (|bytes| *bytes = b"<!doctype html><title>Sign in</title>".into(), "malformed"),
        (|bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n".into(), "git lfs pull"),
    ];
    for (damage, phrase) in damages {
        refused(|folder| edit_bytes(&folder.join(THIRD), damage), &[THIRD, phrase]);
    }
    refused(|folder| drop(fs::copy(folder.join(FIRST), folder.join(THIRD))), &[FIRST, THIRD, "both hold"]);
    for file in ["config.json", "tiktoken.model"] {
        refused(|folder| edit_bytes(&folder.join(file), |bytes| bytes.truncate(1001)), &[file, "malformed"]);
    }
}

#[test]
fn wrong_shapes_and_types_are_named() {
    let name = "language_model.model.layers.2.self_attn.o_proj.weight";
    for (field, value, phrase) in
        [("shape", json!([96, 128]), "is BF16 [96, 128]"), ("dtype", json!("F16"), "is F16 [128, 96]")]
    {
        let tamper = |folder: &Path| edit_header(&folder.join(THIRD), 0, |header| header[name][field] = value);
        refused(tamper, &[name, THIRD, phrase, "calls for BF16 [128, 96]"]);
    }
    refused(
        |folder| rename_tensor(folder, "self_attn.A_log", "other"),
        &["no shard holds", "layers.2.self_attn.A_log"],
    );
}

#[test]
fn weights_that_are_not_numbers_are_an_error_and_not_text() {
    let folder = copy_of_tiny();
    edit_bytes(&folder.path().join(FIRST), |bytes| bytes[50_000..60_000].fill(0xff));
    let outcome = run(folder.path(), WORDS).with_input(b"");
    assert!(outcome.code == Some(1) && outcome.out.is_empty() && outcome.err.contains("not finite"), "{}", outcome.err);
}

#[test]
fn foreign_checkpoints_are_named() {
    let group_size = "/text_config/quantization_config/config_groups/group_0/weights";
    for (at, key, value, phrase) in [
        ("", "model_type", json!("kimi_k31"), "K3.1"),
        ("", "architectures", json!(["KimiK31ForConditionalGeneration"]), "K3.1"),
        ("/text_config", "dsa_config", json!({"index_topk": 2048}), "K3.1"),
        ("/text_config", "expert_counts", json!([179, 326]), "pruned"),
        ("", "reap", json!({"keep": {}}), "pruned"),
        ("", "quantization", json!({"bits": 4}), "MLX"),
        ("/text_config/quantization_config", "format", json!("nvfp4-pack-quantized"), "NVFP4"),
        ("", "quantization_config", json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), "NVFP4"),
        (group_size, "group_size", json!(16), "NVFP4"),
        ("", "architectures", json!(["K3DSparkModel"]), "draft model"),
        ("", "model_type", json!("llama"), "\"llama\""),
        ("/text_config", "num_expert_group", json!(8), "num_expert_group is 8"),
        ("/text_config", "hidden_size", json!(0), "hidden_size must be positive"),
        ("/text_config", "num_experts_per_token", json!(25), "num_experts_per_token"),
        ("/text_config", "hidden_act", json!("gelu"), "hidden_act"),
    ] {
        let edit = |config: &mut Value| config.pointer_mut(at).unwrap()[key] = value;
        refused(|folder| edit_json(&folder.join("config.json"), edit), &[phrase]);
    }
    // Their shards have K3's names, and may sit beside K3's config.
    refused(|folder| rename_tensor(folder, "self_attn.A_log", "self_attn.indexer.wk.weight"), &["K3.1"]);
    refused(|folder| rename_tensor(folder, "self_attn.A_log", "mlp.switch_mlp.up_proj.weight"), &["MLX"]);

    let folder = tempfile::tempdir().unwrap();
    let gguf = folder.path().join("Kimi-K3-00001-of-00014.gguf");
    fs::write(&gguf, "GGUF").unwrap();
    run(folder.path(), WORDS).fails_with(&["GGUF"]);
    run(&gguf, WORDS).fails_with(&["GGUF"]);
    fs::remove_file(gguf).unwrap();
    fs::copy(fixture("k3-tiny").join("config.json"), folder.path().join("config.json")).unwrap();
    fs::copy(fixture("k3-tiny").join(FIRST), folder.path().join("model.safetensors")).unwrap();
    run(folder.path(), WORDS).fails_with(&["draft model"]);
}

#[test]
fn an_indexer_that_is_not_k31s_is_refused() {
    for (key, value) in [
        ("dsa_layers", json!([4, 8])),
        ("index_rope_dim", json!(64)),
        ("index_k_norm_type", json!("rmsnorm")),
        ("index_topk_freq", json!(2)),
        ("index_topk", json!(0)),
        ("index_head_dim", json!(81)),
        ("index_window", json!(128)),
    ] {
        let folder = crate::support::copy_of(&fixture("k31-tiny"));
        edit_json(&folder.path().join("config.json"), |config| config["text_config"]["dsa_config"][key] = value);
        run(folder.path(), WORDS).fails_with(&[key]);
    }
    refused(|folder| _ = fs::copy(fixture("k31-tiny/config.json"), folder.join("config.json")).unwrap(), &["indexer"]);
}

#[test]
fn bad_requests_and_budgets_are_named() {
    for (words, phrases) in [
        ("--tokens 1,768", &["token 768", "0 to 767"][..]),
        ("--tokens 1,-2", &["\"-2\" is not a token id"]),
        ("--tokens 99999999999", &["is not a token id"]),
        ("--chat", &["the prompt is empty"]),
        ("Hi --temperature -1", &["temperature", "0 or more"]),
        ("Hi --temperature nan", &["temperature"]),
        ("Hi --temperature 1 --top-p 1.5", &["top-p", "0 to 1"]),
        ("Hi --threads 0", &["threads must be at least 1"]),
        ("--tokens 1,2,3 --context 2", &["3 tokens", "raise --context"]),
        ("--prompt-file nowhere.txt", &["cannot read nowhere.txt"]),
        ("Hi --trace no/such/folder", &["cannot write the trace"]),
        ("Hi --memory 20MB", &["20.0 MB of memory is too little", "raise --memory"]),
    ] {
        tiny(words).fails_with(phrases);
    }
}

#[test]
fn the_budget_that_a_refusal_names_is_enough() {
    let refusal = tiny("Hi --max-new 2 --memory 1MB").with_input(b"").err;
    let needed = refusal.split("about ").nth(1).unwrap().split(';').next().unwrap();
    tiny("Hi --max-new 2 --memory").arg(needed).succeeds();
}

#[test]
fn harmless_differences_change_nothing() {
    let expected = tiny(WORDS).json()["logprobs"].clone();
    let changes: [fn(&Path); 6] = [
        |folder| fs::remove_file(folder.join(INDEX)).unwrap(),
        |folder| fs::remove_file(folder.join("generation_config.json")).unwrap(),
        |folder| fs::write(folder.join(format!("._{FIRST}")), "left by macOS").unwrap(),
        |folder| edit_header(&folder.join(THIRD), 3, |_| {}),
        |folder| edit_bytes(&folder.join("config.json"), |bytes| drop(bytes.splice(..0, *b"\xef\xbb\xbf"))),
        |folder| {
            let index = fs::read_to_string(folder.join(INDEX)).unwrap();
            fs::write(folder.join(INDEX), index.replace("\"model-", "\"part-")).unwrap();
            for number in 1..=12 {
                let [from, to] = ["model", "part"].map(|stem| format!("{stem}-{number:05}-of-000012.safetensors"));
                fs::rename(folder.join(from), folder.join(to)).unwrap();
            }
        },
    ];
    for change in changes {
        let folder = copy_of_tiny();
        change(folder.path());
        assert_eq!(run(folder.path(), WORDS).json()["logprobs"], expected);
    }

    // The hub's cache is made of links.
    let snapshot = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture("k3-tiny")).unwrap().map(Result::unwrap) {
        std::os::unix::fs::symlink(entry.path(), snapshot.path().join(entry.file_name())).unwrap();
    }
    assert_eq!(run(snapshot.path(), WORDS).json()["logprobs"], expected);
}

#[test]
fn an_index_cannot_name_files_outside_its_folder() {
    let index = json!({"weight_map": {"a": "../secret.safetensors"}}).to_string();
    refused(|folder| fs::write(folder.join(INDEX), index).unwrap(), &["../secret", "not a plain relative file name"]);
}
