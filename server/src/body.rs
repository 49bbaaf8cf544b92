//! A request's body: received within limits, and unpacked.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, StatusCode, header};
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use moonwell_engine::{Allowance, Lease};
use ruzstd::decoding::StreamingDecoder;

use crate::error::{ApiError, Result};
use crate::{LARGEST_BODY, memory};

const SLOWEST_BODY: Duration = Duration::from_secs(120);
/// When memory is short, an upload may not hold so much for so long.
const SLOW_UPLOAD: (usize, Duration) = (256 << 10, Duration::from_secs(5));

/// The most that HTTP allows zstd (RFC 9659).
const LARGEST_WINDOW: usize = 8 << 20;
const UNPACKED_AT_ONCE: u64 = 1 << 20;

pub struct Received {
    bytes: Vec<u8>,
    /// Its `Content-Encoding`.
    coding: String,
    pub lease: Lease,
}

fn too_large() -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 32 MB; shorten it")
}

impl Received {
    /// This blocks.
    pub fn text(&mut self) -> Result<String> {
        let packed = std::mem::take(&mut self.bytes);
        let mut rest = &packed[..];
        match &self.coding[..] {
            "" | "identity" => self.bytes = packed,
            "gzip" | "x-gzip" => self.unpack(Ok(MultiGzDecoder::new(rest)), packed.len())?,
            "deflate" => self.unpack(Ok(ZlibDecoder::new(rest)), packed.len())?,
            "zstd" => {
                while !rest.is_empty() {
                    let frame = StreamingDecoder::new_with_max_window_size(&mut rest, LARGEST_WINDOW as u64);
                    self.unpack(frame.map_err(io::Error::other), packed.len() + LARGEST_WINDOW)?;
                }
            }
            other => {
                let message = format!("the Content-Encoding {other:?} is not supported; use gzip or zstd, or none");
                return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
            }
        }
        let bytes = std::mem::take(&mut self.bytes);
        let text = moonwell_storage::decode_file(&bytes).map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, cause));
        Ok(text?.into_owned())
    }

    /// `beside` is the memory that is in use meanwhile.
    fn unpack(&mut self, decoder: io::Result<impl Read>, beside: usize) -> Result<()> {
        let coding = &self.coding;
        let damaged =
            |cause| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not valid {coding}: {cause}"));
        let mut decoder = decoder.map_err(damaged)?;
        while self.bytes.len() <= LARGEST_BODY {
            self.lease.resize(beside + 2 * self.bytes.len())?;
            if decoder.by_ref().take(UNPACKED_AT_ONCE).read_to_end(&mut self.bytes).map_err(damaged)? == 0 {
                return Ok(());
            }
        }
        Err(too_large())
    }
}

/// It takes memory only as it arrives. One that is refused is still read to its end, or its client would not listen.
pub async fn receive(headers: &HeaderMap, body: Body, allowance: &Allowance) -> Result<Received> {
    let coding = headers.get(header::CONTENT_ENCODING).map(|name| String::from_utf8_lossy(name.as_bytes()));
    let coding = coding.unwrap_or_default().trim().to_lowercase();
    if body.size_hint().lower() > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let began = Instant::now();
    let mut len = 0;
    let mut kept = Ok((Vec::new(), allowance.lease()));
    while began.elapsed() < SLOWEST_BODY {
        let chunk = match tokio::time::timeout(Duration::from_secs(1), chunks.next()).await {
            Ok(None) => return Ok(kept.map(|(bytes, lease)| Received { bytes, coding, lease })?),
            Ok(Some(chunk)) => chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body broke off"))?,
            Err(_) => Default::default(),
        };
        len += chunk.len();
        if len > LARGEST_BODY {
            return Err(too_large());
        }
        kept = kept.and_then(|(mut bytes, mut lease)| {
            if allowance.is_short() && len > SLOW_UPLOAD.0 && began.elapsed() > SLOW_UPLOAD.1 {
                return Err(moonwell_engine::Error::Busy);
            }
            allowance.check(memory::BODY_BYTE * len)?;
            lease.resize(2 * len)?;
            bytes.extend_from_slice(&chunk);
            Ok((bytes, lease))
        });
    }
    Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took over two minutes to arrive"))
}
