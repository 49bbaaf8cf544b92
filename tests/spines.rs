//! `convert`, the spines that it builds, and `plan`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Finish, copy_of_tiny, edit_bytes, has_gpu, list, moonwell, run};
use crate::support::{self, Case, files_under, fixture};

fn at_home(home: &Path, words: &str, model: &Path) -> Command {
    let mut command = moonwell();
    command.env("MOONWELL_HOME", home).args(words.split_whitespace()).arg("--model").arg(model);
    command
}

fn logprobs(home: &Path, model: &Path, words: &str) -> Value {
    run(model, &format!("--json --max-new 6 {words}")).env("MOONWELL_HOME", home).json()["logprobs"].take()
}

fn bands(home: &Path) -> Vec<PathBuf> {
    files_under(home).into_iter().filter(|path| path.to_string_lossy().contains("/files/")).collect()
}

fn packed_gives_the_bits_of_bf16(preset: &str, device: &str) {
    let (home, Some(model)) = (tempfile::tempdir().unwrap(), support::checkpoint(preset)) else { return };
    println!("{}", at_home(home.path(), "convert --spine packed", &model).succeeds().err);
    for case in Case::all(preset) {
        let words = format!("--device {device} --tokens {}", list(&case.prompt));
        let [bf16, packed] =
            ["bf16", "packed"].map(|spine| logprobs(home.path(), &model, &format!("{words} --spine {spine}")));
        assert_eq!(packed, bf16, "{preset} {}", case.name);
    }
}

#[test]
fn packed_gives_the_bits_of_bf16_on_the_cpu() {
    ["k3-tiny", "linear-tiny", "demo"].into_iter().for_each(|preset| packed_gives_the_bits_of_bf16(preset, "cpu"));
}

#[test]
fn packed_gives_the_bits_of_bf16_on_the_gpu() {
    has_gpu().into_iter().for_each(|()| packed_gives_the_bits_of_bf16("k3-tiny", "gpu"));
}

#[test]
#[ignore = "slow, and needs the 16 GB k3-wide"]
fn packed_gives_the_bits_of_bf16_on_the_large_models() {
    ["k3-deep", "k3-wide"].into_iter().for_each(|preset| packed_gives_the_bits_of_bf16(preset, "auto"));
}

#[test]
fn the_best_exact_spine_is_the_default_and_a_lossy_one_must_be_chosen() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("k3-tiny"));
    let command = |words: &str| at_home(home.path(), words, &model);
    let said = |variable| command("run Hi --max-new 1").env("K3_SPINE", variable).succeeds().err;
    command("run Hi --spine int8").fails_with(&["has not been built", "moonwell convert --spine int8"]);
    let spine = |words: &str| command(&format!("run Hi --max-new 1 --json {words}")).json()["spine"].take();
    command("convert --spine int8").succeeds();
    assert_eq!(spine(""), "bf16");
    command("convert").succeeds();
    command("convert --spine int8").succeeds();
    assert!(spine("") == "packed" && !said("").contains("warning") && said("int8").contains("int8 spine is lossy"));
    command("use --spine int8").succeeds();
    assert!(spine("") == "int8" && said("").contains("lossy") && spine("--spine auto") == "packed");

    let words = "--tokens 5,6,7,8,9";
    let int8 = logprobs(home.path(), &model, words);
    assert_eq!(int8, logprobs(home.path(), &model, &format!("{words} --sweep-rows 1 --weight-memory 0")));
    assert_ne!(int8, logprobs(home.path(), &model, &format!("{words} --spine packed")));
    let status = || moonwell().env("MOONWELL_HOME", home.path()).args(["status", "--json"]).json()["spines"].take();
    assert_eq!(status()[0]["forms"], json!(["packed", "int8"]));
    command("remove --spines --yes").succeeds();
    assert!(status() == json!([]) && !said("").contains("int8"));
}

#[test]
fn a_conversion_goes_on_where_it_stopped_and_repairs_damage() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("k3-tiny"));
    at_home(home.path(), "convert", &model).succeeds();
    let (expected, bands) = (logprobs(home.path(), &model, "Hi"), bands(home.path()));
    let written = |path| fs::metadata(path).unwrap().modified().unwrap();
    let untouched = written(&bands[2]);
    fs::remove_file(&bands[0]).unwrap();
    edit_bytes(&bands[1], |bytes| bytes[100] ^= 1);
    let failure = at_home(home.path(), "run Hi", &model).with_input(b"");
    assert!(
        failure.code == Some(1) && failure.err.contains("`moonwell convert --spine packed` repairs"),
        "{}",
        failure.err
    );
    at_home(home.path(), "convert", &model).succeeds();
    assert!(logprobs(home.path(), &model, "Hi") == expected && written(&bands[2]) == untouched);
}

