//! Whole generations against Moonshot's own. The engine's tests compare every logit.

use serde_json::{Value, json};

use crate::harness::{Finish, has_gpu, list, run};
use crate::support::{self, Case, TOLERANCE};

/// Returns each case's output.
pub fn generates_the_reference(preset: &str, options: &str) -> Vec<Value> {
    let Some(folder) = support::checkpoint(preset) else { return Vec::new() };
    let cases = Case::all(preset).into_iter().map(|case| {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let words =
            format!("--json --draft off --tokens {} --max-new {} {options}", list(&case.prompt), case.greedy.len());
        let output = run(&folder, &words).arg("--trace").arg(trace.path()).envs([crate::cluster::KEY]).json();
        assert_eq!(output["tokens"], json!(case.greedy), "{preset} {}", case.name);
        for (ours, expected) in output["logprobs"].as_array().unwrap().iter().zip(&case.logprobs) {
            assert!((ours.as_f64().unwrap() as f32 - expected).abs() <= TOLERANCE, "{preset} {}", case.name);
        }

        let mut lines = support::json_lines(trace.path());
        lines.sort_by_key(|line| [line["layer"].as_u64(), line["step"].as_u64()]);
        let ids = lines.iter().flat_map(|line| line["ids"].as_array().unwrap()).map(|id| id.as_f64().unwrap() as f32);
        assert!(ids.eq(case.expected("experts")), "{preset} {}: other experts", case.name);
        output
    });
    cases.collect()
}

fn in_every_way(device: &str, ways: &[&str]) {
    for preset in ["k3-tiny", "k31-tiny", "linear-tiny"] {
        let logprobs = |options: &str| -> Vec<Value> {
            let outputs = generates_the_reference(preset, &format!("--device {device} {options}"));
            outputs.into_iter().map(|output| output["logprobs"].clone()).collect()
        };
        let expected = logprobs("");
        ways.iter().for_each(|options| assert_eq!(logprobs(options), expected, "{preset} {options}"));
    }
}

#[test]
fn the_cpu_generates_the_reference_with_the_same_bits_in_every_way() {
    in_every_way("cpu", &["--threads 1 --weight-memory 0", "--threads 3 --weight-memory 1MB --sweep-rows 7"]);
}

#[test]
fn the_gpu_generates_the_reference_with_the_same_bits_in_every_way() {
    has_gpu().into_iter().for_each(|()| in_every_way("gpu", &["--weight-memory 0 --sweep-rows 70"]));
}

fn stays_inside(preset: &str, device: &str, budget: u64) {
    for output in generates_the_reference(preset, &format!("--device {device} --memory {budget}")) {
        let peak = output["stats"]["peak_memory"].as_u64().or_else(|| support::skip("only Linux reports peak memory"));
        println!("{preset} on the {device}: {peak:?} of {budget} bytes");
        assert!(peak.is_none_or(|peak| peak <= budget));
    }
}

#[test]
fn the_deep_model_runs_in_less_memory_than_its_size() {
    stays_inside("k3-deep", "cpu", 300_000_000);
}

#[test]
fn a_cache_as_large_as_the_budget_stays_inside_it_when_full() {
    let Some(folder) = support::checkpoint("k3-deep") else { return };
    let prompt = list(&(0..300).collect::<Vec<_>>());
    let output =
        run(folder, &format!("--json --tokens {prompt} --max-new 3 --memory 400MB --weight-memory 400MB")).json();
    let peak = output["stats"]["peak_memory"].as_u64().or_else(|| support::skip("only Linux reports peak memory"));
    assert!(peak.is_none_or(|peak| (200_000_000..=400_000_000).contains(&peak)), "{peak:?}");
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn the_wide_model_runs_in_2_gb_on_the_cpu() {
    stays_inside("k3-wide", "cpu", 2_000_000_000);
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn the_wide_model_runs_in_2_gb_on_the_gpu() {
    has_gpu().into_iter().for_each(|()| stays_inside("k3-wide", "gpu --gpu-memory 2GB", 2_000_000_000));
}
