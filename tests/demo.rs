//! What a newcomer meets: the built-in model, and `chat` through a real terminal.

use std::process::Command;

use crate::harness::{Finish, moonwell};
use crate::support::fixture;
use crate::terminal::Terminal;

fn newcomer(home: &tempfile::TempDir, words: &[&str]) -> Command {
    let mut command = moonwell();
    command.env("HOME", home.path()).args(words);
    command
}

#[test]
fn the_first_command_thinks_and_answers_and_says_what_it_is() {
    let home = tempfile::tempdir().unwrap();
    let question = ["run", "--chat", "What are the three largest moons of Saturn?"];
    let outcome = newcomer(&home, &question).succeeds();
    assert_eq!(outcome.out, "The three largest moons of Saturn are Titan, Rhea and Iapetus.\n");
    let notice = outcome.err.lines().next().unwrap();
    assert!(
        notice.contains("not K3") && notice.contains("moonwell pull") && outcome.err.contains("Thinking: "),
        "{}",
        outcome.err
    );
    let states = home.path().join(".moonwell/states");
    assert!(crate::support::files_under(home.path()).iter().all(|file| file.starts_with(&states)));

    assert_eq!(newcomer(&home, &question).arg("--json").json()["model"], "demo");
    assert!(!newcomer(&home, &question).args(["--model", "demo"]).succeeds().err.contains("moonwell pull"));
    let other = newcomer(&home, &["run", "--chat", "Who wrote Hamlet?", "--think", "off"]).succeeds().out;
    assert!(other.contains("tiny demonstration model, not Kimi K3"), "{other}");
}

#[test]
fn a_model_that_has_gone_missing_is_never_replaced_by_the_demo() {
    let (home, drive) = (tempfile::tempdir().unwrap(), crate::harness::copy_of_tiny());
    newcomer(&home, &["run", "Hi"]).env("MOONWELL_HOME", home.path().join("unplugged")).fails_with(&["missing"]);
    newcomer(&home, &["use", "--model"]).arg(drive.path()).succeeds();
    drop(drive);
    newcomer(&home, &["run", "Hi"]).fails_with(&["drive is connected"]);
}

#[test]
fn chat_edits_remembers_and_takes_a_paste() {
    let home = tempfile::tempdir().unwrap();
    let mut terminal = Terminal::open(newcomer(&home, &["chat"]));
    // The Left key twice, and a digit between the others.
    terminal.ask("What is 12 + 35\x1b[D\x1b[D4\r", "12 + 435 = 447");
    assert!(terminal.is_dim("Thinking:") && !terminal.is_dim("12 + 435 = 447"));
    terminal.ask("Now subtract 50 from that.\r", "447 - 50 = 397");
    terminal.ask("never sent\x03", "never sent");
    terminal.ask(
        "\x1b[200~Repeat this text: Good morning.\rGood night.\x1b[201~\r",
        "copy the text.\n\nGood morning.\nGood night.",
    );
    terminal.ask("What is the capital of Peru?\r", "The capital of Peru is Lima.");
    terminal.ask("And Kenya?\r", "The capital of Kenya is Nairobi.");
    terminal.ask("\x04", "");
    // On macOS, a program cannot exit until its terminal has been read.
    while terminal.advance() {}
    assert!(terminal.process.child.wait().unwrap().success());

    let mut terminal = Terminal::open(newcomer(&home, &["chat"]));
    terminal.ask("\x1b[A\x1b[A\r", "The capital of Peru is Lima.");
}

#[test]
fn ctrl_c_ends_the_reply_and_not_the_conversation() {
    let home = tempfile::tempdir().unwrap();
    let mut terminal = Terminal::open(newcomer(&home, &["chat", "--weight-memory", "0", "--limit-rate", "150MB/s"]));
    terminal.ask("What is the capital of Peru?\r", "The capital of Peru is Lima.");
    for (sum, working) in [("1 + 2\r", "I need 1"), ("3 + 4\r", "I need 3")] {
        terminal.ask(sum, working);
        terminal.type_in("\x03");
    }
    terminal.ask("What is the capital of Chile?\r", "The capital of Chile is Santiago.");
    terminal.ask("/exit\r", "");
    let screen = terminal.last_screen();
    assert!(screen.matches("interrupted").count() == 2 && !screen.contains("which gives"), "{screen}");
}

#[test]
fn a_turn_prefills_only_what_is_new() {
    let said =
        moonwell().args(["chat", "--profile"]).with_input(b"What is the capital of Peru?\nAnd Kenya?\n/new\nHello!\n");
    let counts = said.err.lines().filter_map(|line| line.strip_prefix("moonwell: prefilled ")?.strip_suffix(" tokens"));
    let counts: Vec<[usize; 2]> = counts
        .map(|text| <[&str; 2]>::from(text.split_once(" of the prompt's ").unwrap()).map(|n| n.parse().unwrap()))
        .collect();
    let second = r#"{"messages": [{"role": "user", "content": "And Kenya?"}], "reasoning_effort": "none"}"#;
    let new = moonwell().args(["tokenize", "--chat"]).with_input(second.as_bytes()).out.split(',').count();
    // The last reply's stop token was sampled, and never run. A new chat still starts with the same system message.
    assert!(
        counts[0][0] == counts[0][1] && counts[1][0] == new + 1 && (1..counts[2][1] / 2).contains(&counts[2][0]),
        "{counts:?} {new}"
    );
    assert!(said.out.contains("Nairobi"));
    let too_long =
        moonwell().args(["chat", "--context", "20", "--model"]).arg(fixture("k3-tiny")).with_input(b"Hello\n");
    assert!(too_long.code == Some(1) && too_long.err.contains("--context"));
}
