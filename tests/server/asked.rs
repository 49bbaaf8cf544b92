//! What is asked is done, or refused by name.

use super::*;
use crate::harness::Finish;
use crate::support::{files_under, fixture};

const QUESTION: &str = "What is the capital of Peru?";

fn function(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": {"type": "object"}}})
}

#[test]
fn other_servers_fields_that_would_change_a_reply_are_refused_unless_they_ask_for_nothing() {
    let server = serve("");
    let schema = json!({"type": "integer"});
    let routes =
        [(CHAT, ask("Hi", json!({}))), (COMPLETIONS, json!({"prompt": "Hi"})), (RESPONSES, json!({"input": "Hi"}))];
    for (route, body) in routes {
        let body = with(body, json!({"max_tokens": 1, "max_output_tokens": 1}));
        for (field, value) in [
            ("grammar", json!("root ::= \"a\"")),
            ("json_schema", schema.clone()),
            ("guided_json", schema.clone()),
            ("guided_choice", json!(["a"])),
            ("structured_outputs", json!({"json": schema})),
            ("min_tokens", json!(5)),
            ("ignore_eos", json!(true)),
            ("stop_token_ids", json!([5])),
            ("typical_p", json!(0.5)),
        ] {
            let error = server.post(route, &with(body.clone(), json!({field: value}))).fails(400, field);
            assert_eq!(error["param"], field);
        }
        server.whole(route, &with(body, json!({"grammar": "", "min_tokens": 0, "ignore_eos": false, "typical_p": 1})));
    }
}

#[test]
fn a_schema_is_enforced_wherever_a_response_format_has_it() {
    let (server, schema) = (serve("--think off"), json!({"enum": ["yes"]}));
    let nested = json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}});
    let flat = json!({"response_format": {"type": "json_object", "schema": schema}});
    for format in [nested, flat] {
        assert_eq!(server.whole(CHAT, &ask("Hi", format.clone()))["choices"][0]["message"]["content"], "\"yes\"");
        assert_eq!(server.whole(COMPLETIONS, &with(json!({"prompt": "Hi"}), format))["choices"][0]["text"], "\"yes\"");
    }
    let example = json!({"type": "json_schema", "json_schema": {"schema": {"city": "Lima"}}});
    server.post(CHAT, &ask("Hi", json!({"response_format": example}))).fails(400, "constrains nothing");
}

#[test]
fn every_switch_for_thinking_works_both_ways() {
    let switches: [fn(bool) -> Value; 6] = [
        |on| json!({"chat_template_kwargs": {"enable_thinking": on}}),
        |on| json!({"chat_template_kwargs": {"thinking": on}}),
        |on| json!({"enable_thinking": on}),
        |on| json!({"reasoning": {"enabled": on}}),
        |on| json!({"reasoning": {"effort": if on { "low" } else { "none" }}}),
        |on| json!({"thinking": {"type": if on { "enabled" } else { "disabled" }}}),
    ];
    for (default, is_on) in [("max", false), ("off", true)] {
        let server = serve(&format!("--think {default}"));
        for switch in switches.map(|switch| switch(is_on)) {
            let reply = server.whole(CHAT, &ask(QUESTION, switch.clone()));
            assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"] != 0, is_on, "{switch}");
        }
        server.post(CHAT, &ask("Hi", json!({"enable_thinking": true, "think": false}))).fails(400, "disagree");
    }
}

#[test]
fn a_last_message_of_the_assistants_is_continued_when_asked() {
    let server = serve("--think off");
    let start = json!({"role": "assistant", "content": "The capital of Peru"});
    let chat = |last: Value, more| with(json!({"messages": [{"role": "user", "content": QUESTION}, last]}), more);
    for body in [
        chat(with(start.clone(), json!({"partial": true})), json!({})),
        chat(with(start.clone(), json!({"prefix": true})), json!({})),
        chat(start.clone(), json!({"continue_final_message": true, "add_generation_prompt": false})),
    ] {
        assert_eq!(server.whole(CHAT, &body)["choices"][0]["message"]["content"], " is Lima.");
    }
    server.post(CHAT, &ask("Hi", json!({"continue_final_message": true}))).fails(400, "assistant");
    server.post(CHAT, &chat(start, json!({"add_generation_prompt": false}))).fails(400, "add_generation_prompt");
}

#[test]
fn malformed_tools_and_messages_with_no_content_are_refused() {
    let server = serve("");
    let only = |message: Value| json!({"messages": [message]});
    for (body, phrase) in [
        (ask("Hi", json!({"tools": [function("f"), function("f")]})), "twice"),
        (ask("Hi", json!({"tools": [{"type": "function", "function": {}}]})), "name"),
        (ask("Hi", json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": "{}"}}]})), "object"),
        (ask("Hi", json!({"tools": [{"type": "web_search"}]})), "functions"),
        (only(json!({"role": "user", "content": "Hi", "tools": [function("f")]})), "only a system message"),
        (only(json!({"role": "system", "content": "Be brief", "tools": [function("f")]})), "both content and tools"),
        (only(json!({"role": "user"})), "no content"),
        (only(json!({"role": "user", "text": "Hi", "content": null})), "no content"),
    ] {
        server.post(CHAT, &body).fails(400, phrase);
    }
}

#[test]
fn a_tool_that_the_client_runs_is_never_dropped_and_a_dropped_one_is_not_echoed() {
    let server = serve("");
    let body = |tools: Value| json!({"input": "Hi", "max_output_tokens": 1, "tools": tools});
    for kind in ["computer", "computer_use_preview"] {
        server.post(RESPONSES, &body(json!([{"type": kind}]))).fails(400, kind);
    }
    let own = json!({"type": "function", "name": "f", "parameters": {"type": "object"}});
    assert_eq!(server.whole(RESPONSES, &body(json!([{"type": "web_search"}, own])))["tools"], json!([own]));
}

#[test]
fn replies_name_the_model_and_its_spine_and_never_its_folder() {
    let home = tempfile::tempdir().unwrap();
    let command = |words: &str| {
        let mut command = moonwell();
        command.env("HOME", home.path()).args(words.split(' ')).arg("--model").arg(fixture("k3-tiny"));
        command
    };
    command("convert --spine int8").succeeds();
    for (words, spine) in [("serve", "bf16"), ("serve --spine int8", "int8")] {
        let server = Served::start(&mut command(words));
        let [status, models] = ["GET /status", "GET /v1/models"].map(|route| server.request(route, &[], b"").json());
        let reply = server.whole(COMPLETIONS, &json!({"prompt": [1], "max_tokens": 1}));
        assert!([&status["model"], &models["data"][0]["id"], &reply["model"]].iter().all(|name| *name == "k3-tiny"));
        assert!(status["spine"] == spine && status["approx"] == false, "{status}");
        assert!(reply["system_fingerprint"].as_str().unwrap().contains(spine), "{reply}");
    }
}

#[test]
fn store_false_writes_nothing() {
    let long = QUESTION.repeat(8);
    for (route, body) in
        [(CHAT, ask(&long, json!({"max_tokens": 1}))), (RESPONSES, json!({"input": long, "max_output_tokens": 1}))]
    {
        let writes = |more| {
            let home = tempfile::tempdir().unwrap();
            let server = Served::start(moonwell().arg("serve").env("HOME", home.path()));
            server.whole(route, &with(body.clone(), more));
            server.signal();
            server.ended();
            !files_under(home.path()).is_empty()
        };
        assert!(writes(json!({})) && !writes(json!({"store": false})));
    }
}
