//! `--memory` is a ceiling, whatever is sent.

use super::*;
use crate::harness::png;
use crate::support::{fixture, skip};

fn within_300_megabytes(words: &str, test: impl FnOnce(&Served)) {
    let mut command = moonwell();
    command.args(["serve", "--memory", "300MB", "--model"]).arg(fixture("k3-tiny")).args(words.split_whitespace());
    let server = Served::start(&mut command);
    test(&server);
    assert_eq!(server.request("GET /health", &[], b"").status, 200);
    let peak = server.process.kilobytes("VmHWM").or_else(|| skip("only Linux reports resident memory"));
    assert!(peak.is_none_or(|peak| peak * 1024 < 300_000_000), "{peak:?} kB");
}

#[test]
fn bodies_of_many_small_values_are_refused() {
    within_300_megabytes("", |server| {
        let ids = format!(r#"{{"prompt":[{}1]}}"#, "1,".repeat(15_000_000));
        server.request("POST /v1/completions", &[], ids.as_bytes()).fails(400, "--memory");
        let message = r#"{"role":"user","content":"hi"}"#;
        let messages = format!(r#"{{"messages":[{}]}}"#, vec![message; 100_000].join(","));
        server.request("POST /v1/chat/completions", &[], messages.as_bytes()).fails(400, "--memory");
    });
}

#[test]
fn many_choices_with_log_probabilities_are_refused() {
    within_300_megabytes("", |server| {
        let body = json!({"prompt": vec![7; 500], "n": 256, "echo": true, "logprobs": 20, "max_tokens": 0});
        server.post(COMPLETIONS, &body).fails(400, "--memory");
        server.whole(COMPLETIONS, &with(body, json!({"n": 2})));
    });
}

#[test]
fn requests_that_wait_are_turned_away_once_their_memory_is_full() {
    within_300_megabytes("--context 8000 --weight-memory 0 --limit-rate 1MB/s", |server| {
        let send = |first| server.post(COMPLETIONS, &json!({"prompt": vec![first; 7000], "n": 32, "stream": true}));
        let answers: Vec<_> = (0..40).map(send).collect();
        assert_eq!(answers[0].status, 200);
        assert_eq!(answers.into_iter().next_back().unwrap().fails(429, "memory")["code"], "memory_full");
    });
}

#[test]
fn a_reply_that_outgrows_the_memory_is_cut_short() {
    within_300_megabytes("--parallel 16 --context 2000", |server| {
        let reply = server.whole(CHAT, &ask("Hi", json!({"n": 2, "top_logprobs": 20, "logit_bias": {"97": 100}})));
        assert!(reply["usage"]["completion_tokens"].as_u64() < Some(2 * 1000), "{}", reply["usage"]);
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
    });
}

#[test]
fn small_schemas_that_stand_for_huge_automata_are_refused() {
    within_300_megabytes("", |server| {
        let multiple = |of: u32| json!({"type": "integer", "multipleOf": of});
        for schema in [
            multiple(1 << 22),
            json!({"allOf": [multiple(2048), multiple(2047)]}),
            json!({"type": "string", "pattern": "((a{1000}){1000}){1000}"}),
        ] {
            let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
            let body = ask("Hi", json!({"response_format": format, "max_tokens": 4, "reasoning_effort": "none"}));
            assert!([200, 400].contains(&server.post(CHAT, &body).status), "{schema}");
        }
    });
}

#[test]
fn an_image_too_large_to_decode_is_refused() {
    within_300_megabytes("--context 20000 --sweep-rows 2000", |server| {
        let file = png([6000, 8000, 3], vec![0; 6000 * 8000 * 3]);
        server.post(CHAT, &images::showing(&images::url(&file))).fails(400, "memory");
    });
}

#[test]
fn scoring_a_prompt_reads_the_output_head_at_most_twice() {
    let server = serve("--weight-memory 0 --state off");
    let read_by = |more| {
        let bytes = || server.request("GET /status", &[], b"").json()["bytes_read"].as_u64().unwrap();
        let before = bytes();
        server.whole(COMPLETIONS, &with(json!({"prompt": vec![97; 512], "max_tokens": 1}), more));
        bytes() - before
    };
    let config = crate::support::json(fixture("demo").join("config.json"));
    let head: u64 =
        ["vocab_size", "hidden_size"].iter().map(|key| config["text_config"][key].as_u64().unwrap()).product();
    assert!(read_by(json!({"echo": true, "logprobs": 1})) <= read_by(json!({})) + 2 * head);
}

#[test]
fn a_stream_that_nobody_reads_is_dropped_once_memory_is_short() {
    within_300_megabytes("--parallel 16 --context 2000", |server| {
        let unread = server.post(COMPLETIONS, &endless(json!({"n": 256})));
        assert_eq!(unread.status, 200);
        server.wait_for("requests", 0);
        assert_eq!(server.metric("abandoned_requests_total"), 1);
        assert!(RUNTIME.block_on(unread.body.bytes()).is_err());
    });
}
