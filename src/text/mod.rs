//! Text that comes from people: decoding it, shortening it and keeping it harmless.

mod decode;

pub use decode::decode_text;
#[cfg(feature = "cli")]
pub(crate) use decode::{Survey, Undecodable};
pub(crate) use decode::{announced_encoding, decode};

/// Spells out the characters that a terminal would obey. Line feeds and tabs stay.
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

/// At most `limit` characters, with an ellipsis where some were cut.
pub(crate) fn clip(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A remedy for a wrong name: the nearest valid one, or else all of them.
pub(crate) fn suggest<S: AsRef<str>>(wrong: &str, valid: impl IntoIterator<Item = S>) -> String {
    let valid: Vec<String> = valid.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&wrong.to_lowercase(), &name.to_lowercase());
    match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.75 => format!("did you mean `{nearest}`?"),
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
