//! `moonwell batch`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{FULL_DRIVE, Finish, Process, edit_bytes, in_shell, is_private, moonwell};
use crate::storage::mock::{Fault, Mock};
use crate::support::deadline::wait_until;
use crate::support::{files_under, fixture, json_lines, skip};

struct Batch {
    folder: TempDir,
}

fn sum(number: usize) -> String {
    let messages = json!([{"role": "user", "content": format!("What is {number} + 7?")}]);
    let body = json!({"messages": messages, "reasoning_effort": "low", "logprobs": true});
    json!({"custom_id": format!("n{number}"), "method": "POST", "url": "/v1/chat/completions", "body": body})
        .to_string()
}

impl Batch {
    fn new(lines: impl IntoIterator<Item = String>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("in.jsonl"), Vec::from_iter(lines).join("\r\n")).unwrap();
        Self { folder }
    }

    fn output(&self) -> PathBuf {
        self.folder.path().join("out.jsonl")
    }

    fn command(&self, words: &str) -> Command {
        let mut command = moonwell();
        command.arg("batch").arg(self.folder.path().join("in.jsonl")).arg("--output").arg(self.output());
        command.args(words.split_whitespace()).env("HOME", self.folder.path());
        command
    }

    fn demo(&self, words: &str) -> Command {
        self.command(&format!("--model demo {words}"))
    }

    /// In the order of their requests.
    fn results(&self) -> Vec<Value> {
        let mut results = json_lines(self.output());
        results.sort_by_key(|result| result["id"].as_str().unwrap()["batch_req_".len()..].parse::<usize>().unwrap());
        results
    }

    fn answers(&self) -> Vec<Value> {
        self.results()
            .iter()
            .map(|result| json!([result["custom_id"], result["response"]["body"]["choices"]]))
            .collect()
    }
}

#[test]
fn a_bad_line_gets_an_error_and_the_rest_go_on() {
    let other = |url, body| json!({"custom_id": url, "url": url, "body": body}).to_string();
    let batch = Batch::new([
        format!("\u{feff}{}", sum(10)),
        "{oops".into(),
        String::new(),
        sum(10),
        other("/v1/embeddings", json!({})),
        other("/v1/completions", json!({"prompt": "a", "temperature": -1})),
        other("/v1/responses", json!({"input": "Hello!"})),
    ]);
    edit_bytes(&batch.folder.path().join("in.jsonl"), |bytes| bytes.extend(b"\n\"caf\xe9\""));
    for _ in 0..2 {
        assert!(batch.demo("").succeeds().err.contains("2 of 7 lines are answered"));
        let results = batch.results();
        assert_eq!(results[0]["response"]["body"]["choices"][0]["message"]["content"], "10 + 7 = 17");
        for (result, phrase) in
            results[1..5].iter().zip(["line 2: it is not", "earlier line", "url must", "temperature"])
        {
            assert!(result["error"]["message"].as_str().unwrap().contains(phrase), "{result}");
        }
        assert!(results[6].to_string().contains("UTF-8") && results[5]["response"]["body"]["status"] == "completed");
    }
}

#[test]
fn a_file_as_people_write_it_gives_the_clean_files_answers() {
    let [a, b] = ["What is 10 + 7?", "[Sums] What is 11 + 7?"];
    let bodies = [a, b].map(|question| json!({"messages": [{"role": "user", "content": question}]}));
    let line = |index: usize, mut line: Value| {
        line["body"] = bodies[index].clone();
        line
    };
    let clean = [0, 1].map(|index| line(index, json!({"custom_id": index.to_string(), "url": "/v1/chat/completions"})));
    let answers = |text: String| {
        let batch = Batch::new([text]);
        batch.demo("--think off --max-tokens 9").succeeds();
        batch.answers().into_iter().map(|mut pair| (pair[0].take(), pair[1].take())).unzip::<_, _, Vec<_>, Vec<_>>()
    };
    let (_, expected) = answers(format!("{}\n{}", clean[0], clean[1]));
    let numbered = [line(0, json!({"custom_id": 7, "url": "chat/completions/"})), line(1, json!({"id": 8}))];
    for (text, ids) in [
        (format!("\u{feff}{a}\r\n\r\n {b}\r\n"), ["line-1", "line-3"]),
        (format!("{}\r{}\r", numbered[0], numbered[1]), ["7", "8"]),
        (
            format!("{}\n{}", bodies[0], line(1, json!({"url": "https://example.com/v1/chat/completions"}))),
            ["line-1", "line-2"],
        ),
        (format!("{:#}", json!(clean)), ["0", "1"]),
        (format!("{:#}\n{:#}", clean[0], clean[1]), ["0", "1"]),
        (json!([a, bodies[1]]).to_string(), ["item-1", "item-2"]),
    ] {
        assert_eq!(answers(text.clone()), (ids.map(Value::from).into(), expected.clone()), "{text}");
    }
    Batch::new([String::new(), json!({"prompt": a}).to_string()]).demo("").fails_with(&["line 2", "may be a question"]);
    Batch::new([format!("```json\n{:#}\n```", json!(clean))]).demo("").fails_with(&["line 2 starts JSON"]);
    Batch::new(["[".into(), clean[0].to_string(), clean[1].to_string()]).demo("").fails_with(&["JSON array", "line 3"]);
}

