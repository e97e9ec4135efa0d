//! Finds the JSON in what a model wrote.

use serde_json::{Deserializer, Value};

/// Takes the whole text if it is JSON, or else the last code fence that is, or else the longest object or array.
/// The error is worded for the model.
pub(crate) fn extract_json(text: &str) -> Result<Value, String> {
    let text = text.trim_start_matches('\u{feff}').trim();
    if let Ok(value) = serde_json::from_str(text) {
        return Ok(value);
    }
    let answer = match text.split_once("</think>") {
        Some((before, after)) if text.starts_with("<think>") || after.starts_with('\n') || !before.contains('"') => {
            after
        }
        None if text.starts_with("<think>") => "",
        _ => text,
    };
    serde_json::from_str(answer).ok().or_else(|| fenced(answer)).map_or_else(|| embedded(answer), Ok)
}

fn fenced(text: &str) -> Option<Value> {
    let blocks = text.split("```").skip(1).step_by(2);
    let untagged = blocks.map(|block| block.strip_prefix("json").or(block.strip_prefix("JSON")).unwrap_or(block));
    // A fence that does not open a line may be inside a JSON string.
    let opens_line = text.trim_start().starts_with("```") || text.contains("\n```");
    untagged.filter(|_| opens_line).filter_map(|block| serde_json::from_str(block).ok()).last()
}

/// A broken value competes by its length too, so that a sound part of it is never passed off as the answer.
fn embedded(mut text: &str) -> Result<Value, String> {
    let mut best = (0, Err("the answer holds no JSON".to_owned()));
    while let Some(start) = text.find(['{', '[']) {
        text = &text[start..];
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let (length, found) = match values.next() {
            Some(Ok(value)) => (values.byte_offset(), Ok(value)),
            Some(Err(error)) if resembles_json(text) => {
                (extent(text), Err(format!("the answer is not valid JSON: {error}")))
            }
            _ => {
                text = &text[1..];
                continue;
            }
        };
        if length >= best.0 {
            best = (length, found);
        }
        text = &text[length..];
    }
    best.1
}

/// Tells JSON with a mistake in it from brackets in prose.
fn resembles_json(text: &str) -> bool {
    let inside = text[1..].trim_start();
    let after_word = inside.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    inside.starts_with(['"', '\'', '{', '[', '/']) || after_word.starts_with([':', ','])
}

/// The length up to the bracket that closes the first one, or all of it.
fn extent(text: &str) -> usize {
    let (mut depth, mut quoted, mut escaped) = (0_usize, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = quoted,
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted => depth += 1,
            b'}' | b']' if !quoted && depth == 1 => return at + 1,
            b'}' | b']' if !quoted => depth -= 1,
            _ => {}
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn finds_the_answer_wherever_models_put_it() {
        let texts = [
            r#" {"a": 1} "#,
            "```json\n{\"a\": 1}\n```",
            "Like {\"example\": true}, so:\n```\n{\"a\": 1}\n```\nDone.",
            "<think>Perhaps {\"a\": 2000}?</think>{\"a\": 1}",
            "Perhaps {\"a\": 2000}?\n</think>\n{\"a\": 1}",
            r#"As [the source] and {it} say [1]: {"a": 1}. See [2]."#,
        ];
        for text in texts {
            assert_eq!(extract_json(text), Ok(json!({"a": 1})), "{text}");
        }
        assert_eq!(extract_json("```json\n7\n```"), Ok(json!(7)));
        assert_eq!(extract_json(r#"So: {"a": "```1``` </think>"}"#), Ok(json!({"a": "```1``` </think>"})));
    }

    #[test]
    fn a_part_of_a_broken_answer_is_no_answer() {
        for text in ["", "no", r#"{"a": {"b": 1}, "c": "#, r#"{"a": oops, "b": [1]}"#, "{a: [1]}", "<think>{\"a\": 1}"]
        {
            assert!(extract_json(text).is_err(), "{text}");
        }
    }
}
