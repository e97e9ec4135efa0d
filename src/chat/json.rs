//! Finds the JSON in what a model wrote.

use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::RawJson;
use crate::json;

const FENCE: &str = "```";

/// The error is written for the model to read.
type Found<'a> = Result<RawJson<'a>, String>;

/// Takes the whole text if it is JSON, or else the last code fence that is, or else the longest object or array.
///
/// Only the syntax counts. So an answer with a value that Muster cannot represent, such as `1e999`, is still found and
/// then refused, and no smaller piece of JSON is taken in its place.
pub(crate) fn find_json(text: &str) -> Found<'_> {
    let text = text.trim_start_matches('\u{feff}').trim();
    if let Ok(whole) = RawJson::new(text) {
        return Ok(whole);
    }
    let answer = without_reasoning(text);
    match RawJson::new(answer).ok().or_else(|| find_in_fence(answer)) {
        Some(found) => Ok(found),
        None => find_in_prose(answer),
    }
}

/// Drops the reasoning that ends with `</think>`. The opening tag may be missing, so the closing tag also counts if it
/// ends its line or cannot be inside a JSON string.
fn without_reasoning(text: &str) -> &str {
    match text.split_once("</think>") {
        Some((before, after)) if text.starts_with("<think>") || after.starts_with('\n') || !before.contains('"') => {
            after
        }
        None if text.starts_with("<think>") => "",
        _ => text,
    }
}

/// Finds the last code fence that holds valid JSON. A fence does not count if a longer one with broken JSON follows it,
/// since the valid one was then only an example.
fn find_in_fence(text: &str) -> Option<RawJson<'_>> {
    let mut best: Option<RawJson> = None;
    let mut rest = text;
    while let Some((before, block)) = rest.split_once(FENCE) {
        let body = block.strip_prefix("json").or(block.strip_prefix("JSON")).unwrap_or(block).trim_start();
        // The value's end is found first, because its strings may hold fences.
        let value = RawJson::starting(body).as_written();
        let after = body[value.len()..].trim_start();
        // A fence on one line with other text may be inside a JSON string.
        let opens_line = before.rsplit('\n').next().is_some_and(|line| line.trim().is_empty());
        let is_block = opens_line || block[..block.len() - after.len()].contains('\n');
        let is_closed = after.is_empty() || after.starts_with(FENCE);
        rest = match RawJson::new(value) {
            Ok(value) if is_block && is_closed => {
                best = Some(value);
                after
            }
            Err(_) if is_block && value.starts_with(['{', '[']) && resembles_json(value) => {
                best = best.filter(|best| best.as_written().len() > value.len());
                // A value that is never closed extends to the end of the text, which may hold a corrected answer.
                if after.is_empty() { body } else { after }
            }
            _ => body,
        };
        rest = rest.split_once(FENCE).map_or("", |(_, after_block)| after_block);
    }
    best
}

/// Finds the longest object or array. If that one is broken, the result is an error, so that a valid part of a broken
/// answer is never taken for the answer.
fn find_in_prose(mut text: &str) -> Found<'_> {
    let mut best = Err("the answer holds no JSON".to_owned());
    let mut best_length = 0;
    while let Some(start) = text.find(['{', '[']) {
        text = &text[start..];
        let is_json = || Deserializer::from_str(text).into_iter::<IgnoredAny>().next().is_some_and(|read| read.is_ok());
        if !resembles_json(text) && !is_json() {
            text = &text[1..];
            continue;
        }
        let (value, rest) = text.split_at(RawJson::starting(text).as_written().len());
        if value.len() >= best_length {
            best_length = value.len();
            best = RawJson::new(value).map_err(|error| format!("the answer is not valid JSON: {error}"));
        }
        text = rest;
    }
    best
}

/// Whether text that starts with a bracket looks like JSON, perhaps with a mistake in it, and not like prose.
fn resembles_json(text: &str) -> bool {
    let inside = text[1..].trim_start();
    let after_word = inside.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    let (first, after_first) = inside.split_at(RawJson::starting(inside).as_written().len());
    let lists_numbers = json::exact_number(first).is_some() && after_first.trim_start().starts_with(',');
    inside.starts_with(['"', '\'', '{', '[', '/'])
        || after_word.starts_with([':', ','])
        || lists_numbers
        || json::check(first.as_bytes()).is_err()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn extract_json(text: &str) -> Result<Value, String> {
        find_json(text)?.parse().map_err(|error| error.to_string())
    }

    #[test]
    fn a_fence_inside_a_string_is_data() {
        let answer = json!(["```json", "```json", "```7```"]);
        for text in [format!("```json\n{answer}\n```"), format!("So: ```json\n{answer:#}\n```"), format!("So {answer}")]
        {
            assert_eq!(extract_json(&text), Ok(answer.clone()), "{text}");
        }
    }

    #[test]
    fn nothing_smaller_stands_in_for_an_answer_that_cannot_be_kept() {
        for bad in ["18446744073709551617", "1e999", "NaN", "-Infinity", r#""\ud83d""#, r#"{"k": 1, "k": 2}"#] {
            let answer = format!("[1.5, {bad}, [2]]");
            let example = "Like:\n```json\n[3]\n```\n";
            for text in [answer.clone(), format!("So [4]: {answer}."), format!("{example}```json\n{answer}\n```")] {
                assert!(extract_json(&text).is_err_and(|why| why.starts_with("at $[1]")), "{text}");
            }
        }
        assert!(extract_json("Like:\n```\n[3]\n```\n```json\n[1.5, oops, [2]]\n```").is_err());
    }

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
