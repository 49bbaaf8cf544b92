//! Flags, our variables and Deltafin's.

use std::process::Stdio;

use crate::harness::{Finish, has_gpu, moonwell, tiny};
use crate::support::fixture;

/// What a run says on standard error.
fn said(variables: &[(&str, &str)], words: &str) -> String {
    tiny(&format!("Hi --max-new 2 {words}")).envs(variables.iter().copied()).succeeds().err
}

#[test]
fn a_flag_beats_our_variable_which_beats_deltafins() {
    let (theirs, ours) = (("K3_RAM_GB", "1.5"), ("MOONWELL_MEMORY", "1.25 GiB"));
    assert!(said(&[theirs], "").contains("; 1.5 GB of memory"));
    assert!(said(&[theirs, ours], "").contains("; 1.3 GB of memory"));
    assert!(said(&[theirs, ours], "--memory 1G").contains("; 1.0 GB of memory"));
    moonwell().env("MOONWELL_MODEL", fixture("k3-tiny")).args(["run", "Hi", "--max-new", "1"]).succeeds();
}

#[test]
fn deltafins_variables_have_their_effects() {
    assert!(said(&[("K3_PIN_LAYERS", "0")], "").contains("; 0 B of the"));
    assert!(said(&[("K3_PROFILE", "1")], "").contains("decode: routed experts"));
    assert_eq!(said(&[("K3_PROFILE", "0"), ("K3_TEMPLATES", "0"), ("K3_RAM_GB", "0")], "").lines().count(), 1);
    assert!(said(&[("K3_PRELOAD", "0")], "").contains("no reading ahead"));
    let guesses = |value| said(&[("K3_PREFETCH", value)], "--weight-memory 3MB").contains("guessing experts");
    assert!(guesses("1") && !guesses("0"));
    let drafted = |value| {
        let mut command = crate::harness::run("demo", "--json --chat --think off");
        command.arg("Repeat after me: one two three four five six").env("K3_SPEC", value).json()["stats"]["drafted_tokens"].take()
    };
    assert!(drafted("1") != 0 && drafted("0") == 0);
    tiny("Hi").env("K3_DEV", "tpu").fails_with(&["K3_DEV", "mps, cuda or cpu"]);
}

#[test]
fn only_asking_for_the_gpu_takes_a_software_one() {
    let Some(()) = has_gpu() else { return };
    assert!(!said(&[("K3_DEV", "mps")], "").contains("on CPU"));
    assert!(said(&[], "--device auto").contains("on CPU"), "a small model is quicker there");
    let Some(large) = crate::support::checkpoint("k3-deep") else { return };
    assert!(!crate::harness::run(large, "Hi --max-new 0 --device auto").succeeds().err.contains("llvmpipe"));
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_auto_takes_the_cpu_and_gpu_is_refused() {
    let no_driver = [("VK_DRIVER_FILES", "/nowhere.json"), ("VK_ICD_FILENAMES", "/nowhere.json")];
    assert!(said(&no_driver, "--device auto").contains("on CPU"));
    tiny("Hi --device gpu").envs(no_driver).fails_with(&["no GPU was found", "--device cpu"]);
}

#[test]
fn a_budget_over_the_machines_is_obeyed_with_a_warning() {
    assert!(said(&[], "--memory 900TB").contains("warning: --memory 900.00 TB is over"));
}

#[test]
fn the_shell_completes_commands_and_options() {
    let Some(mut bash) = crate::harness::program("bash") else { return };
    let script = moonwell().args(["completions", "bash"]).succeeds().out;
    let tab = "COMP_WORDS=(moonwell run --weight-); COMP_CWORD=2; _moonwell moonwell --weight- run; echo $COMPREPLY";
    bash.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    assert_eq!(bash.with_input(format!("{script}\n{tab}").as_bytes()).out, "--weight-memory\n");
}
