//! Responses by id: in the background, stored, and chained.

use super::*;
use crate::harness::journals;
use crate::storage::mock::{Fault, Mock};
use crate::support::{copy_of, files_under, fixture};

const SLOW: &str = "--weight-memory 0 --limit-rate 100MB/s --keep-alive 0.02 --draft off";

fn begin(server: &Served) -> String {
    let response = server.whole(RESPONSES, &json!({"input": "What is 478 + 256?", "background": true}));
    assert!(response["status"] == "in_progress" && response["background"] == true);
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn call(server: &Served, method: &str, route: &str) -> Answer {
    server.request(&format!("{method} {route}"), &[], b"")
}

fn answer_of(response: &Value) -> &Value {
    &response["output"].as_array().unwrap().last().unwrap()["content"][0]["text"]
}

#[test]
fn a_stream_goes_on_after_any_of_its_events_across_a_restart() {
    let home = tempfile::tempdir().unwrap();
    let server = at_home(&home, SLOW);
    let route = begin(&server);
    let mut stream = call(&server, "GET", &format!("{route}?stream=true"));
    let seen: Value = serde_json::from_str(&stream.until("\"sequence_number\":9,")["data: ".len()..]).unwrap();
    assert!(stream.until("\"response.in_progress\",").contains(seen["item_id"].as_str().unwrap()));
    server.signal();
    assert!(RUNTIME.block_on(stream.body.bytes()).is_err());
    server.ended();

    // A server that would give another reply leaves it alone.
    let other = at_home(&home, "--think off");
    assert_eq!(call(&other, "GET", &route).json()["status"], "in_progress");
    call(&other, "GET", &format!("{route}?stream=true")).fails(409, "other defaults");
    drop(other);

    let server = at_home(&home, "");
    wait_until("it has gone on by itself", || server.metric("generated_tokens_total") > 0);
    let rest = call(&server, "GET", &format!("{route}?stream=true&starting_after=9")).frames();
    drop(server);
    let server = at_home(&home, "");
    let all = call(&server, "GET", &format!("{route}?stream=true")).frames();
    assert!(all.iter().zip(0..).all(|(frame, number)| frame["sequence_number"] == number));
    assert!(all[9] == seen && all[10..] == rest && answer_of(&rest.last().unwrap()["response"]) == "478 + 256 = 734");
    assert_eq!(call(&server, "GET", &route).json(), all.last().unwrap()["response"]);
}

#[test]
fn a_response_is_cancelled_and_deleted_only_by_its_owner() {
    let home = tempfile::tempdir().unwrap();
    let server = at_home(&home, SLOW);
    let [cancelled, deleted] = [(); 2].map(|()| begin(&server));
    let mut stream = call(&server, "GET", &format!("{cancelled}?stream=true"));
    stream.until("reasoning_text.delta");
    for line in [format!("GET {cancelled}"), format!("POST {cancelled}/cancel"), format!("DELETE {cancelled}")] {
        server.request(&line, &["Authorization: Bearer other"], b"").fails(404, "no response");
    }
    let id = cancelled.rsplit('/').next();
    server.post(RESPONSES, &json!({"input": "Hi", "previous_response_id": id})).fails(400, "has not ended");
    let [first, again] = [(); 2].map(|()| call(&server, "POST", &format!("{cancelled}/cancel")).json());
    assert!(first["status"] == "cancelled" && answer_of(&first).is_string() && first == again);
    assert_eq!(stream.frames().pop().unwrap()["response"], first);

    for route in [&deleted, &cancelled] {
        assert_eq!(call(&server, "DELETE", route).json()["deleted"], true);
        call(&server, "GET", route).fails(404, "deleted");
    }
    server.wait_for("requests", 0);
    assert!(files_under(&home.path().join("states/logs")).is_empty() && journals(home.path()).is_empty());
    call(&server, "GET", &format!("{RESPONSES}/..%2F..%2Fdefault.json")).fails(404, "no response");
    call(&server, "GET", &format!("{deleted}?starting_after=x")).fails(400, "starting_after");
}

#[test]
fn a_previous_response_or_its_items_stand_for_the_whole_conversation() {
    let server = serve("");
    let [peru, kenya] =
        ["What is the capital of Peru?", "And Kenya?"].map(|text| json!({"role": "user", "content": text}));
    let first = server.streamed(RESPONSES, &json!({"input": [peru]})).pop().unwrap()["response"].take();
    let output = first["output"].as_array().unwrap().clone();
    let references = output.iter().map(|item| json!({"type": "item_reference", "id": item["id"]})).collect();
    let [whole, referred] =
        [output, references].map(|items| json!({"input": ([vec![peru.clone()], items, vec![kenya.clone()]].concat())}));
    let chained = json!({"input": [kenya], "previous_response_id": first["id"]});
    let replies = [whole, referred, chained].map(|body| server.whole(RESPONSES, &body));
    for reply in &replies {
        assert!(answer_of(reply) == "The capital of Kenya is Nairobi." && reply["store"] == true);
        assert_eq!(reply["usage"]["input_tokens"], replies[0]["usage"]["input_tokens"]);
    }
    // The second holds the first's turns too.
    call(&server, "DELETE", &format!("{RESPONSES}/{}", first["id"].as_str().unwrap())).json();
    let after =
        |previous: &Value| json!({"input": "Hi", "max_output_tokens": 1, "previous_response_id": previous["id"]});
    let [a, b] = [&replies[0], &replies[2]].map(|previous| server.whole(RESPONSES, &after(previous)));
    assert_eq!(a["usage"]["input_tokens"], b["usage"]["input_tokens"]);

    let private = server.whole(RESPONSES, &json!({"input": "Hi", "store": false}));
    for previous in [&private, &first] {
        assert_eq!(
            server.post(RESPONSES, &after(previous)).fails(400, "not stored")["code"],
            "previous_response_not_found"
        );
    }
}

#[test]
fn the_first_format_of_stored_responses_goes_on() {
    let home = copy_of(&fixture("logs-1"));
    let ids = files_under(home.path()).into_iter().filter(|path| path.parent().unwrap().ends_with("responses"));
    let id_in = |path| std::fs::read_to_string(path).unwrap().split_once("\"resp_").unwrap().1[..24].to_owned();
    let ids: Vec<_> = ids.map(id_in).collect();
    let server = at_home(&home, "");
    let answers = ids.iter().map(|id| {
        let frames = call(&server, "GET", &format!("{RESPONSES}/resp_{id}?stream=true")).frames();
        answer_of(&frames.last().unwrap()["response"]).as_str().unwrap().to_owned()
    });
    let mut answers: Vec<_> = answers.collect();
    answers.sort();
    assert!(
        answers == ["478 + 256 = 734", "The capital of Peru is Lima."] && server.metric("resumed_tokens_total") > 0
    );
}

#[test]
fn references_count_towards_the_memory() {
    let server = serve("--memory 300MB");
    let id = server.whole(RESPONSES, &json!({"input": "What is 478 + 256?"}))["output"][0]["id"].take();
    server.post(RESPONSES, &json!({"input": vec![json!({"id": id}); 30_000]})).fails(400, "of memory");
}

#[test]
fn a_failure_that_passes_is_waited_out() {
    let mock = Mock::serve(fixture("k3-tiny"));
    let start =
        |words: &str| Served::start(moonwell().env("MOONWELL_TIMEOUT", "0.5").arg("serve").args(words.split(' ')));
    let server = start(&format!("--model {} --keep-free 900TB --weight-memory 0 --think off", mock.plain()));
    let body =
        json!({"input": "Hi", "max_output_tokens": 12, "logit_bias": {"97": 100}, "background": true, "stream": true});
    let mut stream = server.post(RESPONSES, &body);
    stream.until("output_text.delta");
    mock.inject(|_| Fault::Answer(503, &[]));
    wait_until("it has failed", || server.metric("failed_requests_total") > 0);
    mock.inject(|_| Fault::None);
    let frames = stream.frames();
    assert_eq!(answer_of(&frames.last().unwrap()["response"]), &"a".repeat(12));
    assert_eq!(frames.iter().filter(|frame| frame["delta"] == "a").count(), 12);
}
