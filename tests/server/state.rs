//! What a server remembers of earlier prompts.

use super::*;

fn usage(reply: &Value) -> [usize; 3] {
    let usage = &reply["usage"];
    [&usage["prompt_tokens_details"]["cached_tokens"], &usage["prompt_tokens"], &usage["completion_tokens"]]
        .map(|count| count.as_u64().unwrap() as usize)
}

fn chat(messages: &[&Value]) -> Value {
    json!({"messages": messages, "logprobs": true, "reasoning_effort": "low"})
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

#[test]
fn a_turn_after_2000_tokens_prefills_only_what_is_new_even_after_a_restart() {
    let home = tempfile::tempdir().unwrap();
    let start = || Served::start(moonwell().args(["serve", "--state", "disk"]).env("MOONWELL_HOME", home.path()));
    let first: Vec<u32> = (0..2000).map(|index| 97 + index * 7 % 26).collect();
    let turn = |prompt: &[u32]| json!({"prompt": prompt, "max_tokens": 3, "logprobs": 1, "logit_bias": {"97": 100}});
    let [second, third] = [98, 99].map(|new| turn(&[&first[..], &[97; 3], &[new; 10]].concat()));

    let server = start();
    assert_eq!(usage(&server.whole(COMPLETIONS, &turn(&first))), [0, 2000, 3]);
    let warm = server.whole(COMPLETIONS, &second);
    server.signal();
    server.ended();
    let restarted = start().whole(COMPLETIONS, &third);
    // The first reply's last token was sampled, and never run.
    assert_eq!([&warm, &restarted].map(usage), [[2002, 2013, 3]; 2]);
    let cold = serve("--state off").whole(COMPLETIONS, &third);
    assert!(cold["choices"] == restarted["choices"] && usage(&cold)[0] == 0);
}

#[test]
fn a_turn_whose_earlier_reasoning_was_removed_reuses_the_turns_before_it() {
    let (server, [first, second]) = (serve(""), ["What is the capital of Peru?", "And Kenya?"].map(user));
    let opening = server.whole(CHAT, &chat(&[&first]));
    server.whole(COMPLETIONS, &json!({"prompt": "Unrelated", "max_tokens": 2}));
    let kept = &opening["choices"][0]["message"];
    let stripped = json!({"role": "assistant", "content": kept["content"]});
    let [_, prompt, reply] = usage(&opening);

    let body = chat(&[&first, &stripped, &second]);
    let warm = server.whole(CHAT, &body);
    assert_eq!(usage(&warm)[0], prompt);
    assert_eq!(warm["choices"], serve("--state off").whole(CHAT, &body)["choices"]);
    assert_eq!(usage(&server.whole(CHAT, &chat(&[&first, kept, &second])))[0], prompt + reply - 1);
}

#[test]
fn a_prompts_scores_are_complete_when_its_start_is_reused() {
    let body = |prompt: &str| json!({"prompt": prompt, "echo": true, "logprobs": 2, "max_tokens": 0});
    let (server, longer) = (serve(""), body("What is the capital of Peru? And Kenya?"));
    server.whole(COMPLETIONS, &body("What is the capital of Peru?"));
    let warm = server.whole(COMPLETIONS, &longer);
    assert!(usage(&warm)[0] > 0 && warm["choices"] == serve("--state off").whole(COMPLETIONS, &longer)["choices"]);
}
