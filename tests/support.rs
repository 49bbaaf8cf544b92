//! Where tests find their data. Shared by the engine's tests and the binary's.
#![allow(dead_code, reason = "each suite uses a part")]

#[path = "deadline.rs"]
pub mod deadline;
#[path = "mutate.rs"]
pub mod mutate;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

/// Says that a test, or a part of one, lacks something. With `MOONWELL_NO_SKIP` set, that is a failure.
pub fn skip<T>(reason: &str) -> Option<T> {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("MOONWELL_NO_SKIP").is_none(), "{test} may not be skipped: {reason}");
    // Not `eprintln!`, which the harness hides when a test passes.
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
    None
}

pub fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests")
}

fn folder_from(variable: &str, holds: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable).map(PathBuf::from);
    folder.or_else(|| skip(&format!("set {variable} to a folder with {holds} (see docs/testing.md)")))
}

/// Moonshot's own files, and cases made from them.
pub fn k3_data() -> Option<PathBuf> {
    folder_from("MOONWELL_K3_DATA", "K3's tokenizer, config and shard headers")
}

/// A checkpoint that is committed.
pub fn fixture(preset: &str) -> PathBuf {
    tests_folder().join(if preset == "demo" { "../engine" } else { "fixtures" }).join(preset)
}

/// To tamper with.
pub fn copy_of(folder: &Path) -> tempfile::TempDir {
    let copy = tempfile::Builder::new().prefix("modèle à moi ").tempdir().unwrap();
    for file in files_under(folder) {
        let path = copy.path().join(file.strip_prefix(folder).unwrap());
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, fs::read(file)?)).unwrap();
    }
    copy
}

/// Sorted.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// A committed checkpoint, or one that is too large to commit and has been generated.
pub fn checkpoint(preset: &str) -> Option<PathBuf> {
    let variable = format!("MOONWELL_{}", preset.to_uppercase().replace('-', "_"));
    Some(fixture(preset)).filter(|folder| folder.exists()).or_else(|| folder_from(&variable, preset))
}

pub fn json(path: impl AsRef<Path>) -> serde_json::Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn json_lines(path: impl AsRef<Path>) -> Vec<serde_json::Value> {
    fs::read_to_string(path).unwrap().split_terminator('\n').map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A case of a reference checkpoint, with what Moonshot's own code gave for it.
pub struct Case {
    pub name: String,
    pub prompt: Vec<u32>,
    pub greedy: Vec<u32>,
    pub logprobs: Vec<f32>,
    expected: Vec<u8>,
}

/// Logits may be this far from the reference's.
pub const TOLERANCE: f32 = 2e-3;

impl Case {
    /// The cases of a preset that need no image.
    pub fn all(preset: &str) -> Vec<Self> {
        Self::read(preset, false)
    }

    pub fn image(preset: &str) -> Option<Self> {
        Self::read(preset, true).pop()
    }

    /// The shape and the bytes of its image.
    pub fn pixels(&self) -> ([usize; 3], Vec<u8>) {
        let tensors = safetensors::SafeTensors::deserialize(&self.expected).unwrap();
        let pixels = tensors.tensor("image.pixels").unwrap();
        (pixels.shape().try_into().unwrap(), pixels.data().into())
    }

    fn read(preset: &str, has_image: bool) -> Vec<Self> {
        let folder = tests_folder().join("reference").join(preset);
        let cases = json(folder.join("cases.json"));
        let cases = cases["cases"].as_object().unwrap().iter().filter(|(name, _)| (*name == "image") == has_image);
        let cases = cases.map(|(name, case)| Self {
            name: name.clone(),
            prompt: serde_json::from_value(case["prompt"].clone()).unwrap(),
            greedy: serde_json::from_value(case["greedy"].clone()).unwrap(),
            logprobs: serde_json::from_value(case["greedy_logprobs"].clone()).unwrap(),
            expected: fs::read(folder.join("expected.safetensors")).unwrap(),
        });
        cases.collect()
    }

    /// The tokens that the expected values have a row for.
    pub fn rows(&self) -> Vec<u32> {
        [&self.prompt, &self.greedy[..self.greedy.len() - 1]].concat()
    }

    /// An expected tensor, flattened.
    pub fn expected(&self, tensor: &str) -> Vec<f32> {
        self::tensor(&self.expected, &format!("{}.{tensor}", self.name))
    }
}

/// One of a safetensors file's, flattened.
pub fn tensor(file: &[u8], name: &str) -> Vec<f32> {
    let tensor = safetensors::SafeTensors::deserialize(file).unwrap().tensor(name).unwrap();
    let value = |bytes: &[u8]| match tensor.dtype() {
        safetensors::Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
        _ => bytes.iter().rev().fold(0.0, |value, byte| value * 256.0 + f32::from(*byte)),
    };
    tensor.data().chunks(tensor.dtype().bitsize() / 8).map(value).collect()
}
