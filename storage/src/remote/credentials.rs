//! Chooses object_store's settings from the environment.
//!
//! With no credentials, each of its builders would ask the cloud's instance-metadata service for some. Unless
//! `MOONWELL_INSTANCE_CREDENTIALS` allows that, requests go unsigned instead.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ini::{Ini, ParseOption};

use crate::variables::Variables;

/// By object_store's names for them, which are the usual variables' in lower case.
pub type Settings = BTreeMap<String, String>;

fn has(settings: &Settings, any_of: &[&str]) -> bool {
    any_of.iter().any(|name| settings.contains_key(*name))
}

fn unsigned_unless(has_credentials: bool, prefix: &str, mut settings: Settings, variables: &Variables) -> Settings {
    if !has_credentials && !variables.is_on("MOONWELL_INSTANCE_CREDENTIALS") {
        settings.insert(format!("{prefix}_skip_signature"), "true".into());
    }
    settings
}

pub fn s3(variables: &Variables) -> Result<Settings, String> {
    let mut settings = variables.starting_with("AWS_");
    let name = variables.get("AWS_PROFILE").unwrap_or("default");
    let mut profile = Settings::new();
    for (variable, default, heading) in [
        ("AWS_CONFIG_FILE", "~/.aws/config", if name == "default" { name.into() } else { format!("profile {name}") }),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name.into()),
    ] {
        let path = variables.path_or(variable, variables.expand(default));
        profile.extend(section(&path, &heading)?);
    }
    let keys = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
    if !has(&settings, &keys[..2]) {
        settings.remove(keys[2]);
        settings.extend(keys.iter().filter_map(|key| profile.remove_entry(*key)));
    }
    for (key, ours, overriding) in [
        ("region", "aws_region", &["aws_region", "aws_default_region"][..]),
        ("endpoint_url", "aws_endpoint_url", &["aws_endpoint_url", "aws_endpoint"]),
    ] {
        if let Some(value) = profile.remove(key).filter(|_| !has(&settings, overriding)) {
            settings.insert(ours.into(), value);
        }
    }
    let has_web_identity = has(&settings, &["aws_web_identity_token_file"]) && has(&settings, &["aws_role_arn"]);
    let has_credentials = has(&settings, &keys[..2]) || has_web_identity;
    if !has_credentials && variables.get("AWS_PROFILE").is_some() {
        let remedy = "run `eval \"$(aws configure export-credentials --format env)\"`";
        return Err(format!("AWS_PROFILE names {name:?}, which has no static keys; check the name, or {remedy}"));
    }
    Ok(unsigned_unless(has_credentials, "aws", settings, variables))
}

/// One section of an INI file. A file that is missing has none.
fn section(path: &Path, heading: &str) -> Result<Settings, String> {
    // The cause is left out, as it could quote a secret.
    let malformed = || format!("{} is malformed; check it with `aws configure list`", path.display());
    let bytes = fs::read(path).unwrap_or_default();
    let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
    let text = crate::decode_file(&bytes).map_err(|_| malformed())?;
    // rust-ini takes an indented comment for the start of a key.
    let text = text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let file = Ini::load_from_str_opt(&text, options).map_err(|_| malformed())?;
    let pairs = file.section(Some(heading)).into_iter().flat_map(|section| section.iter());
    Ok(pairs.map(|(key, value)| (key.to_lowercase(), value.into())).collect())
}

pub fn gcs(variables: &Variables) -> Settings {
    let mut settings = variables.starting_with("GOOGLE_");
    let logged_in = variables.expand("~/.config/gcloud/application_default_credentials.json");
    // object_store takes no other kinds of login, and an emulator must not be sent a real token.
    let login: serde_json::Value =
        serde_json::from_slice(&fs::read(&logged_in).unwrap_or_default()).unwrap_or_default();
    let is_usable = login["type"] == "authorized_user" || login["type"] == "service_account";
    if is_usable && variables.get("STORAGE_EMULATOR_HOST").is_none() {
        settings.entry("google_application_credentials".into()).or_insert(logged_in.display().to_string());
    }
    if let Some(host) = variables.get("STORAGE_EMULATOR_HOST") {
        let url = if host.contains("://") { host.into() } else { format!("http://{host}") };
        settings.entry("google_base_url".into()).or_insert(url);
    }
    let credentials = [
        "google_application_credentials",
        "google_bearer_token",
        "google_service_account",
        "google_service_account_key",
        "google_service_account_path",
    ];
    let mut settings = unsigned_unless(has(&settings, &credentials), "google", settings, variables);
    if settings.get("google_skip_signature").is_some_and(|value| value == "true") {
        // It is never sent. Without one, the builder would read the login all the same.
        settings.insert("google_bearer_token".into(), "none".into());
    }
    settings
}

