//! A thinking block's signature. Clients send it back unread, so thinking that is not shown travels in it.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

const MARK: &str = "moonwell thinking 1\n";

pub fn seal(hidden: &str) -> String {
    BASE64_STANDARD.encode(format!("{MARK}{hidden}"))
}

/// `None` if it is another server's.
pub fn open(signature: &str) -> Option<String> {
    let text = String::from_utf8(BASE64_STANDARD.decode(signature).ok()?).ok()?;
    text.strip_prefix(MARK).map(String::from)
}
