//! Slow and idle clients, and slow work, hold up nobody.

use std::io::Write;
use std::net::TcpStream;
use std::sync::mpsc;

use super::*;
use crate::harness::{in_shell, png};
use crate::storage::mock::{Fault, Mock};
use crate::support::fixture;

fn small() -> Value {
    json!({"prompt": [1], "max_tokens": 1})
}

#[test]
fn uploads_that_stall_hold_up_nobody() {
    let server = serve("--queue 0 --parallel 1");
    let stall = |_| {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        let start = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n");
        stream.write_all(start.as_bytes()).map(|()| stream).unwrap()
    };
    let stalled: Vec<_> = (0..40).map(stall).collect();
    server.whole(COMPLETIONS, &small());
    for stream in stalled {
        stream.set_nonblocking(true).unwrap();
        assert!(stream.peek(&mut [0]).is_err(), "the request waited for an upload to time out");
    }
}

#[test]
fn idle_connections_leave_the_engine_its_files() {
    let mut command = moonwell();
    command.args(["serve", "--weight-memory", "0", "--model"]).arg(fixture("k3-tiny"));
    let server = Served::start(&mut in_shell("ulimit -n 100; exec \"$@\"", &command));
    let _idle: Vec<_> = (0..110).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    server.whole(COMPLETIONS, &small());
}

#[test]
fn photos_that_wait_to_be_decoded_hold_up_nobody() {
    let words = "serve --memory 16GB --context 20000 --sweep-rows 20000 --model";
    let server = Served::start(moonwell().args(words.split(' ')).arg(fixture("k3-tiny")));
    let photo = images::url(&png([2000, 2000, 3], vec![9; 2000 * 2000 * 3]));
    let body = with(images::showing(&photo), json!({"max_tokens": 0})).to_string();
    let photos: Vec<_> = (0..24).map(|_| server.send("POST /v1/chat/completions", &[], body.as_bytes())).collect();
    wait_until("they have all come", || server.metric("requests") >= 20);
    server.whole(COMPLETIONS, &small());
    assert_eq!(server.request("GET /status", &[], b"").status, 200);
    assert!(server.metric("requests") > 8, "the others waited for the photos");
    drop(photos);
}

#[test]
fn a_stalled_source_does_not_hold_up_a_shutdown() {
    let mock = Mock::serve(fixture("k3-tiny"));
    let words = format!("serve --weight-memory 0 --cache-size 0 --grace 0 --model {}", mock.plain());
    let server = Served::start(moonwell().env("MOONWELL_TIMEOUT", "3600").args(words.split(' ')));
    let (stalled, has_stalled) = mpsc::channel();
    mock.inject(move |_| {
        let _ = stalled.send(());
        Fault::Stall
    });
    let connection = server.send("POST /v1/completions", &[], small().to_string().as_bytes());
    has_stalled.recv_timeout(DEADLINE).unwrap();
    server.signal();
    Answer::read(connection).fails(503, "shutting down");
    server.ended();
}
