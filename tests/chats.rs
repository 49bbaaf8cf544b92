//! `moonwell chat`: its commands, and the chats that it saves.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::{Finish, Outcome, Process, edit_bytes, is_private, moonwell, png, tiny_stopping_at};
use crate::support::deadline::wait_until;
use crate::support::{copy_of, files_under, fixture};

fn chat(home: &Path, words: &str) -> Command {
    let mut command = moonwell();
    command.arg("chat").args(words.split_whitespace()).env("MOONWELL_HOME", home).current_dir(home);
    command
}

fn say(home: &Path, words: &str, lines: &str) -> Outcome {
    let outcome = chat(home, words).with_input(lines.as_bytes());
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    outcome
}

fn ids(home: &Path) -> Vec<String> {
    say(home, "--list", "").out.lines().map(|line| line[..8].into()).collect()
}

#[test]
fn a_chat_goes_on_with_its_turns_and_settings() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path();
    chat(home, "--resume").with_input(b"").err.split_once("no chat to resume").unwrap();
    say(home, "", "/think off\n");
    assert!(ids(home).is_empty());
    say(home, "", "/think off\nWhat is the capital of Peru?\n");
    say(home, "", "Hello!\n");
    let (listed, peru) = (say(home, "--list", "").out, ids(home).remove(1));
    assert!(listed.lines().last().unwrap().ends_with("What is the capital of Peru?"), "{listed}");
    assert!(is_private(&home.join("chats").join(&peru)));

    let outcome = say(home, &format!("--resume {peru}"), "And Kenya?\n/save 'a chat.md'\n/save a\\ chat.md");
    assert!(
        outcome.out == "The capital of Kenya is Nairobi.\n" && !outcome.err.contains("Thinking"),
        "{}",
        outcome.err
    );
    let saved = fs::read_to_string(home.join("a chat.md")).unwrap();
    assert!(
        saved.starts_with("## User\n\nWhat is the capital of Peru?\n\n## Assistant\n\nThe capital of Peru is Lima.")
    );
    assert!(say(home, "--resume --think low", "/think\n").err.contains("thinking is low") && ids(home)[0] == peru);

    let refused = chat(home, "--resume").with_input(b"/save a chat.md");
    assert!(refused.code == Some(1) && refused.err.contains("is there already"));
    assert_eq!(fs::read_to_string(home.join("a chat.md")).unwrap(), saved);
}

#[test]
fn an_unknown_command_is_not_sent_and_a_path_is() {
    let home = tempfile::tempdir().unwrap();
    let outcome = say(home.path(), "--max-new 1", "/sav x\n//sav y\n/etc/hosts is what?\n/save chat.md\n");
    let saved = fs::read_to_string(home.path().join("chat.md")).unwrap();
    let sent: Vec<_> = saved.lines().filter(|line| line.starts_with('/')).collect();
    assert!(sent == ["/sav y", "/etc/hosts is what?"] && outcome.err.contains("/sav is no command"), "{saved}");
}

#[test]
fn retry_draws_again_and_an_image_lasts() {
    let (folder, model) = (tempfile::tempdir().unwrap(), tiny_stopping_at(&[]));
    let home = folder.path();
    fs::write(home.join("red.png"), png([28, 28, 3], [255, 0, 0].repeat(28 * 28))).unwrap();
    moonwell().args(["use", "--model"]).arg(model.path()).env("MOONWELL_HOME", home).succeeds();
    let words = |more: &str| format!("--max-new 12 --think off --temperature 1 {more}");
    let [first, second] = ["--seed 1", "--seed 2"].map(|seed| {
        let mut run = moonwell();
        run.args(["run", "--chat", "--image", "red.png", "Hi"]).args(words(seed).split(' ')).current_dir(home);
        run.env("MOONWELL_HOME", home).succeeds().out
    });
    assert_ne!(first, second);
    assert_eq!(say(home, &words("--seed 1"), "/image red.png\nHi\n").out, first);
    fs::remove_file(home.join("red.png")).unwrap();
    assert_eq!(say(home, &words("--resume"), "/retry\n/save chat.md\n").out, second);
    assert_eq!(fs::read_to_string(home.join("chat.md")).unwrap().matches("## Assistant").count(), 1);
    let missing = chat(home, &words("")).with_input(b"/image red.png\nHi\n");
    assert!(missing.code == Some(1) && missing.out.is_empty() && missing.err.contains("red.png"));
}

#[test]
fn a_chat_has_one_writer_and_damage_is_never_written_over() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path();
    let mut open = Process::spawn(chat(home, "--think off").stdin(Stdio::piped()));
    open.child.stdin.as_mut().unwrap().write_all(b"What is the capital of Peru?\nHello!\n/save done\n").unwrap();
    wait_until("it has answered", || home.join("done").exists());
    chat(home, "--resume --model demo").fails_with(&["open in another moonwell"]);
    drop(open);

    let path = files_under(&home.join("chats")).remove(0);
    edit_bytes(&path, |bytes| *bytes = String::from_utf8_lossy(bytes).replacen("Hello!", "Hallo!", 1).into());
    let damaged = fs::read(&path).unwrap();
    let outcome = say(home, "--resume", "And Kenya?\n");
    assert!(outcome.out.contains("Nairobi") && outcome.err.contains("is damaged") && ids(home).len() == 2);
    assert_eq!(fs::read(&path).unwrap(), damaged);
}

#[test]
fn the_first_format_of_a_chat_and_of_a_journal_goes_on() {
    let home = copy_of(&fixture("logs-1"));
    let outcome = say(home.path(), "--resume", "/save chat.md");
    assert!(outcome.err.contains("interrupted after") && outcome.out == "478 + 256 = 734\n", "{}", outcome.err);
    assert!(fs::read_to_string(home.path().join("chat.md")).unwrap().contains("The capital of Peru is Lima."));
}

#[test]
fn a_context_that_is_too_small_takes_no_turn_away() {
    let home = copy_of(&fixture("logs-1"));
    let saved = || fs::read(files_under(&home.path().join("chats")).remove(0)).unwrap();
    for lines in ["", "/retry"] {
        let before = saved();
        assert_eq!(chat(home.path(), "--resume --context 40").with_input(lines.as_bytes()).code, Some(1));
        assert_eq!(saved(), before);
        say(home.path(), "--resume", "");
    }
}
