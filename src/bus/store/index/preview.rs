//! The line by which a list shows a run's input. It is made from the input's text, without parsing the whole of it.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::text::clip;

/// The most characters of a preview, before its ellipsis.
const LENGTH: usize = 160;
/// The most characters of a string inside an object or a list, so that a long one leaves room for the next field.
const STRING_LENGTH: usize = 80;
/// A word of base64's alphabet that is longer than this is taken for encoded data. A SHA-256 in hexadecimal is not.
const LONGEST_WORD: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "$file")]
    fields: FileFields,
}

#[derive(Deserialize)]
struct FileFields {
    name: String,
}

/// A string is shown as it is, and an object without its outer braces. A file is shown by its name.
pub(super) fn of_json(json: &str) -> String {
    let mut preview = String::new();
    let mut rest = json;
    // No character has more than four bytes, so the loop stops with more than is needed.
    while preview.len() <= 4 * LENGTH
        && let Some(next) = rest.chars().next()
    {
        let is_at_start = rest.len() == json.len();
        let mut taken = next.len_utf8();
        if rest.starts_with(r#"{"$file":"#)
            && let Some((File { fields }, length)) = first_value(rest)
        {
            preview.push_str(&format!("<file {}>", one_line(&fields.name, STRING_LENGTH)));
            taken = length;
        } else if next == '"'
            && let Some((IgnoredAny, length)) = first_value(rest)
        {
            let text = start_of_string(&rest[..length]);
            if is_at_start {
                preview = one_line(&text, LENGTH);
            } else if rest[length..].starts_with(':') {
                preview.push_str(&one_line(&text, STRING_LENGTH));
            } else {
                preview.push_str(&format!("\"{}\"", one_line(&text, STRING_LENGTH)));
            }
            taken = length;
        } else if matches!(next, ':' | ',') {
            preview.extend([next, ' ']);
        } else {
            let is_outer_brace = (next == '{' && is_at_start) || rest == "}";
            if !is_outer_brace || json == "{}" {
                preview.push(next);
            }
        }
        rest = &rest[taken..];
    }
    clip(&preview, LENGTH)
}

/// The value with which a text begins, and its length in bytes.
fn first_value<T: DeserializeOwned>(json: &str) -> Option<(T, usize)> {
    let mut values = serde_json::Deserializer::from_str(json).into_iter();
    let value = values.next()?.ok()?;
    Some((value, values.byte_offset()))
}

/// Decodes more of a JSON string than a preview shows. The cut moves back until it splits no character and no escape.
fn start_of_string(quoted: &str) -> String {
    let longest = (quoted.len() - 1).min(16 * LENGTH);
    let decode = |end: usize| serde_json::from_str(&format!("{}\"", quoted.get(..end)?)).ok();
    (1..=longest).rev().take(16).find_map(decode).unwrap_or_default()
}

fn one_line(text: &str, length: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    let words: Vec<&str> = words.take(length).map(|word| if is_data(word) { "<data>" } else { word }).collect();
    clip(&words.join(" "), length)
}

fn is_data(word: &str) -> bool {
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte);
    word.contains(";base64,") || (word.len() > LONGEST_WORD && word.bytes().all(is_base64))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn preview(value: Value) -> String {
        of_json(&value.to_string())
    }

    #[test]
    fn an_input_reads_as_one_line() {
        assert_eq!(preview(json!("Where is\n my \"order\"?")), "Where is my \"order\"?");
        assert_eq!(preview(json!({"a": "x:y", "b": [1, {"c": null}]})), r#"a: "x:y", b: [1, {c: null}]"#);
        assert_eq!(preview(json!({})), "{}");
        assert_eq!(preview(json!(12.5)), "12.5");
    }

    #[test]
    fn encoded_content_is_left_out() {
        let base64 = "QUJD".repeat(5000);
        let file = json!({"$file": {"base64": base64, "name": "cat.png", "media_type": "image/png"}});
        assert_eq!(preview(file.clone()), "<file cat.png>");
        let input = json!({"photo": file, "raw": base64, "url": "data:image/png;base64,QUJD", "n": 1});
        assert_eq!(preview(input), r#"photo: <file cat.png>, raw: "<data>", url: "<data>", n: 1"#);
        assert_eq!(preview(json!({"$file": 1})), "$file: 1");
    }

    #[test]
    fn a_long_input_is_cut_between_characters() {
        for padding in 0..6 {
            let shown = preview(json!(format!("{}{}", " ".repeat(padding), "é😀\u{1}".repeat(2000))));
            assert!(shown.starts_with("é😀 é😀") && shown.ends_with('…'), "{shown}");
            assert_eq!(shown.chars().count(), LENGTH + 1);
        }
        assert!(preview(json!({"long": "word ".repeat(100), "next": 1})).ends_with("…\", next: 1"));
        assert_eq!(preview(json!(vec![1; 10_000])).chars().count(), LENGTH + 1);
    }
}
