//! `pull`, and looking after what it has stored.

use std::fs;

use super::mock::Fault;
use super::*;

#[test]
fn streaming_and_then_pulling_everything_fetches_no_byte_twice() {
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    user.hub.requests();
    assert!(user.run("").is_right().contains("is local"));
    let status = user.status();
    let [total, pulled, cached] = ["total", "pulled", "cached"].map(|field| status[field].as_u64().unwrap());
    assert!(cached > 0 && asked(&user.hub.requests()) == cached, "only experts are fetched after a pull");

    assert_eq!(user.command("pull --dry-run --json").json()["full"]["download"], total - pulled - cached);
    user.command("pull --full").succeeds();
    assert_eq!(asked(&user.hub.requests()), total - pulled - cached);
    assert_published(&[user.store().join("checkpoint")]);
    assert!(["pieces", "cache", "tmp"].iter().all(|folder| files_under(&user.store().join(folder)).is_empty()));

    gives_the_reference(|words| user.command(words));
    assert!(!user.run("").is_right().contains("is local"));
    assert!(user.command("verify").succeeds().out.contains("13 of the files match their published sha256"));
    assert!(user.hub.requests().is_empty() && user.command("status").succeeds().out.contains("complete"));
    user.run("--model").arg(user.store().join("checkpoint")).is_right();
}

#[test]
fn a_bare_pull_picks_by_free_space_and_a_dry_run_only_counts() {
    let folder = inflated(15_000_000_000_000);
    let user = User::with_hub(folder.path());
    let table = user.command("pull --dry-run --model owner/model").succeeds().out;
    assert!(table.contains("15.00 TB") && table.contains("free "), "{table}");
    assert!(user.command("status --json").json()["default"].is_null());
    let outcome = user.command("pull --model owner/model").with_input(b"");
    assert!(
        outcome.code == Some(1) && outcome.err.contains("--to DIR") && outcome.err.contains(" bytes)"),
        "{}",
        outcome.err
    );
    user.command("pull --model owner/model --layers 5-9").fails_with(&["from 0 to 8"]);

    let user = User::new();
    user.command("pull --model owner/model").succeeds();
    assert_published(&[user.store().join("checkpoint")]);
}

#[test]
fn the_store_extends_onto_another_drive() {
    let (user, drive) = (User::new(), tempfile::Builder::new().prefix("Mon disque é ").tempdir().unwrap());
    user.command("pull --model owner/model --layers 1-3,5").succeeds();
    user.run("").is_right();
    let (status, _) = (user.status(), user.hub.requests());
    user.command("pull --full --to").arg(drive.path()).succeeds();
    let [total, pulled, cached] = ["total", "pulled", "cached"].map(|field| status[field].as_u64().unwrap());
    // The run kept only the 12 bytes that it used of three layers' `A_log`, and a block is checked whole.
    assert_eq!(asked(&user.hub.requests()), total - pulled - cached + 3 * 12);
    let there = drive.path().join("models").join(user.store().file_name().unwrap());
    assert!([&there, &user.store()].iter().all(|root| files_under(&root.join("strips")).len() >= 10));
    user.run("").is_right();

    fs::rename(&there, drive.path().join("unplugged")).unwrap();
    user.run("").fails_with(&["missing", "connect its drive"]);
    fs::rename(drive.path().join("unplugged"), &there).unwrap();
    assert!(user.hub.requests().is_empty());
    user.command("remove --yes").succeeds();
    assert!(files_under(drive.path()).is_empty() && files_under(user.home.path()).is_empty());
}

#[test]
fn the_store_needs_no_links_and_ignores_what_macos_leaves_on_exfat() {
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    user.run("").is_right();
    let status = user.status();
    for file in files_under(user.home.path()) {
        let metadata = file.symlink_metadata().unwrap();
        assert!(metadata.is_file() && std::os::unix::fs::MetadataExt::nlink(&metadata) == 1);
        for path in file.ancestors().take_while(|path| *path != user.home.path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            assert!(!name.contains([':', '*', '?', '"', '<', '>', '|', '\\']) && !name.ends_with('.'), "{name}");
            fs::write(path.with_file_name(format!("._{name}")), [5; 4096]).unwrap();
        }
    }
    assert_eq!(user.status(), status);
    user.run("--cache-size 50kB").is_right();
    ["verify", "pull --full", "verify", "remove --yes"].iter().for_each(|words| drop(user.command(words).succeeds()));
}

#[test]
fn use_remembers_a_model_and_its_mirrors_from_anywhere() {
    let (user, halves) = (User::new(), [part_of_tiny(|index| index < 7), part_of_tiny(|index| index >= 7)]);
    user.command("use --model .").current_dir(halves[0].path()).fails_with(&["lacks"]);
    user.command("use --model . --mirror").arg(halves[1].path()).current_dir(halves[0].path()).succeeds();
    user.run("").is_right();
    assert_eq!(user.files_but_checksums().len(), 1);
    user.run("").env("MOONWELL_HOME", user.home.path().join("unplugged")).fails_with(&["unplugged", "missing"]);
}

#[test]
fn a_store_of_a_later_format_is_refused() {
    let user = User::new();
    user.command("use --model owner/model").succeeds();
    crate::harness::edit_json(&user.store().join("model.json"), |model| model["version"] = 2.into());
    user.run("").fails_with(&["format 2", "upgrade"]);
}

