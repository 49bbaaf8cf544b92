//! Saved state, from the command line.

use crate::harness::{Finish, list, moonwell, run};
use crate::support::{files_under, fixture};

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
fn k31_has_state_and_spines_of_its_own() {
    let (home, prompt) = (tempfile::tempdir().unwrap(), list(&(40..110).collect::<Vec<_>>()));
    let ask = |preset, words: &str| {
        let mut command = run(fixture(preset), &format!("--json --state disk --max-new 3 --tokens {prompt}{words}"));
        let output = command.env("MOONWELL_HOME", home.path()).json();
        (output["stats"]["cached_tokens"].as_u64().unwrap(), output["logprobs"].clone())
    };
    let convert = |preset| {
        moonwell().args(["convert", "--model"]).arg(fixture(preset)).env("MOONWELL_HOME", home.path()).succeeds();
    };
    let cold = run(fixture("k31-tiny"), &format!("--json --max-new 3 --tokens {prompt},5")).json()["logprobs"].take();
    ask("k3-tiny", "");
    convert("k3-tiny");
    run(fixture("k31-tiny"), "Hi --spine packed").env("MOONWELL_HOME", home.path()).fails_with(&["has not been built"]);
    assert_eq!(ask("k31-tiny", "").0, 0);
    assert_eq!(ask("k31-tiny", ",5"), (70, cold.clone()));
    convert("k31-tiny");
    assert_eq!(ask("k31-tiny", ",5 --spine packed"), (0, cold));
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
