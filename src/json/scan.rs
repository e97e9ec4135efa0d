//! Scans JSON text for values that parsing would change. This needs its own scanner, because `serde_json` does not
//! show the digits that a number was written with.

use std::borrow::Cow;

use super::{LossyValue, Reason, field_path, number};

/// The scan stops at this depth of nesting, because the parser refuses deeper text anyway.
const MAX_DEPTH: usize = 128;

/// Finds the first value that would not be kept. It stops where the text is not JSON, which is for the parser to
/// report.
pub(crate) fn check(text: &[u8]) -> Result<(), LossyValue> {
    check_where(text, |_| true)
}

/// Like [`check`], for text of which only a part is passed on. It reports a value only if `matters` is true of its
/// path.
pub(crate) fn check_where(text: &[u8], matters: impl Fn(&str) -> bool) -> Result<(), LossyValue> {
    let mut scanner = Scanner { text, at: 0, path: Vec::new(), fields: Vec::new(), matters: &matters };
    match scanner.value() {
        Ok(()) | Err(Stop::NotJson) => Ok(()),
        Err(Stop::LossyValue(lossy)) => Err(lossy),
    }
}

/// Puts U+FFFD for each half of a surrogate pair. It is for text that is only shown, such as the message of a failure.
pub(crate) fn replace_half_surrogates(text: &[u8]) -> Cow<'_, [u8]> {
    let mut replaced = Cow::Borrowed(text);
    let mut at = 0;
    while let Some(found) = text.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        match escape_length(&text[at..]) {
            Some(length) => at += length,
            None => {
                replaced.to_mut()[at..at + 6].copy_from_slice(br"\ufffd");
                at += 6;
            }
        }
    }
    replaced
}

/// How many bytes to pass over for the escape that starts the text. `None` for half of a surrogate pair.
fn escape_length(text: &[u8]) -> Option<usize> {
    let unit = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    match unit(0) {
        Some(0xd800..=0xdbff) if matches!(unit(6), Some(0xdc00..=0xdfff)) => Some(12),
        Some(0xd800..=0xdfff) => None,
        _ => Some(2),
    }
}

/// Why a scan ended early.
enum Stop {
    NotJson,
    LossyValue(LossyValue),
}

enum Segment<'a> {
    Index(usize),
    /// As it is written, with its quotes.
    Key(&'a [u8]),
}

struct Field<'a> {
    /// As it is written, with its quotes.
    key: &'a [u8],
    /// The key without its quotes and escapes.
    name: Cow<'a, [u8]>,
    value: &'a [u8],
}

struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    path: Vec<Segment<'a>>,
    /// The fields so far of all the objects that are open, outermost first.
    fields: Vec<Field<'a>>,
    matters: &'a dyn Fn(&str) -> bool,
}

impl<'a> Scanner<'a> {
    /// Ends the scan with `reason`, unless the current path does not matter.
    fn refuse(&self, reason: Reason) -> Result<(), Stop> {
        let path = self.path.iter().fold("$".to_owned(), |path, segment| match segment {
            Segment::Index(index) => format!("{path}[{index}]"),
            Segment::Key(key) => field_path(path, &String::from_utf8_lossy(&name_of(key))),
        });
        if (self.matters)(&path) { Err(Stop::LossyValue(LossyValue { path, reason })) } else { Ok(()) }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<u8, Stop> {
        while self.text.get(self.at).is_some_and(u8::is_ascii_whitespace) {
            self.at += 1;
        }
        self.text.get(self.at).copied().ok_or(Stop::NotJson)
    }

    /// Consumes `byte` if it comes next, and returns whether it did.
    fn take(&mut self, byte: u8) -> Result<bool, Stop> {
        let is_next = self.peek()? == byte;
        if is_next {
            self.at += 1;
        }
        Ok(is_next)
    }

    fn expect(&mut self, byte: u8) -> Result<(), Stop> {
        if self.take(byte)? { Ok(()) } else { Err(Stop::NotJson) }
    }

    fn value(&mut self) -> Result<(), Stop> {
        match self.peek()? {
            _ if self.path.len() > MAX_DEPTH => Err(Stop::NotJson),
            b'"' => self.string().map(drop),
            b'[' => self.array(),
            b'{' => self.object(),
            _ => self.word(),
        }
    }

    fn array(&mut self) -> Result<(), Stop> {
        self.expect(b'[')?;
        let mut index = 0;
        while !self.take(b']')? {
            if index > 0 {
                self.expect(b',')?;
            }
            self.path.push(Segment::Index(index));
            self.value()?;
            self.path.pop();
            index += 1;
        }
        Ok(())
    }

    fn object(&mut self) -> Result<(), Stop> {
        self.expect(b'{')?;
        let first = self.fields.len();
        while !self.take(b'}')? {
            if self.fields.len() > first {
                self.expect(b',')?;
            }
            let key = self.string()?;
            self.expect(b':')?;
            self.path.push(Segment::Key(key));
            let start = self.at;
            self.value()?;
            self.path.pop();
            self.fields.push(Field { key, name: name_of(key), value: self.text[start..self.at].trim_ascii() });
        }
        // Sorting puts the fields with the same name next to each other.
        self.fields[first..].sort_unstable_by(|a, b| a.name.cmp(&b.name));
        for index in first + 1..self.fields.len() {
            let (earlier, field) = (&self.fields[index - 1], &self.fields[index]);
            if earlier.name == field.name && earlier.value != field.value {
                self.path.push(Segment::Key(field.key));
                self.refuse(Reason::RepeatedKey)?;
                self.path.pop();
            }
        }
        self.fields.truncate(first);
        Ok(())
    }

    /// Scans a string, and returns it as it is written, with its quotes.
    fn string(&mut self) -> Result<&'a [u8], Stop> {
        self.expect(b'"')?;
        let start = self.at - 1;
        loop {
            let rest = self.text.get(self.at..).ok_or(Stop::NotJson)?;
            self.at += memchr::memchr2(b'"', b'\\', rest).ok_or(Stop::NotJson)?;
            let rest = &self.text[self.at..];
            if rest[0] == b'"' {
                self.at += 1;
                return Ok(&self.text[start..self.at]);
            }
            let length = escape_length(rest);
            if length.is_none() {
                self.refuse(Reason::HalfSurrogate(String::from_utf8_lossy(&rest[..6]).into_owned()))?;
            }
            self.at += length.unwrap_or(2);
        }
    }

    /// A number, or a word such as `true`.
    fn word(&mut self) -> Result<(), Stop> {
        let rest = &self.text[self.at..];
        let length = rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
        self.at += length;
        match std::str::from_utf8(&rest[..length]).expect("it is ASCII") {
            "true" | "false" | "null" => Ok(()),
            // Python writes these.
            word @ ("NaN" | "Infinity" | "-Infinity") => self.refuse(Reason::NotFinite(word.to_owned())),
            word if number::is_literal(word) => number::check(word).or_else(|reason| self.refuse(reason)),
            _ => Err(Stop::NotJson),
        }
    }
}

/// A key without its quotes and escapes.
fn name_of(key: &[u8]) -> Cow<'_, [u8]> {
    if key.contains(&b'\\')
        && let Ok(name) = serde_json::from_slice::<String>(key)
    {
        return Cow::Owned(name.into_bytes());
    }
    Cow::Borrowed(&key[1..key.len() - 1])
}
