//! Real clients, driven by the scripts beside this file.

use super::*;
use crate::harness::{Finish, program};
use crate::support::{fixture, skip, tests_folder};

fn drive(interpreter: &str, script: &str, model: &str, words: &str) {
    let Some(packages) = std::env::var_os("MOONWELL_OPENAI_SDKS") else {
        return skip("set MOONWELL_OPENAI_SDKS (see docs/testing.md)").unwrap_or(());
    };
    let Some(mut client) = program(interpreter) else { return };
    let model = if model == "demo" { model.into() } else { fixture(model) };
    let server = Served::start(
        moonwell().args(["serve", "--api-key", "secret"]).args(words.split(' ')).arg("--model").arg(model),
    );
    client
        .env("NODE_PATH", packages)
        .env("OPENAI_API_KEY", "secret")
        .env("OPENAI_BASE_URL", format!("http://{}/v1", server.address));
    client.arg(tests_folder().join("server").join(script)).succeeds();
}

#[test]
fn the_official_python_client() {
    drive("python3", "sdk.py", "demo", "--context 2000 --keep-alive 0.01");
}

#[test]
fn the_official_javascript_client() {
    drive("node", "sdk.cjs", "demo", "--context 2000 --keep-alive 0.01");
}

#[test]
fn random_weights_keep_to_every_schema() {
    drive("python3", "schemas.py", "k3-tiny", "--context 4000 --parallel 10");
}

#[test]
fn the_page_works_in_chromium() {
    if program("chromium").is_some() {
        drive("python3", "page.py", "demo", "--context 2000 --weight-memory 0 --limit-rate 25MB/s --draft off");
    }
}
