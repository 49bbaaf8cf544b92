use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs;
use std::io::{Cursor, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::support::deadline::{DEADLINE, wait_until};
use crate::support::{self, fixture};

/// For the mocks and the HTTP client.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

thread_local! {
    /// Removed when the test ends.
    static HOMES: RefCell<Vec<TempDir>> = RefCell::default();
}

/// The binary as a new user has it: an empty home, and every default. Only the hub is out of reach.
pub fn moonwell() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_moonwell"));
    let prefixes = ["MOONWELL_", "K3_", "DELTAFIN_", "HF_", "HUGGING", "XDG_CACHE", "AWS_", "GOOGLE_", "AZURE_"];
    for (name, _) in std::env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    let home = tempfile::tempdir().unwrap();
    command.env("HOME", home.path()).env("HF_ENDPOINT", "http://127.0.0.1:1");
    HOMES.with_borrow_mut(|homes| homes.push(home));
    // Or software Vulkan would compile the kernels anew for each home.
    command.env("MESA_SHADER_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `moonwell run` with some words.
pub fn run(model: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = moonwell();
    command.arg("run").arg("--model").arg(model).args(words.split_whitespace());
    command
}

/// The same command, run by `sh` as `"$@"` in a script.
pub fn in_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "sh"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    shell
}

/// For [`in_shell`]: a drive that is full once a file has 512 bytes.
pub const FULL_DRIVE: &str = "trap '' XFSZ; ulimit -f 1; exec \"$@\"";

/// Under `nohup`, or in a shell's background, children would inherit these as ignored. Caught ones start afresh.
pub fn let_signals_through() {
    let _entered = RUNTIME.enter();
    [SignalKind::hangup(), SignalKind::quit()].into_iter().for_each(|kind| drop(signal(kind).unwrap()));
}

/// Whether only its owner may read it.
pub fn is_private(file: &Path) -> bool {
    file.metadata().unwrap().mode() & 0o077 == 0
}

/// In a store, which may be in use.
pub fn journals(home: &Path) -> Vec<PathBuf> {
    let within = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    within(home.join("states/logs")).flat_map(|model| within(model.join("journals"))).collect()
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
        let mut process = Process::spawn(self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        // It may exit without reading.
        let _ = process.child.stdin.take().unwrap().write_all(input);
        process.outcome()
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

/// Killed when it is dropped, or else at the deadline, which ends any wait for it or for what it writes.
pub struct Process {
    pub child: Child,
    _alive: mpsc::Sender<()>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_for(command, support::mutate::duration("MOONWELL_SOAK_SECONDS").unwrap_or_default() + DEADLINE)
    }

    fn spawn_for(command: &mut Command, deadline: Duration) -> Self {
        let child = command.spawn().unwrap();
        let pid = Pid::from_child(&child);
        let (_alive, dropped) = mpsc::channel();
        std::thread::spawn(move || {
            if dropped.recv_timeout(deadline) == Err(RecvTimeoutError::Timeout) {
                let _ = kill_process(pid, Signal::KILL);
            }
        });
        Self { child, _alive }
    }

    pub fn listening(command: &mut Command, port: u16) -> Self {
        let mut process = Self::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
        wait_until("it listens", || {
            assert!(!process.has_exited(), "{command:?} has exited");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        process
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// A size in `/proc/PID/status`.
    pub fn kilobytes(&self, field: &str) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        status.split_once(&format!("{field}:"))?.1.split_whitespace().next()?.parse().ok()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for its end, with the rest of what it writes.
    pub fn outcome(mut self) -> Outcome {
        fn text(pipe: Option<impl Read>) -> String {
            pipe.map(|pipe| std::io::read_to_string(pipe).unwrap()).unwrap_or_default()
        }
        let stderr = self.child.stderr.take();
        let err = std::thread::spawn(|| text(stderr));
        let out = text(self.child.stdout.take());
        Outcome { code: self.child.wait().unwrap().code(), out, err: err.join().unwrap() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn a_process_that_hangs_is_ended_at_its_deadline() {
    let hanging = Process::spawn_for(moonwell().args(["serve", "--port", "0"]), Duration::from_millis(50));
    assert_eq!(hanging.outcome().code, None);
}
