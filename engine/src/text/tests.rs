use std::path::Path;

use moonwell_storage::Folder;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::xtml::Writer;
use super::*;
use crate::support::{self, json_lines};

fn open(folder: &Path) -> Tokenizer {
    Tokenizer::open(&Folder::open(folder).unwrap()).unwrap()
}

fn tiny() -> Tokenizer {
    open(&support::fixture("k3-tiny"))
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn spelt(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8(tokens.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect()).unwrap()
}

/// The message that the pieces add up to.
fn parse(tokenizer: &Tokenizer, thinking: bool, tokens: &[u32]) -> Value {
    let mut parser = ReplyParser::new(ReplyForm::Chat { thinking });
    let mut pieces: Vec<_> = tokens.iter().filter_map(|&id| parser.push(tokenizer, id)).collect();
    pieces.extend(parser.finish());
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => reasoning += &text,
            Piece::Text(text) => content += &text,
            Piece::Call(ToolCall { name, arguments }) => {
                calls.push(json!({"type": "function", "function": {"name": name, "arguments": arguments}}));
            }
        }
    }
    json!({"reasoning_content": reasoning, "content": content, "tool_calls": calls})
}

#[test]
fn the_real_tokenizer_gives_every_case() {
    let Some(data) = support::k3_data() else { return };
    let (tokenizer, cases) = (open(&data), json_lines(data.join("tokenizer-cases.jsonl")));
    assert_eq!(cases.len(), 120);
    for case in cases {
        let text = case["text"].as_str().unwrap();
        let tokens = tokenizer.encode(text).unwrap();
        assert!(tokens == ids(&case["ids"]), "{:?}", text.chars().take(80).collect::<String>());
        assert!(spelt(&tokenizer, &tokens) == text);
    }
}

#[test]
fn every_real_chat_case_renders() {
    #[derive(serde::Deserialize)]
    struct Case<'a> {
        name: String,
        #[serde(borrow)]
        request: &'a RawValue,
        text: String,
        ids: Vec<u32>,
    }
    let Some(data) = support::k3_data() else { return };
    let (tokenizer, file) = (open(&data), std::fs::read_to_string(data.join("chat-cases.jsonl")).unwrap());
    let cases: Vec<Case> = file.split_terminator('\n').map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(cases.len(), 40);
    for case in cases {
        let prompt = tokenizer.chat(case.request.get()).unwrap();
        assert_eq!(spelt(&tokenizer, &prompt.tokens), case.text, "{}", case.name);
        assert_eq!(prompt.tokens, case.ids, "{}", case.name);
    }
}

#[test]
fn every_real_reply_case_parses() {
    let Some(data) = support::k3_data() else { return };
    let model = crate::checkpoint::Config::read(&Folder::open(&data).unwrap()).unwrap();
    let (tokenizer, cases) = (open(&data), json_lines(data.join("parse-cases.jsonl")));
    assert_eq!(cases.len(), 18);
    for case in cases {
        let mut tokens = ids(&case["ids"]);
        let has_stopped = tokens.pop_if(|last| model.stop_tokens.contains(last)).is_some();
        let message = parse(&tokenizer, case["thinking"].as_bool().unwrap(), &tokens);
        assert_eq!(message, case["message"], "{}", case["name"]);
        let stop = if message["tool_calls"] == json!([]) { "stop" } else { "tool_calls" };
        assert_eq!(if has_stopped { stop } else { "length" }, case["finish_reason"], "{}", case["name"]);
    }
}

#[test]
fn no_marker_leaks_wherever_a_reply_is_cut() {
    let tokenizer = tiny();
    let mut reply = Writer::new(&tokenizer);
    reply.text("hm 月").close("think").open("response", &[]).text("so 🌙").close("response").close("message");
    let tokens = reply.finish().unwrap();
    for cut in 0..=tokens.len() {
        let message = parse(&tokenizer, true, &tokens[..cut]);
        for (field, whole) in [("reasoning_content", "hm 月"), ("content", "so 🌙")] {
            let text = message[field].as_str().unwrap();
            assert!(whole.starts_with(text.strip_suffix('\u{fffd}').unwrap_or(text)), "{text:?}");
            assert!(cut < tokens.len() || text == whole);
        }
    }
}

