//! One model over several processes, on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Finish, Process, free_port, has_gpu, journals, list, moonwell, png, run, tiny};
use crate::reference::generates_the_reference;
use crate::support::deadline::wait_until;
use crate::support::mutate::{Dice, duration};
use crate::support::{self, Case, fixture};

pub const KEY: (&str, &str) = ("MOONWELL_CLUSTER_KEY", "sixteen or more characters");
/// Seconds, for the tests that wait for it.
const SHORT_PATIENCE: (&str, &str) = ("MOONWELL_TIMEOUT", "3");

pub struct Worker {
    process: Process,
    port: u16,
}

impl Worker {
    /// `command` is `moonwell worker` with any options.
    pub fn start(command: &mut Command, port: u16) -> Self {
        let mut process = Process::spawn(command.arg(format!("--listen=127.0.0.1:{port}")));
        let mut lines = BufReader::new(process.child.stderr.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.contains("waiting at")), "{command:?}");
        std::thread::spawn(move || lines.count());
        Self { process, port }
    }

    fn of(model: &Path, words: &str) -> Self {
        Self::start(&mut worker(model, words), free_port())
    }
}

fn worker(model: &Path, words: &str) -> Command {
    let mut command = moonwell();
    command.arg("worker").arg("--model").arg(model).args(words.split_whitespace()).envs([KEY]);
    command
}

pub fn named(workers: &[Worker]) -> String {
    workers.iter().map(|worker| format!(" --worker 127.0.0.1:{}", worker.port)).collect()
}

/// Of each case of a reference checkpoint.
fn logprobs(preset: &str, options: &str) -> Vec<Value> {
    let mut outputs = generates_the_reference(preset, options);
    outputs.extend(Case::image(preset).zip(support::checkpoint(preset)).map(|(case, folder)| {
        let (image, (shape, pixels)) = (tempfile::NamedTempFile::new().unwrap(), case.pixels());
        std::fs::write(&image, png(shape, pixels)).unwrap();
        let words = format!("--json --max-new {} --tokens {} {options}", case.greedy.len(), list(&case.prompt));
        let output = run(folder, &words).arg("--image").arg(image.path()).envs([KEY]).json();
        assert_eq!(output["tokens"], json!(case.greedy), "{preset}");
        output
    }));
    outputs.into_iter().map(|mut output| output["logprobs"].take()).collect()
}

/// Their shares are unequal, as they have room for so many times `unit` bytes of weights.
fn several_give_the_bits_of_one(preset: &str, unit: u64) {
    let Some(folder) = support::checkpoint(preset) else { return };
    let room = |units| format!("--device cpu --weight-memory {}", units * unit);
    let expected = logprobs(preset, &room(70));
    let workers = [40, 150, 3].map(|units| Worker::of(&folder, &room(units)));
    for count in 1..=3 {
        assert_eq!(logprobs(preset, &(room(70) + &named(&workers[..count]))), expected, "{preset}");
    }
}

/// The worker has the GPU. They are held to the reference too.
fn unlike_devices_repeat_themselves(preset: &str, unit: u64) {
    let Some((folder, ())) = support::checkpoint(preset).zip(has_gpu()) else { return };
    let workers = [Worker::of(&folder, &format!("--gpu 0 --weight-memory {}", 40 * unit))];
    let alone = format!("--device cpu --weight-memory {}", 70 * unit);
    let mixed = logprobs(preset, &(alone.clone() + &named(&workers)));
    assert!(mixed != logprobs(preset, &alone) && mixed == logprobs(preset, &(alone + &named(&workers))), "{preset}");
}

#[test]
fn two_three_and_four_processes_give_the_bits_of_one() {
    for preset in ["k3-tiny", "k31-tiny", "linear-tiny", "demo"] {
        several_give_the_bits_of_one(preset, 10_000);
    }
}

#[test]
fn a_cpu_and_a_gpu_together_generate_the_reference_and_repeat_themselves() {
    unlike_devices_repeat_themselves("k3-tiny", 10_000);
}

