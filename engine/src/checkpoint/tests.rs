//! The published checkpoint, rebuilt from its real config and headers as sparse files.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use moonwell_storage::Folder;

use super::Config;
use crate::{Model, support};

const EXPERT: usize = 17_547_264;

/// Eight real headers are at hand, one of each size. The other shards differ from one of those only in the layer's
/// number, so all 96 can be made, and must come out at their published sizes.
pub fn published(data: &Path) -> (tempfile::TempDir, Model) {
    use sha2::Digest;
    let folder = tempfile::tempdir().unwrap();
    let shards = support::json(data.join("shards.json"))["shards"].as_array().unwrap().clone();
    let header_of = |shard: &serde_json::Value| {
        let file = fs::File::open(data.join(format!("shard-headers/{}.header.gz", shard["name"].as_str()?))).ok()?;
        let mut header = Vec::new();
        flate2::read::GzDecoder::new(file).read_to_end(&mut header).ok().map(|_| header)
    };
    for shard in &shards {
        let header = header_of(shard).unwrap_or_else(|| {
            let mut twins = shards.iter().filter(|other| other["size"] == shard["size"]);
            let (twin, header) = twins.find_map(|twin| Some((twin, header_of(twin)?))).unwrap();
            let [from, to] = [twin, shard].map(|shard| format!("layers.{}.", shard["layer"]));
            [&header[..8], str::from_utf8(&header[8..]).unwrap().replace(&from, &to).as_bytes()].concat()
        });
        let digest = moonwell_storage::hexadecimal(&sha2::Sha256::digest(&header));
        assert_eq!(digest, shard["header_sha256"]);
        let path = folder.path().join(shard["name"].as_str().unwrap());
        fs::write(&path, header).unwrap();
        fs::File::options().write(true).open(path).unwrap().set_len(shard["size"].as_u64().unwrap()).unwrap();
    }
    for file in ["config.json", "generation_config.json", "tiktoken.model", "tokenizer_config.json"] {
        fs::copy(data.join(file), folder.path().join(file)).unwrap();
    }
    let model = Model::open(Arc::new(Folder::open(folder.path()).unwrap())).unwrap();
    (folder, model)
}

#[test]
fn the_real_headers_give_the_published_offsets() {
    let Some(data) = support::k3_data() else { return };
    let (_folder, Model { catalog, config, .. }) = published(&data);
    assert_eq!((catalog.expert_bytes, catalog.experts.len(), &config.stop_tokens[..]), (EXPERT, 92, &[163_586][..]));

    let mut by_text: Vec<_> = (0..896usize).collect();
    by_text.sort_by_key(usize::to_string);
    assert_eq!((by_text[112], by_text[895]), (2, 99));
    for (experts, layer) in catalog.experts.iter().zip(1..) {
        let first = match (config.is_kda(layer), layer) {
            (true, ..10) => 1_268_562_960,
            (true, _) => 1_268_568_368,
            (false, ..10) => 845_153_232,
            (false, _) => 845_158_632,
        };
        for (place, &id) in by_text.iter().enumerate() {
            let file = format!("model-{:05}-of-000096.safetensors", layer + 1).into();
            assert_eq!(*experts[id], [super::Span { file, offset: first + (place * EXPERT) as u64, len: EXPERT }]);
        }
    }

    // All of the spine is used, but for the embedding and the zeros after each layer's 96 values of A_log.
    let vectors = catalog.vectors.iter().flat_map(|vector| &vector.parts).map(|(span, _)| span.len);
    let spine: usize = catalog.spine().map(|matrix| matrix.span.len).chain(vectors).sum();
    assert_eq!(spine + 2_348_810_240 + 69 * 32 * 4, 113_509_540_864);
}

#[test]
fn the_real_kimi_linear_config_is_accepted() {
    let Some(data) = support::k3_data() else { return };
    let config = Config::parse(&support::json(data.join("kimi-linear-config.json"))).unwrap();
    assert_eq!((config.prefix, config.expert_width(), config.is_kda(0), config.is_kda(26)), ("", 2304, true, false));
}

#[test]
fn k3s_own_config_with_fewer_experts_is_refused_as_pruned() {
    let Some(data) = support::k3_data() else { return };
    let mut config = support::json(data.join("config.json"));
    config["text_config"]["num_experts"] = 448.into();
    assert!(Config::parse(&config).unwrap_err().to_string().contains("pruned"));
}
