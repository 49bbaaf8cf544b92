use crate::harness::{Finish, moonwell};
use crate::support::{self, fixture, json_lines};

#[test]
fn the_real_tokenizer_files_are_enough() {
    let Some(data) = support::k3_data() else { return };
    let tokenize = |flags: &[&str], input: &str| {
        let outcome = moonwell().arg("tokenize").args(flags).arg("--model").arg(&data).with_input(input.as_bytes());
        serde_json::from_str::<serde_json::Value>(&outcome.out).unwrap()
    };
    for case in json_lines(data.join("tokenizer-cases.jsonl")).iter().step_by(40) {
        assert_eq!(tokenize(&[], case["text"].as_str().unwrap()), case["ids"]);
    }
    for case in json_lines(data.join("chat-cases.jsonl")).iter().step_by(13) {
        assert_eq!(tokenize(&["--chat"], &case["request"].to_string()), case["ids"]);
    }
}

#[test]
fn bad_input_is_named() {
    let tokenize =
        |input: &[u8]| moonwell().args(["tokenize", "--chat", "--model"]).arg(fixture("k3-tiny")).with_input(input);
    for (input, phrase) in
        [(&b"caf\xe9"[..], "save it as UTF-8"), (b"Hello", "not valid"), (b"{}", "missing field `messages`")]
    {
        let outcome = tokenize(input);
        assert!(outcome.code == Some(1) && outcome.err.contains(phrase), "{}", outcome.err);
    }
}
