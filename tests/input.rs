//! What `run` is given is used, or refused by name.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Finish, Process, in_shell, list, moonwell, png, run, tiny};
use crate::support::{fixture, json_lines};

fn prompt_of(outcome: &crate::harness::Outcome) -> Value {
    serde_json::from_str::<Value>(&outcome.out).expect(&outcome.err)["prompt_tokens"].take()
}

#[test]
fn piped_text_or_a_file_joins_the_question() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "A text.\n").unwrap();
    let ask = || tiny("--json --max-new 0");
    let expected = prompt_of(&ask().arg("A text.\n\nWhy?").succeeds());
    for outcome in
        [ask().arg("Why?").with_input(b"A text."), ask().args(["Why?", "--prompt-file"]).arg(file.path()).succeeds()]
    {
        assert!(prompt_of(&outcome) == expected && outcome.err.contains("joining"), "{}", outcome.err);
    }
    assert!(!ask().arg("Why?").succeeds().err.contains("joining"));
}

#[test]
fn waiting_for_a_pipe_is_said() {
    let mut process = Process::spawn(tiny("Why? --max-new 0").stdin(std::process::Stdio::piped()));
    let mut said = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(process.child.stderr.as_mut().unwrap()), &mut said)
        .unwrap();
    assert!(said.contains("waiting") && said.contains("</dev/null"), "{said}");
}

#[test]
fn a_prompt_with_nuls_is_refused_but_the_tokenizer_keeps_them() {
    let unmarked_utf_16 = b"H\0i\0";
    for words in ["", "Why?", "--prompt-file -"] {
        let outcome = tiny(words).with_input(unmarked_utf_16);
        assert!(outcome.code == Some(1) && outcome.err.contains("NUL"), "{}", outcome.err);
    }
    let ids = moonwell().arg("tokenize").arg("--model").arg(fixture("k3-tiny")).with_input(unmarked_utf_16).out;
    assert_eq!(ids.trim(), "[72,0,105,0]");
    assert_eq!(prompt_of(&tiny("--json --max-new 0").with_input(b"\xff\xfeH\0i\0")), json!([72, 105]));
}

#[test]
fn a_huge_prompt_is_refused_by_its_size_or_the_context() {
    let text = "word ".repeat(8_000_000);
    for (words, phrase) in [("--memory 200MB", "--memory"), ("--context 1000", "--context")] {
        let outcome = tiny(words).with_input(text.as_bytes());
        assert!(outcome.code == Some(1) && outcome.err.contains(phrase), "{}", outcome.err);
    }
}

#[test]
fn a_schema_may_be_wrapped_as_openai_wraps_it_and_must_constrain() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let ask = |content: &Value| {
        fs::write(&file, content.to_string()).unwrap();
        let mut command = run("demo", "--chat --think off Hi --schema");
        command.arg(file.path());
        command
    };
    let wrapper = json!({"name": "a", "strict": true, "schema": {"enum": ["yes"]}});
    let format = json!({"type": "json_schema", "json_schema": wrapper});
    for content in [&wrapper, &format, &json!({"response_format": format})] {
        assert_eq!(ask(content).succeeds().out, "\"yes\"\n");
    }
    for content in [json!({"name": "Ada", "age": 36}), json!({}), json!({"name": "a", "schema": {"title": "A"}})] {
        ask(&content).fails_with(&["constrains nothing"]);
    }
}

#[test]
fn a_photo_is_turned_by_its_exif() {
    let pixels = (0..28 * 56 * 3).map(|index: u32| (index * index / 7) as u8).collect();
    let stored = image::RgbImage::from_raw(56, 28, pixels).unwrap();
    // A big-endian TIFF header, and one entry: the orientation is 6, a quarter turn clockwise.
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let mut photo = Vec::new();
    let mut encoder = image::codecs::png::PngEncoder::new(&mut photo);
    image::ImageEncoder::set_exif_metadata(&mut encoder, exif.into()).unwrap();
    stored.write_with_encoder(encoder).unwrap();

    let upright = png([56, 28, 3], image::imageops::rotate90(&stored).into_raw());
    let [photo, upright, sideways] = [photo, upright, png([28, 56, 3], stored.into_raw())]
        .map(|file| tiny("--chat Look --json --max-new 2 --image -").with_input(&file).out)
        .map(|out| serde_json::from_str::<Value>(&out).unwrap()["logprobs"].take());
    assert!(photo == upright && photo != sideways);
}