#[test]
fn a_flipped_stored_byte_is_caught_on_reading_and_repaired_by_verify() {
    let mut dice = Dice(1);
    for (install, folder) in [("stream", "pieces"), ("stream", "cache"), ("full", "checkpoint"), ("full", "sums")] {
        let user = User::new();
        user.command(&format!("pull --{install} --model owner/model")).succeeds();
        user.run("").is_right();
        let mut damage = || {
            let mut files = files_under(&user.store().join(folder));
            files.retain(|file| file.to_str().unwrap().contains(THIRD));
            let largest = files.iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
            flip(largest, |len| len - 1 - dice.below(len.min(3000) as u64) as usize);
        };
        damage();
        let outcome = user.run("").env("HF_HUB_OFFLINE", "1").with_input(b"");
        assert!(outcome.code == Some(1) && outcome.err.contains("checksums"), "{folder}: {}", outcome.err);
        // Every copy is held to the sums, so none can stand in while they are what is damaged.
        if folder != "sums" {
            user.run("").is_right();
        }
        user.command("verify").succeeds();
        user.run("").is_right();
        damage();
        assert!(user.command("verify").succeeds().out.contains("repaired"), "{folder}");
        assert!(!user.command("verify").succeeds().out.contains("repaired"), "{folder}");
        user.command("pull --full").succeeds();
        assert_published(&[user.store().join("checkpoint")]);
    }
}

#[test]
fn wrong_bytes_from_the_server_never_become_a_shard() {
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    user.hub.inject(|request| if request.is_cdn && request.file() == THIRD { Fault::Flip } else { Fault::None });
    let outcome = user.command("pull --full").with_input(b"");
    assert!(outcome.code == Some(1) && outcome.err.contains("published sha256"), "{}", outcome.err);
    assert!(!user.store().join("checkpoint").join(THIRD).exists());
    user.hub.inject(|_| Fault::None);
    user.command("pull --full").succeeds();
    assert_published(&[user.store().join("checkpoint")]);
}

#[test]
fn losing_the_description_and_then_failing_to_open_loses_no_data() {
    let (user, other) = (User::new(), fine_tuned());
    user.command("pull --full --model owner/model").succeeds();
    fs::remove_file(user.store().join("model.json")).unwrap();
    user.run("--mirror").arg(other.path()).fails_with(&["another model"]);
    assert_published(&[user.store().join("checkpoint")]);
    user.run("").is_right();
}

#[test]
fn mirrors_that_are_down_unplugged_or_damaged_do_not_stop_a_pull() {
    let (user, down, drive) = (User::new(), mock::Mock::serve(fixture("k3-tiny")), copy_of_tiny());
    down.inject(|_| Fault::Answer(503, &[]));
    // Where no sample falls.
    flip(&drive.path().join(THIRD), |len| len - 1);
    let words = format!("pull --full --model {} --mirror {}", user.hub.plain(), down.plain());
    User::new().command(&words).succeeds();
    let said = user.command("pull --full --model owner/model --mirror").arg(drive.path()).succeeds().err;
    assert!(said.contains("leaving out local copies"), "{said}");
    assert_published(&[user.store().join("checkpoint")]);
    drop(drive);
    assert!(user.run("").is_right().contains("without a mirror"));
    user.command("use --model owner/model").succeeds();
    assert!(!user.run("").is_right().contains("warning"));
}

#[test]
fn use_keeps_its_storage_options_until_a_model_is_named_again() {
    let user = User::new();
    assert!(
        user.command("use --model owner/model --cache-size 0 --limit-rate 1GB/s")
            .succeeds()
            .err
            .contains("--cache-size 0")
    );
    user.command("pull --stream").succeeds();
    user.run("").is_right();
    assert!(user.status()["cached"] == 0 && user.command("status").succeeds().out.contains("--limit-rate 1.0 GB/s"));
    user.run("--cache-size 10kB").is_right();
    let capped = user.status()["cached"].as_u64().unwrap();
    user.command("use --model owner/model").succeeds();
    user.run("").is_right();
    assert!((1..10_000).contains(&capped) && user.status()["cached"].as_u64() > Some(10_000));
}

#[test]
fn plans_last_lines_end_in_an_answer_when_they_are_pasted() {
    let (user, drives) =
        (User::new(), [(); 2].map(|()| tempfile::Builder::new().prefix("Ann's drive ").tempdir().unwrap()));
    let mut plan = user.command("plan --model owner/model --network-rate 100Mbit/s");
    let plan = plan
        .args(drives.iter().flat_map(|drive| ["--to".as_ref(), drive.path()]))
        .env_remove("XDG_RUNTIME_DIR")
        .succeeds();
    assert!(plan.err.is_empty() && plan.out.contains("at 0.100 Gbit/s"), "{}{}", plan.err, plan.out);
    let commands = plan.out.rsplit("\n\n").next().unwrap();
    let pasted =
        crate::harness::in_shell(&format!("set -e; PATH=${{1%/*}}:$PATH\n{commands}"), &user.command("")).succeeds();
    assert!(!pasted.out.trim().is_empty() && pasted.err.contains("2 drives, direct reads"), "{}", pasted.err);
}

#[test]
fn pull_packs_the_spine_where_that_pays() {
    let Some(folder) = crate::support::checkpoint("k3-deep") else { return };
    let user = User::new();
    for (asked, spine) in [("bf16", "bf16"), ("auto", "packed")] {
        let mut pull = user.command(&format!("pull --limit-rate 50MB/s --spine {asked} --model"));
        pull.arg(&folder).env("MOONWELL_WEIGHT_MEMORY", "0").succeeds();
        assert_eq!(user.command("run --json --tokens 1 --max-new 1").json()["spine"], spine);
    }
}
