//! Images in requests.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::harness::png;
use crate::support::fixture;

pub fn showing(url: &str) -> Value {
    let content = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]);
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 3, "top_logprobs": 1, "reasoning_effort": "none"})
}

pub fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

fn plain(shade: u8) -> Vec<u8> {
    png([56, 84, 3], vec![shade; 56 * 84 * 3])
}

fn seeing_server() -> Served {
    Served::start(moonwell().args(["serve", "--model"]).arg(fixture("k3-tiny")))
}

#[test]
fn state_is_keyed_by_an_images_content() {
    let server = seeing_server();
    let [dark, light, again] = [0, 255, 0].map(|shade| server.whole(CHAT, &showing(&url(&plain(shade)))));
    let cached = |reply: &Value| reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    assert!(dark["choices"] == again["choices"] && dark["choices"] != light["choices"]);
    assert_eq!([cached(&light), cached(&again)], [json!(0), dark["usage"]["prompt_tokens"].clone()]);
}

#[test]
fn no_address_is_fetched_and_a_bad_image_is_refused() {
    let (server, bait) = (seeing_server(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    server.post(CHAT, &showing(&format!("http://{}/a.png", bait.local_addr().unwrap()))).fails(400, "data");
    bait.set_nonblocking(true).unwrap();
    assert!(bait.accept().is_err());
    server.post(CHAT, &showing(&url(b"no image"))).fails(400, "PNG");
    server.post(CHAT, &showing(&url(&plain(0)[..60]))).fails(400, "image");
    // A GIF's header alone, of 65,535 pixels a side.
    server.post(CHAT, &showing(&url(b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02"))).fails(400, "pixels");
    server.whole(CHAT, &showing(&url(&plain(0))));
    serve("").post(CHAT, &showing(&url(&plain(0)))).fails(400, "no vision tower");
}
