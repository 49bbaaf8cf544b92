//! Against programs that nobody here wrote, started on loopback.

use moonwell_storage::{Registry, conformance};

use super::*;
use crate::harness::{Process, free_port, program};

/// Holds the conformance suite's files under `suite`, and `k3-tiny` under `tiny`.
pub fn site() -> TempDir {
    let site = tempfile::tempdir().unwrap();
    fs::rename(conformance_folder().path(), site.path().join("suite")).unwrap();
    fs::rename(copy_of_tiny().path(), site.path().join("tiny")).unwrap();
    site
}

pub fn serves_both(root: &str, variables: &[(&str, &str)]) {
    conformance::check(&*Registry::with_variables(variables.iter().copied()).open(&format!("{root}/suite")).unwrap());
    let user = User::new();
    let command = |words: &str| {
        let mut command = user.command(&format!("{words} --model {root}/tiny"));
        command.envs(variables.iter().copied());
        command
    };
    gives_the_reference(command);
    command("pull --full").succeeds();
    assert_published(&[user.store().join("checkpoint")]);
}

fn upload(site: &Path, remote: &str) -> Option<()> {
    let mut rclone = program("rclone")?;
    rclone.args(["copy", "--config=/dev/null", "--retries=30", "--retries-sleep=1s"]).arg(site).arg(remote).succeeds();
    Some(())
}

/// In the foreground, and writing only in its folder.
pub fn start_nginx(folder: &Path, config: &str, port: u16) -> Option<Process> {
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path temp;"));
    let config = config.replace("http {", &format!("http {{ access_log off; {}", paths.concat()));
    fs::write(folder.join("nginx.conf"), format!("daemon off; master_process off; pid pid;\n{config}")).unwrap();
    Some(Process::listening(program("nginx")?.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder), port))
}

#[test]
fn nginx() {
    let (site, port) = (site(), free_port());
    let config = format!("events {{}} http {{ server {{ listen 127.0.0.1:{port}; root .; }} }}");
    let Some(_server) = start_nginx(site.path(), &config, port) else { return };
    serves_both(&format!("http://127.0.0.1:{port}"), &[]);
}

/// Only Linux takes its certificates from `SSL_CERT_FILE`.
#[cfg(target_os = "linux")]
#[test]
fn a_plain_server_may_redirect_to_a_secure_one_that_is_trusted() {
    let (site, plain, secure) = (site(), free_port(), free_port());
    let Some(mut openssl) = program("openssl") else { return };
    let words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    openssl.args(words.split_whitespace()).current_dir(&site).succeeds();
    let config = format!(
        "events {{}} http {{
            server {{ listen 127.0.0.1:{plain}; return 302 https://127.0.0.1:{secure}$uri; }}
            server {{ listen 127.0.0.1:{secure} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; root .; }}
        }}"
    );
    let Some(_server) = start_nginx(site.path(), &config, secure) else { return };
    let (user, model) = (User::new(), format!("--model http://127.0.0.1:{plain}/tiny"));
    let refused = user.run(&model).with_input(b"");
    assert!(refused.code == Some(1) && refused.err.contains("SSL_CERT_FILE"), "{}", refused.err);
    user.run(&model).env("SSL_CERT_FILE", site.path().join("cert.pem")).is_right();
}

/// A [`site`] as `s3://bucket`, on SeaweedFS.
pub struct Bucket {
    endpoint: String,
    _running: (Process, TempDir),
}

impl Bucket {
    pub fn start() -> Option<Self> {
        let (mut weed, data, port) = (program("weed")?, tempfile::tempdir().unwrap(), free_port());
        let identity = r#"{"name": "test", "credentials": [{"accessKey": "id", "secretKey": "secret"}], "actions": ["Admin", "Read", "List", "Write"]}"#;
        fs::write(data.path().join("s3.json"), format!(r#"{{"identities": [{identity}]}}"#)).unwrap();
        weed.current_dir(data.path())
            .args("server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=s3.json".split(' '));
        weed.args(["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", &format!("-s3.port={port}")]);
        let others =
            "master.port volume.port filer.port master.port.grpc volume.port.grpc filer.port.grpc s3.port.grpc";
        let server =
            Process::listening(weed.args(others.split(' ').map(|option| format!("-{option}={}", free_port()))), port);
        let endpoint = format!("http://127.0.0.1:{port}");
        let remote =
            format!(":s3,provider=SeaweedFS,access_key_id=id,secret_access_key=secret,endpoint='{endpoint}':bucket");
        upload(site().path(), &remote).map(|()| Self { endpoint, _running: (server, data) })
    }

    pub fn variables(&self) -> [(&str, &str); 3] {
        [("AWS_ENDPOINT_URL", &self.endpoint), ("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")]
    }
}

#[test]
fn s3_on_seaweedfs_with_signed_requests() {
    let Some(bucket @ Bucket { endpoint, .. }) = &Bucket::start() else { return };
    serves_both("s3://bucket", &bucket.variables());

    let user = User::new();
    user.run("--model s3://bucket/tiny")
        .env("AWS_ENDPOINT_URL", endpoint)
        .fails_with(&["denies access", "check the keys"]);
    fs::create_dir(user.home.path().join(".aws")).unwrap();
    fs::write(user.home.path().join(".aws/credentials"), "[work]\naws_access_key_id=id\naws_secret_access_key=secret")
        .unwrap();
    fs::write(user.home.path().join(".aws/config"), format!("[profile work]\nendpoint_url={endpoint}")).unwrap();
    user.run("--model s3://bucket/tiny").env("AWS_PROFILE", "work").is_right();
}

#[test]
fn azure_on_azurite_with_signed_requests() {
    let Some(mut azurite) = program("azurite-blob") else { return };
    let (site, port, key) = (site(), free_port(), "c2VjcmV0");
    azurite.env("AZURITE_ACCOUNTS", format!("account:{key}")).args([
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        &port.to_string(),
    ]);
    let _server = Process::listening(
        azurite.args(["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]),
        port,
    );
    let endpoint = format!("http://127.0.0.1:{port}/account");
    let Some(()) =
        upload(site.path(), &format!(":azureblob,account=account,key={key},endpoint='{endpoint}':container"))
    else {
        return;
    };
    let connection = format!("AccountName=account;AccountKey={key};BlobEndpoint={endpoint}");
    serves_both("az://container", &[("AZURE_STORAGE_CONNECTION_STRING", &connection)]);
}

#[test]
fn the_hubs_own_client_accepts_the_mock_and_we_accept_its_cache() {
    let Some(mut hf) = program("hf") else { return };
    let user = User::new();
    hf.env("HOME", user.home.path()).env("HF_ENDPOINT", user.hub.endpoint());
    hf.envs(["HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"].map(|name| (name, "1")));
    hf.args(["download", "owner/model"]).succeeds();
    assert_published(&[user.home.path().join(".cache/huggingface/hub/models--owner--model/snapshots")]);
    assert!(user.hub.requests().iter().any(|request| request.is_cdn));
    user.run("--model owner/model").is_right();
    assert!(user.hub.requests().is_empty());
}
