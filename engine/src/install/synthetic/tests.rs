use sha2::Digest;

use super::*;
use crate::support::deadline::block_on;
use crate::{Engine, Event, Model, Prompt, Request, Settings, support};

#[test]
fn its_shards_have_the_published_sizes_and_headers() {
    let Some(data) = support::k3_data() else { return };
    let source = open(K3).unwrap();
    for shard in support::json(data.join("shards.json"))["shards"].as_array().unwrap() {
        let (name, mut len) = (shard["name"].as_str().unwrap(), [0; 8]);
        source.read(name, 0, &mut len).unwrap();
        let mut header = vec![0; 8 + u64::from_le_bytes(len) as usize];
        source.read(name, 0, &mut header).unwrap();
        assert_eq!(moonwell_storage::hexadecimal(&sha2::Sha256::digest(&header)), shard["header_sha256"], "{name}");
        assert_eq!(source.describe(name).unwrap().size, shard["size"], "{name}");
    }
}

#[test]
fn k31_has_the_published_config_and_size() {
    let Some(data) = support::k3_data() else { return };
    let model = Model::open(open(K3_1).unwrap()).unwrap();
    let published = Config::parse(&support::json(data.join("k31-config.json"))).unwrap();
    assert_eq!(format!("{:?}", published.indexer.unwrap()), format!("{:?}", model.config.indexer.unwrap()));
    assert_eq!(model.bytes, 1_561_217_377_280);
    assert_eq!(model.source.describe("model-00004-of-000096.safetensors").unwrap().size, 16_582_379_656);
    assert_ne!(model.identity().unwrap(), Model::open(open(K3).unwrap()).unwrap().identity().unwrap());
}

#[test]
fn its_drafter_has_the_published_shapes() {
    let Some(data) = support::k3_data() else { return };
    let (source, published) = (open(&drafter_address(K3)).unwrap(), support::json(data.join("dspark-config.json")));
    let ours = layout::drafter(&Config::parse(&layout::k3()).unwrap());
    assert!(ours.as_object().unwrap().iter().all(|(key, value)| value.is_object() || published[key] == *value));
    // The published file has a header, and a copy of the embedding.
    let bytes: usize = crate::checkpoint::Tensors::read(&*source).unwrap().iter().map(|(.., own)| own.span.len).sum();
    assert_eq!(bytes + 8 + 7520 + 163_840 * 7168 * 2, 7_124_633_450);
}

/// K3's router and depth of experts, in a model that a test can run.
fn narrow(form: SpineForm) -> Model {
    let mut root = layout::k3();
    let sizes = json!({
        "vocab_size": 2048, "hidden_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 2, "q_lora_rank": 64,
        "intermediate_size": 128, "moe_intermediate_size": 64, "routed_expert_hidden_size": 64,
    });
    root["text_config"].as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    root["text_config"]["linear_attn_config"]["num_heads"] = 2.into();
    Model::open(Arc::new(Synthetic::new(K3, &root, None).unwrap())).unwrap().with_usual_spine(form)
}

/// A token, and the likeliest ones in its place.
type Choice = (u32, Vec<(u32, f32)>);

/// The tokens, and each sweep's routes.
fn generate(form: SpineForm, count: usize) -> (Vec<Choice>, Vec<Vec<Vec<usize>>>) {
    let (recorder, records) = std::sync::mpsc::channel();
    let settings = Settings { recorder: Some(recorder), device: crate::Device::Cpu, ..Settings::default() };
    let engine = Engine::start(narrow(form), &settings).unwrap();
    let request = Request { max_tokens: Some(count), top_logprobs: 3, ..Request::new(Prompt::raw(vec![100])) };
    let (mut reply, mut tokens) = (engine.submit(request).unwrap(), Vec::new());
    loop {
        match block_on(reply.next()).unwrap() {
            Event::Token(token) => tokens.push((token.id, token.top)),
            Event::Finished(..) => return (tokens, records.try_iter().map(|record| record.routes).collect()),
            _ => {}
        }
    }
}

#[test]
fn it_counts_and_its_tokens_share_experts_as_the_real_models_do() {
    let (tokens, routes) = generate(SpineForm::Bf16, 120);
    assert!(tokens.iter().map(|(token, _)| *token).eq(101..221));
    for (back, expected) in [(1, 0.29..0.34), (2, 0.20..0.27), (8, 0.07..0.13)] {
        let pairs = routes.iter().zip(&routes[back..]).flat_map(|(a, b)| a.iter().zip(b));
        let is_shared: Vec<_> = pairs.flat_map(|(a, b)| a.iter().map(|expert| b.contains(expert))).collect();
        let share = is_shared.iter().filter(|is_shared| **is_shared).count() as f64 / is_shared.len() as f64;
        assert!(expected.contains(&share), "{share} are shared with the token {back} back");
    }
}

#[test]
fn its_converted_spines_are_conversions_of_its_own() {
    let [bf16, packed, int8] = [SpineForm::Bf16, SpineForm::Packed, SpineForm::Int8].map(|form| generate(form, 3).0);
    assert!(packed == bf16 && int8 != bf16);
    assert!(int8.iter().zip(&bf16).all(|((a, ours), (b, exact))| a == b && (ours[1].1 - exact[1].1).abs() < 0.2));
}
