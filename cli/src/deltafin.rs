//! Deltafin's environment variables. They become defaults, so a flag or a `MOONWELL_` variable beats them.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::K3;

/// Our value for theirs, or `None` for one that they would not take either.
type Translate = fn(&str) -> Option<String>;

/// The variable, our option, the values it takes, and their translation.
/// `K3_TEMPLATES` is accepted by being ignored: it asks for buffers to be reused, which they always are.
const VARIABLES: &[(&str, &str, &str, Translate)] = &[
    ("K3_DEV", "device", "mps, cuda or cpu", |value| match value {
        "mps" | "cuda" => Some("gpu".into()),
        _ => (value == "cpu").then(|| value.into()),
    }),
    ("K3_PRELOAD", "read_ahead", "0 or 1", switch),
    ("K3_SPINE", "spine", "int8 or bf16", |value| ["int8", "bf16"].contains(&value).then(|| value.into())),
    ("K3_SPEC", "draft", "0 or 1", |value| switch(value).map(|on| if on == "1" { "auto" } else { "off" }.into())),
    ("K3_PREFETCH", "prefetch", "0 or 1", switch),
    ("K3_APPROX", "approx", "0 or 1", switch),
    ("K3_PROFILE", "profile", "0 or 1", switch),
    ("K3_RAM_GB", "memory", "a number of gigabytes", |value| {
        value.parse().ok().filter(|size: &f64| size.is_finite() && *size > 0.0).map(|size| format!("{size}GB"))
    }),
    ("K3_SERVER_MAX_TOKENS", "max_tokens", "a number of tokens", |value| {
        value.parse::<usize>().ok().map(|n| n.to_string())
    }),
    ("K3_PIN_LAYERS", "pin_layers", "a number of layers", |value| value.parse::<usize>().ok().map(|n| n.to_string())),
];

fn switch(value: &str) -> Option<String> {
    ["0", "1"].contains(&value).then(|| value.into())
}

fn value_of(variable: &str) -> Option<String> {
    let value = env::var_os(variable)?.to_string_lossy().trim().to_owned();
    let is_no_limit = value == "0" && ["K3_RAM_GB", "K3_SERVER_MAX_TOKENS"].contains(&variable);
    (!value.is_empty() && !is_no_limit).then_some(value)
}

pub fn add_defaults(mut command: clap::Command) -> Result<clap::Command> {
    for (variable, option, choices, translate) in VARIABLES {
        let Some(value) = value_of(variable) else { continue };
        let Some(default) = translate(&value) else {
            bail!("{variable} is {value:?}; set it to {choices}, or unset it")
        };
        command = command.mut_subcommands(|subcommand| {
            subcommand.mut_args(|arg| if arg.get_id() == option { arg.default_value(default.clone()) } else { arg })
        });
    }
    Ok(command)
}

pub fn root() -> Option<PathBuf> {
    env::var_os("DELTAFIN_ROOT").filter(|root| !root.is_empty()).map(moonwell_storage::expand_home)
}

/// Whether Deltafin has downloaded some of K3, which then is the model that the user means.
pub fn has_k3() -> bool {
    root().is_some_and(|root| root.join("k3-resident").is_dir())
}

/// An address, or for K3 on the hub whatever server the user has put in its place.
pub fn redirect(address: &str) -> String {
    let name = K3.trim_start_matches("hf://");
    let host = value_of("K3_HF_HOST");
    let path = value_of("K3_HF_PATH");
    if address.trim_start_matches("hf://") != name || (host.is_none() && path.is_none()) {
        return address.into();
    }
    let host = host.unwrap_or("huggingface.co".into());
    let path = path.unwrap_or(format!("/{name}/resolve/main/"));
    let scheme = if host.contains("://") { "" } else { "https://" };
    format!("{scheme}{}/{}", host.trim_end_matches('/'), path.trim_start_matches('/'))
}
