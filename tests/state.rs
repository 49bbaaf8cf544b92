//! Saved state and drafts, from the command line.

use serde_json::Value;

use crate::harness::{Finish, list, moonwell, run};
use crate::support::files_under;

#[test]
fn a_later_run_goes_on_from_saved_state_until_that_is_removed() {
    let (home, prompt) = (tempfile::tempdir().unwrap(), list(&(40..110).collect::<Vec<_>>()));
    let ask = |words: &str| {
        let output = run("demo", &format!("--json --max-new 2 --tokens {prompt}{words}"))
            .env("MOONWELL_HOME", home.path())
            .json();
        (output["stats"]["cached_tokens"].as_u64().unwrap(), output["logprobs"].clone())
    };
    let (_, cold) = ask(",5 --state memory");
    assert_eq!(files_under(home.path()).len(), 0);
    assert_eq!(ask(" --state disk").0, 0);
    assert_eq!([ask(",5 --state disk"), ask(",5 --state off")], [(70, cold.clone()), (0, cold.clone())]);
    moonwell().args(["remove", "--states"]).env("MOONWELL_HOME", home.path()).succeeds();
    assert_eq!(ask(",5 --state disk"), (0, cold));
}

#[test]
fn a_chat_with_no_history_saves_state_only_if_told_to() {
    let writes = |options: &[&str]| {
        let home = tempfile::tempdir().unwrap();
        let mut command = moonwell();
        command.args(["chat", "--model", "demo", "--max-new", "1"]).args(options);
        command.env("MOONWELL_HOME", home.path());
        let outcome = command.with_input(format!("{}\n", "What is the capital of Peru? ".repeat(6)).as_bytes());
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        !files_under(home.path()).is_empty()
    };
    assert!(writes(&[]));
    assert!(!writes(&["--no-history"]));
    assert!(writes(&["--no-history", "--state", "disk"]));
}

#[test]
fn drafts_save_sweeps_and_change_no_bit() {
    let ask = |words: &str| {
        run("demo", &format!("--json --chat --think off --weight-memory 0 {words}"))
            .arg("Repeat after me: the quick brown fox jumps over the lazy dog by the river")
            .json()
    };
    let sweeps = |output: &Value| output["stats"]["sweeps"].as_u64().unwrap();
    for sampling in ["", "--temperature 0.7 --seed 3"] {
        let [drafted, plain] = ["ngram", "off"].map(|draft| ask(&format!("{sampling} --draft {draft}")));
        assert!(drafted["logprobs"] == plain["logprobs"] && drafted["tokens"] == plain["tokens"]);
        assert!(sweeps(&drafted) < sweeps(&plain) && plain["stats"]["drafted_tokens"] == 0, "{drafted}");
    }
}
