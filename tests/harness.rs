use std::ffi::OsStr;
use std::fs;
use std::io::{Cursor, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{self, fixture};

/// The binary, untouched by whatever the person running the tests has set.
pub fn moonwell() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moonwell"));
    let prefixes = ["MOONWELL_", "K3_", "DELTAFIN_", "HF_", "HUGGING", "XDG_CACHE", "AWS_", "GOOGLE_", "AZURE_"];
    for (name, _) in std::env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("HOME", env!("CARGO_TARGET_TMPDIR")).env("HF_HUB_OFFLINE", "1");
    // Or one test would go on from the state that another saved.
    command.env("MOONWELL_STATE", "memory");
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
    support::copy_of(&fixture("k3-tiny"))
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

pub fn edit_bytes(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Changes a shard's header, and moves its data by `shift` bytes from a multiple of 8.
pub fn edit_header(path: &Path, shift: usize, edit: impl FnOnce(&mut serde_json::Map<String, Value>)) {
    edit_bytes(path, |bytes| {
        let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let mut header = serde_json::from_slice(&bytes[8..end]).unwrap();
        edit(&mut header);
        let mut text = serde_json::to_vec(&header).unwrap();
        text.resize(text.len().next_multiple_of(8) + shift, b' ');
        bytes.splice(..end, (text.len() as u64).to_le_bytes().into_iter().chain(text));
    });
}

pub fn list(tokens: &[u32]) -> String {
    tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

pub fn png([height, width, _]: [usize; 3], pixels: Vec<u8>) -> Vec<u8> {
    let (image, mut file) =
        (image::RgbImage::from_raw(width as u32, height as u32, pixels).unwrap(), Cursor::default());
    image.write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

pub fn has_gpu() -> Option<()> {
    let outcome = tiny("--device gpu --tokens 1 --max-new 0").with_input(b"");
    if outcome.err.contains("no GPU was found") {
        return support::skip("there is no GPU, and no software Vulkan");
    }
    assert!(outcome.code == Some(0) && !outcome.err.contains("warning"), "{}", outcome.err);
    Some(())
}

/// An outside program, with no environment but the path.
pub fn program(name: &str) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    let mut command = Command::new(found.or_else(|| support::skip(&format!("{name} is not installed")))?);
    command.env_clear().env("PATH", path);
    Some(command)
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Killed when it is dropped.
pub struct Server(pub Child);

impl Server {
    pub fn start(command: &mut Command, port: u16) -> Self {
        let mut server = Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(server.0.try_wait().unwrap().is_none(), "{command:?} has exited");
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
