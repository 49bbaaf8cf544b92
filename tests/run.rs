use std::io::Read;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Finish, Process, moonwell, run, tiny, tiny_stopping_at};
use crate::support::{self, Case, fixture};

#[test]
fn json_has_the_documented_fields_and_agrees_with_the_text() {
    let (output, plain) = (tiny("the --max-new 9 --json").json(), tiny("the --max-new 9").succeeds());
    assert_eq!(plain.out, format!("{}\n", output["text"].as_str().unwrap()));
    assert!(
        plain.err.lines().count() == 1 && plain.err.contains("on CPU (") && plain.err.contains(" reads"),
        "{}",
        plain.err
    );

    let keys = |value: &serde_json::Value| value.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    assert_eq!(keys(&output), "prompt_tokens tokens logprobs text finish_reason stats model spine approx");
    assert_eq!(
        keys(&output["stats"]),
        "device load_seconds self_check_seconds prefill_seconds decode_seconds sweeps bytes_read bytes_by_drive peak_memory cached_tokens resumed_tokens drafted_tokens accepted_tokens"
    );
    assert_eq!((&output["finish_reason"], &output["stats"]["sweeps"]), (&json!("length"), &json!(9)));
}

#[test]
fn every_way_of_giving_a_prompt_keeps_it_exactly() {
    let (text, file) = ("- two  lines\r\né \n", tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, text).unwrap();
    let ids = moonwell().arg("tokenize").arg("--model").arg(fixture("k3-tiny")).with_input(text.as_bytes()).out;
    for words in [
        &["--", text][..],
        &["--prompt", text],
        &["--prompt-file", file.path().to_str().unwrap()],
        &["--tokens", &ids],
        &[],
    ] {
        let piped = if words.is_empty() { text } else { "" };
        let output = tiny("--json --max-new 0").args(words).with_input(piped.as_bytes()).out;
        assert!(
            output.starts_with(&format!("{{\"prompt_tokens\":{},\"tokens\":[],", ids.trim())),
            "{words:?}: {output}"
        );
    }
}

#[test]
fn thinking_is_set_apart_from_the_answer() {
    let (output, plain) = (tiny("--chat Hi --max-new 6 --json").json(), tiny("--chat Hi --max-new 6").succeeds());
    let reasoning = output["reasoning"].as_str().unwrap();
    assert!(!reasoning.is_empty() && output["text"] == "" && plain.out.is_empty());
    let (thinking, last) = plain.err.trim_end().rsplit_once('\n').unwrap();
    assert!(thinking.ends_with(&format!("\nThinking: {reasoning}\n")), "{}", plain.err);
    assert!(last.contains("ended inside the thinking"), "{last}");

    let output = tiny("--chat Hi --think off --system Be --max-new 6 --json").json();
    assert!(output["reasoning"] == "" && output["text"] != "");
    let body = r#"{"messages": [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}], "reasoning_effort": "none"}"#;
    let ids =
        moonwell().args(["tokenize", "--chat", "--model"]).arg(fixture("k3-tiny")).with_input(body.as_bytes()).out;
    assert_eq!(output["prompt_tokens"].to_string(), ids.trim());
}

#[test]
fn a_reply_ends_at_the_stop_token_or_when_the_context_is_full() {
    let greedy = Case::all("k3-tiny").remove(0).greedy;
    let output = run(tiny_stopping_at(&[700, greedy[3]]).path(), "--tokens 267 --json").json();
    assert_eq!((&output["tokens"], &output["finish_reason"]), (&json!(greedy[..4]), &json!("stop")));
    assert_eq!(output["text"], tiny("--tokens 267 --max-new 3 --json").json()["text"]);

    let full = tiny("--tokens 267 --context 4 --json").succeeds();
    assert!(full.out.contains(&format!("\"tokens\":{}", json!(greedy[..3]))) && full.err.contains("--context"));
}

#[test]
fn sampling_repeats_with_its_seed() {
    let tokens = |words: &str| tiny(&format!("the --max-new 12 --json {words}")).json()["tokens"].clone();
    assert_eq!(tokens("--temperature 1 --seed 1"), tokens("--temperature 1 --seed 1 --weight-memory 0 --threads 1"));
    assert_ne!(tokens("--temperature 1 --seed 1"), tokens("--temperature 1 --seed 2"));
    assert_eq!(tokens("--temperature 1 --top-p 0"), tokens(""));

    let unseeded = tiny("the --max-new 12 --temperature 1").succeeds();
    let seed = unseeded.err.trim().rsplit_once("seed ").unwrap().1;
    assert_eq!(tiny("the --max-new 12 --temperature 1 --seed").arg(seed).succeeds().out, unseeded.out);
}

