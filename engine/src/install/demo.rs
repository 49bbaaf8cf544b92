//! The demonstration model, built into the binary. To the rest of the engine it is a source like any other.

use std::fmt;
use std::sync::Arc;

use moonwell_storage::{Error, FileInfo, Registry, Result, Source};

macro_rules! embedded {
    ($folder:literal: $($name:literal),* $(,)?) => { &[$(($name, include_bytes!(concat!("../../", $folder, $name)))),*] };
}

static FILES: &[(&str, &[u8])] = embedded!["demo/":
    "config.json",
    "generation_config.json",
    "model-00001-of-000007.safetensors",
    "model-00002-of-000007.safetensors",
    "model-00003-of-000007.safetensors",
    "model-00004-of-000007.safetensors",
    "model-00005-of-000007.safetensors",
    "model-00006-of-000007.safetensors",
    "model-00007-of-000007.safetensors",
    "model.safetensors.index.json",
    "tiktoken.model",
    "tokenizer_config.json",
];
static DRAFTER_FILES: &[(&str, &[u8])] = embedded!["demo/drafter/": "config.json", "model.safetensors"];

/// The address of the built-in model.
pub const DEMO: &str = "demo";
pub const DRAFTER: &str = "demo:drafter";

/// The usual sources, [`DEMO`] and [`SYNTHETIC_K3`](crate::SYNTHETIC_K3).
pub fn registry() -> Registry {
    let mut registry = Registry::default();
    registry.register(DEMO, |address| {
        Ok(Arc::new(if address.trim() == DRAFTER { Embedded(DRAFTER, DRAFTER_FILES) } else { Embedded(DEMO, FILES) }))
    });
    registry.register(super::synthetic::SCHEME, super::synthetic::open);
    registry
}

/// Whether an address names a model that is made in this process, and so cannot be damaged or replaced.
pub(crate) fn is_built_in(address: &str) -> bool {
    let scheme = address.trim().split(':').next().unwrap_or_default();
    [DEMO, super::synthetic::SCHEME].iter().any(|known| scheme.eq_ignore_ascii_case(known))
}

/// An address, and its files.
struct Embedded(&'static str, &'static [(&'static str, &'static [u8])]);

impl Embedded {
    fn bytes(&self, file: &str) -> Result<&[u8]> {
        let found = self.1.iter().find(|(name, _)| *name == file).map(|(_, bytes)| *bytes);
        found.ok_or_else(|| Error::NotFound { file: file.into(), place: self.to_string() })
    }
}

impl fmt::Display for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Source for Embedded {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        Ok(FileInfo::new(self.bytes(file)?.len() as u64))
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let range = self.describe(file)?.range(file, offset, into.len())?;
        into.copy_from_slice(&self.bytes(file)?[range.start as usize..range.end as usize]);
        Ok(())
    }

    fn parallelism(&self) -> usize {
        1
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use moonwell_storage::{conformance, parallel};
    use serde_json::{Value, json};

    use super::*;
    use crate::{Engine, Event, Model, Piece, Request, Settings, support};

    #[test]
    fn it_conforms_and_is_small() {
        let files = conformance::files().into_iter().map(|(name, bytes)| (name, &*bytes.leak()));
        conformance::check(&Embedded(DEMO, files.collect::<Vec<_>>().leak()));
        assert!(FILES.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() <= 8_000_000);
    }

    /// The model's message, in OpenAI's form.
    fn answer(engine: &Engine, body: &Value) -> Value {
        let mut request = Request::new(engine.model().tokenizer().chat(&body.to_string()).unwrap());
        request.max_tokens = Some(600);
        let (mut reply, mut thought, mut text, mut calls) =
            (engine.submit(request).unwrap(), String::new(), String::new(), Vec::new());
        loop {
            match reply.wait().unwrap() {
                Event::Piece(Piece::Reasoning(more)) => thought += &more,
                Event::Piece(Piece::Text(more)) => text += &more,
                Event::Piece(Piece::Call(call)) => {
                    calls.push(json!({"function": {"name": call.name, "arguments": call.arguments}}))
                }
                Event::Finished(..) => {
                    return json!({"role": "assistant", "reasoning_content": thought, "content": text, "tool_calls": calls});
                }
                _ => {}
            }
        }
    }

    /// Whether the calls are exactly the right ones, and whether the answer after them is.
    fn mark(engine: &Engine, question: &Value) -> [bool; 2] {
        let (mut request, calls) = (question["request"].clone(), question["calls"].as_array().unwrap());
        let mut message = answer(engine, &request);
        let expected = calls
            .iter()
            .map(|call| json!({"function": {"name": call["name"], "arguments": call["arguments"].to_string()}}));
        let has_called_rightly = message["tool_calls"] == json!(expected.collect::<Vec<_>>());
        if has_called_rightly && !calls.is_empty() {
            let results = calls.iter().map(|call| json!({"role": "tool", "content": call["result"]}));
            request["messages"].as_array_mut().unwrap().extend([message].into_iter().chain(results));
            message = answer(engine, &request);
        }
        // With thinking off, a sum's working comes before its answer.
        let text = message["content"].as_str().unwrap();
        let text = if question["skill"] == "sums" { text.lines().last().unwrap_or_default() } else { text };
        [has_called_rightly, has_called_rightly && question["answer"] == text]
    }

    #[test]
    fn it_passes_its_exam_on_inputs_that_training_left_out() {
        let model = Model::open(registry().open(DEMO).unwrap()).unwrap();
        let engine =
            Engine::start(model, &Settings { sequences: Some(50), context: Some(2000), ..Settings::default() })
                .unwrap();
        let exam = support::json_lines(support::tests_folder().join("reference/demo/exam.jsonl"));
        for (skill, pass_mark) in [("sums", 0.95), ("repeats", 0.95), ("tools", 0.9)] {
            let questions: Vec<_> = exam.iter().filter(|question| question["skill"] == skill).collect();
            let marks = parallel::map(50, &questions, |question| Ok::<_, ()>(mark(&engine, question))).unwrap();
            let [calls, answers] = [0, 1].map(|part| marks.iter().filter(|mark| mark[part]).count());
            println!(
                "{skill}: of {}, {calls} have the right calls or none, and {answers} the right answer too",
                marks.len()
            );
            assert!(answers as f64 / marks.len() as f64 >= pass_mark, "{skill}");
        }
    }
}
