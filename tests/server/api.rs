//! What the routes answer.

use super::*;
use crate::harness::Finish;

fn weather_tool() -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    json!([{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}])
}

#[test]
fn the_server_and_run_agree_to_the_bit() {
    let server = serve("");
    let run = |words: &str, prompt| moonwell().args(["run", "--json", prompt]).args(words.split(' ')).json();
    let (expected, question) = (run("--chat --think=low", "What is 17 + 25?"), "What is 17 + 25?");
    let reply = server.whole(CHAT, &ask(question, json!({"reasoning_effort": "low"})));
    let (message, usage) = (&reply["choices"][0]["message"], &reply["usage"]);
    assert_eq!(
        [&message["content"], &message["reasoning_content"], &reply["model"]],
        ["text", "reasoning", "model"].map(|key| &expected[key])
    );
    assert_eq!(
        [&usage["prompt_tokens"], &usage["completion_tokens"]],
        ["prompt_tokens", "tokens"].map(|key| expected[key].as_array().unwrap().len()).map(Value::from).each_ref()
    );

    let expected = run("--max-new=9 --temperature=2 --top-p=0.9 --seed=7", "The capital");
    let body = json!({"prompt": "The capital", "max_tokens": 9, "temperature": 2, "top_p": 0.9, "seed": 6, "n": 2, "logprobs": 0});
    let choices = server.whole(COMPLETIONS, &body)["choices"].take();
    assert_eq!(
        (&choices[1]["text"], &choices[1]["logprobs"]["token_logprobs"]),
        (&expected["text"], &expected["logprobs"])
    );
    assert_ne!(choices[0]["logprobs"], choices[1]["logprobs"]);
}

#[test]
fn streamed_and_whole_replies_agree_when_cut_at_every_token() {
    let (server, question) = (serve(""), "Repeat after me: Café 月 🌙");
    let length = server.whole(CHAT, &ask(question, json!({})))["usage"]["completion_tokens"].as_u64().unwrap();
    for cut in 0..=length {
        let body = ask(
            question,
            json!({"max_completion_tokens": cut, "logprobs": true, "stream_options": {"include_usage": true}}),
        );
        let (whole, frames) = (server.whole(CHAT, &body), server.streamed(CHAT, &body));
        let choice = &whole["choices"][0];
        for field in ["content", "reasoning_content"] {
            let text = joined(&frames, &format!("/delta/{field}"));
            assert!(
                text == choice["message"][field].as_str().unwrap_or("") && !text.contains(['<', '|']),
                "{cut}: {text}"
            );
        }
        let logprobs =
            frames.iter().filter_map(|frame| frame["choices"][0]["logprobs"]["content"].as_array()).flatten();
        assert_eq!(Value::from_iter(logprobs.cloned()), choice["logprobs"]["content"]);
        let reason = if cut == length { "stop" } else { "length" };
        assert!(joined(&frames, "/finish_reason") == reason && choice["finish_reason"] == reason);
        let [.., usage, done] = &frames[..] else { panic!() };
        assert!(
            usage["usage"]["completion_tokens"] == cut
                && whole["usage"]["completion_tokens"] == cut
                && done == "[DONE]"
        );
    }
}

