//! Pulling a model's drafter.

use super::mock::{COMMIT, Fault};
use super::*;

const PINNED: &str = "cf6b8244620e7ea4b0651d214f28e89eac75bed6";

/// With tiny ones where K3 and its drafter are published. Returns the drafter's mock too.
fn user_of_k3() -> (User, Arc<Mock>) {
    let hub = Mock::serve_as(fixture("k3-tiny"), "moonshotai/Kimi-K3", COMMIT);
    let drafter = Mock::serve_as(fixture("dspark-tiny"), "Inferact/Kimi-K3-DSpark", PINNED);
    *hub.neighbour.lock().unwrap() = Some(drafter.clone());
    (User { home: tempfile::tempdir().unwrap(), hub }, drafter)
}

#[test]
fn pull_gets_the_drafter_without_its_embedding_and_runs_then_need_no_network() {
    let (user, drafter) = user_of_k3();
    assert!(!user.command("pull --drafter none").succeeds().err.contains("drafter") && drafter.requests().is_empty());
    assert!(!user.run("").is_right().contains("drafter"));
    assert!(user.run("--drafter auto").is_right().contains("`moonwell pull` gets this model's drafter"));
    assert!(user.hub.requests().iter().all(|request| !request.path.contains("Inferact")));

    let said = user.command("pull --drafter auto").succeeds().err;
    assert!(said.contains("Inferact's work") && said.contains(PINNED) && !said.contains("warning"), "{said}");
    let status = user.command("status --json").json();
    let stored =
        status["models"].as_array().unwrap().iter().find(|own| own["model"].to_string().contains(PINNED)).unwrap();
    assert_eq!(stored["total"].as_u64().unwrap() - stored["pulled"].as_u64().unwrap(), 768 * 128 * 2);

    user.hub.requests();
    drafter.requests();
    assert!(user.run("").is_right().contains("drafting with hf://Inferact/Kimi-K3-DSpark"));
    assert_eq!(user.hub.requests().len() + drafter.requests().len(), 0);
    assert!(user.command("verify").succeeds().out.contains("the drafter"));
    user.command("remove --yes").succeeds();
    assert_eq!(user.command("status --json").json()["models"], serde_json::json!([]));
}

#[test]
fn pull_goes_on_without_a_drafter_that_it_cannot_get() {
    let (user, drafter) = user_of_k3();
    drafter.inject(|_| Fault::Answer(404, &[]));
    assert!(user.command("pull").succeeds().err.contains("going on without a drafter"));
    assert!(!user.run("").is_right().contains("drafting with"));
    drafter.inject(|_| Fault::None);
    user.command("pull").succeeds();
    assert!(user.run("").is_right().contains("drafting with"));
}

#[test]
fn what_is_stored_of_a_drafter_does_not_tell_which_tokens_were_said() {
    let drafter = Mock::serve(fixture("dspark-tiny"));
    for address in [fixture("dspark-tiny").to_str().unwrap(), &drafter.plain()] {
        let [yes, no] = ["yes", "No!"].map(|text| {
            let user = User::new();
            let mut command = user.command("run --state off --max-new 5 --model");
            assert!(
                command.arg(fixture("k3-tiny")).args(["--drafter", address, text]).succeeds().err.contains("drafting")
            );
            let files = files_under(user.home.path()).into_iter();
            let files = files.filter(|file| {
                file.to_string_lossy().contains("model.safetensors") && !file.to_string_lossy().contains("index")
            });
            files
                .map(|file| (file.strip_prefix(user.home.path()).unwrap().to_owned(), fs::read(file).unwrap()))
                .collect::<Vec<_>>()
        });
        assert!(!yes.is_empty() && yes == no);
    }
}
