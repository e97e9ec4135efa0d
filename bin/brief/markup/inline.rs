//! Removes the markup inside a paragraph and keeps what a reader would see.

use super::Format;

const ENTITIES: [(&str, &str); 6] =
    [("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&nbsp;", " "), ("&mdash;", "—")];
/// Only these count as HTML, since prose also writes placeholders such as `<name>`.
const TAGS: &str = "a b br center code details div em h1 h2 h3 h4 i img kbd li ol p picture pre source span strong \
                    sub summary sup table tbody td th thead tr ul";
/// How far ahead a closing mark is looked for. It keeps a line full of unpaired marks linear in time.
const REACH: usize = 1000;

pub fn strip(text: &str, format: Format) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(at) = rest.find(['`', '*', '_', ':', '[', '!', '<', '&', '\\']) {
        plain.push_str(&rest[..at]);
        rest = &rest[at..];
        let reach = (0..=REACH.min(rest.len())).rfind(|&n| rest.is_char_boundary(n)).unwrap_or(0);
        let (ahead, in_word) = (&rest[..reach], plain.ends_with(char::is_alphanumeric));
        let found = match format {
            Format::Markdown => markdown(ahead, in_word),
            Format::Rst => rst(ahead, in_word),
            Format::Plain => None,
        };
        let (shown, after) = found.unwrap_or_else(|| (ahead[..1].to_owned(), &ahead[1..]));
        plain.push_str(&shown);
        rest = &rest[ahead.len() - after.len()..];
    }
    plain.push_str(rest);
    if format == Format::Rst && plain.ends_with("::") {
        plain.truncate(plain.trim_end_matches([':', ' ']).len());
        plain.push(':');
    }
    plain.split_whitespace().map(|word| if word == "---" { "—" } else { word }).collect::<Vec<_>>().join(" ")
}

/// What the markup at the start of `text` shows, and the text after it.
fn markdown(text: &str, in_word: bool) -> Option<(String, &str)> {
    match text.as_bytes()[0] {
        b'`' => delimited(text).map(|(code, after)| (code.to_owned(), after)),
        b'*' | b'_' if !in_word => emphasis(text, Format::Markdown),
        b'!' => link(&text[1..]).map(|(_, after)| (String::new(), after)),
        b'[' => link(text).map(|(label, after)| (strip(label, Format::Markdown), after)),
        b'<' => tag(text),
        b'&' => ENTITIES.iter().find_map(|(name, shown)| Some(((*shown).to_owned(), text.strip_prefix(name)?))),
        b'\\' => escape(text),
        _ => None,
    }
}

fn rst(text: &str, in_word: bool) -> Option<(String, &str)> {
    match text.as_bytes()[0] {
        b'`' if text.starts_with("``") => delimited(text).map(|(code, after)| (code.to_owned(), after)),
        b'`' => delimited(text).map(|(inner, after)| (label(inner).to_owned(), after.trim_start_matches('_'))),
        b'*' if !in_word => emphasis(text, Format::Rst),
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

fn emphasis(text: &str, format: Format) -> Option<(String, &str)> {
    let (inner, after) = delimited(text)?;
    let hugs = inner.trim() == inner && !after.starts_with(char::is_alphanumeric);
    hugs.then(|| (strip(inner, format), after))
}

fn escape(text: &str) -> Option<(String, &str)> {
    text[1..].starts_with(|c: char| c.is_ascii_punctuation()).then(|| (text[1..2].to_owned(), &text[2..]))
}

fn link(text: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    let inner = text.strip_prefix('[')?;
    let close = inner.find(|c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth < 0
    })?;
    let target = &inner[close + 1..];
    let (_, after) = match target.chars().next()? {
        '(' => target.split_once(')')?,
        '[' => target.split_once(']')?,
        _ => return None,
    };
    Some((&inner[..close], after))
}

fn tag(text: &str) -> Option<(String, &str)> {
    let (inner, after) = text[1..].split_once('>')?;
    if inner.starts_with("http") {
        return Some((inner.to_owned(), after));
    }
    let name = inner.trim_matches('/').split(' ').next()?;
    let shown = if name == "br" { " " } else { "" };
    (name == "!--" || TAGS.split(' ').any(|tag| tag == name)).then(|| (shown.to_owned(), after))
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
