//! What is written of prompts, who can read it, and what is never printed.

use std::collections::BTreeMap;
use std::fs;

use crate::harness::{Finish, is_private, moonwell, tiny};
use crate::storage::mock::Mock;
use crate::support::{files_under, fixture};

#[test]
fn with_no_history_the_store_does_not_tell_which_tokens_were_said() {
    let mock = Mock::serve(fixture("k3-tiny"));
    let written_by = |model: &str, text: &str| {
        let (home, mut command) = (tempfile::tempdir().unwrap(), moonwell());
        command.env("HOME", home.path()).args(["chat", "--no-history", "--max-new", "1", "--model", model]);
        assert_eq!(command.with_input(text.repeat(40).as_bytes()).code, Some(0));
        let files = files_under(home.path()).into_iter().map(|path| path.strip_prefix(&home).unwrap().to_owned());
        assert!(files.clone().all(|file| !file.starts_with(".moonwell/states")));
        let of_embedding = files.filter(|file| file.to_string_lossy().contains("model-00010"));
        BTreeMap::from_iter(of_embedding.map(|file| (file.clone(), fs::read(home.path().join(file)).unwrap())))
    };
    for model in [fixture("k3-tiny").to_str().unwrap(), &mock.plain()] {
        let written = written_by(model, "yes ");
        assert!(!written.is_empty() && written == written_by(model, "No! "));
    }
}

#[test]
fn a_trace_is_written_only_when_asked_for_and_for_its_owner() {
    let root = tempfile::tempdir().unwrap();
    let trace = root.path().join("trace");
    tiny("Hi --max-new 1").env("DELTAFIN_ROOT", root.path()).succeeds();
    assert!(!root.path().join("k3-meta").exists());
    fs::write(&trace, "").unwrap();
    tiny("Hi --max-new 1 --trace").arg(&trace).succeeds();
    assert!(is_private(&trace));
}

#[test]
fn no_address_prints_its_password_even_a_mistyped_one() {
    let host = "127.0.0.1:1";
    for start in ["http://", "htp://", "http:/", "http//", "", "hf://", " http://", "ftp://"] {
        for password in ["hunter2", "hun/ter2", "hun@ter2", "hun#ter2"] {
            let address = format!("{start}me:{password}@{host}/k3?token=hunter2");
            for words in [
                &["run", "Hi", "--model"][..],
                &["run", "Hi", "--max-new", "0", "--model", "demo", "--mirror"],
                &["pull"],
            ] {
                let outcome = moonwell().env("MOONWELL_TIMEOUT", "0.05").args(words).arg(&address).with_input(b"");
                assert!(!outcome.err.contains("ter2") && !outcome.out.contains("ter2"), "{address}: {}", outcome.err);
            }
        }
    }
}