#[test]
fn text_appears_as_it_comes_and_ctrl_c_keeps_it() {
    let endless = tiny_stopping_at(&[]);
    let mut process = Process::spawn(&mut run(endless.path(), "--tokens 267"));
    let mut start = [0; 20];
    process.child.stdout.as_mut().unwrap().read_exact(&mut start).unwrap();
    process.signal(Signal::INT);
    // The bytes that were read may have ended inside a character.
    std::io::copy(&mut process.child.stdout.take().unwrap(), &mut std::io::sink()).unwrap();
    let outcome = process.outcome();
    assert!(outcome.code == Some(130) && outcome.err.ends_with("interrupted\n"));
    assert!(run(endless.path(), "--tokens 267 --max-new 30").succeeds().out.as_bytes().starts_with(&start));
}

#[test]
fn a_closed_pipe_ends_the_run_quietly_and_is_no_success() {
    let endless = tiny_stopping_at(&[]);
    let mut process = Process::spawn(&mut run(endless.path(), "--tokens 267"));
    process.child.stdout.take().unwrap().read_exact(&mut [0; 5]).unwrap();
    let outcome = process.outcome();
    assert!(outcome.code == Some(141) && outcome.err.lines().count() == 1, "{}", outcome.err);
}

#[test]
fn the_trace_has_a_line_for_each_sweep_and_moe_layer() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    run(fixture("linear-tiny"), "--tokens 5,6,7 --max-new 2 --trace").arg(trace.path()).succeeds();
    let lines = support::json_lines(trace.path());
    assert_eq!(lines.len(), 2 * 4);
    for (index, line) in lines.iter().enumerate() {
        assert_eq!((&line["step"], &line["layer"]), (&json!(index / 4), &json!(1 + index % 4)));
        let (rows, weights) = ([3, 1][index / 4], line["w"].as_array().unwrap());
        assert_eq!((line["ids"].as_array().unwrap().len(), weights.len()), (3 * rows, 3 * rows));
        let total: f64 = weights.iter().map(|weight| weight.as_f64().unwrap()).sum();
        assert!((total - 2.446 * rows as f64).abs() < 1e-5);
    }
    let rows = |line: &serde_json::Value| json!([line["request"], line["position"], line["token"]]);
    assert!(rows(&lines[3]) == json!([[0, 0, 0], [0, 1, 2], [5, 6, 7]]) && lines[7]["position"] == json!([3]));
}

#[test]
fn bytes_read_counts_storage() {
    let bytes =
        |words: &str| tiny(&format!("--tokens 267 --json {words}")).json()["stats"]["bytes_read"].as_u64().unwrap();
    let [none, one, three] = [0, 1, 3].map(|count| bytes(&format!("--weight-memory 0 --max-new {count}")));
    assert!(one - none > 2_000_000 && three - none == 3 * (one - none));
    assert!(bytes("--max-new 3") < one + (one - none) / 5);
}

#[test]
fn bench_gives_each_result_beside_its_limit() {
    let words = "bench --json --device cpu --rounds 1 --prefill 4 --decode 2 --model";
    let output = moonwell().args(words.split(' ')).arg(fixture("k3-tiny")).json();
    let rows = output["measurements"].as_array().unwrap();
    assert!(rows.iter().all(|row| row["result"].as_f64().unwrap() > 0.0 && row["limit"].as_f64().unwrap() > 0.0));
    let names: Vec<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    for (names, form) in names.chunks(6).zip(["BF16 [", "packed [", "int8 ["]) {
        let mut rows =
            names.iter().zip([" 1 row", " 4 rows", " 8 rows", " 16 rows", " 24 rows", " 512 rows, same bits"]);
        assert!(rows.all(|(name, rows)| name.starts_with(form) && name.ends_with(rows)), "{names:?}");
    }
    assert_eq!(names[18], "MXFP4, 4 experts, 1 row");
    assert_eq!(names[23..], ["MXFP4, 4 experts, 64 rows", "decode, 2 tokens", "prefill, 4 tokens, 1 sweep"]);
}

/// The drive is emulated and slow, so that no load on the machine can lift a result over its limit.
#[test]
fn no_result_of_bench_is_over_its_limit() {
    let words =
        "bench --json --only model --rounds 1 --prefill 8 --decode 4 --weight-memory 0 --limit-rate 5MB/s --model";
    let output = moonwell().args(words.split(' ')).arg(fixture("k3-tiny")).json();
    let rows = output["measurements"].as_array().unwrap();
    assert_eq!(rows.len(), 2);
    for row in rows {
        let [result, limit, read] = ["result", "limit", "bytes_per_token"].map(|field| row[field].as_f64().unwrap());
        let least = output["pipes"]["storage"].as_f64().unwrap() / limit;
        assert!(row["limited_by"] == "storage" && (0.99 * least..1.1 * least).contains(&read), "{output}");
        assert!(result * least < 1.1 * 5e6, "{output}");
    }
}