#[test]
#[ignore = "takes minutes"]
fn several_processes_run_the_other_small_models() {
    several_give_the_bits_of_one("k3-deep", 1_000_000);
    for (preset, unit) in [("k31-tiny", 10_000), ("linear-tiny", 10_000), ("demo", 10_000), ("k3-deep", 1_000_000)] {
        unlike_devices_repeat_themselves(preset, unit);
    }
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn several_processes_run_the_wide_model() {
    several_give_the_bits_of_one("k3-wide", 30_000_000);
}

#[test]
#[ignore = "needs the 16 GB k3-wide"]
fn a_cpu_and_a_gpu_together_run_the_wide_model() {
    unlike_devices_repeat_themselves("k3-wide", 30_000_000);
}

#[test]
fn two_gpus_give_the_bits_of_one() {
    let Some(()) = has_gpu() else { return };
    let words = format!("--json --max-new 4 --tokens {} --weight-memory 1MB", list(&Case::all("k3-tiny")[1].prompt));
    let reply = |more: &str| tiny(&format!("{words} {more}")).envs([KEY]).json()["logprobs"].take();
    let alone = reply("--gpu 0");
    assert_eq!(reply("--gpu 0 --gpu 0 --gpu-memory 1GB --gpu-memory 2GB"), alone);
    let workers = [Worker::of(&fixture("k3-tiny"), "--gpu 0,0 --weight-memory 2MB")];
    assert_eq!(reply(&format!("--gpu 0{}", named(&workers))), alone);
    tiny("Hi --gpu 99").fails_with(&["no GPU 99", "0 ("]);
    tiny("Hi --gpu 0 --gpu-memory 1GB --gpu-memory 2GB").fails_with(&["once for each --gpu"]);
}

#[test]
fn drafts_scores_and_saved_state_cross_machines() {
    let home = tempfile::tempdir().unwrap();
    let workers = ["1MB", "2MB"].map(|room| Worker::of("demo".as_ref(), &format!("--weight-memory {room}")));
    let ask = |words: &str| {
        let mut command = run("demo", &format!("--json --chat --weight-memory 1MB {words}"));
        command.arg("Repeat after me: the quick brown fox jumps over the lazy dog by the river");
        command.envs([KEY]).env("MOONWELL_HOME", home.path()).json()
    };
    let alone = ask("--draft off --state off");
    let [first, again, by_itself] = [named(&workers), named(&workers), String::new()].map(|words| ask(&words));
    assert!([&first, &again, &by_itself].iter().all(|reply| reply["logprobs"] == alone["logprobs"]));
    assert!(2 * first["stats"]["sweeps"].as_u64().unwrap() < alone["stats"]["sweeps"].as_u64().unwrap(), "{first}");
    assert!([again, by_itself].iter().all(|reply| reply["stats"]["cached_tokens"] == 106));

    let workers = [Worker::of(&fixture("k3-tiny"), "--weight-memory 1MB")];
    let [alone, together] = [String::new(), named(&workers)].map(|workers| {
        let mut scored = moonwell();
        scored.args(format!("score --json --weight-memory 1MB{workers} --model").split(' ')).arg(fixture("k3-tiny"));
        scored.arg(support::tests_folder().join("reference/README.md")).envs([KEY]).json()["perplexity"].take()
    });
    assert!(together == alone && !alone.is_null(), "{alone}");
}

#[test]
fn a_wrong_key_model_or_arithmetic_is_refused_by_name() {
    let workers = [Worker::of(&fixture("k3-tiny"), "")];
    let (words, address) = (format!("Hi --max-new 1{}", named(&workers)), &format!("127.0.0.1:{}", workers[0].port));
    tiny(&words).fails_with(&["set MOONWELL_CLUSTER_KEY"]);
    worker(&fixture("k3-tiny"), "--listen 127.0.0.1:1").env(KEY.0, "short").fails_with(&["16 or more"]);
    worker(&fixture("k3-tiny"), &format!("--listen {address}")).fails_with(&["cannot listen", address]);
    tiny(&words).env(KEY.0, "sixteen or more others").fails_with(&[address, "another MOONWELL_CLUSTER_KEY"]);
    run(fixture("k31-tiny"), &words).envs([KEY]).fails_with(&[address, "another model, k3-tiny"]);
    tiny(&words).arg("--approx").envs([KEY]).fails_with(&[address, "only one has --approx"]);
    tiny(&format!("{words}{}", named(&workers))).envs([KEY]).fails_with(&["twice"]);
    tiny(&format!("Hi --worker 127.0.0.1:{}", free_port())).envs([KEY]).fails_with(&["cannot reach"]);
    for bad in ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:1#iface=lo", "tcp/127.0.0.1:1", ":1"] {
        tiny("Hi --worker").arg(bad).envs([KEY]).fails_with(&["not a host and a port"]);
    }
    tiny(&words).envs([KEY]).succeeds();
    let score = format!("score Cargo.toml --model demo --against int8{}", named(&workers));
    moonwell().args(score.split(' ')).envs([KEY]).fails_with(&["leave out --worker"]);
}

