//! Text that comes from people: decoding it, shortening it and keeping it harmless.

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// Decodes a text file as editors save them: UTF-8 or UTF-16 with or without a byte order mark, or Latin-1.
/// Line ends become `\n`. Returns `None` for a binary file.
///
/// ```
/// assert_eq!(muster::decode_text(b"caf\xe9\r\n").as_deref(), Some("café\n"));
/// assert_eq!(muster::decode_text(b"\x89PNG\r\n\x1a\n\0\0\0\r"), None);
/// ```
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let text = match Encoding::for_bom(bytes).or_else(|| unmarked_utf16(bytes)) {
        Some((encoding, mark)) => encoding.decode_without_bom_handling(&bytes[mark..]).0,
        None => match std::str::from_utf8(bytes) {
            Ok(text) => text.into(),
            Err(_) => WINDOWS_1252.decode_without_bom_handling(bytes).0,
        },
    };
    let odd = |c: &char| c.is_control() && !c.is_whitespace() && *c != '\u{1b}';
    if text.contains('\0') || text.chars().take(4096).filter(odd).count() > 8 + text.len().min(4096) / 50 {
        return None;
    }
    Some(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}

/// Latin text in UTF-16 has a zero in most of its high bytes and in none of its low ones.
pub(crate) fn unmarked_utf16(bytes: &[u8]) -> Option<(&'static Encoding, usize)> {
    let head = &bytes[..bytes.len().min(1024)];
    let zeros = |offset: usize| head.iter().skip(offset).step_by(2).filter(|byte| **byte == 0).count();
    match (zeros(0), zeros(1)) {
        _ if !bytes.len().is_multiple_of(2) => None,
        (0, high) if high > head.len() / 4 => Some((UTF_16LE, 0)),
        (high, 0) if high > head.len() / 4 => Some((UTF_16BE, 0)),
        _ => None,
    }
}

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
    fn every_encoding_reads_the_same() {
        let text = "Déjà vu\r\nline two\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let files = [
            text.as_bytes().to_vec(),
            [b"\xef\xbb\xbf", text.as_bytes()].concat(),
            [&b"\xff\xfe"[..], &little].concat(),
            [&b"\xfe\xff"[..], &big].concat(),
            little,
            big,
            b"D\xe9j\xe0 vu\rline two\r".to_vec(),
        ];
        for file in files {
            assert_eq!(decode_text(&file).as_deref(), Some("Déjà vu\nline two\n"), "{file:?}");
        }
    }

    #[test]
    fn binary_without_zeros_is_not_text() {
        let noise: Vec<u8> = (1..=255).cycle().take(2001).collect();
        assert_eq!(decode_text(&noise), None);
    }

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