#[test]
fn two_calls_have_indexes_0_and_1_in_one_response() {
    let server = serve("");
    let body = ask("What is the weather in Oslo and Lima?", json!({"tools": weather_tool()}));
    let frames = server.streamed(CHAT, &body);
    let calls: Vec<_> = frames
        .iter()
        .map(|frame| &frame["choices"][0]["delta"]["tool_calls"][0])
        .filter(|call| !call.is_null())
        .collect();
    let seen = calls.iter().map(|call| json!([call["index"], call["function"]["arguments"]]));
    assert_eq!(Value::from_iter(seen), json!([[0, r#"{"city":"Oslo"}"#], [1, r#"{"city":"Lima"}"#]]));
    assert!(
        calls[0]["id"] != calls[1]["id"]
            && frames[..frames.len() - 1].iter().all(|frame| frame["id"] == frames[0]["id"])
    );
    assert_eq!(joined(&frames, "/finish_reason"), "tool_calls");

    let calls = |more| {
        server.whole(CHAT, &with(body.clone(), more))["choices"][0]["message"]["tool_calls"]
            .as_array()
            .map_or(0, Vec::len)
    };
    assert_eq!(
        [json!({}), json!({"parallel_tool_calls": false}), json!({"tool_choice": "none"})].map(calls),
        [2, 1, 0]
    );
}

#[test]
fn a_stop_text_ends_the_answer_across_tokens_and_spares_the_thinking() {
    let server = serve("");
    let body = ask("What is the capital of Peru?", json!({"stop": ["never", "al of P", "Peru"]}));
    let (choice, frames) = (server.whole(CHAT, &body)["choices"][0].take(), server.streamed(CHAT, &body));
    assert!(
        choice["message"]["content"] == "The capit" && joined(&frames, "/delta/content") == "The capit",
        "{choice}"
    );
    assert!(
        choice["message"]["reasoning_content"].as_str().unwrap().contains("Peru.") && choice["finish_reason"] == "stop"
    );
    let unmet = server.whole(CHAT, &with(body, json!({"stop": "Lima. And"})));
    assert_eq!(unmet["choices"][0]["message"]["content"], "The capital of Peru is Lima.");
}

#[test]
fn completions_take_lists_and_echo_with_scores() {
    let server = serve("");
    let body = json!({"prompt": [[72, 105, 33], [195, 169]], "echo": true, "logprobs": 2, "max_tokens": 1, "n": 2});
    let reply = server.whole(COMPLETIONS, &body);
    let (first, last) = (&reply["choices"][0], &reply["choices"][3]);
    assert!(
        first["text"].as_str().unwrap().starts_with("Hi!")
            && last["text"].as_str().unwrap().starts_with('é')
            && last["index"] == 3
    );
    assert!(last["logprobs"]["tokens"][0] == r"bytes:\xc3" && reply["usage"]["prompt_tokens"] == 5);
    let scores = &first["logprobs"];
    assert!(
        scores["text_offset"] == json!([0, 1, 2, 3])
            && scores["token_logprobs"][0].is_null()
            && scores["top_logprobs"][0].is_null()
    );
    assert!(
        scores["top_logprobs"][2]["!"] == scores["token_logprobs"][2]
            && scores["top_logprobs"][3].as_object().unwrap().len() == 2
    );
    let only_scored = json!({"prompt": ["Hi!"], "echo": true, "logprobs": 0, "max_tokens": 0});
    assert_eq!(
        server.streamed(COMPLETIONS, &only_scored)[0]["choices"],
        server.whole(COMPLETIONS, &only_scored)["choices"]
    );

    let text = |more| {
        server.whole(COMPLETIONS, &with(json!({"prompt": "a", "logit_bias": {"97": 100}}), more))["choices"][0]["text"]
            .take()
    };
    assert_eq!(text(json!({})), "a".repeat(256));
    assert_ne!(text(json!({"frequency_penalty": 2})), "a".repeat(256));
    for cut in [json!({"top_k": 1}), json!({"min_p": 1}), json!({"top_p": 0})] {
        assert_eq!(text(with(cut, json!({"temperature": 100, "max_tokens": 9}))), "a".repeat(9));
    }
    assert_ne!(text(json!({"temperature": 100, "max_tokens": 9, "seed": -1})), "a".repeat(9));
}

#[test]
fn the_servers_settings_fill_in_and_cap() {
    let server = Served::start(
        moonwell().args("serve --think off --context 999 --draft off".split(' ')).env("K3_SERVER_MAX_TOKENS", "5"),
    );
    for (more, thinks) in [(json!({}), false), (json!({"max_tokens": 99, "reasoning_effort": "high"}), true)] {
        let reply = server.whole(CHAT, &ask("Hello!", more));
        assert!(
            reply["usage"]["completion_tokens"] == 5
                && reply["choices"][0]["message"]["reasoning_content"].is_string() == thinks
        );
    }
    let model = server.request("GET /v1/models", &[], b"").json()["data"][0].take();
    assert!(model["id"] == "demo" && model["context_length"] == 999 && server.metric("sweeps_total") == 10);
    assert_eq!(server.request("GET /v1/models/some/name", &[], b"").json(), model);
    let hot = serve("--temperature 100");
    let [a, b] = [(); 2].map(|()| hot.whole(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 9}))["choices"].take());
    assert_ne!(a, b);
}

#[test]
fn efforts_are_mapped() {
    let server = serve("");
    let bits = |effort: &str| {
        let reply = server
            .whole(CHAT, &ask("Hello!", json!({"reasoning_effort": effort, "top_logprobs": 2, "max_tokens": 30})));
        reply["choices"][0]["logprobs"].to_string()
    };
    assert_eq!(["minimal", "medium", "xhigh"].map(bits), ["low", "high", "max"].map(bits));
    assert!(bits("low") != bits("high") && bits("high") != bits("max"));
    server
        .post(CHAT, &ask("Hello!", json!({"reasoning_effort": "banana"})))
        .fails(400, "none, minimal, low, medium, high");
}

#[test]
fn a_field_that_cannot_be_honoured_is_named_and_an_unknown_one_ignored() {
    let server = serve("");
    let bodies = [
        (CHAT, ask("Hi", json!({"max_tokens": 1}))),
        (COMPLETIONS, json!({"prompt": "Hi", "max_tokens": 1})),
        (RESPONSES, json!({"input": "Hi", "max_output_tokens": 1})),
    ];
    let faults = [
        json!({
            "thinking_budget": -1, "functions": [{}], "modalities": ["audio"],
            "temperature": -1, "top_p": "high", "n": 0, "max_tokens": 1.5, "stop": [1], "logit_bias": {"a": 1}, "seed": "x",
            "stream": "yes", "top_logprobs": 21, "messages": [], "tools": [{"type": "custom"}], "presence_penalty": 3,
        }),
        json!({"suffix": "end", "best_of": 2, "prompt": [1, "a"], "logprobs": true, "echo": 1}),
        json!({"previous_response_id": "resp_1", "background": "yes", "input": [{"type": "item_reference"}], "tools": 1}),
    ];
    for ((route, body), faults) in bodies.iter().zip(faults) {
        for (name, value) in faults.as_object().unwrap() {
            assert_eq!(server.post(route, &with(body.clone(), json!({name: value}))).fails(400, name)["param"], *name);
        }
        server.whole(
            route,
            &with(
                body.clone(),
                json!({"unheard_of": 1, "user": "me", "stop": null, "tool_choice": "auto", "tools": []}),
            ),
        );
    }
    server.post(COMPLETIONS, &json!({"prompt": [99_999]})).fails(400, "out of range");
    server.post(COMPLETIONS, &json!({"prompt": []})).fails(400, "empty");
    server.post(COMPLETIONS, &json!({"prompt": "a", "logit_bias": {"99999": 1}})).fails(400, "logit_bias");
    server.request("POST /v1/completions", &[], b"{\"prompt\": ").fails(400, "JSON");
    server.request("GET /v1/completions", &[], b"").fails(405, "method");
    server.request("POST /chat/completions", &[], b"").fails(404, "/v1");
}

#[test]
fn responses_carry_namespaces_and_free_text_tools_through() {
    let server = serve("");
    let mut function = weather_tool()[0]["function"].take();
    (function["type"], function["name"]) = (json!("function"), json!("weather"));
    let tools = json!([{"type": "web_search"}, {"type": "namespace", "name": "get", "tools": [function]}, {"type": "custom", "name": "patch"}]);
    let input = json!([
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "text"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": " Yes."}]},
        {"type": "function_call", "call_id": "2", "namespace": "get", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "2", "output": "sunny"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "done"}]},
    ]);
    let response = server.whole(RESPONSES, &json!({"input": input, "tools": tools, "max_output_tokens": 1}));
    assert!(response["status"] == "incomplete" && response["incomplete_details"]["reason"] == "max_output_tokens");

    // The chat that it stands for is its prompt to the token, or the kept state would not serve it.
    let call = |id, name, arguments: &str| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let free = json!({"type": "object", "properties": {"input": {"type": "string", "description": "Free text."}}, "required": ["input"]});
    let chat = json!({
        "tools": [
            {"type": "function", "function": {"name": "get__weather", "parameters": function["parameters"]}},
            {"type": "function", "function": {"name": "patch", "parameters": free}},
        ],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "assistant", "reasoning_content": "Hm. Yes.", "content": "So.", "tool_calls": [call("1", "patch", r#"{"input":"text"}"#), call("2", "get__weather", "{}")]},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
            {"role": "tool", "tool_call_id": "2", "content": "sunny"},
        ],
    });
    let tokens: Vec<u32> =
        serde_json::from_str(&moonwell().args(["tokenize", "--chat"]).with_input(chat.to_string().as_bytes()).out)
            .unwrap();
    let longer = server.whole(COMPLETIONS, &json!({"prompt": ([&tokens[..], &[1]].concat()), "max_tokens": 1}));
    assert_eq!(longer["usage"]["prompt_tokens_details"]["cached_tokens"], tokens.len());
}
