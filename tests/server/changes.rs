//! A model's files change under a running server.

use std::fs;
use std::io::Write;
use std::path::Path;

use super::*;
use crate::harness::{Finish, copy_of_tiny, list, run};
use crate::storage::mock::Mock;
use crate::storage::{THIRD, fine_tuned};
use crate::support::fixture;

const EMBEDDING: &str = "model-00010-of-000012.safetensors";

/// Long enough for its state to be saved.
fn prompt() -> Vec<u32> {
    (40..100).collect()
}

fn completion(prompt: &[u32]) -> Value {
    json!({"prompt": prompt, "max_tokens": 2, "logprobs": 0})
}

#[test]
fn a_shard_that_changes_fails_requests_and_spoils_no_saved_state() {
    let other = fs::read(fine_tuned().path().join(THIRD)).unwrap();
    type Change<'a> = &'a dyn Fn(&Path) -> std::io::Result<()>;
    let changes: [(&str, Change); 4] = [
        (THIRD, &|shard| fs::remove_file(shard).and_then(|()| fs::write(shard, &other))),
        (THIRD, &|shard| fs::File::options().write(true).open(shard)?.write_all(&other)),
        (THIRD, &|shard| fs::write(shard, [])),
        (EMBEDDING, &|shard| fs::write(shard, [])),
    ];
    let words = format!("--json --max-new 2 --tokens {}", list(&prompt()));
    let expected = run(fixture("k3-tiny"), &words).json()["logprobs"].take();
    for (name, change) in changes {
        let (folder, home) = (copy_of_tiny(), tempfile::tempdir().unwrap());
        let shard = folder.path().join(name);
        let modified = shard.metadata().unwrap().modified().unwrap();
        let mut command = moonwell();
        command.env("HOME", home.path()).args(["serve", "--weight-memory", "0", "--model"]).arg(folder.path());
        let server = Served::start(&mut command);
        server.whole(COMPLETIONS, &completion(&[1]));

        change(&shard).unwrap();
        server.post(COMPLETIONS, &completion(&prompt())).fails(500, name);
        server.signal();
        assert!(server.ended().contains("while in use"));

        fs::write(&shard, fs::read(fixture("k3-tiny").join(name)).unwrap()).unwrap();
        fs::File::options().write(true).open(&shard).unwrap().set_modified(modified).unwrap();
        assert_eq!(run(folder.path(), &words).env("HOME", home.path()).json()["logprobs"], expected);
    }
}

#[test]
fn a_model_that_is_removed_and_pulled_again_is_never_mixed_with_the_one_in_use() {
    let (site, home) = (copy_of_tiny(), tempfile::tempdir().unwrap());
    let mock = Mock::serve(site.path());
    let command = |words: &str| {
        let mut command = moonwell();
        command.env("HOME", home.path()).args(words.split(' ')).args(["--model", &mock.plain()]);
        command
    };
    command("pull --full").succeeds();
    let server = Served::start(&mut command("serve --weight-memory 0"));
    server.whole(COMPLETIONS, &completion(&[1]));
    command("remove --yes").succeeds();
    fs::copy(fine_tuned().path().join(THIRD), site.path().join(THIRD)).unwrap();
    command("pull --full").succeeds();
    server.post(COMPLETIONS, &completion(&prompt())).fails(500, "cannot read");
}
