//! Every command that answers, killed again and again, against the same left alone.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::harness::{Finish, journals, tiny_stopping_at};

const QUESTION: &str = "What is 478 + 256?";
const TOKENS: usize = 130;
const KILLS_EACH: usize = 13;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Run,
    Batch,
    Chat,
    Serve,
}

/// One reply, with a store of its own.
struct Trial<'a> {
    way: Way,
    model: &'a Path,
    temperature: u32,
    seed: Option<u64>,
    home: TempDir,
    has_begun: bool,
    response: String,
}

impl Trial<'_> {
    fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn command(&self, name: &str, is_slow: bool) -> Command {
        let mut command = moonwell();
        command.env("MOONWELL_HOME", self.home.path()).args([name, "--model"]).arg(self.model);
        command.args(["--temperature", &self.temperature.to_string()]);
        command.args(["--weight-memory", "0", "--limit-rate", "150MB/s"].into_iter().filter(|_| is_slow));
        if matches!(self.way, Way::Run | Way::Chat) {
            command.args(["--max-new", &TOKENS.to_string()]).args(self.seed.map(|seed| format!("--seed={seed}")));
        }
        command
    }

    fn serve(&mut self, is_slow: bool) -> Served {
        let server = Served::start(&mut self.command("serve", is_slow));
        if !std::mem::replace(&mut self.has_begun, true) {
            let body = json!({"input": QUESTION, "background": true, "seed": self.seed, "max_output_tokens": TOKENS});
            self.response =
                server.whole(RESPONSES, &with(body, json!({"top_logprobs": 1})))["id"].as_str().unwrap().into();
        }
        server
    }

    fn start(&mut self, is_slow: bool) -> Process {
        let body = ask(QUESTION, json!({"seed": self.seed, "max_tokens": TOKENS, "logprobs": true}));
        let (mut command, input) = match self.way {
            Way::Serve => return self.serve(is_slow).process,
            Way::Run => (self.command("run", is_slow), QUESTION.into()),
            Way::Batch => {
                (self.command("batch", is_slow), json!({"custom_id": "a", "url": CHAT, "body": body}).to_string())
            }
            Way::Chat => (self.command("chat", is_slow), if self.has_begun { "" } else { QUESTION }.into()),
        };
        match self.way {
            Way::Run => command.args(["--chat", "--json"]),
            Way::Batch => command.args(["-", "--output"]).arg(self.file("results")),
            _ => command.args(self.has_begun.then_some("--resume")),
        };
        self.has_begun = true;
        let mut process = Process::spawn(command.stdin(Stdio::piped()));
        process.child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        process
    }

    /// The whole reply, and how many of its tokens the last start said that it took up.
    fn finish(&mut self) -> (Value, Option<usize>) {
        if self.way == Way::Serve {
            let server = self.serve(false);
            let frames = server.request(&format!("GET {RESPONSES}/{}?stream=true", self.response), &[], b"").frames();
            let mut response = frames.last().unwrap()["response"].clone();
            let [resumed, made] = ["resumed_tokens_total", "generated_tokens_total"].map(|name| server.metric(name));
            assert!(resumed == 0 || response["usage"]["output_tokens"] == resumed + made, "{response}");
            let parts = response["output"].as_array_mut().unwrap().iter_mut().map(|item| item["content"].take());
            return (parts.collect(), Some(resumed as usize));
        }
        let outcome = self.start(false).outcome();
        assert_eq!(outcome.code, Some(0), "{}", outcome.err);
        let said =
            outcome.err.split_once("interrupted after ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        match self.way {
            Way::Run => (["tokens", "logprobs", "text"].map(|key| parse(&outcome.out)[key].take()).into(), said),
            Way::Batch => {
                let mut result = parse(&fs::read_to_string(self.file("results")).unwrap());
                (result["response"]["body"]["choices"].take(), None)
            }
            _ => {
                let save = format!("/save {}", self.file("chat.md").display());
                assert_eq!(self.command("chat", false).arg("--resume").with_input(save.as_bytes()).code, Some(0));
                (fs::read_to_string(self.file("chat.md")).unwrap().into(), said)
            }
        }
    }

    /// Its seed, and its whole lines.
    fn journal(&self) -> Option<(u64, String)> {
        let path = journals(self.home.path()).pop()?;
        let seed = u64::from_str_radix(path.file_name()?.to_str()?.split('-').nth(1)?, 16).ok()?;
        let text = fs::read_to_string(path).ok()?;
        Some((seed, text[..text.rfind('\n')? + 1].into()))
    }
}

/// Returns how many kills met a reply under way.
fn kill_and_finish(mut trial: Trial, most: usize, dice: &mut u64) -> usize {
    let (mut kept, mut seed, mut kills) = (String::new(), None, 0);
    while kills < most && kept.lines().count() < TOKENS / 2 {
        *dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let roll = (*dice >> 33) as usize;
        let (mut process, mut was_seen) = (trial.start(true), false);
        wait_until("the reply has grown", || {
            let lines = trial.journal().map(|(_, text)| text.lines().count());
            was_seen |= lines.is_some();
            lines.map_or(was_seen, |lines| lines > kept.lines().count() + roll % 3) || process.has_exited()
        });
        std::thread::sleep(Duration::from_micros(roll as u64 % 20_000));
        // In a chat, Ctrl-C ends a reply on purpose.
        let gentle = [Signal::TERM, Signal::HUP, if trial.way == Way::Chat { Signal::TERM } else { Signal::INT }];
        if !process.has_exited() {
            process.signal(gentle.get(roll / 3 % 6).copied().unwrap_or(Signal::KILL));
        }
        let printed = process.outcome().out;
        let Some((own_seed, text)) = trial.journal() else {
            // So slow a test that the reply has ended.
            return kills;
        };
        assert!(text.starts_with(&kept) && own_seed == *seed.get_or_insert(own_seed), "{:?} began again", trial.way);
        if let Ok(json) = serde_json::from_str::<Value>(&printed) {
            assert!(json["tokens"].as_array().unwrap().len() <= text.lines().count(), "a token was lost");
        }
        (kept, kills) = (text, kills + 1);
    }
    let (reply, resumed) = trial.finish();
    assert!(resumed.is_none_or(|resumed| resumed == kept.lines().count()) && trial.journal().is_none());
    let seed = seed.filter(|_| trial.temperature > 0);
    let mut unbroken = Trial { seed, home: tempfile::tempdir().unwrap(), has_begun: false, ..trial };
    assert_eq!(reply, unbroken.finish().0, "{:?}", unbroken.way);
    kills
}

fn survives_kills(way: Way) {
    crate::harness::let_signals_through();
    let (random, mut dice) = (tiny_stopping_at(&[]), way as u64);
    // The trained model has drafts that are kept, and the random one has much to draw from.
    for (model, temperature) in [("demo".as_ref(), 0), (random.path(), 1)] {
        let mut kills = 0;
        while kills < KILLS_EACH {
            let home = tempfile::tempdir().unwrap();
            let trial = Trial { way, model, temperature, seed: None, home, has_begun: false, response: String::new() };
            kills += kill_and_finish(trial, KILLS_EACH - kills, &mut dice);
        }
    }
}

#[test]
fn run_gives_the_unbroken_reply() {
    survives_kills(Way::Run);
}

#[test]
fn batch_gives_the_unbroken_reply() {
    survives_kills(Way::Batch);
}

#[test]
fn chat_gives_the_unbroken_reply() {
    survives_kills(Way::Chat);
}

#[test]
fn serve_gives_the_unbroken_reply() {
    survives_kills(Way::Serve);
}
