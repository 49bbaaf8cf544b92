//! `share`, and pulling from it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use super::*;
use crate::harness::Process;

/// With its host and port.
fn share(command: &mut Command) -> (Process, String) {
    let mut process = Process::spawn(command.args(["--port", "0"]));
    let lines = BufReader::new(process.child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let address = lines.into_iter().find_map(|line| Some(line.split_once("http://")?.1.rsplit('@').next()?.to_owned()));
    (process, address.unwrap())
}

/// The status and the body of a request that is sent as it is written.
fn ask(address: &str, line: &str, header: &str) -> (u16, Vec<u8>) {
    let mut stream = TcpStream::connect(address).unwrap();
    let host = if header.starts_with("Host") { String::new() } else { format!("Host: {address}\r\n") };
    write!(stream, "{line} HTTP/1.1\r\n{host}{header}\r\nConnection: close\r\n\r\n").unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    let body = answer.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4;
    (str::from_utf8(&answer[9..12]).unwrap().parse().unwrap(), answer.split_off(body))
}

#[test]
fn a_second_machine_pulls_the_published_files_with_their_hashes_whatever_the_layout() {
    let folder = copy_of_tiny();
    fs::write(folder.path().join("README.md"), "published too").unwrap();
    let (owner, drive) = (User::with_hub(folder.path()), tempfile::tempdir().unwrap());
    owner.command("pull --stream --model owner/model --layers 1").succeeds();
    let (partial, address) = share(&mut owner.command("share"));
    assert_eq!(ask(&address, &format!("GET /{THIRD}"), "Accept: */*").0, 404);
    drop(partial);
    owner.command("pull --full --to").arg(drive.path()).succeeds();
    owner.hub.requests();
    let (_server, address) = share(&mut owner.command("share --api-key secret"));

    let user = User::new();
    user.command(&format!("pull --model http://key:wrong@{address}")).fails_with(&["denies access", "401"]);
    assert!(!user.command(&format!("pull --model http://key:secret@{address}")).succeeds().err.contains("secret"));
    fs::remove_file(user.store().join("checkpoint/README.md")).unwrap();
    assert_published(&[user.store().join("checkpoint")]);
    assert!(user.command("verify").succeeds().out.contains("17 of the files match their published sha256"));
    user.run("").is_right();
    assert!(owner.hub.requests().is_empty());
}

#[test]
fn it_serves_ranges_of_the_models_files_and_nothing_else() {
    let folder = copy_of_tiny();
    fs::write(folder.path().join("notes.txt"), "private").unwrap();
    let (_server, address) = share(User::new().command("share --model").arg(folder.path()));
    let (bytes, shard) = (fs::read(folder.path().join(THIRD)).unwrap(), format!("GET /{THIRD}"));
    let size = bytes.len();
    for (range, status, expected) in [
        ("5-9", 206, 5..10),
        ("100-", 206, 100..size),
        ("-7", 206, size - 7..size),
        ("0-18446744073709551615", 206, 0..size),
        ("9-5", 200, 0..size),
        ("0-1,5-6", 200, 0..size),
        ("99999999-", 416, 0..0),
        ("-0", 416, 0..0),
    ] {
        assert!(
            ask(&address, &shard, &format!("Range: bytes={range}")) == (status, bytes[expected].to_vec()),
            "{range}"
        );
    }
    for (line, header, status) in [
        ("GET /notes.txt", "Accept: */*", 404),
        ("GET /../notes.txt", "Accept: */*", 404),
        ("GET /%2e%2e%2fconfig.json", "Accept: */*", 404),
        ("GET /v1/models", "Accept: */*", 404),
        ("PUT /config.json", "Accept: */*", 405),
        ("GET /config.json", "Host: rebound.example", 403),
        ("GET /config.json", "Origin: https://other.example", 403),
    ] {
        assert_eq!(ask(&address, line, header).0, status, "{line} {header}");
    }
    let listing = String::from_utf8(ask(&address, "GET /", "Accept: */*").1).unwrap();
    assert!(listing.contains(&sha256(&folder.path().join(THIRD))) && !listing.contains("notes"), "{listing}");
}
