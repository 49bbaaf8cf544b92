//! Several copies as one, other people's sources, and Deltafin's files.

use std::fs;
use std::time::Duration;

use moonwell_storage::store::{Checked, Home, Ledger, Limits, Stored};
use moonwell_storage::{Folder, Mirrors, Registry, Source, conformance, retrying, throttled};

use super::mock::{Fault, Mock};
use super::*;
use crate::support::deadline::wait_until;

#[test]
fn every_source_and_wrapper_conforms() {
    let (folder, half, home) = (conformance_folder(), conformance_folder(), tempfile::tempdir().unwrap());
    fs::remove_file(half.path().join("one")).unwrap();
    let (mock, home) = (Mock::serve(folder.path()), Home::at(home.path().into()));
    let registry = Registry::with_variables([("HF_ENDPOINT", mock.endpoint())]);
    let [local, partial, web, hub] =
        [folder.path().to_str().unwrap(), half.path().to_str().unwrap(), &mock.plain(), "owner/model"]
            .map(|address| registry.open(address).unwrap());
    let ledger = Ledger::new(&home);
    let store = home.store_for(&*hub, "owner/model", None).unwrap();
    let stored = Stored::new(store, vec![hub.clone(), web.clone()], &ledger, Limits::default(), Duration::ZERO);
    let stored: Arc<dyn Source> = Arc::new(stored.unwrap());
    let sources = [
        Arc::new(Checked::of_folder(&ledger, folder.path(), true).unwrap()),
        retrying(web.clone(), Duration::ZERO),
        throttled(local.clone(), 1 << 30),
        Mirrors::of(vec![partial.clone(), web.clone(), hub.clone()]),
        // Empty, and then full.
        stored.clone(),
        stored.clone(),
        Mirrors::local_first(vec![partial, stored]),
        local,
        web,
        hub,
    ];
    sources.iter().for_each(|source| conformance::check(&**source));
}

#[test]
#[should_panic(expected = "reading all of large")]
fn the_conformance_suite_can_fail() {
    let folder = conformance_folder();
    flip(&folder.path().join("large"), |len| len / 2);
    conformance::check(&Folder::open(folder.path()).unwrap());
}

#[test]
fn a_program_can_hand_the_engine_a_source_of_its_own() {
    use moonwell_engine::{Install, Location};
    let mut registry = Registry::with_variables([("", ""); 0]);
    registry.register("fixture", |address| Ok(Arc::new(Folder::open(fixture(&address["fixture://".len()..]))?)));
    let model = Install::open(&registry, &Location::new("fixture://k3-tiny")).unwrap().model().unwrap();
    assert_eq!(model.tokenizer().encode("!").unwrap(), [33]);
}

#[test]
fn two_disjoint_halves_give_the_reference_and_nothing_is_cached() {
    let (user, halves) = (User::new(), [part_of_tiny(|index| index % 2 == 0), part_of_tiny(|index| index % 2 == 1)]);
    assert!(!halves[1].path().join("config.json").exists());
    for [model, mirror] in [[0, 1], [1, 0]] {
        gives_the_reference(|words| {
            let mut command = user.command(words);
            command.arg("--model").arg(halves[model].path()).arg("--mirror").arg(halves[mirror].path());
            command
        });
    }
    assert!(!user.home.path().join(".moonwell/models").exists());
}

#[test]
fn a_partial_folder_takes_only_its_gaps_from_a_remote_copy() {
    let (user, part) = (User::new(), part_of_tiny(|index| index != 4));
    let run = || user.run("--mirror owner/model --model").arg(part.path()).is_right();
    run();
    assert!(files_under(&user.store().join("cache")).iter().all(|piece| piece.parent().unwrap().ends_with(THIRD)));
    user.hub.requests();
    run();
    assert!(user.hub.requests().is_empty());
}

#[test]
fn a_copy_of_another_model_is_refused() {
    let (other, tiny) = (fine_tuned(), fixture("k3-tiny"));
    let (other_mock, other) = (Mock::serve(other.path()), other.path().to_str().unwrap());
    for (model, mirror) in [
        (tiny.to_str().unwrap(), other),
        (tiny.to_str().unwrap(), &other_mock.plain()),
        ("owner/model", other),
        ("owner/model", &other_mock.plain()),
    ] {
        User::new().run("").args(["--model", model, "--mirror", mirror]).fails_with(&[mirror, "another model", THIRD]);
    }
    // One that is added later is held to what the store has recorded, with the first source gone.
    let user = User::new();
    user.command("pull --stream --model owner/model").succeeds();
    user.command("use --mirror").arg(other_mock.plain()).fails_with(&["another model"]);
    let outcome = user.run("--mirror").arg(other_mock.plain()).env("HF_HUB_OFFLINE", "1").with_input(b"");
    assert!(outcome.code == Some(1) && outcome.err.contains("another model"), "{}", outcome.err);
}