pub fn azure(variables: &Variables) -> Settings {
    let mut settings = variables.starting_with("AZURE_");
    // The Azure CLI's names, and those in a connection string.
    let connection = variables.get("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let field = |name: &str| connection.split(';').find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
    for (ours, value) in [
        ("azure_storage_account_name", variables.get("AZURE_STORAGE_ACCOUNT").or(field("AccountName"))),
        ("azure_storage_account_key", variables.get("AZURE_STORAGE_KEY").or(field("AccountKey"))),
        ("azure_storage_sas_token", field("SharedAccessSignature")),
        ("azure_storage_endpoint", field("BlobEndpoint")),
    ] {
        if let Some(value) = value {
            settings.entry(ours.into()).or_insert(value.into());
        }
    }
    let kinds = [
        ("bearer_token", &["azure_storage_token"][..]),
        ("access_key", &["azure_storage_account_key", "azure_storage_access_key", "azure_storage_master_key"]),
        ("workload_identity", &["azure_federated_token_file"]),
        ("client_secret", &["azure_client_secret", "azure_storage_client_secret"]),
        ("sas_token", &["azure_storage_sas_token", "azure_storage_sas_key"]),
    ];
    let kind = kinds.iter().find(|(_, names)| has(&settings, names)).map(|(kind, _)| *kind);
    // Named, or credentials with a part missing would fall through to the instance's.
    let kind = kind.or(variables.is_on("AZURE_USE_AZURE_CLI").then_some("azure_cli"));
    settings.extend(kind.map(|kind| ("azure_credential_type".into(), kind.into())));
    let has_credentials = kind.is_some() || variables.is_on("AZURE_STORAGE_USE_EMULATOR");
    unsigned_unless(has_credentials, "azure", settings, variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No client is built here, so nothing can reach a metadata service.
    fn skips(pairs: &[(&str, &str)]) -> [bool; 3] {
        let variables = pairs.iter().copied().collect();
        let settings = [s3(&variables).unwrap(), gcs(&variables), azure(&variables)];
        settings.map(|settings| settings.iter().any(|(key, value)| key.ends_with("skip_signature") && value == "true"))
    }

    #[test]
    fn instance_credentials_are_used_only_when_asked_for() {
        assert_eq!(skips(&[]), [true; 3]);
        assert_eq!(skips(&[("MOONWELL_INSTANCE_CREDENTIALS", "1")]), [false; 3]);
        let halves = [
            ("AWS_ROLE_ARN", "role"),
            ("AWS_ACESS_KEY_ID", "misspelt"),
            ("AWS_SKIP_SIGNATURE", "false"),
            ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/v2"),
            ("GOOGLE_CLOUD_PROJECT", "project"),
            ("AZURE_CLIENT_ID", "id"),
            ("AZURE_CREDENTIAL_TYPE", "managed_identity"),
        ];
        assert_eq!(skips(&halves), [true; 3]);
        let keys = [("AWS_ACCESS_KEY_ID", "id"), ("GOOGLE_SERVICE_ACCOUNT", "file"), ("AZURE_CLIENT_SECRET", "s")];
        assert_eq!(skips(&keys), [false; 3]);
        assert_eq!(azure(&keys.into_iter().collect())["azure_credential_type"], "client_secret");
    }

    #[test]
    fn comments_and_nested_settings_never_mix_profiles() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "# all\n  ; of them\n[default] # mine\n  # a = no\nkey = a/b+c#d\\e\ns3 =\n  threads = 4\n  # next\n[prod]\nkey = p";
        fs::write(&file, text).unwrap();
        let values = |heading| section(file.path(), heading).unwrap().into_values().collect::<Vec<_>>();
        assert_eq!([values("default"), values("prod")], [&["a/b+c#d\\e", "", "4"][..], &["p"]]);
    }

    #[test]
    fn a_profile_gives_what_the_variables_do_not() {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join(".aws")).unwrap();
        let credentials =
            "\u{feff}[work]\r\naws_access_key_id = id\r\nAWS_SECRET_ACCESS_KEY=a=b\r\n[default]\r\naws_session_token=t";
        fs::write(home.path().join(".aws/credentials"), credentials).unwrap();
        fs::write(home.path().join(".aws/config"), "[profile work]\nregion = eu-west-1\n# endpoint_url = no").unwrap();
        let settings = |pairs: &[(&str, &str)]| {
            s3(&[("HOME", home.path().to_str().unwrap()), ("AWS_PROFILE", "work")]
                .iter()
                .chain(pairs)
                .copied()
                .collect())
        };
        let values = |settings: Settings| settings.into_values().collect::<Vec<_>>();
        assert_eq!(values(settings(&[]).unwrap()), ["id", "work", "eu-west-1", "a=b"]);
        let overridden = settings(&[("AWS_ACCESS_KEY_ID", "mine"), ("AWS_DEFAULT_REGION", "here")]).unwrap();
        assert_eq!(values(overridden), ["mine", "here", "work"]);
        assert!(settings(&[("AWS_PROFILE", "absent")]).unwrap_err().contains("no static keys"));
    }
}