#[test]
fn calls_are_delivered_even_if_thinking_was_never_closed() {
    let (tokenizer, long) = (tiny(), "\"é\n".repeat(5000));
    let mut reply = Writer::new(&tokenizer);
    reply.text("go").open("tools", &[]);
    for (name, value) in [("a b=\"", &long[..]), ("second", "x")] {
        reply.open("call", &[("tool", name), ("index", "7")]).text("dropped");
        reply.open("argument", &[("key", "k"), ("type", "string")]).text(value).close("argument").close("call");
    }
    let call = |name, value| json!({"type": "function", "function": {"name": name, "arguments": json!({"k": value}).to_string()}});
    let calls = [call("a b=\"", &long[..]), call("second", "x")];
    let message = parse(&tokenizer, true, &reply.finish().unwrap());
    assert!(message == json!({"reasoning_content": "go", "content": "", "tool_calls": calls}));
}

#[test]
fn efforts_are_mapped_and_bad_requests_name_their_fault() {
    let tokenizer = tiny();
    let render = |extra: &str| {
        let prompt = tokenizer.chat(&format!(r#"{{"messages": [{{"role": "user", "content": "Hi"}}], {extra}}}"#));
        prompt.map_or_else(|error| error.to_string(), |prompt| spelt(&tokenizer, &prompt.tokens))
    };
    let deep = "[".repeat(9999) + &"]".repeat(9999);
    for (extra, expected) in [
        (r#""reasoning_effort": "minimal""#, "`thinking_effort=low`"),
        (r#""reasoning_effort": "medium""#, "`thinking_effort=high`"),
        (r#""reasoning_effort": "xhigh""#, "`thinking_effort=max`"),
        (r#""reasoning_effort": "banana""#, r#""banana", not none, minimal, low, medium, high, xhigh or max"#),
        (r#""tools": {}"#, "tools must be an array"),
        (r#""response_format": {"type": "json_schema"}"#, "json_schema with a schema"),
        (
            &format!(r#""tools": [{{"function": {{"name": "f", "parameters": {{"a": {deep}}}}}}}]"#),
            "nested more than 128 deep",
        ),
    ] {
        assert!(render(extra).contains(expected), "{}", render(extra));
    }
    for (message, expected) in [
        (json!({"role": "robot"}), "unknown variant `robot`"),
        (json!({"role": "tool", "content": "3"}), "answers no call"),
        (json!({"role": "user", "content": 3}), "must be a string"),
        (json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x.png"}}]}), "data URL"),
    ] {
        let error = tokenizer.chat(&json!({"messages": [message]}).to_string()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn json_is_written_as_python_writes_it() {
    let json = r#"{"é": [1E2, 0.0001, 0.00001, 1e15, 1e16, -1.5e-7, -0], "Z": 123456789012345678901234567890, "a": "\/\u007f\u001F"}"#;
    let expected = "{\"Z\":123456789012345678901234567890,\"a\":\"/\x7f\\u001f\",\
                    \"é\":[100.0,0.0001,1e-05,1000000000000000.0,1e+16,-1.5e-07,0]}";
    assert_eq!(python_json::write(serde_json::from_str(json).unwrap()).unwrap(), expected);
}

#[test]
fn kimi_linears_own_control_tokens_choose_its_own_format() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(support::fixture("linear-tiny").join("tiktoken.model"), folder.path().join("tiktoken.model"))
        .unwrap();
    let names = [(514, "end"), (515, "user"), (516, "assistant"), (522, "system"), (529, "middle")];
    let added =
        Value::from_iter(names.map(|(id, name)| (id.to_string(), json!({"content": format!("<|im_{name}|>")}))));
    std::fs::write(folder.path().join("tokenizer_config.json"), json!({"added_tokens_decoder": added}).to_string())
        .unwrap();

    let tokenizer = open(folder.path());
    let body = json!({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]});
    let prompt = tokenizer.chat(&body.to_string()).unwrap();
    let expected = "<|im_system|>system<|im_middle|>S<|im_end|><|im_user|>user<|im_middle|>U<|im_end|>\
                    <|im_assistant|>assistant<|im_middle|>";
    assert_eq!((&spelt(&tokenizer, &prompt.tokens)[..], prompt.reply), (expected, ReplyForm::Chat { thinking: false }));
}

#[test]
fn files_are_decoded_as_they_were_saved() {
    for bytes in
        [&b"\xc3\xa9\r\n"[..], b"\xef\xbb\xbf\xc3\xa9\r\n", b"\xff\xfe\xe9\0\r\0\n\0", b"\xfe\xff\0\xe9\0\r\0\n"]
    {
        assert_eq!(moonwell_storage::decode_file(bytes).unwrap(), "é\r\n");
    }
    assert!(moonwell_storage::decode_file(b"\xe9\r\n").is_err());
}

#[test]
fn a_mutated_reply_gives_calls_whose_arguments_are_json() {
    let tokenizer = tiny();
    let mut reply = Writer::new(&tokenizer);
    reply.text("é🌙").close("think").open("response", &[]).text("So.").close("response").open("tools", &[]);
    reply.open("call", &[("tool", "a&\"b"), ("index", "1")]);
    for (kind, value) in [("string", "x\n"), ("array", "[1.5, {}]")] {
        reply.open("argument", &[("key", kind), ("type", kind)]).text(value).close("argument");
    }
    let tokens = reply.close("call").close("tools").close("message").finish().unwrap();
    // A byte is its own token, and the three last stand for the markup's.
    let markup = [xtml::OPEN, xtml::CLOSE, xtml::SEPARATOR].map(|name| tokenizer.control(name).unwrap());
    let spell = |id: &u32| {
        markup.iter().position(|it| it == id).map_or(tokenizer.bytes(*id).to_vec(), |at| vec![253 + at as u8])
    };
    support::mutate::fuzz(&[Vec::from_iter(tokens.iter().flat_map(spell))], 20_000, |_, bytes| {
        let mut parser = ReplyParser::new(ReplyForm::Chat { thinking: true });
        let tokens = bytes.iter().map(|&byte| byte.checked_sub(253).map_or(byte.into(), |at| markup[usize::from(at)]));
        let calls = tokens.filter_map(|id| match parser.push(&tokenizer, id)? {
            Piece::Call(call) => Some(serde_json::from_str::<&RawValue>(&call.arguments).is_ok()),
            _ => None,
        });
        calls.inspect(|is_json| assert!(is_json)).count() > 0
    });
}

#[test]
fn a_great_many_results_are_put_in_the_order_of_their_calls() {
    let tokenizer = tiny();
    let call = |id: u32| json!({"id": id.to_string(), "function": {"name": "f", "arguments": "{}"}});
    let result = |id: u32| json!({"role": "tool", "tool_call_id": id.to_string(), "content": id.to_string()});
    let render = |order: Vec<u32>| {
        let calls = json!({"role": "assistant", "tool_calls": Vec::from_iter((0..20_000).map(call))});
        let messages = Vec::from_iter([calls].into_iter().chain(order.into_iter().map(result)));
        tokenizer.chat(&json!({"messages": messages}).to_string()).unwrap().tokens
    };
    assert!(render((0..20_000).rev().collect()) == render((0..20_000).collect()));
}

/// Each value that the suite calls invalid is spelt out to the grammar, and must be stopped by it or by the check.
#[test]
#[ignore = "needs MOONWELL_SCHEMA_SUITE, the JSON Schema Test Suite's tests/draft2020-12"]
fn no_schema_of_the_test_suite_is_accepted_and_then_broken() {
    let folder = std::env::var_os("MOONWELL_SCHEMA_SUITE").unwrap();
    let grammars = Grammars::new(tiny().into(), 768, Some(514), 200 << 20, crate::Allowance::new(1 << 30));
    let files = std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).filter(|path| path.is_file());
    let (mut enforced, mut refused, mut allowed, mut broken) = (0, 0, [0, 0], Vec::new());
    for group in files.flat_map(|path| support::json(path).as_array().unwrap().clone()) {
        let grammar = rules::of_text(&group["schema"]);
        if !schema::is_schema(&group["schema"]) || grammars.compile(&grammar).is_err() {
            refused += 1;
            continue;
        }
        enforced += 1;
        for test in group["tests"].as_array().unwrap() {
            let (text, mut matcher) = (test["data"].to_string(), grammars.matcher(&grammar).unwrap());
            let mut take = |id| matcher.mask().is_ok_and(|mask| mask.is_allowed(id)) && matcher.consume(id).is_ok();
            let is_allowed =
                text.bytes().map(u32::from).chain([514]).all(&mut take) && grammar.check(None, &text).is_ok();
            if test["valid"] == true {
                allowed[usize::from(!is_allowed)] += 1;
            } else if is_allowed {
                broken.push(format!("{} allows {text}", group["schema"]));
            }
        }
    }
    println!("{enforced} enforced, {refused} refused; of their valid values, {allowed:?} can and cannot be written");
    assert!(enforced > 0 && broken.is_empty(), "{broken:#?}");
}
