//! Whole replies that take long, and clients that leave and ask again.

use std::fs;
use std::time::Duration;

use super::*;
use crate::harness::{journals, tiny_stopping_at};
use crate::support::files_under;

const SLOW: &str = "--weight-memory 0 --limit-rate 100MB/s --keep-alive 0.02";

/// It draws from many tokens, and never stops.
fn sampled(more: Value) -> Value {
    with(json!({"prompt": [1], "max_tokens": 40, "temperature": 50, "logit_bias": {"97": 100}}), more)
}

/// Leaves once the engine has made some more tokens.
fn leave(server: &Served, headers: &[&str], route: &str, body: &Value, tokens: u64) {
    let wanted = server.metric("generated_tokens_total") + tokens;
    let sent = server.send(&format!("POST {route}"), headers, body.to_string().as_bytes());
    wait_until("it has tokens", || server.metric("generated_tokens_total") >= wanted);
    drop(sent);
    server.wait_for("requests", 0);
}

#[test]
fn a_waiting_reply_keeps_sending_something_that_changes_nothing() {
    let (slow, quick) = (serve(SLOW), serve(""));
    for (route, body, path) in [
        (CHAT, ask("Hello!", json!({"max_tokens": 3, "n": 2})), "/delta/reasoning_content"),
        (COMPLETIONS, json!({"prompt": "The", "max_tokens": 3}), "/text"),
    ] {
        let text = slow.post(route, &body).text();
        assert!(text.starts_with("\n\n"), "{text}");
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["choices"], quick.whole(route, &body)["choices"]);
        let body = with(body, json!({"n": 1}));
        let [waited, plain] = [&slow, &quick].map(|server| server.streamed(route, &body));
        assert!(waited.len() > plain.len() && joined(&waited, path) == joined(&plain, path));
        assert!(waited.iter().rev().skip(2).all(|frame| frame["choices"][0]["finish_reason"].is_null()));
    }
}

#[test]
fn a_client_that_never_waits_for_a_whole_sweep_gets_its_reply() {
    let body = ask("What is the capital of Peru?", json!({"reasoning_effort": "none", "logprobs": true}));
    let quick = serve("--weight-memory 0");
    let expected = quick.whole(CHAT, &body);
    // A sweep takes a second or more, and a layer an eighth of that.
    let server = serve("--weight-memory 0 --limit-rate 6MB/s --keep-alive 0.02");
    let mut tries = 0;
    let reply = loop {
        tries += 1;
        let mut sent = server.send("POST /v1/chat/completions", &[], body.to_string().as_bytes());
        let whole = async { (&mut sent.0).await.unwrap().unwrap().text().await.unwrap() };
        if let Ok(text) = RUNTIME.block_on(async { tokio::time::timeout(Duration::from_millis(500), whole).await }) {
            break serde_json::from_str::<Value>(&text).unwrap();
        }
        assert!(tries < 300);
    };
    assert!(tries > 3 && reply["choices"] == expected["choices"], "{tries} {reply}");
    assert!(server.metric("generated_tokens_total") <= quick.metric("generated_tokens_total"));
    assert!(server.metric("read_bytes_total") < 2 * quick.metric("read_bytes_total"));
}

#[test]
fn a_paused_reply_is_its_owners_alone_also_after_a_restart() {
    let (home, body) = (tempfile::tempdir().unwrap(), sampled(json!({"n": 2})));
    let (own, other) = (["Authorization: Bearer own"], ["Authorization: Bearer other"]);
    let server = at_home(&home, SLOW);
    leave(&server, &own, COMPLETIONS, &body, 12);
    let name = journals(home.path()).remove(0).file_name().unwrap().to_str().unwrap().to_owned();
    let seed = u64::from_str_radix(name.split('-').nth(1).unwrap(), 16).unwrap();
    let ask = |server: &Served, headers: &[&str], body: &Value| {
        server.request("POST /v1/completions", headers, body.to_string().as_bytes()).json()["choices"].take()
    };
    drop(server);

    let server = at_home(&home, "");
    let expected = ask(&server, &[], &with(body.clone(), json!({"seed": seed})));
    assert!(ask(&server, &other, &body) != expected && server.metric("resumed_tokens_total") == 0);
    assert!(ask(&server, &own, &body) == expected && server.metric("resumed_tokens_total") >= 12);
    assert!(ask(&server, &own, &body) != expected && journals(home.path()).is_empty());
}

#[test]
fn two_live_requests_never_share_a_reply() {
    let (server, body) = (serve(SLOW), sampled(json!({})));
    leave(&server, &[], COMPLETIONS, &body, 5);
    let paused = server.metric("generated_tokens_total");
    let sent = [(); 3].map(|()| server.send("POST /v1/completions", &[], body.to_string().as_bytes()));
    let [a, b, c] = sent.map(|sent| Answer::read(sent).json()["choices"].take());
    assert!(a != b && b != c && a != c && server.metric("resumed_tokens_total") < 2 * paused);
}

#[test]
fn a_call_keeps_its_id_when_its_reply_is_taken_up() {
    let city = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let weather =
        json!({"name": "get_weather", "description": "Get the current weather in a city.", "parameters": city});
    let more =
        json!({"tools": [{"type": "function", "function": weather}], "stream": true, "reasoning_effort": "none"});
    let (server, body) = (serve(&format!("{SLOW} --draft off")), ask("What is the weather in Oslo and Lima?", more));
    let id = || server.post(CHAT, &body).until("call_").split_once("\"call_").unwrap().1[..24].to_owned();
    assert_eq!(id(), id());
}

#[test]
fn a_private_reply_is_taken_up_from_memory_alone() {
    for (words, more) in [("", json!({"store": false})), ("--state memory", json!({})), ("--state off", json!({}))] {
        let home = tempfile::tempdir().unwrap();
        let server = at_home(&home, &format!("{SLOW} {words}"));
        let body = with(json!({"input": "What is the capital of Peru? ".repeat(6), "max_output_tokens": 20}), more);
        leave(&server, &[], RESPONSES, &body, 2);
        assert!(files_under(home.path()).is_empty(), "{words}");
        let id = server.whole(RESPONSES, &with(body, json!({"background": true})))["id"].take();
        server.request(&format!("GET {RESPONSES}/{}?stream=true", id.as_str().unwrap()), &[], b"").frames();
        assert!(server.metric("resumed_tokens_total") >= 2 && files_under(home.path()).is_empty(), "{words}");
    }
}

#[test]
fn a_late_failure_breaks_the_connection_and_the_retry_is_told_why() {
    let folder = tiny_stopping_at(&[]);
    let server = Served::start(moonwell().arg("serve").args(SLOW.split(' ')).arg("--model").arg(folder.path()));
    let (shard, away) = (folder.path().join("model-00003-of-000012.safetensors"), folder.path().join("away"));
    let body = json!({"prompt": [7], "max_tokens": 150});
    let answer = server.post(COMPLETIONS, &body);
    wait_until("it has tokens", || server.metric("generated_tokens_total") > 2);
    fs::rename(&shard, &away).unwrap();
    assert!(answer.status == 200 && RUNTIME.block_on(answer.body.bytes()).is_err());

    let (sweeps, refused) = (server.metric("sweeps_total"), server.post(COMPLETIONS, &body));
    assert!(refused.headers["x-should-retry"] == "false" && server.metric("sweeps_total") == sweeps);
    refused.fails(500, "model-00003");
    fs::rename(&away, &shard).unwrap();
    assert_eq!(server.whole(COMPLETIONS, &body)["usage"]["completion_tokens"], 150);
    assert_eq!(server.metric("generated_tokens_total"), 150);
}
