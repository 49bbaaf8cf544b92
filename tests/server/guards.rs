//! Who may ask, and how much.

use super::*;
use crate::harness::Finish;

#[test]
fn a_key_guards_all_but_health() {
    let server = serve("--api-key secret");
    for route in ["GET /v1/models", "GET /metrics", "POST /v1/responses", "GET /nothing"] {
        for wrong in
            ["X-None: 1", "Authorization: Bearer secre", "Authorization: Bearer secrets", "Authorization: secret"]
        {
            assert_eq!(server.request(route, &[wrong], b"").fails(401, "--api-key")["code"], "invalid_api_key");
        }
    }
    assert_eq!(server.request("GET /v1/models", &["Authorization: bearer secret"], b"").status, 200);
    assert_eq!(server.request("GET /health", &[], b"").status, 200);
    moonwell().args(["serve", "--api-key", " "]).fails_with(&["empty"]);
    moonwell()
        .args(["serve", "--port", server.address.split_once(':').unwrap().1])
        .fails_with(&["cannot listen", "--port"]);
}

#[test]
fn foreign_origins_and_host_names_need_a_flag() {
    let server = serve("--allow-origin https://Chat.example/ --allow-host box.example --api-key secret");
    assert!(server.address.starts_with("127.0.0.1:"));
    let get = |headers: &[&str]| server.request("GET /health", headers, b"");
    for host in ["evil.example", "localhost.evil.example:80", "127.0.0.1.evil.example", ""] {
        get(&[&format!("Host: {host}")]).fails(403, "--allow-host");
    }
    for origin in ["http://evil.example", "null", "http://127.0.0.1:1", "https://chat.example.evil.example"] {
        let answer = get(&[&format!("Origin: {origin}")]);
        assert!(!answer.headers.contains_key("access-control-allow-origin"));
        answer.fails(403, "--allow-origin");
    }
    let own = format!("Origin: http://{}", server.address);
    assert!(
        ["Host: localhost:1", "Host: [::1]:8000", "Host: BOX.example:8000", &own]
            .iter()
            .all(|header| get(&[header]).status == 200)
    );
    let asking = ["Origin: https://chat.example", "Access-Control-Request-Headers: authorization"];
    let Answer { status, headers, .. } = server.request("OPTIONS /v1/responses", &asking, b"");
    assert!(
        status == 200
            && headers["access-control-allow-origin"] == "https://chat.example"
            && headers["access-control-allow-headers"] == "authorization"
    );
}

#[test]
fn ten_times_past_each_limit_is_refused_with_no_sweep() {
    let server = serve("--context 1000");
    // The body is never sent, so the answer cannot have waited for it.
    server.request("POST /v1/completions", &["Content-Length: 320000000"], b"").fails(413, "32 MB");
    let nested = format!(r#"{{"messages": [], "tools": {}{}}}"#, "[".repeat(1280), "]".repeat(1280));
    server.request("POST /v1/chat/completions", &[], nested.as_bytes()).fails(400, "128 deep");
    let long = "1 ".repeat(5000);
    for (route, body) in [
        (CHAT, ask(&long, json!({"stream": true}))),
        (COMPLETIONS, json!({"prompt": long})),
        (COMPLETIONS, json!({"prompt": [vec![1], vec![1; 10_000]], "max_tokens": 0})),
        (RESPONSES, json!({"input": long})),
    ] {
        assert_eq!(server.post(route, &body).fails(400, "1000 tokens")["code"], "context_length_exceeded");
    }
    for more in [json!({"n": 2560}), json!({"prompt": vec!["a"; 2560]}), json!({"prompt": vec!["a"; 100], "n": 26})] {
        server.post(COMPLETIONS, &with(json!({"prompt": "a"}), more)).fails(400, "must be");
    }
    for stop in [json!(vec!["a"; 640]), json!("a".repeat(10_000))] {
        server.post(COMPLETIONS, &json!({"prompt": "a", "stop": stop})).fails(400, "stop");
    }
    assert_eq!((server.metric("sweeps_total"), server.metric("requests")), (0, 0));
}

#[test]
fn prompts_and_keys_stay_out_of_the_log() {
    let server = serve("--api-key hushed");
    for body in [ask("Repeat after me: hushed", json!({})), ask("Hi", json!({"reasoning_effort": "hushed"}))] {
        server
            .request("POST /v1/chat/completions", &["Authorization: Bearer hushed"], body.to_string().as_bytes())
            .text();
    }
    server.signal();
    let log = server.ended();
    assert!(log.contains("tokens in") && !log.contains("hushed") && !log.contains("warning"), "{log}");
}