#[test]
fn a_failing_copy_is_set_aside_and_tried_again_later() {
    let folder = conformance_folder();
    let (registry, mocks) = (Registry::with_variables([("", ""); 0]), [(); 2].map(|()| Mock::serve(folder.path())));
    let mirrors = Mirrors::of(mocks.iter().map(|mock| registry.open(&mock.plain()).unwrap()).collect());
    let read = || mirrors.read("large", 0, &mut vec![0; 1 << 20]).unwrap();
    mocks[0].inject(|_| Fault::Answer(500, &[]));
    (0..20).for_each(|_| read());
    assert!(mocks[0].requests().len() < 10);
    mocks[0].inject(|_| Fault::None);
    std::thread::sleep(Duration::from_secs(2));
    wait_until("it is tried again", || {
        read();
        mocks[0].requests().iter().any(|request| request.range == Some(0..1 << 20))
    });

    let user = User::new();
    user.hub.inject(|request| if request.is_cdn { Fault::Answer(402, &[]) } else { Fault::None });
    let said = user.run("--model owner/model --mirror").arg(Mock::serve(fixture("k3-tiny")).plain()).is_right();
    assert!(said.contains("aside") && said.contains("allowance") && !said.contains("secret"), "{said}");
}

#[test]
fn a_password_is_sent_and_never_shown() {
    let user = User::new();
    let address = user.hub.plain().replace("://", "://me:s%40cret@");
    let said = [
        user.command("use --model").arg(&address).succeeds().err,
        user.run("").is_right(),
        user.command("status").succeeds().out,
    ];
    assert!(said.iter().all(|text| text.contains("/plain") && !text.contains("cret")), "{said:?}");
    assert!(user.hub.requests().iter().all(|request| request.headers["authorization"] == "Basic bWU6c0BjcmV0"));
}

#[test]
fn a_folders_recorded_checksums_catch_a_drive_that_returns_zeros() {
    let (user, folder) = (User::new(), copy_of_tiny());
    let verify = |words: &str| user.command(words).arg("--model").arg(folder.path()).with_input(b"");
    assert!(verify("verify").out.contains("no checksums"));
    assert!(
        verify("verify --record --mirror owner/model").out.contains("13 of the files match their published sha256")
    );
    assert_published(&[folder.path().into()]);
    assert!(user.run("--model").arg(folder.path()).is_right().contains("checked"));

    let mut bytes = fs::read(folder.path().join(THIRD)).unwrap();
    bytes[270_000..270_100].fill(0);
    fs::write(folder.path().join(THIRD), bytes).unwrap();
    let outcome = user.run("--model").arg(folder.path()).with_input(b"");
    assert!(outcome.code == Some(1) && outcome.err.contains("checksums"), "{}", outcome.err);
    user.run("--model").arg(folder.path()).arg("--mirror").arg(fixture("k3-tiny")).is_right();
    let outcome = verify("verify");
    assert!(
        outcome.code == Some(1) && outcome.out.contains(THIRD) && outcome.out.contains("changed"),
        "{}",
        outcome.out
    );
    user.command("remove --yes --model").arg(folder.path()).succeeds();
    assert!(verify("verify").code == Some(0) && folder.path().join(THIRD).exists());
}

/// Deltafin's files for a checkpoint: all of the spine, and every expert but those of one layer.
pub fn deltafin_root(checkpoint: &Path) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    ["k3-resident/tensors", "k3-experts"]
        .iter()
        .for_each(|folder| fs::create_dir_all(root.path().join(folder)).unwrap());
    for shard in files_under(checkpoint).iter().filter(|file| file.extension().unwrap() == "safetensors") {
        let bytes = fs::read(shard).unwrap();
        let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        for (name, tensor) in tensors {
            let file = match name.split('.').collect::<Vec<_>>()[..] {
                [_, _, _, "2", _, "experts", ..] => continue,
                [_, _, _, layer, _, "experts", expert, ..] => format!("k3-experts/L{layer}-E{expert}.bin"),
                _ => format!("k3-resident/tensors/{name}"),
            };
            let mut file = fs::File::options().create(true).append(true).open(root.path().join(file)).unwrap();
            std::io::Write::write_all(&mut file, tensor.data()).unwrap();
        }
    }
    root
}

#[test]
fn a_deltafin_user_downloads_nothing_twice() {
    let (user, root) = (User::new(), deltafin_root(&fixture("k3-tiny")));
    let with_deltafin = |mut command: Command| {
        command.env("DELTAFIN_ROOT", root.path()).env("K3_HF_HOST", user.hub.endpoint()).env("K3_HF_PATH", "/plain/");
        command
    };
    with_deltafin(user.command("use")).succeeds();
    user.hub.requests();
    assert!(with_deltafin(user.run("")).is_right().contains("Deltafin"));
    let requests = user.hub.requests();
    assert!(!requests.is_empty() && requests.iter().all(|request| request.file() == THIRD));

    let cost = with_deltafin(user.command("pull --dry-run --json")).json()["full"].take();
    assert!(cost["download"].as_u64().unwrap() * 10 < cost["missing"].as_u64().unwrap(), "{cost}");
    user.hub.requests();
    with_deltafin(user.command("pull --full")).succeeds();
    let mut downloads = user.hub.requests();
    downloads.retain(|request| request.range != Some(0..1));
    assert_eq!(asked(&downloads), cost["download"]);
    assert_published(&[fs::read_dir(root.path().join("moonwell/models"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path()
        .join("checkpoint")]);
}

#[test]
fn deltafins_files_for_another_model_are_left_out() {
    let root = deltafin_root(fine_tuned().path());
    let said = User::new().run("--model owner/model").env("DELTAFIN_ROOT", root.path()).is_right();
    assert!(said.contains("another model"), "{said}");
}
