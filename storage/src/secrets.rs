/// An address that may be mistyped, and so cannot be parsed, with all that could be a password or a query left out.
pub fn without_secrets(address: &str) -> String {
    let mut shown = address.to_owned();
    if let Some(at) = address.rfind('@') {
        let start = address[..at].find("//").map_or(0, |slashes| slashes + 2);
        let is_scheme = address[..start].trim_end_matches([':', '/']).chars().all(char::is_alphanumeric);
        let start = if is_scheme { start } else { 0 };
        if address[start..at].contains(':') {
            shown.replace_range(start..at, "...");
        }
    }
    if let Some(query) = shown.find('?').filter(|&query| shown[query..].contains('=')) {
        shown.replace_range(query + 1.., "...");
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_be_a_secret_is_left_out() {
        for (typed, shown) in [
            ("me:secret@nas/k3", "...@nas/k3"),
            ("http:/me:secret@nas/k3", "...@nas/k3"),
            ("http//me:se@cr/et@nas/k3", "http//...@nas/k3"),
            ("me:secret//x@nas", "...@nas"),
            ("nas/k3?signature=secret", "nas/k3?..."),
            ("hf://owner/repo@v1", "hf://owner/repo@v1"),
            ("/home/me@work/what?/k3", "/home/me@work/what?/k3"),
        ] {
            assert_eq!(without_secrets(typed), shown);
        }
    }
}
