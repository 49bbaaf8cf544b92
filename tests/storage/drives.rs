//! One model over several drives.

use std::time::Duration;

use serde_json::json;

use super::faults::on_a_small_drive;
use super::*;
use crate::harness::{Process, edit_json, in_shell, journals, run};
use crate::support::checkpoint;
use crate::support::deadline::wait_until;

fn drive() -> TempDir {
    tempfile::Builder::new().prefix("Mon disque é ").tempdir().unwrap()
}

impl User {
    fn pull(&self, words: &str, flag: &str, drives: &[&TempDir]) -> Command {
        let mut command = self.command(&format!("pull {words}"));
        command.args(drives.iter().flat_map(|drive| [flag.as_ref(), drive.path().as_os_str()]));
        command
    }

    fn root_on(&self, drive: &TempDir) -> PathBuf {
        drive.path().join("models").join(self.store().file_name().unwrap())
    }

    /// The folders are all on one real drive, so this gives them rates that differ.
    fn set_rates(&self, rates: &[(&TempDir, u64)]) {
        let spines = files_under(&self.home.path().join(".moonwell/spines"));
        for file in
            spines.into_iter().filter(|file| file.ends_with("drives.json")).chain([self.store().join("drives.json")])
        {
            edit_json(&file, |listing| {
                for own in listing["drives"].as_array_mut().unwrap() {
                    let rate =
                        rates.iter().find(|(drive, _)| own["folder"] == json!(drive.path().canonicalize().unwrap()));
                    own["rate"] = rate.map_or(own["rate"].clone(), |(_, rate)| json!(rate));
                }
            });
        }
    }

    fn is_sound(&self) {
        let said = self.command("verify").env("HF_HUB_OFFLINE", "1").succeeds().out;
        assert!(said.contains("13 of the files match their published sha256") && !said.contains("repaired"), "{said}");
    }
}