/// Its port, and all that has passed through it.
fn recording_proxy(target: u16) -> (u16, Arc<Mutex<Vec<u8>>>) {
    let (listener, recording) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let (port, own) = (listener.local_addr().unwrap().port(), recording.clone());
    std::thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", target)).unwrap());
        for [from, to] in [[&near, &far], [&far, &near]] {
            let ([mut from, mut to], recording) = ([from, to].map(|end| end.try_clone().unwrap()), own.clone());
            to.set_nodelay(true).unwrap();
            std::thread::spawn(move || {
                let mut bytes = vec![0; 1 << 16];
                while let Ok(len @ 1..) = from.read(&mut bytes) {
                    recording.lock().unwrap().extend(&bytes[..len]);
                    let _ = to.write_all(&bytes[..len]);
                }
            });
        }
    });
    (port, recording)
}

#[test]
fn a_proxy_between_two_machines_sees_no_token_or_activation() {
    let worker = Worker::of(&fixture("k3-tiny"), "--weight-memory 1MB");
    let (port, recording) = recording_proxy(worker.port);
    let prompt = Vec::from_iter(300..500);
    tiny(&format!("--max-new 1 --weight-memory 1MB --worker 127.0.0.1:{port} --tokens {}", list(&prompt)))
        .envs([KEY])
        .succeeds();
    let recording = recording.lock().unwrap();
    // The first activations are embeddings: BF16, each after two bytes of zeros.
    let is_embedding =
        |bytes: &[u8]| bytes.chunks(4).all(|it| it[..2] == [0, 0] && (0x38..0x44).contains(&(it[3] & 0x7f)));
    assert!(recording.len() > 200_000 && !recording.windows(32).any(is_embedding));
    let spellings: [fn(u32) -> Vec<u8>; 3] =
        [|id| id.to_le_bytes().into(), |id| vec![id as u8 | 0x80, (id >> 7) as u8], |id| format!("{id},").into()];
    for ids in spellings.map(|spell| prompt[..4].iter().copied().flat_map(spell).collect::<Vec<_>>()) {
        assert!(!recording.windows(ids.len()).any(|bytes| bytes == ids));
    }
    // A quarter of the bytes of any f32 are few values, which would leave under 7.5 bits in a byte.
    let mut counts = [0f64; 256];
    recording.iter().for_each(|&byte| counts[usize::from(byte)] += 1.0 / recording.len() as f64);
    let bits: f64 = counts.iter().map(|share| -share * share.log2()).sum();
    assert!(bits > 7.95, "{bits}");
}

#[test]
fn a_worker_that_is_stuck_on_its_drive_is_named() {
    let mut slow = worker("demo".as_ref(), "--weight-memory 1 --limit-rate 1kB/s");
    let workers = [Worker::start(slow.envs([SHORT_PATIENCE]), free_port())];
    let outcome =
        run("demo", &format!("Hi --weight-memory 1MB{}", named(&workers))).envs([KEY, SHORT_PATIENCE]).with_input(b"");
    let expected = format!("the worker at 127.0.0.1:{} has been stuck", workers[0].port);
    assert!(outcome.code == Some(1) && outcome.err.contains(&expected), "{}", outcome.err);
}

