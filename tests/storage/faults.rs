//! Whatever goes wrong, the end is the right output or a clear error.

use std::sync::mpsc;
use std::time::Duration;

use super::mock::Fault;
use super::*;
use crate::harness::{Process, in_shell};
use crate::support::skip;

/// A fault for about one in `rarity` of the requests for bytes.
fn sprinkle(user: &User, seed: u64, rarity: u64, faults: Vec<Fault>) {
    let mut dice = Dice(seed);
    user.hub.inject(move |request| match request.range.is_some() && dice.below(rarity) == 0 {
        true => faults[dice.below(faults.len() as u64) as usize].clone(),
        false => Fault::None,
    });
}

#[test]
fn passing_faults_are_ridden_out() {
    for seed in 0..4 {
        let user = User::new();
        let faults = [Fault::Cut, Fault::Cut, Fault::Stall, Fault::WrongRange, Fault::Answer(503, &[])];
        sprinkle(
            &user,
            seed,
            30,
            [&faults[..], &[Fault::Answer(429, &[("RateLimit", "\"resolvers\";r=0;t=0")])]].concat(),
        );
        let model = if seed % 2 == 0 { "owner/model".into() } else { user.hub.plain() };
        user.run("--model").arg(&model).env("MOONWELL_TIMEOUT", "1").is_right();
        user.command("pull --full --model").arg(&model).env("MOONWELL_TIMEOUT", "1").succeeds();
        assert_published(&[user.store().join("checkpoint")]);
    }
}

#[test]
fn any_mix_of_faults_ends_rightly_or_clearly_and_spoils_nothing() {
    for seed in 10..22 {
        let user = User::new();
        let faults = vec![Fault::Cut, Fault::IgnoreRange, Fault::WrongRange, Fault::Expire, Fault::Answer(402, &[])];
        sprinkle(&user, seed, 40 + 30 * (seed % 4), faults);
        let outcome = user.run("--model owner/model").with_input(b"");
        match outcome.code {
            Some(0) => assert_right(&outcome.out),
            code => {
                let is_clear =
                    ["allowance", "does not serve ranges", "denies access"].iter().any(|why| outcome.err.contains(why));
                assert!(
                    code == Some(1) && outcome.out.is_empty() && is_clear && !outcome.err.contains("secret"),
                    "{}",
                    outcome.err
                );
            }
        }
        user.hub.inject(|_| Fault::None);
        user.run("--model owner/model").is_right();
    }
}

#[test]
fn lasting_faults_are_named_and_nothing_of_them_is_kept() {
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    for (fault, phrase) in [
        (Fault::IgnoreRange, "does not serve ranges"),
        (Fault::WrongRange, "other bytes"),
        (Fault::Expire, "denies access"),
        (Fault::Answer(429, &[]), "limiting the rate"),
        (Fault::Answer(402, &[]), "allowance"),
    ] {
        user.hub.inject(move |request| if request.is_cdn { fault.clone() } else { Fault::None });
        let outcome = user.run("").env("MOONWELL_TIMEOUT", "1").with_input(b"");
        assert!(outcome.code == Some(1) && outcome.err.contains(phrase), "{phrase}: {}", outcome.err);
        assert_eq!(user.status()["cached"], 0);
    }
}

#[test]
fn a_range_that_stalls_is_resumed_at_an_address_signed_anew() {
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    let (sender, stalled) = mpsc::channel();
    let mut sender = Some(sender);
    user.hub.inject(move |request| match sender.take_if(|_| request.is_cdn) {
        Some(sender) => sender.send(request.clone()).map(|()| Fault::StallThenExpire).unwrap(),
        None => Fault::None,
    });
    user.run("").env("MOONWELL_TIMEOUT", "1").is_right();
    let (stalled, requests) = (stalled.try_recv().unwrap(), user.hub.requests());
    let rest = stalled.range.clone().map(|range| range.start.midpoint(range.end)..range.end);
    assert!(
        requests
            .iter()
            .any(|later| (&later.path, &later.range) == (&stalled.path, &rest) && later.query != stalled.query)
    );
    assert!(!user.command("verify").succeeds().out.contains("repaired"));
}

#[test]
fn a_hundred_kills_during_pull_lose_and_corrupt_nothing() {
    let (mut dice, mut kills) = (Dice(7), 0);
    while kills < 100 {
        let (user, mut held) = (User::new(), 0);
        loop {
            // After some number of requests, and a little longer, so that kills land in assembly too.
            let (mut left, (sender, moment)) = (dice.below(60), mpsc::channel());
            user.hub.inject(move |_| {
                left = left.checked_sub(1).unwrap_or_else(|| sender.send(()).map_or(0, |()| u64::MAX));
                Fault::None
            });
            let mut pull = Process::spawn(&mut user.command("pull --full --model owner/model"));
            while moment.recv_timeout(Duration::from_millis(5)).is_err() && !pull.has_exited() {}
            std::thread::sleep(Duration::from_micros(dice.below(8000)));
            pull.child.kill().unwrap();
            let outcome = pull.outcome();
            assert!(!outcome.err.contains("warning"), "a piece was damaged");
            if let Some(code) = outcome.code {
                assert_eq!(code, 0, "{}", outcome.err);
                break;
            }
            assert!(kills < 1000, "the pull never ends");
            kills += 1;
            // A kill may come before there is any store.
            let now = user.command("status --json").json()["models"][0]["pulled"].as_u64().unwrap_or(0);
            assert!(now >= std::mem::replace(&mut held, now));
        }
        assert_published(&[user.store().join("checkpoint")]);
        assert!(files_under(&user.store().join("pieces")).is_empty());
        assert!(files_under(&user.store().join("tmp")).iter().all(|draft| draft.metadata().unwrap().len() == 0));
    }
}

