//! Helpers for text that people write or read: escaping it for a terminal, shortening it, and suggesting a name for a
//! misspelt one. `decode` reads text files in the common encodings, and `secrets` takes secrets out of a text.

mod decode;
mod secrets;

pub use decode::decode_text;
#[cfg(feature = "cli")]
pub(crate) use decode::{EncodingDetector, Undecodable};
pub(crate) use decode::{announced_encoding, decode};
pub(crate) use secrets::Secrets;

/// Escapes the characters that a terminal would act on: control characters, and those that change the direction of
/// text. Line feeds and tabs are kept.
pub(crate) fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (c.is_control() && c != '\n' && c != '\t') {
            out.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            out.push(c);
        }
    }
    out
}

/// Shortens a text to `limit` characters, and adds an ellipsis if any were cut.
pub(crate) fn clip(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Builds the remedy for a wrong name. It suggests the most similar valid name, or lists them all if none is similar.
pub(crate) fn suggest<S: AsRef<str>>(wrong: &str, valid: impl IntoIterator<Item = S>) -> String {
    let valid: Vec<String> = valid.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let similarity = |name: &str| strsim::jaro_winkler(&wrong.to_lowercase(), &name.to_lowercase());
    match valid.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) if similarity(nearest) > 0.75 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("use one of: {}", valid.join(", ")),
        None => "there is none to choose from; add one first".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(printable("a\u{1b}[2J\rb\n\u{9b}"), "a\\u001b[2J\\u000db\n\\u009b");
    }

    #[test]
    fn suggests_the_nearest_name_or_all() {
        assert_eq!(suggest("timout", ["exec", "timeout"]), "did you mean `timeout`?");
        assert_eq!(suggest("zzz", ["exec", "timeout"]), "use one of: exec, timeout");
    }
}