fn bytes_under(folder: &Path) -> u64 {
    files_under(folder).iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[test]
fn drives_are_added_and_dropped_with_one_copy_and_no_second_download() {
    let (user, [a, b, c]) = (User::new(), [(); 3].map(|()| drive()));
    user.pull("--model owner/model --spine packed", "--to", &[&a, &b]).succeeds();
    let size = bytes_under(&fixture("k3-tiny"));
    let holds_one_copy = |drives: &[&TempDir]| {
        let held: Vec<_> = drives.iter().map(|drive| bytes_under(&user.root_on(drive))).collect();
        assert!(held.iter().sum::<u64>() < size * 101 / 100 && held.iter().all(|own| *own > size / 5), "{held:?}");
        assert!(drives.iter().all(|drive| bytes_under(&drive.path().join("spines")) > 0));
        assert!(user.run("").is_right().contains("packed spine"));
        user.run("--spine bf16").is_right();
        user.is_sound();
    };
    assert!(asked(&user.hub.requests()) >= size && bytes_under(&user.store()) < size / 50);
    holds_one_copy(&[&a, &b]);
    gives_the_reference(|words| user.command(words));
    assert!(!user.command("pull").succeeds().err.contains("to move"));

    assert!(user.pull("", "--to", &[&c]).env("HF_HUB_OFFLINE", "1").succeeds().err.contains("to move"));
    holds_one_copy(&[&a, &b, &c]);
    let drives = user.status()["drives"].take();
    assert!(
        (0..3).all(|at| drives[at]["rate"].as_u64() > Some(0) && drives[at]["share"].as_f64() > Some(0.3)),
        "{drives}"
    );

    let refused = user.pull("", "--drop", &[&a]).with_input(b"");
    assert!(refused.code == Some(1) && refused.err.contains("add --yes"), "{}", refused.err);
    user.pull("--yes", "--drop", &[&drive()]).fails_with(&["has nothing of"]);
    user.pull("--yes", "--drop", &[&a, &b]).succeeds();
    assert!(files_under(a.path()).is_empty() && files_under(b.path()).is_empty());
    assert_published(&[user.root_on(&c).join("checkpoint")]);
    holds_one_copy(&[&c]);
    assert_eq!(asked(&user.hub.requests()), 0);

    user.pull("", "--to", &[&a]).succeeds();
    user.command("remove --yes").succeeds();
    assert!([a.path(), c.path(), user.home.path()].iter().all(|folder| files_under(folder).is_empty()));
}

#[test]
fn a_streaming_install_is_spread_and_moved_too() {
    let (user, [a, b]) = (User::new(), [(); 2].map(|()| drive()));
    user.pull("--stream --model owner/model", "--to", &[&a]).succeeds();
    let (before, _) = (user.status()["pulled"].take(), user.hub.requests());
    user.pull("--stream", "--to", &[&b]).succeeds();
    assert!([&a, &b].iter().all(|drive| !files_under(&user.root_on(drive).join("pieces")).is_empty()));
    user.pull("--stream --yes", "--drop", &[&a]).succeeds();
    assert!(files_under(a.path()).is_empty() && user.status()["pulled"] == before && asked(&user.hub.requests()) == 0);
    user.run("").is_right();
}

#[test]
fn each_drive_is_read_by_its_speed_and_the_bits_are_the_folders() {
    let Some(folder) = checkpoint("k3-deep") else { return };
    let (user, [a, b, c]) = (User::new(), [(); 3].map(|()| drive()));
    let cases = Case::all("k3-deep");
    let words =
        |case: &Case| format!("--json --state off --tokens {} --max-new {}", list(&case.prompt), case.greedy.len());
    let expected: Vec<_> = cases.iter().map(|case| run(&folder, &words(case)).json()["logprobs"].take()).collect();
    user.pull("--spine bf16", "--to", &[&a]).arg("--model").arg(&folder).succeeds();
    for (rates, spine) in
        [(&[(&a, 1)][..], "bf16"), (&[(&a, 700), (&b, 300)], "bf16"), (&[(&a, 500), (&b, 200), (&c, 300)], "packed")]
    {
        user.pull("--spine bf16", "--to", &[rates[rates.len() - 1].0]).succeeds();
        user.set_rates(rates);
        user.command(&format!("pull --spine {spine}")).succeeds();
        for (case, expected) in cases.iter().zip(&expected) {
            let output = user.command(&format!("run {}", words(case))).json();
            assert!(
                output["logprobs"] == *expected && output["tokens"] == json!(case.greedy) && output["spine"] == spine
            );
            let read = |drive: &TempDir| {
                output["stats"]["bytes_by_drive"][drive.path().canonicalize().unwrap().to_str().unwrap()]
                    .as_f64()
                    .unwrap()
            };
            let [all_read, all_rates] =
                [rates.iter().map(|own| read(own.0)).sum(), rates.iter().map(|own| own.1 as f64).sum::<f64>()];
            for (drive, rate) in rates {
                let ratio = read(drive) / all_read / (*rate as f64 / all_rates);
                println!("{}, {} drives: {ratio:.3} of its share", case.name, rates.len());
                assert!((0.9..1.1).contains(&ratio), "{ratio} of its share, on {} drives", rates.len());
            }
        }
    }
}

#[test]
fn a_hundred_kills_during_a_rebalance_lose_nothing() {
    let (user, [a, b], mut dice, mut kills) = (User::new(), [(); 2].map(|()| drive()), Dice(3), 0);
    user.command("pull --model owner/model --spine packed").succeeds();
    user.hub.requests();
    let home = user.home.path().join(".moonwell");
    let changes = [
        ("--to", a.path()),
        ("--to", b.path()),
        ("--drop", &home),
        ("--drop", a.path()),
        ("--to", &home),
        ("--drop", b.path()),
    ];
    for (flag, folder) in changes.iter().cycle() {
        loop {
            let mut pull = Process::spawn(user.command("pull --yes").arg(flag).arg(folder));
            let mut said = std::io::BufRead::lines(std::io::BufReader::new(pull.child.stderr.take().unwrap()));
            // Its work begins with this line.
            let is_under_way = said.any(|line| line.unwrap().contains("pulling"));
            std::thread::sleep(Duration::from_micros(dice.below(2) * dice.below(150_000) + dice.below(30_000)));
            pull.child.kill().unwrap();
            // A kill may come once the drive has been let go.
            if pull.outcome().code == Some(0) || !is_under_way {
                break;
            }
            kills += 1;
            let status = user.status();
            assert_eq!(status["pulled"], status["total"]);
            assert!(!user.run(["", "--spine bf16"][kills % 2]).is_right().contains("warning"));
        }
        let drives = user.status()["drives"].take();
        let folder = json!(folder.canonicalize().unwrap());
        assert_eq!(drives.as_array().unwrap().iter().any(|own| own["folder"] == folder), *flag == "--to");
        if kills >= 100 && drives.as_array().unwrap().len() == 1 && user.store().join("checkpoint").join(THIRD).exists()
        {
            break;
        }
    }
    user.is_sound();
    assert_published(&[user.store().join("checkpoint")]);
    assert_eq!(asked(&user.hub.requests()), 0);
}

#[test]
fn a_drive_is_given_what_it_has_room_for_and_may_fill_meanwhile() {
    let user = User::new();
    let script = format!(
        "mkdir b; mount -t tmpfs -o size=700k other b; $0 pull --model owner/model; export MOONWELL_YES=1
        $0 pull --to b; $0 status --json; $0 pull --drop .moonwell && exit 1; $0 pull --drop b
        (until [ -d b/models/*/strips -o -e stop ]; do :; done; until [ -e stop ]; do cat /dev/zero >> b/filler || :; done) 2>/dev/null &
        $0 pull --to b || :; touch stop; wait; $0 {SHORT_RUN}; rm -f b/filler; $0 pull; $0 verify"
    );
    let Some(text) = on_a_small_drive(&user, &script) else { return };
    let mut json = text.lines().filter(|line| line.starts_with('{'));
    let status: Value = serde_json::from_str(json.next().unwrap()).unwrap();
    assert!((0.1..0.25).contains(&status["models"][0]["drives"][1]["share"].as_f64().unwrap()), "{status}");
    assert_right(json.next().unwrap());
    assert!(text.contains("13 of the files match their published sha256") && !text.contains("repaired"), "{text}");

    // A write that fails part-way through the first shard.
    let (user, [a, b]) = (User::new(), [(); 2].map(|()| drive()));
    user.pull("--model owner/model", "--to", &[&a, &b]).succeeds();
    let outcome =
        in_shell("trap '' XFSZ; ulimit -f 100; exec \"$@\"", &user.pull("--yes", "--drop", &[&a])).with_input(b"");
    assert!(outcome.code == Some(1) && outcome.err.contains("cannot write"), "{}", outcome.err);
    user.is_sound();
}

#[test]
fn a_drive_that_is_unplugged_in_a_reply_is_named_and_is_given_up_only_on_request() {
    let (user, [a, b]) = (User::new(), [(); 2].map(|()| drive()));
    user.pull("--model owner/model --spine packed", "--to", &[&a, &b]).succeeds();
    user.hub.requests();
    let words = "--json --tokens 72,266 --max-new 40 --weight-memory 0 --draft off";
    let reply = Process::spawn(&mut user.command(&format!("run {words} --limit-rate 5MB/s")));
    let lines = || {
        journals(&user.home.path().join(".moonwell"))
            .iter()
            .flat_map(fs::read_to_string)
            .map(|own| own.lines().count())
            .sum::<usize>()
    };
    wait_until("it has made some tokens", || lines() > 2);
    let away = a.path().with_extension("unplugged");
    fs::rename(&a, &away).unwrap();
    let outcome = reply.outcome();
    let names_it =
        |said: &str| said.contains("is missing") && said.contains(a.path().file_name().unwrap().to_str().unwrap());
    assert!(outcome.code == Some(1) && names_it(&outcome.err), "{}", outcome.err);
    for mut command in [user.command("pull --yes"), user.command("status"), user.pull("", "--drop", &[&a])] {
        let outcome = command.with_input(b"");
        assert!(outcome.code == Some(1) && names_it(&outcome.err), "{}", outcome.err);
    }

    fs::rename(&away, &a).unwrap();
    let resumed = user.command(&format!("run {words}")).json();
    assert!(
        resumed["stats"]["resumed_tokens"].as_u64() > Some(1) && resumed["logprobs"] == tiny(words).json()["logprobs"]
    );
    assert!(user.hub.requests().is_empty());

    fs::remove_dir_all(&a).unwrap();
    user.pull("--yes", "--drop", &[&a]).succeeds();
    assert_published(&[user.root_on(&b).join("checkpoint")]);
    assert!(user.run("").is_right().contains("packed spine"));
}

#[test]
fn a_damaged_strip_or_second_copy_gives_no_wrong_token_and_is_repaired() {
    let (user, [a, b]) = (User::new(), [(); 2].map(|()| drive()));
    user.pull("--model owner/model --spine packed", "--to", &[&a, &b]).succeeds();
    files_under(&a.path().join("spines"))
        .iter()
        .filter(|file| file.to_str().unwrap().contains(THIRD))
        .for_each(|file| flip(file, |_| 20));
    assert!(user.run("").env("HF_HUB_OFFLINE", "1").is_right().contains("damaged copy"));

    for (folder, mends_itself) in [("strips", true), ("sums", false)] {
        for drive in [&a, &b] {
            let files = files_under(&user.root_on(drive).join(folder));
            flip(files.iter().find(|file| file.to_str().unwrap().contains(THIRD)).unwrap(), |len| len - 1);
        }
        if mends_itself {
            user.run("--spine bf16").is_right();
        }
        assert!(user.command("verify").succeeds().out.contains("repaired"), "{folder}");
        user.is_sound();
    }
}

#[test]
fn a_folder_is_copied_and_may_then_go() {
    let (user, folder, drive) = (User::new(), copy_of_tiny(), drive());
    assert!(user.pull("", "--to", &[&drive]).arg("--model").arg(folder.path()).succeeds().err.contains("to copy"));
    drop(folder);
    assert_published(&[user.root_on(&drive).join("checkpoint")]);
    assert!(!user.run("").is_right().contains("warning"));
    user.pull("", "--to", &[&self::drive()]).succeeds();
    assert!(user.hub.requests().is_empty());
}

#[test]
fn removing_a_folder_keeps_its_copy_and_says_how_to_delete_that() {
    let (user, folder, drive) = (User::new(), copy_of_tiny(), drive());
    user.pull("", "--to", &[&drive]).arg("--model").arg(folder.path()).succeeds();
    let copy = moonwell_storage::address_of_copy(&folder.path().canonicalize().unwrap());
    let advice = format!("`moonwell remove --model '{copy}'` deletes");
    user.command("remove --yes --model").arg(folder.path()).fails_with(&[&advice]);
    assert_published(&[user.root_on(&drive).join("checkpoint")]);
    user.command("remove --yes --model").arg(copy).succeeds();
    assert!(files_under(drive.path()).is_empty());
}

#[test]
fn a_colleagues_store_is_a_model_and_is_only_read() {
    let (colleague, [a, b]) = (User::new(), [(); 2].map(|()| drive()));
    colleague.pull("--model owner/model", "--to", &[&a]).succeeds();
    User::new().run("--model").arg(a.path()).is_right();
    colleague.pull("", "--to", &[&b]).succeeds();
    User::new().run("--model").arg(a.path()).fails_with(&["one of several drives"]);

    let home = colleague.home.path().join(".moonwell");
    let state = || {
        let files = [&home, a.path(), b.path()].into_iter().flat_map(files_under);
        files.map(|file| (file.metadata().unwrap().modified().unwrap(), file)).collect::<Vec<_>>()
    };
    let (before, user, own) = (state(), User::new(), drive());
    user.run("--model").arg(&home).is_right();
    user.run("--model").arg(colleague.store()).is_right();
    user.pull("", "--to", &[&own]).arg("--model").arg(&home).succeeds();
    assert_published(&[user.root_on(&own).join("checkpoint")]);
    user.is_sound();
    assert!(state() == before && user.hub.requests().is_empty());
}

#[test]
fn a_drive_that_comes_back_under_another_name_is_taken_over_with_no_source_but_not_by_another_store_unasked() {
    let (user, [a, b, renamed]) = (User::new(), [(); 3].map(|()| drive()));
    user.pull("--model owner/model --spine packed", "--to", &[&a, &b]).succeeds();
    let before = files_under(a.path());
    let other_home = tempfile::tempdir().unwrap();
    let mut other = user.pull("--model owner/model", "--to", &[&a, &renamed]);
    other.env("HOME", other_home.path()).fails_with(&["already has", "any other store", "--yes"]);
    assert_eq!(files_under(a.path()), before);

    fs::rename(&b, &renamed).unwrap();
    let offline = |mut command: Command| command.env("HF_HUB_OFFLINE", "1").with_input(b"");
    assert_eq!(offline(user.pull("--yes", "--drop", &[&b])).code, Some(1));
    let outcome = offline(user.pull("--yes", "--to", &[&renamed]));
    assert!(outcome.code == Some(0) && outcome.err.contains(": 0 B to download"), "{}", outcome.err);
    user.is_sound();

    let strip = files_under(&user.root_on(&a).join("strips")).remove(0);
    let away = a.path().join("away");
    fs::rename(&strip, &away).unwrap();
    assert!(offline(user.command("verify")).out.contains("is not in the store"));
    fs::rename(&away, &strip).unwrap();

    // Back on one drive, that is a model by itself.
    assert_eq!(offline(user.pull("--yes", "--drop", &[&renamed])).code, Some(0));
    assert_eq!(
        run(a.path(), "--json --tokens 72,266 --max-new 2").json()["logprobs"],
        tiny("--json --tokens 72,266 --max-new 2").json()["logprobs"]
    );
}
