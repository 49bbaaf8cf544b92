//! Object stores against a mock of what their documentation says: GCS's XML API, and S3's refusals.

use std::net::TcpListener;
use std::sync::Mutex;

use axum::http::request::Parts;
use axum::http::{Response, header};
use percent_encoding::percent_decode_str;

use super::peers::{serves_both, site};
use super::*;
use crate::harness::RUNTIME;

/// Serves a folder as the bucket `bucket`. `refusal` may give a status in place of the answer, which it is shown.
fn bucket(folder: &Path, refusal: impl Fn(&Parts, u16) -> Option<u16> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    let (folder, refusal) = (folder.to_owned(), Arc::new(refusal));
    let respond = async move |request: Parts| {
        let answer = answer(&folder, &request);
        let refused = refusal(&request, answer.status().as_u16()).map(|status| Response::builder().status(status));
        refused.map_or(answer, |refused| refused.body(Vec::new()).unwrap()).map(axum::body::Body::from)
    };
    RUNTIME.spawn(async move {
        axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), axum::Router::new().fallback(respond)).await
    });
    address
}

/// "Get Object" and "List Objects", with `list-type=2`.
fn answer(folder: &Path, request: &Parts) -> Response<Vec<u8>> {
    let decoded = |text: &str| percent_decode_str(text).decode_utf8().unwrap().into_owned();
    let key = decoded(request.uri.path().strip_prefix("/bucket").unwrap().trim_start_matches('/'));
    if key.is_empty() {
        let prefix =
            decoded(request.uri.query().unwrap().split('&').find_map(|own| own.strip_prefix("prefix=")).unwrap());
        let files = fs::read_dir(folder.join(&prefix)).unwrap().flatten().filter(|entry| entry.path().is_file());
        let contents = files.map(|entry| {
            let (name, size) = (entry.file_name().into_string().unwrap(), entry.metadata().unwrap().len());
            format!("<Contents><Key>{prefix}{name}</Key><Generation>1</Generation><LastModified>2020-01-02T03:04:05.678Z</LastModified><ETag>\"e\"</ETag><Size>{size}</Size></Contents>")
        });
        let contents: String = contents.collect();
        return Response::new(
            format!(
                "<ListBucketResult><Name>bucket</Name><IsTruncated>false</IsTruncated>{contents}</ListBucketResult>"
            )
            .into(),
        );
    }
    let Ok(bytes) = fs::read(folder.join(key)) else {
        return Response::builder().status(404).body(Vec::new()).unwrap();
    };
    let answer = Response::builder().header(header::ETAG, "\"e\"").header("x-goog-generation", 1);
    let answer = answer.header(header::LAST_MODIFIED, "Thu, 02 Jan 2020 03:04:05 GMT");
    let Some(range) = request.headers.get(header::RANGE) else {
        return answer.header(header::CONTENT_LENGTH, bytes.len()).body(bytes).unwrap();
    };
    let ends = range.to_str().unwrap().strip_prefix("bytes=").unwrap().split_once('-').unwrap();
    let [first, last] = [ends.0, ends.1].map(|end| end.parse::<usize>().unwrap());
    let answer = answer.status(206).header(header::CONTENT_RANGE, format!("bytes {first}-{last}/{}", bytes.len()));
    answer.body(bytes[first..=last].into()).unwrap()
}

#[test]
fn gcs_is_read_unsigned_or_with_a_token() {
    let (site, tokens) = (site(), Arc::new(Mutex::new(std::collections::BTreeSet::new())));
    let seen = tokens.clone();
    let address = bucket(site.path(), move |request, _| {
        seen.lock()
            .unwrap()
            .insert(request.headers.get(header::AUTHORIZATION).map(|own| own.to_str().unwrap().to_owned()));
        None
    });
    serves_both("gs://bucket", &[("STORAGE_EMULATOR_HOST", &address)]);
    assert_eq!(std::mem::take(&mut *tokens.lock().unwrap()), [None].into());
    User::new()
        .run("--model gs://bucket/tiny")
        .env("STORAGE_EMULATOR_HOST", &address)
        .env("GOOGLE_BEARER_TOKEN", "t")
        .is_right();
    assert_eq!(*tokens.lock().unwrap(), [Some("Bearer t".into())].into());
}

#[test]
fn s3s_lasting_refusals_are_not_taken_for_passing_ones() {
    let site = site();
    let run = |address: String| {
        let mut command = moonwell();
        command.args(SHORT_RUN.split(' ')).args(["--model", "s3://bucket/tiny"]).env("AWS_ENDPOINT_URL", address);
        command.envs([("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret"), ("MOONWELL_TIMEOUT", "1")]);
        command
    };
    for (status, phrase) in
        [(400, "may have expired"), (301, "AWS_REGION"), (403, "denies access"), (503, "try again later")]
    {
        let said = run(bucket(site.path(), move |_, _| Some(status))).with_input(b"").err;
        assert!(said.contains(phrase) && said.contains("try again") == (status == 503), "{said}");
    }
    // With no leave to list, what is absent is denied.
    fs::remove_file(site.path().join("tiny/generation_config.json")).unwrap();
    run(bucket(site.path(), |request, status| (status == 404 || request.uri.query().is_some()).then_some(403)))
        .is_right();
}
