//! `run` with images, a schema, or a budget for thinking.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Finish, has_gpu, list, png, run, tiny};
use crate::support::{self, Case, TOLERANCE};

fn sees_as_the_reference_does(preset: &str, device: &str) {
    let (Some(model), case) = (support::checkpoint(preset), Case::image(preset).unwrap()) else { return };
    let (file, (shape, pixels)) = (tempfile::NamedTempFile::new().unwrap(), case.pixels());
    fs::write(file.path(), png(shape, pixels)).unwrap();
    let words = format!("--json --device {device} --tokens {} --max-new {}", list(&case.prompt), case.greedy.len());
    let output = run(model, &words).arg("--image").arg(file.path()).json();
    assert_eq!(output["tokens"], json!(case.greedy));
    for (ours, expected) in output["logprobs"].as_array().unwrap().iter().zip(&case.logprobs) {
        assert!((ours.as_f64().unwrap() as f32 - expected).abs() <= TOLERANCE);
    }
}

#[test]
fn an_image_takes_the_place_of_a_pad() {
    sees_as_the_reference_does("k3-tiny", "cpu");
    has_gpu().into_iter().for_each(|()| sees_as_the_reference_does("k3-tiny", "gpu"));
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn the_wide_model_sees_on_the_cpu() {
    sees_as_the_reference_does("k3-wide", "cpu");
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn the_wide_model_sees_on_the_gpu() {
    has_gpu().into_iter().for_each(|()| sees_as_the_reference_does("k3-wide", "gpu"));
}

#[test]
fn images_go_into_a_chat_and_a_bad_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let (good, bad) = (folder.path().join("é 1.png"), folder.path().join("notes.png"));
    fs::write(&good, png([28, 56, 3], vec![9; 28 * 56 * 3])).and(fs::write(&bad, "text")).unwrap();
    let chat = || tiny("--chat --json --max-new 2 Look");
    let [one, two] = [1, 2].map(|count| chat().args([["--image".as_ref(), &*good]; 2][..count].concat()).json());
    assert!(one["logprobs"] != two["logprobs"] && one["logprobs"] != chat().json()["logprobs"]);
    chat().arg("--image").arg(&bad).fails_with(&["notes.png", "PNG"]);
    tiny("Look --image").arg(&good).fails_with(&["--chat"]);
    tiny("--tokens 5,6 --image").arg(&good).fails_with(&["pad"]);
}

#[test]
fn thinking_stays_free_and_forced_tokens_ride_along() {
    let (file, key) = (tempfile::NamedTempFile::new().unwrap(), "the name of the capital city");
    let schema = json!({"type": "object", "properties": {key: {"enum": ["Lima", "Oslo"]}}, "required": [key]});
    fs::write(file.path(), format!("\u{feff}{schema}\r\n")).unwrap();
    let ask = || {
        let mut command = run("demo", "--json --chat --think-budget 60 --draft off --schema");
        command.arg(file.path()).arg("What is the capital of Peru?");
        command
    };
    let output = ask().json();
    let answer: Value = serde_json::from_str(output["text"].as_str().unwrap()).unwrap();
    assert!(answer[key].is_string() && output["reasoning"] != "" && output["finish_reason"] == "stop", "{output}");
    let stats = &output["stats"];
    assert!(stats["accepted_tokens"].as_u64().unwrap() > 8, "{output}");

    fs::write(file.path(), r#"{"type": "array", "contains": {"const": 1}}"#).unwrap();
    ask().fails_with(&["contains"]);

    // References that nest 60,000 deep.
    let link = |index: usize| {
        let next = json!({"$ref": format!("#/$defs/{}", index + 1)});
        (index.to_string(), (0..100).fold(next, |inner, _| json!({"items": inner})))
    };
    fs::write(file.path(), json!({"$defs": Value::from_iter((0..600).map(link)), "$ref": "#/$defs/0"}).to_string())
        .unwrap();
    run("demo", "Go --schema").arg(file.path()).fails_with(&["too large"]);
}

#[test]
fn a_spent_budget_closes_the_thinking_and_the_answer_begins() {
    let ask =
        |words: &str| run("demo", &format!("--json --chat --max-new 200 {words}")).arg("What is 478 + 256?").json();
    let text = |output: &Value, field: &str| output[field].as_str().unwrap().to_owned();
    let (free, cut) = (ask(""), ask("--think-budget 5"));
    let thought = text(&cut, "reasoning");
    assert!(
        !thought.is_empty() && text(&free, "reasoning").strip_prefix(&thought).is_some_and(|rest| !rest.is_empty())
    );
    assert!(!text(&cut, "text").is_empty() && text(&ask("--think-budget 0"), "reasoning").is_empty());
    assert_eq!(ask("--think-budget 1000")["logprobs"], free["logprobs"]);
}
