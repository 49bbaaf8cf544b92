//! The hub's protocol, against a mock, and once against the real thing.

use std::collections::HashSet;
use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use moonwell_storage::Registry;

use super::mock::{COMMIT, Fault, Mock};
use super::*;
use crate::support::skip;

#[test]
fn the_hub_gives_the_reference_and_then_needs_no_network() {
    let user = User::new();
    gives_the_reference(|words| user.command(&format!("{words} --model owner/model")));
    user.hub.requests();
    gives_the_reference(|words| user.command(&format!("{words} --model hf://owner/model@{COMMIT}")));
    gives_the_reference(|words| user.command(&format!("{words} --model owner/model")));
    assert_eq!(user.hub.requests().len(), 0);
}

#[test]
fn a_shard_is_resolved_once_at_a_pinned_commit_and_an_expert_is_one_request() {
    let user = User::new();
    let trace = user.home.path().join("trace");
    user.run("--model owner/model --trace").arg(&trace).is_right();
    let requests = user.hub.requests();
    let resolves: Vec<_> = requests.iter().filter(|request| request.path.contains("/resolve/")).collect();
    assert_eq!(resolves.iter().map(|request| &request.path).collect::<HashSet<_>>().len(), resolves.len());
    assert!(resolves[1..].iter().all(|request| request.path.contains(COMMIT) && request.range.is_none()));

    const EXPERT: u64 = 3 * (32 * 64 / 2 + 32 * 64 / 32);
    let lines = crate::support::json_lines(trace);
    let used = lines
        .iter()
        .flat_map(|line| line["ids"].as_array().unwrap().iter().map(|id| (line["layer"].as_u64(), id.as_u64())));
    let fetched = requests.iter().filter(|request| asked(std::slice::from_ref(request)) == EXPERT);
    assert_eq!(fetched.count(), used.collect::<HashSet<_>>().len());
    assert!(user.hub.connections.load(SeqCst) * 4 < requests.len() as u64, "connections are kept alive");
}

#[test]
fn a_mirror_of_the_hub_may_want_a_login_and_have_no_listing() {
    let user = User::new();
    user.hub.inject(|request| match request.headers.get("authorization").map(String::as_str) {
        _ if request.path.contains("/tree/") => Fault::Answer(400, &[]),
        None if request.is_cdn => Fault::None,
        Some("Basic bWU6aHVudGVyMg==") => Fault::None,
        _ => Fault::Answer(401, &[]),
    });
    let endpoint = user.hub.endpoint().replace("//", "//me:hunter2@");
    let pulled = user.command("pull --full --model owner/model").env("HF_ENDPOINT", endpoint).succeeds();
    assert!(!pulled.err.contains("hunter2") && !user.status().to_string().contains("hunter2"));
    user.run("").is_right();
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let (user, mirror) = (User::new(), Mock::serve(fixture("k3-tiny")));
    fs::create_dir_all(user.home.path().join(".cache/huggingface")).unwrap();
    fs::write(user.home.path().join(".cache/huggingface/token"), "hf_secret_file\r\n").unwrap();
    for (variable, token) in [("", "hf_secret_file"), (" hf_secret_variable ", "hf_secret_variable")] {
        let mut run = user.run(&format!("--model owner/model --cache-size 0 --mirror {}", mirror.plain()));
        assert!(!run.env("HF_TOKEN", variable).is_right().contains("secret"));
        let (at_hub, at_mirror) = (user.hub.requests(), mirror.requests());
        assert!(at_hub.iter().any(|request| !request.is_cdn) && !at_mirror.is_empty());
        for request in at_hub {
            assert_eq!(
                request.headers.get("authorization"),
                (!request.is_cdn).then(|| format!("Bearer {token}")).as_ref()
            );
        }
        assert!(at_mirror.iter().all(|request| !request.headers.contains_key("authorization")));
    }
    let stored = files_under(&user.home.path().join(".moonwell"));
    assert!(stored.iter().all(|file| !String::from_utf8_lossy(&fs::read(file).unwrap()).contains("secret")));
}

