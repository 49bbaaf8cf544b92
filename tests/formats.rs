//! What earlier releases stored must still open. The saved state's turn is in the engine's tests.

use std::fs;

use serde_json::json;

use crate::harness::{Finish, copy_of_tiny, edit_bytes, edit_json, list, moonwell, run};
use crate::storage::{THIRD, UNSAMPLED};
use crate::support::{TOLERANCE, copy_of, files_under, fixture};

/// Found by fuzzing.
#[test]
fn a_record_of_an_impossible_size_is_named() {
    let home = copy_of(&fixture("home-1"));
    let record = files_under(home.path()).into_iter().find(|path| path.ends_with("tiktoken.model.json")).unwrap();
    edit_json(&record, |record| record["size"] = u64::MAX.into());
    let status = moonwell().env("MOONWELL_HOME", home.path()).arg("status").succeeds().out;
    assert!(status.contains("tiktoken.model.json is damaged"), "{status}");
}

#[test]
fn the_first_format_of_the_store_and_of_each_spine_opens_whole() {
    let home = copy_of(&fixture("home-1"));
    let command = |words: &str| {
        let mut command = moonwell();
        command.env("MOONWELL_HOME", home.path()).args(words.split(' '));
        command
    };
    let status = command("status --json").json();
    let model = &status["models"][0];
    assert!(
        model["cached"].as_u64() > Some(0) && status["spines"][0]["forms"] == json!(["int8", "packed"]),
        "{status}"
    );
    assert!(!command("verify").succeeds().out.contains("repaired"));

    let prompt = list(&(1..=33).collect::<Vec<_>>());
    // What the version that wrote them gave.
    for (spine, expected) in [("bf16", -1.6571242), ("packed", -1.6571242), ("int8", -1.6241409)] {
        let output = command(&format!("run --json --max-new 1 --tokens {prompt} --spine {spine}")).json();
        assert!((output["logprobs"][0].as_f64().unwrap() as f32 - expected).abs() < TOLERANCE, "{spine}: {output}");
    }
}

#[test]
fn the_first_format_of_strips_and_of_a_spread_spine_opens_whole() {
    let folder = copy_of(&fixture("drives-1"));
    let command = |words: &str| {
        let mut command = moonwell();
        // Its drive's path has been made relative, so that it can lie anywhere.
        command.current_dir(&folder).env("MOONWELL_HOME", "home").args(words.split(' '));
        command
    };
    assert!(!command("verify").succeeds().out.contains("repaired"));
    for spine in ["bf16", "packed"] {
        let output =
            command(&format!("run --json --max-new 1 --tokens {} --spine {spine}", list(&Vec::from_iter(1..=33))))
                .json();
        assert!((output["logprobs"][0].as_f64().unwrap() as f32 + 1.6571242).abs() < TOLERANCE, "{spine}: {output}");
        assert!(output["stats"]["bytes_by_drive"]["drive"].as_u64() > Some(0));
    }
}

/// They were taken from a mirror, whose record is kept whatever the times of its files.
#[test]
fn the_first_format_of_checksums_taken_in_reading_still_holds() {
    let (home, model, mirror) = (tempfile::tempdir().unwrap(), copy_of_tiny(), copy_of_tiny());
    fs::remove_file(model.path().join(THIRD)).unwrap();
    let run = || {
        let mut command = run(model.path(), "--tokens 72 --max-new 1 --mirror");
        command.arg(mirror.path()).env("MOONWELL_HOME", home.path());
        command
    };
    run().succeeds();
    let record = files_under(home.path()).into_iter().find(|path| path.ends_with(THIRD)).unwrap();
    let restore = || fs::copy(fixture("seen-1").join(THIRD), &record).unwrap();
    restore();
    run().succeeds();
    edit_bytes(&mirror.path().join(THIRD), |bytes| bytes[UNSAMPLED] ^= 1);
    restore();
    let outcome = run().with_input(b"");
    assert!(outcome.code == Some(1) && outcome.err.contains("when it was first read"), "{}", outcome.err);
}
