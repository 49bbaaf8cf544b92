//! `moonwell score`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Finish, list, moonwell, program};
use crate::support::{TOLERANCE, fixture, tensor, tests_folder};

const TEXT: &str = "Titan is the largest moon of Saturn.\r\n\n  月亮 (the Moon) isn't; 478 + 256 = 734.\n";

struct Folder(tempfile::TempDir);

impl Folder {
    fn with(text: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("text"), text).unwrap();
        Self(folder)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = moonwell();
        command.args(words.split_whitespace()).arg("--model").arg(fixture("k3-tiny"));
        command.env("HOME", self.0.path()).current_dir(self.0.path());
        command
    }

    fn score(&self, words: &str) -> Value {
        self.command(&format!("score text --json {words}")).json()
    }

    /// For each token but the first, a row.
    fn logprobs(&self, file: &str) -> Vec<Vec<f64>> {
        let logits = tensor(&fs::read(self.0.path().join(file)).unwrap(), "logits");
        let rows = logits.chunks(768).map(|row| {
            let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            row.iter().map(|&logit| f64::from(logit) - total).collect()
        });
        rows.collect()
    }
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

fn assert_close(ours: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(ours.len(), expected.len());
    ours.iter().zip(expected).for_each(|(a, b)| assert!((a - b).abs() <= tolerance, "{a} is not {b}"));
}

#[test]
fn each_window_has_the_references_logprobs() {
    let Some(mut python) = std::env::var_os("MOONWELL_OPENAI_SDKS")
        .map_or_else(|| crate::support::skip("numpy is needed"), |_| program("python3"))
    else {
        return;
    };
    let output = Folder::with(TEXT).score("--window 24 --stride 10");
    let tokens: Vec<_> = numbers(&output["tokens"]).into_iter().map(|token| token as u32).collect();
    let script = "import sys, forward, pathlib, numpy
model, tokens, scores = forward.Model(pathlib.Path(sys.argv[1])), eval(sys.argv[2]), []
for start in range(0, len(tokens), 10):
    window = list(tokens[start:start + 24])
    rows = numpy.log(forward.softmax(model.logits(model.embed(window), forward.Trace())))
    scores += [float(rows[at - 1, window[at]]) for at in range(len(scores) + 1 - start, len(window))]
print(scores)";
    python
        .current_dir(tests_folder().join("reference"))
        .args(["-B", "-c", script])
        .arg(fixture("k3-tiny"))
        .arg(list(&tokens));
    let expected = numbers(&python.json());
    assert!(tokens.len() > 44 && output["logprobs"][0].is_null());
    assert_close(&numbers(&output["logprobs"]), &expected, TOLERANCE.into());
    let perplexity = (-expected.iter().sum::<f64>() / expected.len() as f64).exp();
    assert!((output["perplexity"].as_f64().unwrap() / perplexity - 1.0).abs() < TOLERANCE.into());
}

#[test]
fn windows_share_sweeps_and_the_logits_are_whole_however_they_are_cut() {
    let folder = Folder::with(&TEXT.repeat(8));
    let [shared, cut] = ["--logits a", "--logits b --sweep-rows 7"]
        .map(|words| folder.score(&format!("--window 40 --stride 25 {words}")));
    assert!(shared["sweeps"] == 1 && cut["sweeps"].as_u64() > Some(50) && shared["logprobs"] == cut["logprobs"]);
    assert_eq!(folder.logprobs("a"), folder.logprobs("b"));
    let tokens = numbers(&shared["tokens"]);
    let picked: Vec<_> =
        folder.logprobs("a").iter().zip(&tokens[1..]).map(|(row, &token)| row[token as usize]).collect();
    assert_close(&numbers(&shared["logprobs"]), &picked, 1e-4);
}

#[test]
fn a_long_text_has_the_tokens_of_the_whole() {
    let text = ["月亮。\n".repeat(1500), "word  word\n \n".repeat(1400), " ".repeat(900)].concat();
    let folder = Folder::with(&text);
    let whole = folder.command("tokenize").with_input(text.as_bytes()).out;
    assert_eq!(folder.score("--window 64")["tokens"].to_string(), whole.trim());
}

#[test]
fn a_lossy_mode_is_compared_with_the_exact_model() {
    let folder = Folder::with(TEXT);
    folder.command("score text --against int8").fails_with(&["convert"]);
    let refused = folder.command("score text --against approx --device cpu").with_input(b"");
    assert!(refused.code == Some(1) && refused.err.contains("nothing to compare"), "{}", refused.err);
    folder.command("convert --spine int8").succeeds();
    let against = folder.score("--against int8 --logits exact")["against"].take();
    assert_eq!(against["perplexity"], folder.score("--spine int8 --logits lossy")["perplexity"]);
    let rows: Vec<_> = folder.logprobs("exact").into_iter().zip(folder.logprobs("lossy")).collect();
    let likeliest = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let agreed = rows.iter().filter(|(p, q)| likeliest(p) == likeliest(q)).count();
    let divergence: f64 = rows.iter().flat_map(|(p, q)| p.iter().zip(q)).map(|(p, q)| p.exp() * (p - q)).sum();
    assert_eq!(against["top1_agreement"], agreed as f64 / rows.len() as f64);
    let share = against["mean_divergence"].as_f64().unwrap() * rows.len() as f64 / divergence;
    assert!((0.995..1.005).contains(&share), "{share}");
}

#[test]
fn what_cannot_be_scored_is_refused_and_nothing_is_lost() {
    for (text, words, phrase) in [
        ("a", "", "two tokens"),
        ("a\0b", "", "not text"),
        (TEXT, "--window 8 --stride 8", "--stride"),
        (TEXT, "--logits text", "the text itself"),
        (TEXT, "--against approx --approx", "exact model"),
    ] {
        let folder = Folder::with(text);
        folder.command(&format!("score text {words}")).fails_with(&[phrase]);
        assert_eq!(fs::read_to_string(folder.0.path().join("text")).unwrap(), text);
    }
}
