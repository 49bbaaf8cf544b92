use std::io::Cursor;

use base64::Engine as _;

use crate::error::{Error, Result};

/// The width and height of the image in a data URL, from its header alone. No address is ever fetched.
pub fn size(url: &str) -> Result<(u32, u32)> {
    let fail = |cause: &dyn std::fmt::Display| {
        Error::Request(format!("cannot read an image: {cause}; send PNG, JPEG, WebP or GIF as a base64 data URL"))
    };
    let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let (_, data) = data.ok_or_else(|| fail(&"its URL does not hold the image"))?;
    let bytes = base64::prelude::BASE64_STANDARD.decode(data).map_err(|cause| fail(&cause))?;
    let reader = image::ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(|cause| fail(&cause))?;
    reader.into_dimensions().map_err(|cause| fail(&cause))
}
