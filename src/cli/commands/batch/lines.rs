//! JSON Lines. A bad line spoils no other.

use std::io::{BufRead, Read};

use super::format::indented;
use super::input::{Content, Item};
use super::source::{Stored, undecodable};
use crate::error::Result;
use crate::text::Undecodable;

/// The lines that are not blank. One that is longer than any payload may be is skipped, not held.
pub(super) fn items(mut source: impl BufRead, longest: u64) -> impl Iterator<Item = Item> {
    let mut broken = false;
    let read = move || {
        if broken {
            return None;
        }
        let mut line = Vec::new();
        match (&mut source).take(longest + 2).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(read) if read as u64 > longest + 1 && !line.ends_with(b"\n") => {
                broken = source.skip_until(b'\n').is_err();
                let hint = if line.starts_with(b"[") { "; --format json makes a run of each item" } else { "" };
                Some(Content::Invalid(format!("the line is longer than `limits.payload`{hint}")))
            }
            Ok(_) => Some(Content::Line(line)),
            Err(error) => {
                broken = true;
                Some(Content::Invalid(format!("cannot read on: {error}")))
            }
        }
    };
    (1..)
        .zip(std::iter::from_fn(read))
        .filter(|(_, content)| !matches!(content, Content::Line(line) if line.trim_ascii().is_empty()))
        .map(|(line, content)| Item { line, content, cells: None })
}

/// Counts the inputs, and refuses what would be misread line by line.
pub(super) fn check(file: &Stored, longest: u64) -> Result<usize> {
    let survey = file.survey()?;
    if let Err(why @ Undecodable::OtherEncoding { .. }) = survey.encoding()
        && !survey.has_utf8
    {
        return Err(undecodable(why));
    }
    let (mut count, mut opened_at) = (0, None);
    for Item { line, content, .. } in items(file.read()?, longest) {
        count += 1;
        let Content::Line(text) = content else { continue };
        // Some inner lines of an indented value are valid JSON, and would each start a run.
        if let Some(line) = opened_at.filter(|_| text[0].is_ascii_whitespace()) {
            return Err(indented().within(format_args!("line {line}")));
        }
        opened_at = matches!(text.trim_ascii_end().last(), Some(b'{' | b'[')).then_some(line);
    }
    Ok(count)
}
