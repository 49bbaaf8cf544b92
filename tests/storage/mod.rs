//! Sources, mirrors and the store.

mod cache;
mod clouds;
mod drafter;
mod drives;
mod faults;
mod hub;
mod integrity;
mod mirrors;
pub mod mock;
pub mod peers;
mod pull;
mod share;
mod workers;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use tempfile::TempDir;

use self::mock::{Mock, Request, sha256};
use crate::harness::{Finish, copy_of_tiny, edit_header, list, moonwell, tiny};
use crate::support::mutate::Dice;
use crate::support::{Case, files_under, fixture};

pub const THIRD: &str = "model-00003-of-000012.safetensors";
/// A byte of it between the samples that tell copies apart, and in a matrix that every token uses.
pub const UNSAMPLED: usize = 190_000;
const SHORT_RUN: &str = "run --json --tokens 72,266,106 --max-new 4";

/// Someone with a home of their own, and a mock for a hub.
pub struct User {
    home: TempDir,
    hub: Arc<Mock>,
}

impl User {
    fn new() -> Self {
        Self::with_hub(fixture("k3-tiny"))
    }

    fn with_hub(folder: impl Into<PathBuf>) -> Self {
        Self { home: tempfile::tempdir().unwrap(), hub: Mock::serve(folder) }
    }

    fn command(&self, words: &str) -> Command {
        let mut command = moonwell();
        command.env("HOME", self.home.path()).env("HF_ENDPOINT", self.hub.endpoint());
        command.env("MOONWELL_KEEP_FREE", "0").env("MOONWELL_TIMEOUT", "4");
        command.args(words.split_whitespace());
        command
    }

    fn run(&self, words: &str) -> Command {
        self.command(&format!("{SHORT_RUN} {words}"))
    }

    /// The folder of the one model that is stored.
    fn store(&self) -> PathBuf {
        fs::read_dir(self.home.path().join(".moonwell/models")).unwrap().next().unwrap().unwrap().path()
    }

    /// All that has been written, but for the checksums that were taken as blocks were read.
    fn files_but_checksums(&self) -> Vec<PathBuf> {
        let seen = self.home.path().join(".moonwell/seen");
        files_under(self.home.path()).into_iter().filter(|file| !file.starts_with(&seen)).collect()
    }

    fn status(&self) -> Value {
        self.command("status --json").json()["models"][0].take()
    }
}

trait Right {
    /// Holds a short run to the bits that the folder gives, and returns what it said.
    fn is_right(&mut self) -> String;
}

impl Right for Command {
    fn is_right(&mut self) -> String {
        let outcome = self.succeeds();
        assert_right(&outcome.out);
        outcome.err
    }
}

fn assert_right(output: &str) {
    static EXPECTED: LazyLock<Value> = LazyLock::new(|| tiny(&SHORT_RUN[4..]).json());
    let output: Value = serde_json::from_str(output).unwrap();
    assert_eq!((&output["tokens"], &output["logprobs"]), (&EXPECTED["tokens"], &EXPECTED["logprobs"]));
}

/// Holds each reference case, run by a command that is given its words, to the reference's tokens and the folder's bits.
fn gives_the_reference(command: impl Fn(&str) -> Command) {
    for case in Case::all("k3-tiny") {
        let words = format!("--json --tokens {} --max-new {}", list(&case.prompt), case.greedy.len());
        let output = command(&format!("run {words}")).json();
        assert_eq!(output["tokens"], serde_json::json!(case.greedy));
        assert_eq!(output["logprobs"], tiny(&words).json()["logprobs"]);
    }
}

fn assert_published(checkpoints: &[PathBuf]) {
    let hashes = |files: Vec<PathBuf>| -> std::collections::BTreeSet<_> {
        files.iter().map(|file| (file.file_name().unwrap().to_owned(), sha256(file))).collect()
    };
    assert_eq!(
        hashes(checkpoints.iter().flat_map(|folder| files_under(folder)).collect()),
        hashes(files_under(&fixture("k3-tiny")))
    );
}

/// The bytes that requests asked for.
fn asked(requests: &[Request]) -> u64 {
    requests.iter().flat_map(|request| &request.range).map(|range| range.end - range.start).sum()
}

fn flip(path: &Path, at: impl FnOnce(usize) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let at = at(bytes.len());
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

/// A copy of `k3-tiny` with only the files whose place among them passes a test.
fn part_of_tiny(keeps: impl Fn(usize) -> bool) -> TempDir {
    let folder = copy_of_tiny();
    let files = files_under(folder.path()).into_iter().enumerate();
    files.filter(|(index, _)| !keeps(*index)).for_each(|(_, file)| fs::remove_file(file).unwrap());
    folder
}

/// A copy of `k3-tiny` with the same names, shapes and sizes, and one layer's weights changed.
pub fn fine_tuned() -> TempDir {
    let folder = copy_of_tiny();
    let mut bytes = fs::read(folder.path().join(THIRD)).unwrap();
    bytes[70_000..200_000].iter_mut().step_by(2).for_each(|byte| *byte ^= 1);
    fs::write(folder.path().join(THIRD), bytes).unwrap();
    folder
}

/// A copy of `k3-tiny` with a sparse tensor that no run uses.
fn inflated(bytes: u64) -> TempDir {
    let folder = copy_of_tiny();
    let path = folder.path().join("model-00012-of-000012.safetensors");
    edit_header(&path, 0, |header| {
        let end = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max().unwrap();
        let tensor = serde_json::json!({"dtype": "U8", "shape": [bytes], "data_offsets": [end, end + bytes]});
        header.insert("language_model.model.layers.8.unused".into(), tensor);
    });
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() + bytes).unwrap();
    folder
}

/// The conformance suite's files, in a folder.
fn conformance_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in moonwell_storage::conformance::files() {
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}