#[test]
fn an_idle_worker_with_more_patience_is_not_taken_for_stuck() {
    let workers = [Worker::start(worker("demo".as_ref(), "").env(SHORT_PATIENCE.0, "600"), free_port())];
    let words = format!("chat --model demo --no-history --think off{}", named(&workers));
    let mut chat = Process::spawn(moonwell().args(words.split(' ')).envs([KEY, SHORT_PATIENCE]).stdin(Stdio::piped()));
    let mut lines = BufReader::new(chat.child.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(lines.any(|line| line.contains("; also ")));
    std::thread::sleep(Duration::from_secs(4));
    chat.child.stdin.take().unwrap().write_all(b"Hello!\n").unwrap();
    let (errors, outcome) = (lines.collect::<String>(), chat.outcome());
    assert!(outcome.code == Some(0) && !errors.contains("stuck") && !errors.contains("started again"), "{errors}");
}

#[test]
fn kills_and_freezes_give_the_right_tokens_or_name_the_machine() {
    const SLOW: &str = "--weight-memory 0 --limit-rate 100MB/s";
    let start = |port| Worker::start(worker("demo".as_ref(), SLOW).envs([SHORT_PATIENCE]), port);
    let mut workers = [(); 2].map(|()| start(free_port()));
    let ask = |home: &Path, words: &str| {
        let mut command = run("demo", &format!("--json --chat --draft off --max-new 16 --sweep-rows 8 {SLOW}{words}"));
        command.arg("What is 478 + 256?").envs([KEY, SHORT_PATIENCE]).env("MOONWELL_HOME", home);
        command
    };
    let expected = ask(tempfile::tempdir().unwrap().path(), "").json();
    let (words, mut dice, mut resumed) = (named(&workers), Dice(1), 0);
    for fault in 0..if duration("MOONWELL_SOAK_SECONDS").is_some() { 50 } else { 6 } {
        let home = tempfile::tempdir().unwrap();
        let mut leader = Process::spawn(&mut ask(home.path(), &words));
        let mut lines = BufReader::new(leader.child.stderr.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.contains("; also ")), "fault {fault}");
        // In prefill, or after some tokens.
        let tokens = |path| std::fs::read_to_string(path).unwrap_or_default().lines().count();
        let due = if fault % 2 == 0 { 0 } else { 2 + dice.below(6) as usize };
        wait_until("it has tokens", || journals(home.path()).into_iter().map(tokens).sum::<usize>() >= due);
        std::thread::sleep(Duration::from_millis(dice.below(100)));
        let (victim, is_frozen) = ((fault + fault / 6) % 3, fault % 6 >= 3);
        let process = workers.get(victim).map_or(&leader, |worker| &worker.process);
        process.signal(if is_frozen { Signal::STOP } else { Signal::KILL });
        if is_frozen && (victim == 2 || dice.below(2) == 0) {
            std::thread::sleep(Duration::from_millis(dice.below(3000)));
            process.signal(Signal::CONT);
        }

        let (errors, outcome) = (lines.collect::<Vec<_>>().join("\n"), leader.outcome());
        let named =
            workers.get(victim).map_or("the worker at".into(), |it| format!("the worker at 127.0.0.1:{} has", it.port));
        println!("fault {fault}: {:?}, {}", outcome.code, errors.lines().last().unwrap_or_default());
        match outcome.code {
            Some(0) => {
                assert_eq!(serde_json::from_str::<Value>(&outcome.out).unwrap()["logprobs"], expected["logprobs"])
            }
            Some(1) => assert!(errors.contains(&named), "fault {fault}: {errors}"),
            code => assert!(code.is_none() && victim == 2 && !is_frozen, "fault {fault}: {code:?}, {errors}"),
        }
        match workers.get_mut(victim) {
            Some(worker) if is_frozen => worker.process.signal(Signal::CONT),
            Some(worker) => *worker = worker.process.child.wait().map(|_| start(worker.port)).unwrap(),
            None => {}
        }
        let reply = ask(home.path(), &words).json();
        assert_eq!(
            [&reply["tokens"], &reply["logprobs"]],
            [&expected["tokens"], &expected["logprobs"]],
            "fault {fault}"
        );
        resumed += reply["stats"]["resumed_tokens"].as_u64().unwrap();
    }
    assert!(resumed > 0);
}

#[test]
fn plan_forecasts_described_and_real_workers() {
    let plan = |words: &str| moonwell().args(["plan", "--json"]).args(words.split_whitespace()).envs([KEY]).json();
    let laptop = "--ram 64GiB --disk-rate 6.6GB/s";
    let [two, four] = [1, 3].map(|count| plan(&format!("{laptop}{}", " --worker 64GiB@6.6GB/s".repeat(count))));
    let seconds = |plan: &Value| plan["spines"][1]["seconds_per_token"].as_f64().unwrap();
    assert!((3.0..5.0).contains(&(seconds(&plan(laptop)) / seconds(&two))) && seconds(&four) < seconds(&two) / 1.5);
    assert!(
        seconds(&plan(&format!("{laptop} --worker 64GiB@6.6GB/s --worker-link 1Gbit/s:1ms"))) > seconds(&two) + 0.2
    );
    let prefill = |plan: &Value| plan["spines"][1]["prefill_seconds"].as_f64().unwrap();
    let slow =
        |workers| prefill(&plan(&format!("{laptop} --tflops 0.01{}", " --worker 64GiB@6.6GB/s".repeat(workers))));
    // The stages take turns, and the experts' half of the arithmetic is shared.
    assert!((0.7..0.8).contains(&(slow(1) / slow(0))));
    assert_eq!([&two["machines"][0]["layers"], &two["machines"][1]["experts_of_a_layer"]], [47, 448]);
    assert_eq!(plan(&format!("{laptop} --memory 20GB --worker 64GiB@6.6GB/s"))["machines"][0]["layers"], 47);

    let workers = [Worker::of("demo".as_ref(), "")];
    let real = plan(&format!("--model demo{}", named(&workers)));
    assert!(real["link"]["rate"].as_f64() > Some(1e6) && real["machines"][1]["name"] == json!("this one"), "{real}");
    let mut for_k3 = moonwell();
    for_k3
        .args(format!("plan {laptop}{}", named(&workers)).split(' '))
        .envs([KEY])
        .fails_with(&["another model, demo"]);
}
