//! `remove` deletes nothing unasked, and nothing that is not moonwell's.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Finish, Process, list, moonwell};
use crate::storage::mock::Mock;
use crate::support::deadline::wait_until;
use crate::support::{files_under, fixture};

fn at(home: &TempDir, words: &str, model: &str) -> Command {
    let mut command = moonwell();
    command.env("MOONWELL_HOME", home.path()).args(words.split(' ')).args(["--model", model]);
    command
}

#[test]
fn it_asks_first_and_takes_only_the_models_own_files_and_states() {
    let (home, model) = (tempfile::tempdir().unwrap(), Mock::serve(fixture("k3-tiny")).plain());
    let saving = format!("run --max-new 1 --tokens {}", list(&[7; 40]));
    at(&home, &saving, "demo").succeeds();
    let others = files_under(&home.path().join("states/files"));
    ["pull --stream", "convert", &format!("{saving} --keep-free 0")]
        .iter()
        .for_each(|words| drop(at(&home, words, &model).succeeds()));
    assert!(files_under(&home.path().join("states/files")).len() > others.len());

    let store = fs::read_dir(home.path().join("models")).unwrap().next().unwrap().unwrap().path();
    let mut notes = ["notes.txt", "checkpoint/notes.txt", "cache/notes.txt"].map(|name| store.join(name));
    notes.iter().for_each(|note| fs::write(note, "mine").unwrap());
    let before = files_under(home.path());
    for words in ["remove", "remove --spines", "remove --cache"] {
        at(&home, words, &model).fails_with(&["deletes", "--yes"]);
    }
    assert_eq!(files_under(home.path()), before);

    assert!(at(&home, "remove --yes", &model).succeeds().err.contains("did not write"));
    notes.sort();
    assert_eq!(files_under(&store), notes);
    assert_eq!(files_under(&home.path().join("states/files")), others);
    assert!(["spines", "seen"].iter().all(|folder| files_under(&home.path().join(folder)).is_empty()));
}

#[test]
fn it_leaves_alone_what_is_being_pulled_or_converted() {
    let model = Mock::serve(fixture("k3-tiny")).plain();
    for (words, folder, removal) in
        [("pull --full", "drives.json", "remove --yes"), ("convert", "files/packed", "remove --spines --yes")]
    {
        let home = tempfile::tempdir().unwrap();
        at(&home, if words == "convert" { "pull --full" } else { "use" }, &model).succeeds();
        let count = || files_under(home.path()).iter().filter(|file| file.to_string_lossy().contains(folder)).count();
        let before = count();
        let _working = Process::spawn(&mut at(&home, &format!("{words} --limit-rate 20kB/s"), &model));
        wait_until("it has begun", || count() > before);
        at(&home, removal, &model).fails_with(&["another moonwell"]);
    }
}

#[test]
fn states_on_an_unplugged_drive_do_not_pass_for_removed() {
    let mut command = moonwell();
    command.env("MOONWELL_HOME", "/unplugged/moonwell").args(["remove", "--states", "--yes"]);
    command.fails_with(&["is missing", "connect its drive"]);
}
