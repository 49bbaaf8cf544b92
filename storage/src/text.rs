use std::borrow::Cow;

#[derive(Debug, thiserror::Error)]
#[error("the text is not valid UTF-8 or UTF-16; save it as UTF-8")]
pub struct NotText;

/// A file's text: UTF-8, or UTF-16 with a byte-order mark, as Windows saves it. The mark is dropped, and all else kept.
pub fn decode_file(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        _ => Err(NotText),
    }
}
