//! What clients put in a request's history and headers, and the prompt that comes of it.

use std::io::Write;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

use super::*;
use crate::support::json_lines;

const MESSAGES: &str = "/v1/messages";

/// A server whose trace shows each prompt.
struct Traced(Served, tempfile::NamedTempFile);

impl Traced {
    fn new() -> Self {
        let trace = tempfile::NamedTempFile::new().unwrap();
        Self(Served::start(moonwell().args(["serve", "--max-tokens", "1", "--trace"]).arg(trace.path())), trace)
    }

    fn prompt_of(&self, route: &str, text: &str) -> Value {
        let answer = self.0.request(&format!("POST {route}"), &[], text.as_bytes());
        assert!(answer.status == 200, "{text}: {}", answer.text());
        json_lines(self.1.path()).pop().unwrap()["token"].take()
    }

    fn prompt(&self, route: &str, body: Value) -> Vec<Value> {
        self.prompt_of(route, &body.to_string()).as_array().unwrap().clone()
    }
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn parameters() -> Value {
    json!({"type": "object", "properties": {"city": {"type": "string"}}})
}

#[test]
fn one_conversation_is_one_prompt_on_every_route() {
    let (server, input) = (Traced::new(), json!({"city": "Oslo", "days": [1, 2]}));
    let function = json!({"name": "f", "description": "Looks.", "parameters": parameters()});
    let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": input.to_string()}});
    let chat = json!({"reasoning_effort": "low", "tools": [{"type": "function", "function": function}], "messages": [
        {"role": "system", "content": "Be brief."}, user("Hi"),
        {"role": "assistant", "reasoning_content": "Hm.", "content": "So.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "rain"}, user("And?"),
    ]});
    let response = json!({
        "reasoning": {"effort": "low"}, "tools": [with(function, json!({"type": "function"}))], "instructions": "Be brief.",
        "input": [
            user("Hi"), {"type": "reasoning", "content": [{"text": "Hm."}]}, {"type": "web_search_call", "id": "w"},
            {"role": "assistant", "content": "So."},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": input.to_string()},
            {"type": "function_call_output", "call_id": "a", "output": "rain"}, user("And?"),
        ],
    });
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let message = |billing: &str| {
        json!({
            "output_config": {"effort": "low"}, "system": [text(billing), text("Be brief.")],
            "tools": [{"name": "f", "description": "Looks.", "input_schema": parameters()}, {"type": "web_search_20250305"}],
            "messages": [
                user("Hi"),
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, text("So.")]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": input}]},
                user(json!([{"type": "tool_result", "tool_use_id": "a", "content": [text("rain")]}, text("And?")])),
            ],
        })
    };
    let expected = server.prompt(CHAT, chat);
    assert!(expected.len() > 100 && server.prompt(RESPONSES, response) == expected);
    for billing in
        ["x-anthropic-billing-header: cc_version=1.a;", "x-anthropic-billing-header: cc_version=1.b; cch=2;\n"]
    {
        assert_eq!(server.prompt(MESSAGES, message(billing)), expected);
    }
}

#[test]
fn a_deferred_tool_is_declared_where_it_is_found() {
    let server = Traced::new();
    let [search, found] = ["search", "found"].map(|name| json!({"name": name, "input_schema": parameters()}));
    let first = server.prompt(MESSAGES, json!({"tools": [search], "messages": [user("Hi")]}));
    let second = |tools: Value| {
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "found"}]});
        let call =
            json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]});
        server.prompt(MESSAGES, json!({"tools": tools, "messages": [user("Hi"), call, user(json!([result]))]}))
    };
    let loaded = second(json!([search, with(found, json!({"defer_loading": true}))]));
    assert!(loaded.starts_with(&first) && loaded.len() > second(json!([search])).len() + 50);
}

