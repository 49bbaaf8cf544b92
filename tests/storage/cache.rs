//! Fetching on demand: asking first, and what is kept.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::mock::Fault;
use super::*;
use crate::terminal::Terminal;

fn size_of(folder: &Path) -> u64 {
    files_under(folder).iter().flat_map(fs::metadata).map(|metadata| metadata.len()).sum()
}

#[test]
fn the_cache_never_passes_its_cap_even_with_two_processes() {
    const CAP: u64 = 100_000;
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    let (pulled, cache, largest) =
        (files_under(&user.store().join("pieces")), user.store().join("cache"), Arc::new(AtomicU64::new(0)));
    let (watched, seen) = (cache.clone(), largest.clone());
    user.hub.inject(move |_| {
        // All are listed before any is measured, so the total is of files that were there together.
        seen.fetch_max(size_of(&watched), SeqCst);
        Fault::None
    });
    let run = || gives_the_reference(|words| user.command(&format!("{words} --cache-size {CAP}")));
    std::thread::scope(|scope| [(); 2].map(|()| scope.spawn(run)).map(|thread| thread.join().unwrap()));
    assert!((CAP * 3 / 4..=CAP).contains(&largest.load(SeqCst)) && size_of(&cache) <= CAP, "{largest:?}");

    user.run("--cache-size 0").is_right();
    assert_eq!((size_of(&cache), files_under(&user.store().join("pieces"))), (0, pulled));
}

#[test]
fn the_cache_leaves_room_on_the_drive() {
    let user = User::new();
    assert!(user.run("--model owner/model --keep-free 900TB").is_right().contains("too full for the spine"));
    user.command("pull --stream --model owner/model").succeeds();
    user.run("--keep-free 900TB").is_right();
    assert_eq!(user.status()["cached"], 0);
    user.run("").is_right();
    assert_ne!(user.status()["cached"], 0);
    user.command("pull --dry-run").env("MOONWELL_CACHE_SIZE", "0").succeeds();
    assert_ne!(user.status()["cached"], 0);
    let pulled = user.status()["pulled"].take();
    user.command("remove --cache --yes").succeeds();
    assert_eq!((&user.status()["cached"], &user.status()["pulled"]), (&0.into(), &pulled));
}

#[test]
fn a_large_download_is_asked_about_once() {
    let folder = inflated(11_000_000_000);
    let user = User::with_hub(folder.path());
    user.run("--model owner/model").fails_with(&["11.0 GB up front", "a token", "--yes"]);
    for (answer, ending) in [("\n", "not yes"), ("y\n", "finish_reason")] {
        let mut terminal = Terminal::open(user.run("--model owner/model"));
        terminal.wait_for("Go ahead? [y/N]");
        terminal.type_in(answer);
        assert!(terminal.last_screen().contains(ending));
    }
    let reminder = user.run("--model owner/model").is_right();
    assert!(reminder.contains("of 11.0 GB is local") && reminder.contains("pull --full"), "{reminder}");

    for agreeing in ["pull --stream --layers 0", &format!("{SHORT_RUN} --yes")] {
        user.command("remove --model owner/model").fails_with(&["deletes", "--yes"]);
        user.command("remove --model owner/model --yes").succeeds();
        user.run("--model owner/model").fails_with(&["--yes"]);
        user.command(agreeing).args(["--model", "owner/model"]).succeeds();
        user.run("--model owner/model").is_right();
    }
}

#[test]
fn a_file_that_changes_on_its_server_is_never_mixed_in() {
    let (folder, other) = (copy_of_tiny(), fine_tuned());
    let (user, path) = (User::with_hub(folder.path()), folder.path().join(THIRD));
    user.command("pull --stream --model").arg(user.hub.plain()).succeeds();
    let mut reads = 0;
    user.hub.inject(move |request| {
        reads += usize::from(request.file() == THIRD);
        if request.file() == THIRD && reads == 4 {
            fs::rename(other.path().join(THIRD), &path).unwrap();
        }
        Fault::None
    });
    // In the middle of a run, and between two.
    for _ in 0..2 {
        let outcome = user.run("--cache-size 0").with_input(b"");
        assert!(outcome.code == Some(1) && outcome.err.contains("has changed"), "{}", outcome.err);
    }
}