#[test]
fn a_tilde_is_the_home_in_every_path() {
    let home = crate::harness::copy_of_tiny();
    let files =
        [("p", "Hi".into()), ("s", br#"{"type": "null"}"#.into()), ("i", png([28, 28, 3], vec![0; 28 * 28 * 3]))];
    let line = json!({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [1], "max_tokens": 1}});
    for (name, bytes) in files.into_iter().chain([("in", line.to_string().into())]) {
        fs::write(home.path().join(name), bytes).unwrap();
    }
    fs::create_dir(home.path().join("store")).unwrap();
    for words in [
        "run --chat --max-new 1 --prompt-file=~/p --schema=~/s --image=~/i --mirror=~/ --trace=~/trace",
        "batch ~/in --output=~/out",
        "use",
    ] {
        let variables = [("MOONWELL_MODEL", "~/"), ("MOONWELL_HOME", "~/store")];
        moonwell().env("HOME", home.path()).envs(variables).args(words.split(' ')).succeeds();
    }
    assert!(["trace", "out", "store/default.json"].iter().all(|file| home.path().join(file).exists()));
}

#[test]
fn a_flag_that_would_be_ignored_is_refused_and_a_variable_is_not() {
    for (words, flag) in [
        ("serve --profile", "--profile"),
        ("batch in -o out --profile", "--profile"),
        ("pull --cache-size 1GB", "--cache-size"),
        ("verify --limit-rate 1MB/s", "--limit-rate"),
        ("plan --approx", "--approx"),
        ("bench --draft off", "--draft"),
        ("bench --only kernels --decode 4", "--decode"),
        ("run Hi --think off", "--think"),
        ("run Hi --seed 1", "--seed"),
        ("run Hi --state off --state-size 1GB", "--state-size"),
        ("run Hi --device cpu --gpu-memory 1GB", "--gpu-memory"),
    ] {
        let outcome = moonwell().args(words.split(' ')).with_input(b"");
        assert!(outcome.code == Some(2) && outcome.err.contains(&format!("would ignore {flag}")), "{}", outcome.err);
    }
    tiny("Hi --max-new 1").envs([("MOONWELL_THINK", "off"), ("MOONWELL_SEED", "1")]).succeeds();
}

#[test]
fn a_trace_has_every_token_though_a_saved_state_has_them() {
    let (home, trace) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let ask = || run("demo", &format!("--json --max-new 1 --tokens {}", list(&(40..90).collect::<Vec<_>>())));
    let cached = [(); 2].map(|()| ask().env("HOME", home.path()).json()["stats"]["cached_tokens"].take());
    assert_eq!(cached, [0, 50]);
    ask().env("HOME", home.path()).arg("--trace").arg(trace.path()).succeeds();
    let config = crate::support::json(fixture("demo").join("config.json"));
    let top_k = config["text_config"]["num_experts_per_token"].as_u64().unwrap() as usize;
    assert_eq!(json_lines(trace.path())[0]["ids"].as_array().unwrap().len(), 50 * top_k);
}

#[test]
fn a_closed_or_full_output_is_no_success_and_a_closed_log_is_no_failure() {
    let ask =
        |redirection: &str, words| in_shell(&format!("exec \"$@\" {redirection}"), &run("demo", words)).with_input(b"");
    for words in ["--chat Hello!", "--chat Hello! --json"] {
        assert_eq!(ask(">&-", words).code, Some(1));
        assert!(cfg!(not(target_os = "linux")) || ask(">/dev/full", words).code == Some(1));
        let outcome = ask("2>&-", words);
        assert!(outcome.code == Some(0) && !outcome.out.is_empty());
    }
}