#[test]
fn a_spine_is_never_used_with_other_weights() {
    let (home, model) = (tempfile::tempdir().unwrap(), copy_of_tiny());
    let (home, model) = (home.path(), model.path());
    at_home(home, "convert", model).succeeds();
    let before = logprobs(home, model, "Hi");
    edit_bytes(&model.join("model-00001-of-000012.safetensors"), |bytes| *bytes.last_mut().unwrap() ^= 0x80);
    at_home(home, "run Hi --spine packed", model).fails_with(&["have since changed", "moonwell convert"]);
    assert!(at_home(home, "run Hi --max-new 1", model).succeeds().err.contains("warning: using BF16"));
    at_home(home, "convert", model).succeeds();
    let after = logprobs(home, model, "Hi --spine packed");
    assert!(after != before && after == logprobs(home, model, "Hi --spine bf16"));
}

#[test]
fn approximation_is_announced_and_changes_only_a_gpus_prompts() {
    let words = format!("--json --max-new 1 --tokens {}", list(&(97..137).collect::<Vec<_>>()));
    let ask =
        |device: &str, approx| run("demo", &format!("{words} --device {device}")).env("K3_APPROX", approx).succeeds();
    let logprob = |out: &str| serde_json::from_str::<Value>(out).unwrap()["logprobs"][0].as_f64().unwrap();
    let (exact, asked) = (logprob(&ask("cpu", "0").out), ask("cpu", "1"));
    assert!(asked.err.contains("--approx changes nothing") && logprob(&asked.out) == exact);
    let Some(()) = has_gpu() else { return };
    let asked = ask("gpu", "1");
    if asked.err.contains("no matrix units") {
        return support::skip("there is no GPU with matrix units").unwrap_or_default();
    }
    assert!(asked.out.contains(r#""approx":true"#) && ask("cpu", "1").out.contains(r#""approx":false"#));
    let gap = (logprob(&asked.out) - exact).abs();
    assert!(asked.err.contains("not exact") && (1e-5..0.1).contains(&gap), "{gap}: {}", asked.err);
}

#[test]
fn a_described_machine_is_forecast_with_no_network() {
    let plan = |words: &str| moonwell().args(["plan", "--json"]).args(words.split(' ')).json();
    let laptop = plan("--ram 64GiB --memory 48GB --disk-rate 6.6GB/s");
    let column = |plan: &Value, field: &str| [0, 1, 2].map(|form| plan["spines"][form][field].as_f64().unwrap());
    let [bf16, packed, int8] = column(&laptop, "spine_bytes");
    assert!((111.0e9..111.2e9).contains(&bf16) && packed <= 0.76 * bf16 && int8 <= 60e9);
    for (spine, seconds) in [bf16, packed, int8].into_iter().zip(column(&laptop, "seconds_per_token")) {
        let limit = (spine - 48e9 + 25.83e9) / 6.6e9;
        assert!((limit..limit / 0.9).contains(&seconds), "{seconds} s against {limit}");
    }
    assert_eq!(laptop["upgrade"]["spine"], "packed");

    let large = plan("--ram 128GiB --disk-rate 3GB/s");
    assert_eq!(column(&large, "resident_bytes")[1..], [packed, int8]);
    assert!(large["upgrade"]["what"].as_str().unwrap().contains("one more drive"));
    assert!(moonwell().args("plan --ram 64GiB --memory 62GiB".split(' ')).succeeds().err.contains("warning: --memory"));
    moonwell().args(["plan", "--ram", "1GB"]).fails_with(&["too little", "--memory"]);
}

#[test]
fn drives_add_up_and_each_install_has_its_time() {
    let plan = |words: &str| {
        moonwell().args("plan --json --ram 64GiB --drafter none".split(' ')).args(words.split(' ')).json()
    };
    let three = plan("--disk-rate 6.6GB/s:300GB --disk-rate 3GB/s:1TB --disk-rate 3GB/s:1TB");
    let number = |value: &Value| value.as_f64().unwrap();
    let [full, stream] = [0, 1].map(|install| &three["installs"][install]);
    let limit = number(&three["spines"][1]["bytes_per_token"]) / 12.6e9;
    assert!(full["fits"] == true && full["spine"] == "packed", "{full}");
    assert!((limit * 0.999..limit * 1.1).contains(&number(&full["seconds_per_token"])), "{full}");
    assert!((12_400.0..12_600.0).contains(&number(&full["download_seconds"])), "{full}");
    assert!((200.0..225.0).contains(&number(&stream["seconds_per_token"])), "{stream}");
    assert!(number(&three["replies"][3]["seconds"]) > 5000.0 * limit * 0.999);

    for rate in ["100Mbps", "100Mb/s", "12.5MB/s"] {
        let plan =
            moonwell().args(["plan", "--json", "--ram=64GiB", "--disk-rate=7GB/s:1TB", "--network-rate", rate]).json();
        assert!(plan["network_rate"] == 12_500_000 && plan["installs"][0]["fits"] == false, "{rate}");
        assert!(plan["commands"][0].as_str().unwrap().starts_with("moonwell pull --stream"));
    }
}

#[test]
fn this_machine_is_measured_for_a_forecast() {
    let text = moonwell().args(["plan", "--model", "demo", "--limit-rate", "50MB/s"]).succeeds().out;
    assert!(
        text.contains("| packed (exact) |") && text.contains("| int8 (lossy) |") && text.contains("storage 0.0"),
        "{text}"
    );
}
