//! From a file's bytes to its text.

use crate::error::{Error, Result};

/// A file's text: UTF-8, or UTF-16 with a byte-order mark, as Windows saves it. The mark is dropped, and all else kept.
pub fn decode_file(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok(),
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] => None,
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(String::from),
    };
    text.ok_or_else(|| Error::Request("the text is not valid UTF-8 or UTF-16; save it as UTF-8".into()))
}
