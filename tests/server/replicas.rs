//! The recipe of `docs/scale.md`: weights in a bucket, and two replicas behind nginx.

use std::fs;

use super::*;
use crate::harness::{Finish, free_port};
use crate::storage::peers::{Bucket, start_nginx};
use crate::support::{json_lines, tests_folder};

#[test]
fn a_conversation_stays_with_its_replica_and_killing_one_loses_only_its_requests_in_flight() {
    let (Some(bucket), folder) = (Bucket::start(), tempfile::tempdir().unwrap()) else { return };
    let machine = |name: &str, words: &str| {
        let mut command = moonwell();
        fs::create_dir_all(folder.path().join(name)).unwrap();
        command.env("MOONWELL_HOME", folder.path().join(name)).envs(bucket.variables());
        command.args(words.split(' ')).args(["--model", "s3://bucket/tiny"]);
        command
    };
    let [mut doomed, survivor] = ["a", "b"].map(|name| Served::start(&mut machine(name, "serve --parallel 16")));
    let (port, recipe) = (free_port(), fs::read_to_string(tests_folder().join("../docs/nginx.conf")).unwrap());
    let recipe = recipe.replace("127.0.0.1:8001", &doomed.address).replace("127.0.0.1:8002", &survivor.address);
    let address = format!("127.0.0.1:{port}");
    let Some(process) = start_nginx(folder.path(), &recipe.replace("127.0.0.1:8000", &address), port) else { return };
    let front = Served { process, address, log: std::thread::spawn(String::new) };

    let post = |conversation: u32, body: &Value| {
        let header = format!("X-Conversation: {conversation}");
        front.request("POST /v1/completions", &[&header], body.to_string().as_bytes())
    };
    let turn = |conversation, len| json!({"prompt": vec![conversation; len], "max_tokens": 1, "logprobs": 0});
    let (mut homes, mut answers): ([Vec<u32>; 2], Vec<Value>) = Default::default();
    while homes.iter().any(|home| home.len() < 2) {
        assert!(answers.len() < 100, "one replica gets all conversations");
        let (conversation, before) = (answers.len() as u32, survivor.metric("sweeps_total"));
        let [_, mut second] = [4, 8].map(|len| post(conversation, &turn(conversation, len)).json());
        assert_eq!(second["usage"]["prompt_tokens_details"]["cached_tokens"], 4);
        homes[usize::from(survivor.metric("sweeps_total") > before)].push(conversation);
        answers.push(second["choices"].take());
    }

    let [mut lost, mut kept] = homes.each_ref().map(|home| post(home[0], &endless(json!({"max_tokens": 600}))));
    [&mut lost, &mut kept].into_iter().for_each(|stream| drop(stream.until("text_completion")));
    doomed.process.child.kill().and_then(|()| doomed.process.child.wait()).unwrap();
    assert!(RUNTIME.block_on(lost.body.bytes()).is_err() && kept.text().contains("[DONE]"));
    for (expected, conversation) in answers.iter().zip(0..) {
        assert_eq!(post(conversation, &turn(conversation, 8)).json()["choices"], *expected);
    }

    let line = |id: u32| format!("{}\n", json!({"custom_id": id.to_string(), "url": COMPLETIONS, "body": turn(id, 8)}));
    fs::write(folder.path().join("in"), String::from_iter((0..4).map(line))).unwrap();
    for shard in [1, 2] {
        machine("c", &format!("batch in --shard {shard}/2 --output {shard}")).current_dir(&folder).succeeds();
        let results = json_lines(folder.path().join(shard.to_string()));
        let expected = |result: &Value| &answers[result["custom_id"].as_str().unwrap().parse::<usize>().unwrap()];
        assert!(results.len() == 2 && results.iter().all(|it| it["response"]["body"]["choices"] == *expected(it)));
    }
}
