//! Reads JSON Lines. A bad line becomes an invalid item, and does not affect the other lines.

use std::io::{BufRead, Read};

use super::format::indented_json_error;
use super::item::{Content, Item};
use super::source::{StoredFile, encoding_error};
use crate::error::Result;
use crate::text::Undecodable;

/// Returns an item for each line that is not blank. A line longer than `max_bytes` becomes an invalid item, and is
/// never held in memory whole.
pub(super) fn items(mut source: impl BufRead, max_bytes: u64) -> impl Iterator<Item = Item> {
    let mut has_failed = false;
    let read = move || {
        if has_failed {
            return None;
        }
        let mut line = Vec::new();
        match (&mut source).take(max_bytes + 2).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(read) if read as u64 > max_bytes + 1 && !line.ends_with(b"\n") => {
                has_failed = source.skip_until(b'\n').is_err();
                let hint = if line.starts_with(b"[") { "; --format json makes a run of each item" } else { "" };
                Some(Content::Invalid(format!("the line is longer than `limits.payload`{hint}")))
            }
            Ok(_) => Some(Content::Line(line)),
            Err(error) => {
                has_failed = true;
                Some(Content::Invalid(format!("cannot read on: {error}")))
            }
        }
    };
    (1..)
        .zip(std::iter::from_fn(read))
        .filter(|(_, content)| !matches!(content, Content::Line(line) if line.trim_ascii().is_empty()))
        .map(|(line, content)| Item { line, content, cells: None })
}

/// Counts the inputs. Refuses a file that is in another encoding or is indented JSON, since its lines would be misread.
pub(super) fn check(file: &StoredFile, max_bytes: u64) -> Result<usize> {
    let survey = file.survey()?;
    if let Err(why @ Undecodable::OtherEncoding { .. }) = survey.encoding()
        && !survey.has_utf8
    {
        return Err(encoding_error(why));
    }
    let mut count = 0;
    // The number of the previous line, if it ends with an opening bracket.
    let mut opened_at = None;
    for Item { line, content, .. } in items(file.read()?, max_bytes) {
        count += 1;
        let Content::Line(text) = content else { continue };
        // Some inner lines of an indented value are valid JSON, and would each start a run.
        if let Some(line) = opened_at.filter(|_| text[0].is_ascii_whitespace()) {
            return Err(indented_json_error().within(format_args!("line {line}")));
        }
        opened_at = matches!(text.trim_ascii_end().last(), Some(b'{' | b'[')).then_some(line);
    }
    Ok(count)
}