#[test]
fn other_spellings_of_a_history_give_the_plain_ones_prompt() {
    let server = Traced::new();
    let chat = |messages: Value| json!({"messages": messages});
    let turn =
        |assistant: Value| chat(json!([user("Hi"), with(json!({"role": "assistant"}), assistant), user("And?")]));
    let call = |call: Value| turn(json!({"tool_calls": [with(json!({"id": "a"}), call)]}));
    let file =
        json!({"filename": "a.txt", "file_data": format!("data:text/plain;base64,{}", BASE64_STANDARD.encode("Hi"))});
    let format = |format: Value| ask("Hi", json!({"response_format": format}));
    let schema = |wrapper: Value| format(json!({"type": "json_schema", "json_schema": wrapper}));
    for (spelt, plain) in [
        (turn(json!({"content": [{"type": "refusal", "refusal": "No."}]})), turn(json!({"content": "No."}))),
        (
            turn(json!({"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]})),
            turn(json!({"content": "So.", "reasoning_content": "Hm."})),
        ),
        (
            call(json!({"type": "custom", "custom": {"name": "f", "input": "x"}})),
            call(json!({"function": {"name": "f", "arguments": r#"{"input": "x"}"#}})),
        ),
        (
            call(json!({"function": {"name": "f", "arguments": r#"{"a": "x\ud83c"}"#}})),
            call(json!({"function": {"name": "f", "arguments": r#"{"a": "x\ufffd"}"#}})),
        ),
        (
            chat(json!([{"role": "tool", "tool_call_id": "lost", "content": "rain"}])),
            chat(json!([{"role": "tool", "name": "unknown", "content": "rain"}])),
        ),
        (chat(json!([user(json!([{"type": "file", "file": file}]))])), chat(json!([user("a.txt\nHi\n\n")]))),
        (schema(json!({"name": "a"})), format(json!({"type": "json_object"}))),
        (
            schema(json!({"description": "For a map.", "schema": {"type": "object"}})),
            schema(json!({"schema": {"type": "object", "description": "For a map."}})),
        ),
    ] {
        assert_eq!(server.prompt(CHAT, spelt.clone()), server.prompt(CHAT, plain), "{spelt}");
    }
    for (route, field) in [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")] {
        let body = |end: &str| format!(r#"{{"{field}": [{{"role": "user", "content": "rain {end}"}}]}}"#);
        assert_eq!(server.prompt_of(route, &body(r"\ud83c")), server.prompt_of(route, &body("\u{fffd}")));
    }
}

#[test]
fn each_kind_of_tool_is_called_in_its_own_form_and_its_call_can_be_sent_back() {
    let server =
        Served::start(moonwell().args(["serve", "--think", "off", "--model"]).arg(crate::support::fixture("k3-tiny")));
    // Random weights end a text only if they are pushed to.
    let endings =
        json!({"temperature": 1, "seed": 1, "max_tokens": 900, "logit_bias": {"516": 100, "34": 100, "93": 100}});
    let custom = json!({"type": "custom", "custom": {"name": "note"}});
    let other = json!({"type": "function", "function": {"name": "f", "parameters": parameters()}});
    let choice = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [custom]}});
    let more = json!({"tools": [other, custom], "tool_choice": choice, "parallel_tool_calls": false});
    let reply = server.whole(CHAT, &with(ask("Hi", more), endings.clone()));
    assert!(reply["choices"][0]["message"]["tool_calls"][0]["custom"]["input"].is_string(), "{reply}");

    for (kind, field) in [
        ("shell", "/action/commands"),
        ("local_shell", "/action/env"),
        ("apply_patch", "/operation/path"),
        ("tool_search", "/arguments/query"),
    ] {
        let tool = json!({"type": kind, "execution": "client"});
        let body = with(json!({"input": "Hi", "tools": [tool], "tool_choice": tool}), endings.clone());
        let reply = server.whole(RESPONSES, &body);
        let call = &reply["output"][0];
        assert!(call["type"] == format!("{kind}_call") && call.pointer(field).is_some(), "{reply}");
        let result = if kind == "tool_search" { "tool_search_output".into() } else { format!("{kind}_call_output") };
        let result = json!({"type": result, "call_id": call["call_id"], "output": "done", "tools": []});
        let next =
            json!({"input": [result], "previous_response_id": reply["id"], "tools": [tool], "max_output_tokens": 1});
        assert!(
            server.whole(RESPONSES, &next)["usage"]["input_tokens"].as_u64() > reply["usage"]["input_tokens"].as_u64()
        );
    }
}

#[test]
fn a_packed_body_is_unpacked_within_the_limit() {
    let server = serve("");
    let gzip = |bytes: &[u8]| {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(bytes).and_then(|()| packer.finish()).unwrap()
    };
    let zstd = |bytes: &[u8]| ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest);
    let body = ask("What is the capital of Peru?", json!({})).to_string();
    for (name, pack) in [("gzip", &gzip as &dyn Fn(&[u8]) -> Vec<u8>), ("zstd", &zstd)] {
        let post =
            |bytes: &[u8]| server.request("POST /v1/chat/completions", &[&format!("Content-Encoding: {name}")], bytes);
        let in_two = [pack(&body.as_bytes()[..9]), pack(&body.as_bytes()[9..])].concat();
        assert_eq!(post(&in_two).json()["choices"][0]["message"]["content"], "The capital of Peru is Lima.");
        post(&in_two[..in_two.len() - 12]).fails(400, name);
        post(&pack(&[b' '; 1 << 20]).repeat(200)).fails(413, "32 MB");
    }
    server.request("POST /v1/chat/completions", &["Content-Encoding: br"], body.as_bytes()).fails(415, "gzip");
}

#[test]
fn a_full_context_is_told_in_the_words_that_clients_compact_on() {
    let server = serve("--context 50");
    for phrase in ["This model's maximum context length is 50 tokens", "exceeds the context window"] {
        server.post(RESPONSES, &json!({"input": "1 ".repeat(99)})).fails(400, phrase);
    }
    let counted = server.whole("/v1/messages/count_tokens", &json!({"messages": [user("1 ".repeat(99))]}));
    assert!(counted["input_tokens"].as_u64() > Some(99));
    let cut = server.whole(MESSAGES, &json!({"messages": [user("What are the three largest moons of Saturn?")]}));
    assert_eq!(cut["stop_reason"], "model_context_window_exceeded");
}
