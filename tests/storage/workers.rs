//! `pull --worker`.

use super::*;
use crate::cluster::{KEY, Worker, named};
use crate::harness::{free_port, run};
use crate::support::copy_of;

#[test]
fn each_machine_pulls_only_its_share_and_then_needs_no_hub() {
    let folder = copy_of(&fixture("demo"));
    fs::remove_dir_all(folder.path().join("drafter")).unwrap();
    let folder = folder.path();
    let users = [(); 3].map(|()| User::with_hub(folder));
    let start = |user: &User| {
        Worker::start(user.command("worker --model owner/model --weight-memory 1MB").envs([KEY]), free_port())
    };
    let mut workers = [start(&users[0]), start(&users[1])];
    let first_named = named(&workers);
    workers.reverse();
    let pull = || {
        let mut command = users[2].command(&format!("pull --model owner/model --spine packed{first_named}"));
        command.envs([KEY, ("MOONWELL_WEIGHT_MEMORY", "1MB")]).succeeds().err
    };
    let said = pull();
    let bytes =
        |folder: &Path| files_under(folder).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() as f64;
    let stored = users.each_ref().map(|user| bytes(&user.store()) / bytes(folder));
    println!("{said}{stored:?}");
    assert!(stored.iter().all(|share| (0.25..1.15 / 3.0).contains(share)), "{stored:?}");
    assert!(users.iter().all(|user| bytes(&user.home.path().join(".moonwell/spines")) > 1e5));

    users.iter().for_each(|user| drop(user.hub.requests()));
    let together = users[2].run(&named(&workers)).envs([KEY]).succeeds();
    assert!(
        users.iter().all(|user| user.hub.requests().is_empty()) && !together.err.contains("downloads"),
        "{}",
        together.err
    );
    let alone = run(folder, SHORT_RUN.trim_start_matches("run")).json();
    assert_eq!(serde_json::from_str::<Value>(&together.out).unwrap()["logprobs"], alone["logprobs"]);
    let shares = |said: &str| said.lines().filter(|line| line.contains(" takes ")).collect::<String>();
    assert_eq!(shares(&pull()), shares(&said));

    for others in [String::new(), named(&workers[..1])] {
        users[2].run(&others).envs([KEY]).fails_with(&["only its share", &named(&workers[1..])]);
    }
    users[0].run("").fails_with(&["only its share", "as a worker"]);
    for user in &users {
        let [status, verified] = ["status", "verify"].map(|command| user.command(command).succeeds().out);
        assert!(status.contains("that several machines share") && !verified.contains("pull"), "{status}{verified}");
    }
    users[2].command("pull --stream").succeeds();
    users[2].run("").succeeds();
    users[1].command("remove --yes").succeeds();
    assert_eq!(files_under(&users[1].home.path().join(".moonwell/clusters")), [] as [PathBuf; 0]);
}
