//! JSON as unparsed text, for envelopes such as a model's reply, an emulated tool call or an MCP message.
//!
//! An envelope is taken apart without parsing its values. So a number that Muster cannot represent does no harm in a
//! field that nobody uses, and the part that is used reaches [`json::parse`] with all its digits.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::json::{self, LossyValue, ParseError, Reason};

/// The text of one JSON value. It is empty for a field that is absent.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct RawJson<'a>(&'a str);

impl<'a> RawJson<'a> {
    /// Checks only the syntax. Any number passes, as do Python's `NaN` and half a surrogate pair.
    pub fn new(text: &'a str) -> Result<Self, serde_json::Error> {
        serde_json::from_str::<IgnoredAny>(text).or_else(|_| serde_json::from_str(&quote_lossy_numbers(text)))?;
        Ok(Self(text.trim()))
    }

    /// The value at the start of the text, found by its quotes and brackets alone. If the value is broken, the fields
    /// before the mistake can still be read.
    pub fn starting(text: &'a str) -> Self {
        Self(&text[..value_length(text)])
    }

    pub fn as_written(self) -> &'a str {
        self.0
    }

    pub fn parse(self) -> Result<Value, ParseError> {
        json::parse(self.0)
    }

    /// The value as compact JSON, or the text as it was written if it cannot be parsed without loss.
    pub fn compact(self) -> String {
        self.parse().map_or_else(|_| self.0.to_owned(), |value| value.to_string())
    }

    /// Parses a value that is only going to be shown. A number that Muster cannot represent becomes a string of its
    /// digits, and half a surrogate pair becomes U+FFFD. This fails only for a value that is nested too deeply.
    pub fn to_shown(self) -> Result<Value, serde_json::Error> {
        serde_json::from_slice(&json::replace_half_surrogates(quote_lossy_numbers(self.0).as_bytes()))
    }

    /// A string, with U+FFFD for half a surrogate pair. It is empty for any other value, since servers mean the same by
    /// absent, null and empty.
    pub fn text(self) -> String {
        if !self.is_string() {
            return String::new();
        }
        serde_json::from_slice(&json::replace_half_surrogates(self.0.as_bytes())).unwrap_or_default()
    }

    /// A string's text, and any other value as JSON.
    pub fn words(self) -> String {
        if self.is_string() { self.text() } else { self.compact() }
    }

    pub fn as_u64(self) -> Option<u64> {
        self.0.parse().ok()
    }

    /// Whether the value is neither absent nor null.
    pub fn is_given(self) -> bool {
        !matches!(self.0, "" | "null")
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    /// The last field of that name.
    pub fn find(self, name: &str) -> Option<Self> {
        self.fields().filter(|(key, _)| key == name).last().map(|(_, value)| value)
    }

    /// Like [`Self::find`], with an empty value for a field that is absent.
    pub fn get(self, name: &str) -> Self {
        self.find(name).unwrap_or_default()
    }

    pub fn fields(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        let name = |key: Self| {
            let has_escapes = key.0.contains('\\');
            if has_escapes { Cow::Owned(key.text()) } else { Cow::Borrowed(key.0.trim_matches('"')) }
        };
        let mut parts = self.parts('{');
        std::iter::from_fn(move || Some((name(parts.next()?), parts.next()?)))
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.parts('[')
    }

    /// Refuses an object that has one of its own keys twice, with different values.
    pub fn check_keys(self) -> Result<(), LossyValue> {
        let mut seen = HashMap::new();
        for (name, value) in self.fields() {
            if seen.insert(name.clone(), value).is_some_and(|earlier| earlier != value) {
                return Err(LossyValue { path: json::field_path("$", &name), reason: Reason::RepeatedKey });
            }
        }
        Ok(())
    }

    /// The items of an array, or the keys and values of an object in turn.
    fn parts(self, bracket: char) -> impl Iterator<Item = Self> {
        let mut rest = self.0.strip_prefix(bracket).unwrap_or_default();
        std::iter::from_fn(move || {
            rest = rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
            let part = Self::starting(rest);
            rest = &rest[part.0.len()..];
            (!part.0.is_empty()).then_some(part)
        })
    }
}

/// The length of the string, array, object or word that starts the text. One that is not closed takes all of it.
fn value_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    if !matches!(bytes.first(), Some(b'"' | b'[' | b'{')) {
        return bytes.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
    }
    let mut at = 0;
    let mut depth = 0_usize;
    let mut quoted = false;
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => quoted = !quoted,
            b'\\' if quoted => at += 1,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth -= 1,
            _ => {}
        }
        at += 1;
        if depth == 0 && !quoted {
            return at;
        }
    }
    text.len()
}

/// Puts quotes around each number that Muster cannot represent, such as `NaN` or `1e999`.
fn quote_lossy_numbers(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    while let Some(start) = text.find(|c: char| c.is_ascii_alphanumeric() || matches!(c, '"' | '-')) {
        let (before, rest) = text.split_at(start);
        let (token, after) = rest.split_at(value_length(rest));
        let quote = if !token.starts_with('"') && json::check(token.as_bytes()).is_err() { "\"" } else { "" };
        quoted.extend([before, quote, token, quote]);
        text = after;
    }
    quoted + text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_part_keeps_its_text_whatever_is_around_it() {
        let text = r#" {"t": [NaN, -Infinity, 1e999], "s": "}\"\ud83d", "\u0061": {"id": 18446744073709551617}} "#;
        let envelope = RawJson::new(text).unwrap();
        assert_eq!(envelope.get("a").as_written(), r#"{"id": 18446744073709551617}"#);
        assert_eq!((envelope.get("t").items().count(), envelope.find("id")), (3, None));
        let shown =
            json!({"t": ["NaN", "-Infinity", "1e999"], "s": "}\"\u{fffd}", "a": {"id": "18446744073709551617"}});
        assert_eq!(envelope.to_shown().unwrap(), shown);
    }

    proptest! {
        #[test]
        fn it_takes_what_serde_takes_and_no_text_makes_it_panic(
            text in r#"([\[\]{}:," ]|\\u?|d83d|"a"|-?[0-9]{1,20}|[.e]|NaN|é){0,12}"#,
        ) {
            let raw = RawJson::starting(&text);
            let _ = (raw.check_keys(), raw.items().count(), raw.words(), raw.to_shown());
            if let Ok(value) = json::parse::<Value>(&text) {
                prop_assert_eq!(RawJson::new(&text).unwrap().to_shown().unwrap(), value);
            }
        }
    }
}
