//! `moonwell doctor`.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::*;
use crate::support::{fixture, skip};

/// The status and detail of the last finding for a check whose subject starts so.
fn found<'a>(report: &'a Value, subject: &str, check: &str) -> [&'a str; 2] {
    let is_it = |it: &&Value| it["subject"].as_str().unwrap().starts_with(subject) && it["check"] == check;
    let finding =
        report["findings"].as_array().unwrap().iter().rfind(is_it).unwrap_or_else(|| panic!("{check}: {report}"));
    assert_eq!(finding["remedy"].is_null(), finding["status"] == "ok");
    ["status", "detail"].map(|field| finding[field].as_str().unwrap())
}

#[test]
fn a_sound_machine_passes_and_the_report_names_no_folder() {
    let Some(()) = has_gpu() else { return };
    let parent = tempfile::Builder::new().prefix("zoe-secret").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let home = parent.path().join("store");
    let report =
        moonwell().args(["doctor", "--json"]).env("MOONWELL_HOME", &home).env("MOONWELL_MODEL", "unread").json();
    assert_eq!(report["passed"], true);
    for (device, check) in ["CPU", "GPU 0"]
        .into_iter()
        .flat_map(|device| ["reference model", "same bits", "pipes"].map(|check| (device, check)))
    {
        assert_eq!(found(&report, device, check)[0], "ok");
    }
    assert!(found(&report, "GPU 0", "residency")[1].contains("after a pause"));
    if found(&report, "GPU 0", "driver")[1].contains("llvmpipe") {
        assert_eq!(found(&report, "GPU 0", "direct reads"), ["ok", "they land in imported memory"]);
    }
    assert!(!report.to_string().contains("zoe-secret"));
    assert_eq!(parent.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_wrong_kernel_wrong_outputs_a_missing_drive_and_refused_direct_reads_are_each_named() {
    let Some(()) = has_gpu() else { return };
    let folder = tempfile::tempdir().unwrap();
    let mut binary = std::fs::read(env!("CARGO_BIN_EXE_moonwell")).unwrap();
    let right = b"let total = kept + group_sum(";
    let at = binary.windows(right.len()).position(|text| text == right).unwrap();
    binary[at..][..right.len()].copy_from_slice(b"let total = 0.5f + group_sum(");
    std::fs::write(folder.path().join("faulty"), binary).unwrap();
    std::fs::set_permissions(folder.path().join("faulty"), PermissionsExt::from_mode(0o755)).unwrap();

    let mut command = moonwell();
    command
        .args(["doctor", "--model"])
        .arg(fixture("k3-tiny"))
        .env("FOLDER", folder.path())
        .env("TINY", fixture("k3-tiny"));
    // A ramfs has no direct reads.
    command.env(
        "SCRIPT",
        r#"mount -t ramfs none "$HOME"; echo mounted >&2
        "$0" pull --model "$TINY" --to "$FOLDER/drive"; rm -r "$FOLDER/drive"; exec "$FOLDER/faulty" "$@""#,
    );
    let outcome = in_shell(r#"exec unshare --map-root-user --mount sh -ec "$SCRIPT" "$@""#, &command).with_input(b"");
    if !outcome.err.contains("mounted") {
        return skip("only Linux, with unshare, can mount a ramfs").unwrap_or(());
    }
    assert_eq!(outcome.code, Some(1), "{}", outcome.err);
    let lines: Vec<_> = outcome.out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for start in [
        "warning direct reads: its file system refuses them",
        "FAILED connection: it is missing",
        "FAILED self-check: the GPU failed its self-check (attention differs from the CPU's)",
        "FAILED \"The capital of France is\": this is not K3",
        "FAILED \"$%&'(\": token 1 differs",
        "warning \"Rain falls\"",
    ] {
        let at =
            lines.iter().position(|line| line.starts_with(start)).unwrap_or_else(|| panic!("{start}: {}", outcome.out));
        assert!(lines[at + 1].starts_with("remedy: "));
    }
    assert!(outcome.out.ends_with("4 of the checks failed.\n") && !outcome.out.contains("k3-tiny"), "{}", outcome.out);
}
