//! A server whose weights come over a bad network, for `MOONWELL_SOAK_SECONDS` or a moment.

use std::fs;
use std::time::{Duration, Instant};

use super::*;
use crate::storage::mock::{Fault, Mock};
use crate::support::mutate::{Dice, duration};
use crate::support::{fixture, skip};

/// Enough for the caches to fill within the first half.
const LEAST_REQUESTS: usize = 600;

#[test]
fn faults_of_storage_give_no_wrong_token_and_leak_nothing() {
    let body = |index: u64| {
        let prompt: Vec<_> = (0..[2, 40][index as usize % 2]).chain([index]).collect();
        json!({"prompt": prompt, "max_tokens": 3, "logprobs": 0, "temperature": 1, "seed": index})
    };
    let sound = Served::start(moonwell().args(["serve", "--state", "off", "--model"]).arg(fixture("k3-tiny")));
    let expected: Vec<_> = (0..60).map(|index| sound.whole(COMPLETIONS, &body(index))["choices"].take()).collect();
    drop(sound);

    // Each cache is too small for what is asked, so all of them keep turning over.
    let (hub, home, mut command) = (Mock::serve(fixture("k3-tiny")), tempfile::tempdir().unwrap(), moonwell());
    command.env("MOONWELL_HOME", home.path()).env("HF_ENDPOINT", hub.endpoint());
    let words = "serve --model owner/model --parallel 3 --context 64 --state-size 2MB --keep-free 0";
    command.args(words.split(' ')).args(["--weight-memory", "1MB", "--cache-size", "1MB"]).env("MOONWELL_TIMEOUT", "1");
    let (server, mut dice) = (Served::start(&mut command), Dice(1));
    let passing = [Fault::Cut, Fault::WrongRange, Fault::Answer(503, &[]), Fault::Expire];
    let faults = [&passing[..], &passing, &[Fault::Stall, Fault::IgnoreRange, Fault::Answer(402, &[])]].concat();
    hub.inject(move |_| if dice.below(150) == 0 { dice.pick(&faults).clone() } else { Fault::None });

    let (began, limit) = (Instant::now(), duration("MOONWELL_SOAK_SECONDS"));
    let (mut dice, mut counts, mut samples) = (Dice(2), [0; 2], Vec::new());
    while limit.map_or(counts[0] + counts[1] < LEAST_REQUESTS, |limit| began.elapsed() < limit) {
        let send = |index| (index, server.send("POST /v1/completions", &[], body(index).to_string().as_bytes()));
        let [leaver, stayers @ ..] = [(); 4].map(|()| send(dice.below(60)));
        std::thread::sleep(Duration::from_millis(dice.below(30)));
        drop(leaver);
        for (index, connection) in stayers {
            let answer = Answer::read(connection);
            counts[usize::from(answer.status != 200)] += 1;
            match answer.status {
                200 => assert_eq!(answer.json()["choices"], expected[index as usize]),
                _ => drop(answer.fails(500, "")),
            }
        }
        hub.requests();
        server.wait_for("requests", 0);
        let descriptors = fs::read_dir(format!("/proc/{}/fd", server.process.child.id())).map(Iterator::count);
        samples.extend(server.resident_kilobytes().zip(descriptors.ok()).map(|(size, open)| [size, open as u64]));
        std::thread::sleep(Duration::from_millis(if limit.is_some() { 500 } else { 0 }));
    }

    if samples.is_empty() {
        return skip("only Linux reports memory and descriptors").unwrap_or(());
    }
    let peaks = |quarter: usize| {
        let samples = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
        [0, 1].map(|kind| samples.iter().map(|sample| sample[kind]).max().unwrap())
    };
    let [first, second, third, last] = [0, 1, 2, 3].map(peaks);
    println!("right and failed: {counts:?}; peak kB and descriptors by quarter: {:?}", [first, second, third, last]);
    assert!(counts[0] > counts[1] && last[0] < second[0] + 3000 && last[1] < second[1] + 8);
}