#[test]
fn runs_and_pulls_share_a_store() {
    let user = User::new();
    let commands = ["pull --full --limit-rate 3MB/s", SHORT_RUN, "pull --full", SHORT_RUN];
    let outcomes = std::thread::scope(|scope| {
        let user = &user;
        let start = |words| scope.spawn(move || user.command(words).args(["--model", "owner/model"]).with_input(b""));
        commands.map(start).map(|thread| thread.join().unwrap())
    });
    for (words, outcome) in commands.iter().zip(outcomes) {
        match *words {
            SHORT_RUN => assert_right(&outcome.out),
            _ => assert!(
                outcome.code == Some(0) || outcome.err.contains("another moonwell is pulling"),
                "{}",
                outcome.err
            ),
        }
    }
    assert_published(&[user.store().join("checkpoint")]);
    assert!(!user.command("verify").succeeds().out.contains("repaired"));
}

/// Runs a shell script whose `$HOME` is a drive of 6 MB, and in which `$0` is the binary.
pub fn on_a_small_drive(user: &User, script: &str) -> Option<String> {
    let mount = "mount -t tmpfs -o size=6000k small \"$HOME\"";
    let shell = |script: &str| {
        let mut command = user.command("");
        command.env_remove("MOONWELL_KEEP_FREE").env("SCRIPT", script);
        in_shell(r#"exec unshare --map-root-user --mount sh -ec "$SCRIPT" "$@""#, &command).with_input(b"")
    };
    if shell(mount).code != Some(0) {
        return skip("a small drive needs unshare, and leave to mount a tmpfs");
    }
    let outcome = shell(&format!("{mount}; cd; exec 2>&1; {script}"));
    assert_eq!(outcome.code, Some(0), "{}", outcome.out);
    Some(outcome.out)
}

#[test]
fn a_full_disk_stops_a_pull_but_not_a_run_and_loses_nothing() {
    let user = User::new();
    let script = format!(
        "$0 use --model owner/model
        (until [ -n \"$(ls .moonwell/models/*/checkpoint)\" ]; do sleep 0.01; done; while cat /dev/zero >> filler || [ ! -e stop ]; do sleep 0.01; done) 2>/dev/null &
        $0 pull --full --limit-rate 1MB/s && exit 1
        $0 {SHORT_RUN} --keep-free 0; touch stop; wait; rm filler; $0 pull --full; $0 verify"
    );
    let Some(text) = on_a_small_drive(&user, &script) else { return };
    assert!(text.contains("No space left") && text.contains("free some space") && !text.contains("repaired"), "{text}");
    assert_right(text.lines().find(|line| line.starts_with('{')).unwrap());
    assert!(text.contains("13 of the files match their published sha256"), "{text}");
}

#[test]
fn the_cache_leaves_a_tenth_of_the_drive_free_and_gives_way_to_a_pull() {
    let user = User::new();
    let free = "df --output=avail -B1 . | tail -1";
    let script = format!(
        "$0 pull --stream --model owner/model; head -c $(($({free}) - 900000)) /dev/zero > filler
        $0 {SHORT_RUN} > /dev/null; echo free $({free}); $0 status --json
        head -c 240000 /dev/zero >> filler; echo free $({free}); $0 pull; $0 pull --layers 1 --dry-run --json
        $0 pull --layers 1 --full; $0 status --json"
    );
    let Some(text) = on_a_small_drive(&user, &script) else { return };
    let free: Vec<u64> = text.lines().filter_map(|line| line.strip_prefix("free ")?.parse().ok()).collect();
    let json: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!((614_400 - 32_768..700_000).contains(&free[0]) && json[0]["models"][0]["cached"] != 0, "{text}");
    assert!(
        text.contains("the full install does not fit") && json[1]["full"]["space"].as_u64() > Some(free[1]),
        "{text}"
    );
    let held =
        |status: &Value| ["pulled", "cached"].iter().flat_map(|field| status["models"][0][field].as_u64()).sum::<u64>();
    assert!(
        held(&json[2]) < held(&json[0]) + json[1]["full"]["download"].as_u64().unwrap(),
        "some was evicted: {text}"
    );
}

#[test]
fn a_key_with_a_stray_character_is_named() {
    for key in ["ｉｄ", "i\u{1b}d", "i\nd"] {
        let keys =
            [("AWS_ACCESS_KEY_ID", key), ("AWS_SECRET_ACCESS_KEY", "s"), ("AWS_ENDPOINT_URL", "http://127.0.0.1:1")];
        User::new().run("--model s3://bucket/k3").envs(keys).fails_with(&["AWS_ACCESS_KEY_ID", "copy it again"]);
    }
}
