//! Mutated input ends in a result or an error, never a panic. The reply parser's turn is in the engine's tests.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use moonwell_engine::{Device, Engine, Error, Event, Install, Location, Model, Prompt, Request, Settings};
use moonwell_server::{Answer, Defaults, Offline};
use moonwell_storage::store::Home;
use moonwell_storage::{Folder, Registry, Source};
use serde_json::{Value, json};

use crate::harness::{copy_of_tiny, png};
use crate::support::deadline::block_on;
use crate::support::mutate::fuzz;
use crate::support::{copy_of, files_under, fixture};

fn settings() -> Settings {
    let mut settings = Settings::default();
    (settings.device, settings.threads, settings.context) = (Device::Cpu, Some(1), Some(1500));
    settings
}

fn open(folder: &Path) -> Result<Model, Error> {
    Model::open(Arc::new(Folder::open(folder)?))
}

/// Returns how many tokens were reused.
fn answer(model: Result<Model, Error>, settings: &Settings, request: Request) -> Option<usize> {
    let outcome = model.and_then(|model| {
        let engine = Engine::start(model, settings)?;
        let mut reply = engine.submit(request)?;
        loop {
            if let Event::Finished(_, stats) = block_on(reply.next())? {
                return Ok(stats.cached_tokens);
            }
        }
    });
    // That is how a panic on the engine's thread shows.
    assert!(!matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
    outcome.ok()
}

fn request(tokens: u32) -> Request {
    let mut request = Request::new(Prompt::raw((1..=tokens).collect()));
    (request.max_tokens, request.scores_prompt, request.top_logprobs) = (Some(1), true, 1);
    request
}

#[test]
fn headers_and_configs() {
    let folder = copy_of_tiny();
    let others = ["config.json", "config.json", "config.json", "generation_config.json", "tokenizer_config.json"];
    let shards = [1, 4, 10, 11, 12].map(|number| format!("model-{number:05}-of-000012.safetensors"));
    let names = others.into_iter().chain(["tiktoken.model", "model.safetensors.index.json"]);
    let paths: Vec<_> = names.chain(shards.iter().map(String::as_str)).map(|name| folder.path().join(name)).collect();
    let files: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    let header_end = |file: &[u8]| 8 + u64::from_le_bytes(file.as_chunks().0[0]) as usize;
    let is_shard = |index: usize| index >= paths.len() - shards.len();
    let samples =
        files.iter().enumerate().map(|(index, file)| if is_shard(index) { &file[8..header_end(file)] } else { file });
    fuzz(&Vec::from_iter(samples), 100, |index, input| {
        let file = &files[index];
        let shard = || [&(input.len() as u64).to_le_bytes(), input, &file[header_end(file)..]].concat();
        fs::write(&paths[index], if is_shard(index) { shard() } else { input.into() }).unwrap();
        let outcome = answer(open(folder.path()), &settings(), request(2));
        fs::write(&paths[index], file).map(|()| outcome.is_some()).unwrap()
    });
}

#[test]
fn store_and_state_files() {
    let (home, mut settings) = (copy_of(&fixture("home-1")), settings());
    settings.state_home = Some(home.path().into());
    let mut registry = Registry::with_variables([("HF_HUB_OFFLINE", "1")]);
    for scheme in ["http", "https", "s3", "gs", "az"] {
        registry.register(scheme, |_| Err(moonwell_storage::Error::Store("no network".into())));
    }
    let mut location = Location::new("owner/model");
    location.home = home.path().into();
    let run = || answer(Install::open(&registry, &location).and_then(|it| it.model()), &settings, request(33));

    let blob_store = Home::at(home.path().into()).blob_store("states");
    assert_eq!(blob_store.empty().ok().and_then(|()| run()), Some(0));
    let name = blob_store.names().pop().unwrap();
    let state = (&blob_store as &dyn Source).read_all(&name, u64::MAX).unwrap();
    let (header, floats) = state[8..].split_at(u32::from_le_bytes(state.as_chunks().0[1]) as usize);

    let mut paths = files_under(home.path());
    paths.retain(|path| path.extension().is_some_and(|end| end == "json") && path.metadata().unwrap().len() < 3000);
    let files: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    fuzz(&Vec::from_iter(files.iter().map(Vec::as_slice).chain([header; 4])), 100, |index, input| {
        let Some(path) = paths.get(index) else {
            // With sound checksums, or the parser would never see it.
            let parts = [&state[..4], &(input.len() as u32).to_le_bytes(), input, floats];
            blob_store.put(&name, 0o600, |append| parts.into_iter().try_for_each(append)).unwrap();
            return run().expect("a damaged state is dropped") > 0;
        };
        // Other drives would be folders outside this test's.
        if serde_json::from_slice(input).is_ok_and(|model: Value| model["drives"].get(0).is_some() || model.is_array())
        {
            return false;
        }
        fs::write(path, input).unwrap();
        let (outcome, home) = (run(), Home::at(home.path().into()));
        let _ =
            (home.default_choice(), home.stores().map(|stores| stores.iter().for_each(|store| drop(store.usage()))));
        fs::write(path, &files[index]).map(|()| outcome.is_some()).unwrap()
    });
}

#[test]
fn request_bodies() {
    let image = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png([5, 7, 3], vec![9; 105])));
    let schema = json!({
        "type": "object", "required": ["a"], "$defs": {"n": {"type": "integer", "minimum": 1, "multipleOf": 2}},
        "properties": {"a": {"type": "string", "minLength": 1, "maxLength": 4}, "b": {"anyOf": [{"$ref": "#/$defs/n"}, {"enum": ["x"]}]}},
    });
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": [1.50]}"}});
    let bodies = [
        (
            "chat/completions",
            json!({"reasoning_effort": "none", "top_logprobs": 2, "n": 1, "stop": ["a"], "messages": [
                {"role": "user", "name": "me", "content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": image}}]},
                {"role": "assistant", "content": null, "reasoning_content": "b", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "c"},
            ]}),
        ),
        (
            "chat/completions",
            json!({
                "messages": [{"role": "user", "content": "a"}], "thinking_budget": 0, "tool_choice": "required",
                "tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": schema}}],
            }),
        ),
        (
            "completions",
            json!({
                "prompt": [[1, 2], [3]], "echo": true, "logprobs": 1, "logit_bias": {"5": -100}, "seed": 1, "temperature": 1,
                "top_k": 3, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.5, "frequency_penalty": 1, "max_tokens": 2,
            }),
        ),
        (
            "responses",
            json!({
                "instructions": "a", "reasoning": {"effort": "none"}, "text": {"format": {"type": "json_schema", "schema": schema}},
                "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}, {"type": "custom", "name": "p"}],
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": image}]},
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
                    {"type": "function_call", "call_id": "2", "namespace": "n", "name": "f", "arguments": "{}"},
                    {"type": "function_call_output", "call_id": "2", "output": "c"},
                ],
            }),
        ),
    ];
    let engine = Arc::new(Engine::start(open(&fixture("k3-tiny")).unwrap(), &settings()).unwrap());
    let server = Offline::new(engine, Defaults { max_tokens: Some(3), ..Defaults::default() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let accepts = |index: usize, body: &[u8]| {
        let (route, body) = (format!("/v1/{}", bodies[index].0), String::from_utf8_lossy(body));
        let Answer { status, body, .. } =
            runtime.block_on(async { server.start(&[["a", &route, &body]]).remove(0).await });
        assert!(status < 500, "{body}");
        status == 200
    };
    let samples = bodies.each_ref().map(|(_, body)| body.to_string());
    assert!(samples.iter().enumerate().all(|(index, body)| accepts(index, body.as_bytes())));
    fuzz(&samples, 60, accepts);
}

/// Opening an address uses no network.
#[test]
fn source_addresses() {
    let registry = Registry::with_variables([("AZURE_STORAGE_ACCOUNT_NAME", "account"), ("HF_HUB_OFFLINE", "1")]);
    let samples = [
        "owner/model",
        "hf://owner/model@refs/pr/3",
        "https://huggingface.co/owner/model/blob/v1.0/config.json?a=b",
        "http://me:word@[::1]:8080/k%C3%A9/?signature=s#part",
        "s3://bucket/models/k3/",
        "gs://bucket/k3",
        "az://container/k3",
        "file:///no/such%20folder",
        "~/no such folder/",
    ];
    fuzz(&samples, 300, |_, address| {
        let address = String::from_utf8_lossy(address);
        let _ = registry.snapshot(&address);
        registry.open(&address).is_ok_and(|source| !source.to_string().is_empty())
    });
}
