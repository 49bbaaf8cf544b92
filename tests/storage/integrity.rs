//! Bytes are the model's, or the run fails.

use std::time::SystemTime;

use super::mirrors::deltafin_root;
use super::*;
use crate::harness::{FULL_DRIVE, Outcome, edit_bytes, in_shell};

fn set_modified(path: &Path, time: SystemTime) {
    fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

/// As a failing drive does it, with no sign in the file's size or time.
fn rot(path: &Path) {
    let modified = path.metadata().unwrap().modified().unwrap();
    flip(path, |_| UNSAMPLED);
    set_modified(path, modified);
}

fn assert_fails(outcome: &Outcome, phrases: &[&str]) {
    let Outcome { code, out, err } = outcome;
    assert!(*code == Some(1) && out.is_empty() && phrases.iter().all(|phrase| err.contains(phrase)), "{code:?} {err}");
}

#[test]
fn a_block_is_held_to_its_first_reading_until_the_user_says_otherwise() {
    let (user, folder) = (User::new(), copy_of_tiny());
    let run = || user.run("--model").arg(folder.path()).with_input(b"");
    assert_right(&run().out);
    rot(&folder.path().join(THIRD));
    assert_fails(&run(), &[THIRD, "first read", "verify --record"]);
    user.command("verify --record --model").arg(folder.path()).succeeds();
    assert_eq!(run().code, Some(0));
}

#[test]
fn a_mirror_is_held_to_the_checksums_of_any_copy_and_a_mismatch_names_both() {
    for words in [SHORT_RUN, "verify --record"] {
        let (user, model, mirror) = (User::new(), copy_of_tiny(), copy_of_tiny());
        user.command(words).arg("--model").arg(model.path()).succeeds();
        rot(&mirror.path().join(THIRD));
        let mock = Mock::serve(mirror.path());
        let with_mirror =
            |mirror: &str| user.run("--mirror").arg(mirror).arg("--model").arg(model.path()).with_input(b"");
        let mirrors = [mirror.path().to_str().unwrap(), &mock.plain()];
        for outcome in mirrors.repeat(3).into_iter().map(with_mirror) {
            if outcome.code == Some(0) { assert_right(&outcome.out) } else { assert_fails(&outcome, &[THIRD]) }
        }

        // Now only the mirror has the shard.
        fs::remove_file(model.path().join(THIRD)).unwrap();
        let name = model.path().file_name().unwrap().to_str().unwrap();
        mirrors.into_iter().for_each(|mirror| assert_fails(&with_mirror(mirror), &[THIRD, name, mirror]));
    }
}

#[test]
fn recorded_checksums_follow_a_folder_that_has_moved() {
    let (user, recorded, moved) = (User::new(), copy_of_tiny(), copy_of_tiny());
    user.command("verify --record --model").arg(recorded.path()).succeeds();
    drop(recorded);
    rot(&moved.path().join(THIRD));
    assert_fails(&user.run("--model").arg(moved.path()).with_input(b""), &[THIRD, "checksums"]);
}

#[test]
fn deltafins_files_are_held_to_the_checksums() {
    let (user, root) = (User::new(), deltafin_root(&fixture("k3-tiny")));
    let run = || user.run("--model owner/model").env("DELTAFIN_ROOT", root.path()).is_right();
    run();
    flip(&root.path().join("k3-resident/tensors/language_model.model.layers.3.self_attn.o_proj.weight"), |len| len - 1);
    assert!(run().contains("does not match the checksums"));
}

#[test]
fn an_addresss_query_is_part_of_what_it_names() {
    let (user, site, other) = (User::new(), copy_of_tiny(), fine_tuned());
    let mock = Mock::serve(site.path());
    let [first, second] = ["a", "b"].map(|revision| format!("--model {}?rev={revision}", mock.plain()));
    user.command(&format!("pull --full {first}")).succeeds();
    fs::copy(other.path().join(THIRD), site.path().join(THIRD)).unwrap();
    assert_eq!(user.run(&second).json()["logprobs"], user.run("--model").arg(other.path()).json()["logprobs"]);
    user.run(&first).is_right();
}

fn half_zeroed() -> TempDir {
    let folder = copy_of_tiny();
    edit_bytes(&folder.path().join(THIRD), |bytes| bytes[200_000..].fill(0));
    folder
}

#[test]
fn a_shard_that_was_left_half_zeros_is_refused_by_name() {
    let (half, holed) = (half_zeroed(), copy_of_tiny());
    edit_bytes(&holed.path().join(THIRD), |bytes| bytes[UNSAMPLED..][..2048].fill(0));
    for folder in [&half, &holed] {
        for model in [folder.path().to_str().unwrap(), &Mock::serve(folder.path()).plain()] {
            assert_fails(&User::new().run("--model").arg(model).with_input(b""), &[THIRD, "zeros"]);
        }
    }
}

#[test]
fn a_published_or_recorded_hash_overrules_the_zeros() {
    let folder = half_zeroed();
    User::with_hub(folder.path()).run("--model owner/model").succeeds();
    User::with_hub(folder.path()).run("--mirror owner/model --model").arg(folder.path()).succeeds();
    let user = User::new();
    assert!(user.command("verify --record --model").arg(folder.path()).succeeds().out.contains("zeros"));
    user.run("--model").arg(folder.path()).succeeds();
}

#[test]
fn a_drive_with_no_room_for_checksums_is_not_taken_for_damage() {
    let (user, folder) = (User::new(), inflated(20 << 20));
    let outcome = in_shell(FULL_DRIVE, user.command("verify --record --model").arg(folder.path())).with_input(b"");
    assert_fails(&outcome, &["cannot write"]);
    assert!(!outcome.err.contains("damaged"), "{}", outcome.err);
    in_shell(FULL_DRIVE, user.run("--model").arg(fixture("k3-tiny"))).is_right();
}
