//! Going on with an interrupted `run`: when it does, when it must not, and what is on disk meanwhile.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{FULL_DRIVE, Finish, Process, edit_bytes, in_shell, is_private, journals, moonwell, run};
use crate::support::deadline::wait_until;
use crate::support::{copy_of, files_under, fixture};

const SLOW: &str = "--weight-memory 0 --limit-rate 100MB/s --draft off";

fn sum(home: &Path, words: &str) -> Command {
    let mut command = run("demo", &format!("--json --chat {words}"));
    command.arg("What is 478 + 256?").env("MOONWELL_HOME", home);
    command
}

fn lines(home: &Path) -> usize {
    journals(home).iter().map(|path| fs::read_to_string(path).unwrap_or_default().lines().count()).sum()
}

fn interrupt(command: &mut Command, home: &Path, tokens: usize, signal: Signal) -> (Option<i32>, Value) {
    let process = Process::spawn(command);
    wait_until("it has tokens", || lines(home) >= tokens);
    process.signal(signal);
    let outcome = process.outcome();
    (outcome.code, serde_json::from_str(&outcome.out).unwrap_or_default())
}

fn paused(words: &str, tokens: usize) -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    interrupt(&mut sum(home.path(), &format!("{SLOW} {words}")), home.path(), tokens, Signal::KILL);
    home
}

fn resumed(reply: &Value) -> usize {
    reply["stats"]["resumed_tokens"].as_u64().unwrap() as usize
}

fn output(reply: &Value) -> [&Value; 4] {
    ["tokens", "logprobs", "text", "reasoning"].map(|key| &reply[key])
}

#[test]
fn json_is_printed_on_every_signal_but_one_that_nohup_ignores() {
    crate::harness::let_signals_through();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1] {
        let home = tempfile::tempdir().unwrap();
        let (code, printed) = interrupt(&mut sum(home.path(), SLOW), home.path(), 2, signal);
        assert!(code == Some(128 + signal.as_raw()) && printed["finish_reason"] == "cancelled", "{code:?} {printed}");
        assert_eq!(printed["tokens"].as_array().unwrap().len(), lines(home.path()));
    }
    let home = tempfile::tempdir().unwrap();
    let mut ignoring = in_shell("trap '' HUP; exec \"$@\"", &sum(home.path(), &format!("{SLOW} --max-new 12")));
    assert_eq!(interrupt(&mut ignoring, home.path(), 2, Signal::HUP).0, Some(0));
}

#[test]
fn only_the_same_request_goes_on_and_only_once() {
    let home = paused("--temperature 1 --seed 5", 5);
    let (home, kept) = (home.path(), lines(home.path()));
    assert!(is_private(&journals(home)[0]) && is_private(journals(home)[0].parent().unwrap()));
    moonwell().args("convert --model demo --spine int8".split(' ')).env("MOONWELL_HOME", home).succeeds();
    for other in ["--seed 6", "--spine int8", "--top-p 0.9", "--max-new 150", "--think low", "--state memory"] {
        assert_eq!(resumed(&sum(home, &format!("--temperature 1 {other}")).json()), 0, "{other}");
    }
    let outcome = sum(home, "--temperature 1").succeeds();
    let [first, second] = [serde_json::from_str(&outcome.out).unwrap(), sum(home, "--temperature 1 --seed 5").json()];
    assert!(outcome.err.contains("seed 5") && outcome.err.contains("going on"), "{}", outcome.err);
    assert!((resumed(&first), resumed(&second)) == (kept, 0) && output(&first) == output(&second));
    assert!(journals(home).is_empty());
}

