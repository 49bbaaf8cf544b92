//! Replies that take long, clients that do not wait, and things that break.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::harness::copy_of_tiny;
use crate::storage::mock::{Fault, Mock};
use crate::support::{self, fixture};

#[test]
fn the_queue_is_bounded_and_says_where_a_request_stands() {
    let server = serve("--parallel 1 --queue 2 --keep-alive 0.05");
    let mut running = server.post(COMPLETIONS, &endless(json!({})));
    running.until("text_completion");
    let second = server.post(COMPLETIONS, &endless(json!({})));
    let mut third = server.post(RESPONSES, &json!({"input": "What is the capital of Peru?", "stream": true}));
    third.until(": queued, 2 ahead");
    third.until("response.in_progress");
    let refused = server.post(CHAT, &ask("Hi", json!({})));
    assert!(refused.headers.contains_key("retry-after"));
    refused.fails(429, "--queue");

    drop(second);
    third.until(": queued, 1 ahead");
    drop(running);
    assert!(third.until("\"response.completed").contains("Lima"));
    assert_eq!(server.metric("abandoned_requests_total"), 2);
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody() {
    let server = serve("--queue 0 --parallel 16");
    // More than the sockets' buffers hold.
    let mut idle = server.post(COMPLETIONS, &endless(json!({"max_tokens": 400, "n": 32, "logprobs": 20})));
    server.wait_for("requests", 0);
    server.whole(CHAT, &ask("Hi", json!({})));
    idle.until("[DONE]");
}

#[test]
fn a_stalled_read_keeps_its_stream_alive_and_a_client_that_leaves_stops_within_a_layer() {
    for is_streamed in [true, false] {
        let (mock, home) = (Mock::serve(fixture("k3-tiny")), tempfile::tempdir().unwrap());
        let mut command = moonwell();
        command.env("HOME", home.path()).env("MOONWELL_TIMEOUT", "600").args(["serve", "--model", &mock.plain()]);
        let server = Served::start(
            command.args("--keep-alive 0.05 --keep-free 900TB --read-ahead off --weight-memory 0".split(' ')),
        );
        mock.requests();
        let ((stalled, has_stalled), (release, is_released)) = (mpsc::channel(), mpsc::channel::<()>());
        mock.inject(move |request| {
            if request.file().starts_with("model-00003") && stalled.send(()).is_ok() {
                let _ = is_released.recv_timeout(DEADLINE);
            }
            Fault::None
        });
        let body = json!({"prompt": vec![7; 50], "stream": is_streamed}).to_string();
        let connection = server.send("POST /v1/completions", &[], body.as_bytes());
        has_stalled.recv_timeout(DEADLINE).unwrap();
        if is_streamed {
            let mut answer = Answer::read(connection);
            (0..3).for_each(|_| drop(answer.until(": prefill, up to token 50 of 50, layer 3 of 9")));
        } else {
            drop(connection);
        }
        server.wait_for("abandoned_requests_total", 1);
        drop(release);
        server.wait_for("sweeps_total", 1);
        assert!(mock.requests().iter().all(|request| !request.file().starts_with("model-00005")));
        server.whole(COMPLETIONS, &json!({"prompt": [7], "max_tokens": 1}));
    }
}

#[test]
fn a_failed_read_fails_its_request_and_the_server_carries_on() {
    let folder = copy_of_tiny();
    let server = Served::start(moonwell().args(["serve", "--weight-memory", "0", "--model"]).arg(folder.path()));
    let (shard, away) = (folder.path().join("model-00003-of-000012.safetensors"), folder.path().join("away"));
    let body = ask("Hi", json!({"max_tokens": 4}));
    let expected = server.whole(CHAT, &body)["choices"].take();
    fs::rename(&shard, &away).unwrap();
    let error = server.post(CHAT, &body).fails(500, "model-00003");
    assert!(!error.to_string().contains(folder.path().to_str().unwrap()), "{error}");
    assert!(server.streamed(CHAT, &body).pop().unwrap()["error"]["message"].as_str().unwrap().contains("model-00003"));
    assert_eq!(server.streamed(RESPONSES, &json!({"input": "Hi"})).pop().unwrap()["type"], "response.failed");
    fs::rename(&away, &shard).unwrap();
    assert_eq!((server.whole(CHAT, &body)["choices"].take(), server.metric("failed_requests_total")), (expected, 3));
}

#[test]
fn a_shutdown_finishes_what_it_can_and_tells_the_rest() {
    let server = serve("--grace 600 --weight-memory 0 --limit-rate 500MB/s");
    let answer = server.post(CHAT, &ask("What is the capital of Peru?", json!({"stream": true})));
    server.signal();
    assert_eq!(joined(&answer.frames(), "/delta/content"), "The capital of Peru is Lima.");
    assert!(server.ended().contains("shutting down"));

    let server = serve("--grace 0");
    let mut answer = server.post(COMPLETIONS, &endless(json!({})));
    server.signal();
    answer.until("the server is shutting down");
    server.ended();
}

#[test]
fn two_hundred_clients_with_a_third_leaving_get_right_answers_in_flat_memory() {
    const CLIENTS: u64 = 200;
    // macOS allows 256 open files unless it is asked.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit.maximum.unwrap_or(u64::MAX).min(10_240)), ..limit })
        .unwrap();
    // What the prefix cache holds at some instant, and glibc's arenas, each vary by megabytes, and would hide a leak.
    // So would the connections' freed buffers, unless they go back to the system.
    let words = "serve --parallel 16 --queue 120 --context 256 --state off".split(' ');
    let server =
        Served::start(moonwell().args(words).env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "4096"));
    let bodies: Vec<_> = (0..20).map(|index| json!({"prompt": [40 + index], "max_tokens": 2, "logprobs": 0})).collect();
    let expected: Vec<_> = bodies.iter().map(|body| server.whole(COMPLETIONS, body)["choices"][0].take()).collect();
    let (answered, refused) = (AtomicU64::new(0), AtomicU64::new(0));
    let client = |client: u64, requests: u64| {
        for turn in 0..requests {
            let dice = (client * 1000 + turn).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            let (index, is_streamed) = (dice as usize % bodies.len(), (dice / 20).is_multiple_of(2));
            let body = with(bodies[index].clone(), json!({"stream": is_streamed})).to_string();
            let connection = server.send("POST /v1/completions", &[], body.as_bytes());
            if client.is_multiple_of(3) {
                std::thread::sleep(Duration::from_millis(dice % 200));
                continue;
            }
            let answer = Answer::read(connection);
            if answer.status == 429 {
                refused.fetch_add(1, SeqCst);
                std::thread::sleep(Duration::from_millis(100));
                continue;
            }
            match is_streamed {
                true => assert_eq!(joined(&answer.frames(), "/text"), expected[index]["text"]),
                false => assert_eq!(answer.json()["choices"][0], expected[index]),
            }
            answered.fetch_add(1, SeqCst);
        }
    };
    let resident_after = |requests: u64| {
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    assert_eq!(server.request("GET /health", &[], b"").status, 200);
                    std::thread::sleep(Duration::from_millis(20));
                }
            });
            let clients: Vec<_> =
                (0..CLIENTS).map(|index| scope.spawn(move || client(index, requests / CLIENTS))).collect();
            let outcomes: Vec<_> = clients.into_iter().map(|client| client.join()).collect();
            is_done.store(true, SeqCst);
            assert!(outcomes.iter().all(Result::is_ok));
        });
        server.wait_for("requests", 0);
        server.resident_kilobytes()
    };
    let (mut warm, mut later) = (resident_after(3000), resident_after(10_000));
    // The heap may still have been spreading to its full size. A leak would go on.
    if later >= warm.map(|warm| warm + 3000) {
        (warm, later) = (later, resident_after(10_000));
    }
    println!("{answered:?} answered and {refused:?} refused; resident: {warm:?} kB, then {later:?} kB");
    assert!(answered.load(SeqCst) > 3000 && server.metric("abandoned_requests_total") > 0);
    let sizes = warm.zip(later).or_else(|| support::skip("only Linux reports resident memory"));
    assert!(sizes.is_none_or(|(warm, later)| later < warm + 3000), "{sizes:?}");
}