#[test]
fn each_error_has_its_own_message() {
    let user = User::new();
    user.run("--model owner/other").fails_with(&["no such model", "HF_TOKEN"]);
    user.run("--model owner/model@nothing").fails_with(&["no revision nothing"]);
    user.run("--model owner/model").env("HF_HUB_OFFLINE", "1").fails_with(&["HF_HUB_OFFLINE"]);
    let cases: [(u16, &[_], &[_]); 8] = [
        (401, &[], &["no such model", "private"]),
        (401, &[("X-Error-Message", "Invalid credentials in Authorization header")], &["rejects the token"]),
        (401, &[("X-Error-Code", "GatedRepo")], &["gated", "huggingface.co/owner/model"]),
        (403, &[("X-Error-Code", "GatedRepo")], &["gated"]),
        (402, &[("X-Error-Code", "EgressLimitReached"), ("X-Error-Message", "9 of 8 TB")], &["allowance", "9 of 8 TB"]),
        (429, &[("RateLimit", "\"resolvers\";r=0;t=9999")], &["limiting the rate"]),
        (503, &[], &["it is failing", "try again"]),
        (200, &[], &["names no commit", "HF_ENDPOINT"]),
    ];
    for (status, headers, phrases) in cases {
        user.hub.inject(move |_| Fault::Answer(status, headers));
        user.run("--model owner/model").fails_with(phrases);
        assert!(status != 402 || user.hub.requests().len() == 1, "a 402 is never tried again");
        user.hub.requests();
    }
    user.hub.inject(|request| match request.file() {
        THIRD => Fault::Answer(404, &[("X-Error-Code", "EntryNotFound")]),
        _ => Fault::None,
    });
    user.run("--model owner/model").fails_with(&["lacks", THIRD]);
    user.hub.inject(|_| Fault::None);
    user.run("--model owner/model").is_right();
}

