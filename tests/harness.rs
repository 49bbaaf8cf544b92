use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{self, fixture};

/// The binary, untouched by whatever the person running the tests has set.
pub fn moonwell() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moonwell"));
    for (name, _) in std::env::vars_os() {
        if ["MOONWELL_", "K3_", "DELTAFIN_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `moonwell run` with some words, on the CPU unless they say otherwise.
pub fn run(model: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = moonwell();
    command.env("K3_DEV", "cpu").arg("run").arg("--model").arg(model).args(words.split_whitespace());
    command
}

pub fn tiny(words: &str) -> Command {
    run(fixture("k3-tiny"), words)
}

pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub trait Finish {
    fn with_input(&mut self, input: &[u8]) -> Outcome;

    fn succeeds(&mut self) -> Outcome {
        let outcome = self.with_input(b"");
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        outcome
    }

    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds().out).unwrap()
    }

    /// It must print no text, and one message that has each of these phrases.
    fn fails_with(&mut self, phrases: &[&str]) {
        let Outcome { code, out, err } = self.with_input(b"");
        assert!(code == Some(1) && out.is_empty() && err.lines().count() == 1, "{code:?} {out} {err}");
        assert!(phrases.iter().all(|phrase| err.contains(phrase)), "{err} lacks some of {phrases:?}");
    }
}

impl Finish for Command {
    fn with_input(&mut self, input: &[u8]) -> Outcome {
        let mut child = self.spawn().unwrap();
        // It may exit without reading.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { code: output.status.code(), out, err }
    }
}

/// A copy of `k3-tiny` to tamper with.
pub fn copy_of_tiny() -> TempDir {
    let folder = tempfile::Builder::new().prefix("modèle à moi ").tempdir().unwrap();
    for entry in fs::read_dir(fixture("k3-tiny")).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    folder
}

/// A copy of `k3-tiny` that stops at these tokens.
pub fn tiny_stopping_at(tokens: &[u32]) -> TempDir {
    let folder = copy_of_tiny();
    edit_json(&folder.path().join("generation_config.json"), |config| config["eos_token_id"] = tokens.into());
    folder
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = support::json(path);
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

pub fn list(tokens: &[u32]) -> String {
    tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

pub fn has_gpu() -> Option<()> {
    let outcome = tiny("--device gpu --tokens 1 --max-new 0").with_input(b"");
    if outcome.err.contains("no GPU was found") {
        return support::skip("there is no GPU, and no software Vulkan");
    }
    assert!(outcome.code == Some(0) && !outcome.err.contains("warning"), "{}", outcome.err);
    Some(())
}
