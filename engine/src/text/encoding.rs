use std::borrow::Cow;

use crate::error::{Error, Result};

/// A file's text: UTF-8, or UTF-16 with a byte-order mark, as Windows saves it. The mark is dropped, and all else kept.
pub fn decode_file(bytes: &[u8]) -> Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        _ => Err(Error::Request("the text is not valid UTF-8 or UTF-16; save it as UTF-8".into())),
    }
}
