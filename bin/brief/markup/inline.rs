//! Removes the markup inside a paragraph of reStructuredText, and keeps what a reader would see.

use super::normalize;

/// How many bytes ahead a closing mark is looked for. The limit keeps the time linear for a line of unpaired marks.
const MAX_LOOKAHEAD: usize = 1000;

pub fn strip(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(at) = rest.find(['`', '*', ':', '[', '\\']) {
        plain.push_str(&rest[..at]);
        rest = &rest[at..];
        let lookahead = (0..=MAX_LOOKAHEAD.min(rest.len())).rfind(|&n| rest.is_char_boundary(n)).unwrap_or(0);
        let ahead = &rest[..lookahead];
        let in_word = plain.ends_with(char::is_alphanumeric);
        let (shown, after) = markup(ahead, in_word).unwrap_or_else(|| (ahead[..1].to_owned(), &ahead[1..]));
        plain.push_str(&shown);
        rest = &rest[ahead.len() - after.len()..];
    }
    plain.push_str(rest);
    if plain.ends_with("::") {
        plain.truncate(plain.trim_end_matches([':', ' ']).len());
        plain.push(':');
    }
    normalize(&plain)
}

/// What the markup at the start of `text` shows, and the text after it.
fn markup(text: &str, in_word: bool) -> Option<(String, &str)> {
    match text.as_bytes()[0] {
        b'`' if text.starts_with("``") => delimited(text).map(|(code, after)| (code.to_owned(), after)),
        b'`' => delimited(text).map(|(inner, after)| (label(inner).to_owned(), after.trim_start_matches('_'))),
        b'*' if !in_word => emphasis(text),
        b':' => role(text),
        b'[' => {
            let (name, after) = text[1..].split_once("]_")?;
            name.chars().all(|c| c.is_alphanumeric() || c == '#').then(|| (String::new(), after))
        }
        b'\\' => text.strip_prefix("\\ ").map(|after| (String::new(), after)).or_else(|| escape(text)),
        _ => None,
    }
}

/// The text between a run of one mark and the next such run.
fn delimited(text: &str) -> Option<(&str, &str)> {
    let rest = text.trim_start_matches(text.chars().next()?);
    rest.split_once(&text[..text.len() - rest.len()])
}

/// Stars count as emphasis only if no space is just inside them and no letter follows them, so `2 * 3 * 4` stays.
fn emphasis(text: &str) -> Option<(String, &str)> {
    let (inner, after) = delimited(text)?;
    let is_emphasis = inner.trim() == inner && !after.starts_with(char::is_alphanumeric);
    is_emphasis.then(|| (strip(inner), after))
}

fn escape(text: &str) -> Option<(String, &str)> {
    text[1..].starts_with(|c: char| c.is_ascii_punctuation()).then(|| (text[1..2].to_owned(), &text[2..]))
}

/// A role such as ``:func:`~os.getcwd` ``.
fn role(text: &str) -> Option<(String, &str)> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_alphabetic() || c == ':' || c == '-');
    let name = text[1..text.len() - rest.len()].strip_suffix(':')?;
    let (inner, after) = rest.strip_prefix('`')?.split_once('`')?;
    let shown = match (name, inner.strip_prefix('~')) {
        ("pep" | "rfc", _) => format!("{} {}", name.to_uppercase(), label(inner)),
        (_, Some(path)) => path.rsplit('.').next()?.to_owned(),
        _ => label(inner).trim_start_matches(['!', '.']).to_owned(),
    };
    Some((shown, after))
}

/// The visible part of `label <target>`.
fn label(reference: &str) -> &str {
    match reference.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')) {
        Some((label, _)) if !label.trim().is_empty() => label.trim_end(),
        _ => reference,
    }
}