#[test]
fn a_signed_address_is_renewed_before_it_expires() {
    let mock = Mock::serve(fixture("k3-tiny"));
    mock.lifetime.store(2, SeqCst);
    let hub = Registry::with_variables([("HF_ENDPOINT", mock.endpoint())]).open("owner/model").unwrap();
    hub.describe(THIRD).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(2));
    mock.lifetime.store(3600, SeqCst);
    mock.requests();
    hub.read(THIRD, 0, &mut [0; 9]).unwrap();
    assert_eq!(mock.requests().iter().map(|request| request.is_cdn).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn a_snapshot_in_the_hubs_cache_is_used_whole_or_in_part() {
    let user = User::new();
    let cache = user.home.path().join(".cache/huggingface/hub/models--owner--model");
    let snapshot = cache.join("snapshots").join(COMMIT);
    [&snapshot, &cache.join("refs")].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(cache.join("refs/main"), COMMIT).unwrap();
    for file in files_under(&fixture("k3-tiny")) {
        std::os::unix::fs::symlink(&file, snapshot.join(file.file_name().unwrap())).unwrap();
    }
    user.run("--model owner/model").is_right();
    assert!(user.hub.requests().is_empty());

    fs::remove_file(snapshot.join(THIRD)).unwrap();
    user.run("--model owner/model").is_right();
    let pieces = [files_under(&user.store().join("pieces")), files_under(&user.store().join("cache"))].concat();
    assert!(!pieces.is_empty() && pieces.iter().all(|piece| piece.parent().unwrap().ends_with(THIRD)));
}

#[test]
fn names_from_a_listing_or_an_index_cannot_leave_the_store() {
    for name in ["../../../../escaped", "/tmp/escaped", "a/../../escaped"] {
        let user = User::new();
        user.hub.extra_listing.lock().unwrap().push(name);
        user.command("pull --full --model owner/model").fails_with(&["not a plain relative file name"]);
        assert!(user.files_but_checksums().iter().all(|file| file.starts_with(user.store())));
    }
    let folder = copy_of_tiny();
    fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map": {"a": "../escaped"}}"#).unwrap();
    User::with_hub(folder.path()).run("--model owner/model").fails_with(&["not a plain relative file name"]);
}

#[test]
fn a_range_of_a_real_file_on_the_hub_matches_its_header() {
    if std::env::var_os("MOONWELL_REAL_HUB").is_none() {
        return skip("set MOONWELL_REAL_HUB=1 to let it read from huggingface.co").unwrap_or(());
    }
    let (hub, file) = (Registry::default().open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap(), "model.safetensors");
    let hub = moonwell_storage::retrying(hub, std::time::Duration::from_secs(2));
    let read = |offset: u64, len: u64| {
        let mut bytes = vec![0; len as usize];
        hub.read(file, offset, &mut bytes).map(|()| bytes).unwrap()
    };
    let len = u64::from_le_bytes(read(0, 8).try_into().unwrap());
    let header: safetensors::tensor::Metadata = serde_json::from_slice(&read(8, len)).unwrap();
    assert_eq!(8 + len + header.data_len() as u64, hub.describe(file).unwrap().size);
    // A norm's weights, read in the right place, are BF16 numbers near 1.
    let (start, end) = header.info("model.norm.weight").unwrap().data_offsets;
    let norm = read(8 + len + start as u64, (end - start) as u64);
    let sizes = norm.chunks(2).map(|bits| f32::from_le_bytes([0, 0, bits[0], bits[1]]).abs());
    assert!(norm.len() == 2 * 576 && sizes.clone().all(|size| size < 100.0) && sizes.sum::<f32>() > 100.0);
}

#[test]
fn a_token_that_is_refused_is_read_again_and_then_left_out() {
    const EXPIRED: Fault = Fault::Answer(401, &[("X-Error-Message", "OAuth token has expired")]);
    let login = |user: &User| {
        let file = user.home.path().join(".cache/huggingface/token");
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, "old")).unwrap();
        file
    };
    let user = User::new();
    let file = login(&user);
    user.hub.inject(move |request| match request.headers.get("authorization").map(String::as_str) {
        _ if request.is_cdn => Fault::None,
        Some("Bearer new") => Fault::None,
        _ => fs::write(&file, "new").map(|()| EXPIRED).unwrap(),
    });
    assert!(!user.run("--model owner/model").is_right().contains("warning"));

    let user = User::new();
    login(&user);
    user.hub.inject(|_| EXPIRED);
    user.run("--model owner/model").fails_with(&["OAuth token has expired", "hf auth login"]);
    user.hub.inject(|request| if request.headers.contains_key("authorization") { EXPIRED } else { Fault::None });
    assert_eq!(user.run("--model owner/model").is_right().matches("going on without the token").count(), 1);
}

#[test]
fn the_older_name_of_the_hubs_cache_is_known() {
    let (user, cache) = (User::new(), tempfile::tempdir().unwrap());
    let snapshots = cache.path().join("models--owner--model/snapshots");
    fs::create_dir_all(&snapshots)
        .and_then(|()| fs::rename(copy_of_tiny().path(), snapshots.join(mock::COMMIT)))
        .unwrap();
    user.run(&format!("--model owner/model@{}", mock::COMMIT)).env("HUGGINGFACE_HUB_CACHE", cache.path()).is_right();
    assert!(user.hub.requests().is_empty());
}

#[test]
fn the_wrong_protocol_is_not_waited_out() {
    let user = User::new();
    let said = user.run(&format!("--model {}", user.hub.plain().replace("http:", "https:"))).with_input(b"").err;
    assert!(said.contains("try http://") && !said.contains("try again"), "{said}");
}

#[test]
fn doctor_downloads_no_weight_unasked() {
    User::new().command("doctor --model owner/model").fails_with(&["the known prompts will download", "--yes"]);
}