#[test]
fn kills_lose_and_double_no_line_and_company_changes_no_bit() {
    let [alone, killed] = [(); 2].map(|()| Batch::new((10..34).map(sum)));
    alone.demo("--parallel 1 --draft off").succeeds();
    let written = || fs::read_to_string(killed.output()).map_or(0, |text| text.lines().count());
    for goal in [1, 7, 13] {
        let mut process = Process::spawn(&mut killed.demo("--parallel 3"));
        wait_until("enough is written", || written() >= goal || process.has_exited());
    }
    let text = fs::read(killed.output()).unwrap();
    fs::write(killed.output(), &text[..text.len() - 9]).unwrap();
    killed.demo("").succeeds();
    assert!(killed.answers().len() == 24 && killed.answers() == alone.answers());
}

#[test]
fn a_failure_of_storage_is_waited_out_and_lines_that_it_failed_are_tried_again() {
    let line = |id: u32| {
        let body = json!({"prompt": [id], "max_tokens": 1, "logprobs": 0});
        json!({"custom_id": id.to_string(), "url": "/v1/completions", "body": body}).to_string()
    };
    let ([sound, patient, hasty], mock) =
        ([(); 3].map(|()| Batch::new((5..8).map(line))), Mock::serve(fixture("k3-tiny")));
    let command = |batch: &Batch, more| batch.command(&format!("--model {} --keep-free 900TB {more}", mock.plain()));
    // Experts come last in a shard, and are not read until a sweep wants them.
    let refuse_experts = |mut refusals: usize| {
        let size = fs::metadata(fixture("k3-tiny").join("model-00003-of-000012.safetensors")).unwrap().len();
        mock.inject(move |request| {
            let is_late = request.range.as_ref().is_some_and(|range| range.start > size / 10 * 9);
            let is_refused = request.file().starts_with("model-00003") && is_late && refusals > 0;
            refusals -= usize::from(is_refused);
            if is_refused { Fault::Answer(402, &[]) } else { Fault::None }
        });
    };
    command(&sound, "").succeeds();
    refuse_experts(1);
    assert!(command(&patient, "").succeeds().err.contains("waiting to try again"));
    assert_eq!(patient.answers(), sound.answers());

    refuse_experts(usize::MAX);
    let failure = command(&hasty, "--patience 0").with_input(b"");
    assert!(failure.code == Some(1) && failure.err.contains("Run the command again"), "{}", failure.err);
    assert!(hasty.results().iter().any(|result| result["response"]["status_code"] != 200));
    refuse_experts(0);
    command(&hasty, "").succeeds();
    assert_eq!(hasty.answers(), sound.answers());
}

#[test]
fn shards_cover_every_line_once() {
    let batch = Batch::new((10..15).map(sum));
    batch.demo("--shard 2/3").succeeds();
    assert_eq!(Value::from_iter(batch.answers().iter().map(|answer| answer[0].clone())), json!(["n11", "n14"]));
    ["--shard 1/3", "--shard 3/3"].iter().for_each(|words| drop(batch.demo(words).succeeds()));
    assert_eq!(batch.answers().len(), 5);
    assert!(batch.demo("--shard 0/3").with_input(b"").err.contains("counted from 1"));
}