#[test]
fn going_on_costs_one_prefill_also_under_a_schema_and_a_budget() {
    let schema = tempfile::NamedTempFile::new().unwrap();
    let sum_first = json!({"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]});
    fs::write(&schema, sum_first.to_string()).unwrap();
    let words = format!("--think-budget 6 --max-new 40 --schema {}", schema.path().display());
    for tokens in [3, 8, 16] {
        let home = paused(&words, tokens);
        let [again, unbroken] = [(); 2].map(|()| sum(home.path(), &format!("{words} --draft off")).json());
        assert!(resumed(&again) >= tokens && output(&again) == output(&unbroken), "{again}");
        let made = again["tokens"].as_array().unwrap().len() - resumed(&again);
        assert!(again["stats"]["sweeps"].as_u64() <= Some(made as u64), "{again}");
    }
}

#[test]
fn a_torn_or_damaged_journal_costs_only_its_tail() {
    let home = paused("--max-new 40", 12);
    let unbroken = sum(home.path(), "--max-new 40 --state off").json();
    let whole = fs::read(&journals(home.path())[0]).unwrap();
    let ends: Vec<_> = (0..whole.len()).filter(|&at| whole[at] == b'\n').collect();
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(Damage, usize); 5] = [
        (&|bytes| bytes.truncate(ends[9] - 3), 9),
        (&|bytes| bytes[ends[4] + 22] ^= 1, 5),
        (&|bytes| drop(bytes.drain(ends[2]..ends[3])), 3),
        (&|bytes| bytes.extend([0; 4096]), ends.len()),
        (&|bytes| bytes.fill(0xff), 0),
    ];
    for (damage, sound) in damages {
        let copy = copy_of(home.path());
        edit_bytes(&journals(copy.path())[0], damage);
        let again = sum(copy.path(), "--max-new 40").json();
        assert!(resumed(&again) == sound && output(&again) == output(&unbroken) && journals(copy.path()).is_empty());
    }
}

#[test]
fn a_journal_expires_and_goes_with_the_saved_states() {
    let home = paused("--max-new 30", 3);
    let old = copy_of(home.path());
    let long_ago = SystemTime::now() - Duration::from_hours(8 * 24);
    File::open(&journals(old.path())[0]).unwrap().set_modified(long_ago).unwrap();
    sum(old.path(), "--max-new 1").succeeds();
    let remove = |words: &str| moonwell().args(words.split(' ')).env("MOONWELL_HOME", home.path()).succeeds();
    remove(&format!("remove --states --model {}", fixture("k3-tiny").display()));
    assert!(journals(old.path()).is_empty() && !journals(home.path()).is_empty());
    remove("remove --states --model demo");
    assert!(journals(home.path()).is_empty());
}

#[test]
fn a_full_drive_costs_no_reply_and_replays_none() {
    let home = tempfile::tempdir().unwrap();
    let outcome = in_shell(FULL_DRIVE, &sum(home.path(), "")).succeeds();
    assert!(outcome.out.contains("734") && outcome.err.matches("will not outlast").count() == 1, "{}", outcome.err);
    assert!(journals(home.path()).is_empty());
}

#[test]
fn what_stays_off_the_disk_has_no_journal_there() {
    for words in ["run --chat --state memory", "run --chat --state off", "chat --no-history"] {
        let (home, question) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&question, "What is 478 + 256?").unwrap();
        let mut command = moonwell();
        command.args(format!("{words} --model demo {SLOW}").split(' ')).env("MOONWELL_HOME", home.path());
        let mut process = Process::spawn(command.stdin(question.reopen().unwrap()));
        let mut said = std::io::Read::bytes(std::io::BufReader::new(process.child.stderr.as_mut().unwrap()));
        let mut text = Vec::new();
        while !text.ends_with(b"carry") {
            text.push(said.next().unwrap().unwrap());
        }
        assert!(files_under(home.path()).is_empty(), "{words}");
    }
}

#[test]
fn a_long_prefill_is_saved_part_way() {
    let prompt: Vec<u32> = (0..600).map(|index| 97 + index * 7 % 26).collect();
    let folder = tempfile::tempdir().unwrap();
    let line = json!({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": prompt, "max_tokens": 1}});
    fs::write(folder.path().join("in"), line.to_string()).unwrap();
    for words in
        [format!("run --json --max-new 1 --tokens {}", crate::harness::list(&prompt)), "batch in -o out".into()]
    {
        let home = tempfile::tempdir().unwrap();
        let command = |more: &str| {
            let mut command = moonwell();
            command.args(format!("{words} --model demo --sweep-rows 40 {more}").split_whitespace());
            command.env("MOONWELL_HOME", home.path()).current_dir(folder.path());
            command
        };
        let process = Process::spawn(&mut command(SLOW));
        wait_until("it has saved", || {
            files_under(&home.path().join("states")).iter().any(|file| file.to_string_lossy().contains("/files/"))
        });
        drop(process);
        let printed = command("").succeeds().out + &fs::read_to_string(folder.path().join("out")).unwrap_or_default();
        let cached = printed.split_once("\"cached_tokens\":").unwrap().1.split([',', '}']).next().unwrap();
        assert!((40..600).contains(&cached.parse().unwrap()), "{printed}");
    }
}

#[test]
fn a_smaller_context_leaves_the_journal_as_it_is() {
    let home = paused("--temperature 1 --seed 1", 20);
    let kept = lines(home.path());
    let prompt = sum(home.path(), "--max-new 0").json()["prompt_tokens"].as_array().unwrap().len();
    let outcome = sum(home.path(), &format!("--temperature 1 --seed 1 --context {}", prompt + 5)).succeeds();
    assert!(outcome.err.contains("a larger --context goes on"), "{}", outcome.err);
    assert_eq!(resumed(&sum(home.path(), "--temperature 1 --seed 1").json()), kept);
}
