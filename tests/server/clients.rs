//! Real clients, driven by the scripts beside this file.

use super::*;
use crate::harness::{Finish, program};
use crate::support::{fixture, skip, tests_folder};

fn script(interpreter: &str, name: &str) -> Option<Command> {
    let packages = std::env::var_os("MOONWELL_OPENAI_SDKS");
    let packages = packages.or_else(|| skip("set MOONWELL_OPENAI_SDKS (see docs/testing.md)"))?;
    let mut client = program(interpreter)?;
    client.env("NODE_PATH", packages).arg(tests_folder().join("server").join(name));
    Some(client)
}

fn drive(client: Option<Command>, model: &str, words: &str) -> Option<Served> {
    let mut client = client?;
    let model = if model == "demo" { model.into() } else { fixture(model) };
    let server = Served::start(
        moonwell().args(["serve", "--api-key", "secret"]).args(words.split(' ')).arg("--model").arg(model),
    );
    client.env("OPENAI_API_KEY", "secret").env("OPENAI_BASE_URL", format!("http://{}/v1", server.address));
    client
        .env("ANTHROPIC_API_KEY", "secret")
        .env("ANTHROPIC_BASE_URL", format!("http://{}", server.address))
        .succeeds();
    Some(server)
}

#[test]
fn the_official_python_client() {
    drive(script("python3", "sdk.py"), "demo", "--context 2000 --keep-alive 0.01");
}

#[test]
fn the_official_javascript_client() {
    drive(script("node", "sdk.cjs"), "demo", "--context 2000 --keep-alive 0.01");
}

#[test]
fn random_weights_keep_to_every_schema() {
    drive(script("python3", "schemas.py"), "k3-tiny", "--context 4000 --parallel 10");
}

#[test]
fn pydantics_and_zods_models_all_work() {
    drive(script("python3", "models.py"), "k3-tiny", "--context 4000 --parallel 10");
}

#[test]
fn anthropics_python_client() {
    for model in ["demo", "k3-tiny"] {
        drive(script("python3", "messages.py"), model, "--context 2000 --keep-alive 0.01");
    }
}

#[test]
fn anthropics_typescript_client() {
    for model in ["demo", "k3-tiny"] {
        let (folder, Some(mut client)) = (tempfile::tempdir().unwrap(), script("node", "messages.cjs")) else { return };
        client.arg(folder.path().join("replies.ts"));
        drive(Some(client), model, "--context 2000 --keep-alive 0.01");
        let packages = std::env::var_os("MOONWELL_OPENAI_SDKS").unwrap();
        std::os::unix::fs::symlink(packages, folder.path().join("node_modules")).unwrap();
        let Some(mut compiler) = program("tsc") else { return };
        compiler.args("--noEmit --strict --skipLibCheck --module nodenext replies.ts".split(' '));
        let outcome = compiler.current_dir(&folder).with_input(b"");
        assert_eq!(outcome.code, Some(0), "{}", outcome.out);
    }
}

#[test]
fn stock_clients_wait_for_a_reply_that_outlasts_their_timeouts() {
    // In JavaScript the timeout is for the whole of a body, so that client gets there by retrying.
    for (mut client, retries) in [(script("python3", "patient.py"), 0..=0), (script("node", "patient.cjs"), 1..=2)] {
        client.iter_mut().for_each(|client| _ = client.env("TIMEOUT", "4"));
        let words = "--think off --max-tokens 1 --draft off --weight-memory 0 --limit-rate 1.5MB/s --keep-alive 0.2";
        let Some(server) = drive(client, "demo", words) else { continue };
        assert!(retries.contains(&server.metric("abandoned_requests_total")));
    }
}

fn page_works_in(browser: &str) {
    if let Some(mut client) = program(browser).and_then(|_| script("python3", "page.py")) {
        client.arg(browser).env("MOONWELL", env!("CARGO_BIN_EXE_moonwell")).succeeds();
    }
}

#[test]
fn the_page_works_in_chromium() {
    page_works_in("chromium");
}

#[test]
fn the_page_works_in_firefox() {
    page_works_in("firefox-esr");
}