#[test]
fn a_file_that_is_not_a_batchs_is_left_alone() {
    let batch = Batch::new([sum(1)]);
    fs::write(batch.output(), "my notes\n").unwrap();
    batch.demo("").fails_with(&["not a batch's result"]);
    assert_eq!(fs::read_to_string(batch.output()).unwrap(), "my notes\n");
    Batch::new([r#"{"a": "b"}"#.into()]).demo("").fails_with(&["no line", "batch format"]);
}

#[test]
fn a_result_is_kept_only_for_the_same_request_model_spine_and_limits() {
    let batch = Batch::new((10..13).map(sum));
    let to_do = |words: &str| {
        let said = batch.command(words).succeeds().err;
        said.split_once(" of 3 lines to do").map_or(0, |(before, _)| before[before.len() - 1..].parse().unwrap())
    };
    assert_eq!(["--model demo", "--model demo --parallel 2"].map(to_do), [3, 0]);
    let input = batch.folder.path().join("in.jsonl");
    fs::write(&input, fs::read_to_string(&input).unwrap().replace("11 + 7", "11 + 8").replace("\":", "\": ")).unwrap();
    assert_eq!(to_do("--model demo"), 1);
    assert!(batch.answers().len() == 3 && batch.answers()[1].to_string().contains("11 + 8 = 19"));
    assert!(fs::read_to_string(batch.output().with_added_extension("old")).unwrap().contains("11 + 7 = 18"));

    assert!(batch.demo("--max-tokens 2").succeeds().err.contains("3 of the answers were cut short"));
    let tiny = format!("--max-tokens 2 --model {}", fixture("k3-tiny").display());
    assert_eq!(to_do(&tiny), 3);
    moonwell()
        .env("HOME", batch.folder.path())
        .args(["convert", "--spine", "int8", "--model"])
        .arg(fixture("k3-tiny"))
        .succeeds();
    assert_eq!([&tiny, &format!("{tiny} --spine int8")].map(|words| to_do(words)), [0, 3]);
}

#[test]
fn a_full_drive_loses_no_result_and_leaves_none_for_others_to_read() {
    let batch = Batch::new((10..13).map(sum));
    batch.demo("").succeeds();
    edit_bytes(&batch.output(), |bytes| bytes.truncate(bytes.len() - 9));
    let before = fs::read(batch.output()).unwrap();
    assert_eq!(in_shell(FULL_DRIVE, &batch.demo("")).with_input(b"").code, Some(1));
    assert!(fs::read(batch.output()).unwrap() == before && is_private(&batch.output()));
    assert_eq!(
        files_under(batch.folder.path()).iter().filter(|file| file.parent() == batch.output().parent()).count(),
        2
    );
}

#[test]
fn it_ends_once_its_reader_has_gone() {
    let batch = Batch::new((10..14).map(sum));
    let mut command = moonwell();
    command.args(["batch", "--model", "demo", "--output", "/dev/stdout"]).arg(batch.folder.path().join("in.jsonl"));
    let mut process = Process::spawn(&mut command);
    drop(process.child.stdout.take());
    assert_eq!(process.outcome().code, Some(141));
}

#[test]
fn a_large_input_and_output_are_never_held_whole() {
    let padding = "a".repeat(1_000_000);
    let lines =
        (0..200).map(|id| json!({"custom_id": id.to_string(), "url": "/", "body": {}, "note": padding}).to_string());
    let batch = Batch::new(lines.chain([sum(1)]));
    let result = |id| format!("{}\n", json!({"id": "batch_req_1", "custom_id": format!("old {id}"), "note": padding}));
    fs::write(batch.output(), String::from_iter((0..200).map(result)) + "{\"id\":").unwrap();
    let mut process = Process::spawn(&mut batch.demo("--memory 180MB"));
    let mut peak = None;
    wait_until("it ends", || {
        peak = process.kilobytes("VmHWM").or(peak);
        process.has_exited()
    });
    let outcome = process.outcome();
    assert!(outcome.err.contains("1 of 201 lines are answered"), "{}", outcome.err);
    assert!(peak.or_else(|| skip("only Linux reports resident memory")).is_none_or(|peak| peak * 1024 < 180_000_000));
}
