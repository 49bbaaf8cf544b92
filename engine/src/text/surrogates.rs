//! Half of an emoji, as JavaScript leaves one when it cuts a string short. JSON can spell it, and no text can hold it.

use std::borrow::Cow;

/// Each escape of a lone surrogate becomes one of U+FFFD.
pub fn mend_surrogates(json: &str) -> Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut mended = Cow::Borrowed(json);
    let mut next = 0;
    for (at, _) in json.match_indices('\\') {
        if at >= next {
            next = at
                + match (unit(at), unit(at + 6)) {
                    (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
                    (Some(0xd800..0xe000), _) => {
                        mended.to_mut().replace_range(at..at + 6, "\\ufffd");
                        6
                    }
                    _ => 2,
                };
        }
    }
    mended
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_lone_halves_are_replaced() {
        let mended = super::mend_surrogates(r#""\ud83c\ud83c\udf19\udf19 \\ud83c \\\uD83C\n月\ud83c""#);
        assert_eq!(
            serde_json::from_str::<String>(&mended).unwrap(),
            "\u{fffd}🌙\u{fffd} \\ud83c \\\u{fffd}\n月\u{fffd}"
        );
    }
}
