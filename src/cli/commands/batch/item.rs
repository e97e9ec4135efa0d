//! One input of a batch, as the readers of all formats return it.

use serde_json::{Map, Value};

use crate::json::{self, ParseError};
use crate::text::{Undecodable, decode};

pub(super) struct Item {
    /// The line on which the item starts, or its position in an array. Both count from 1.
    pub line: usize,
    pub content: Content,
    /// For a row of a table, its cells as they were written, by column name.
    pub cells: Option<Map<String, Value>>,
}

/// The text of an input. It is parsed only when its run starts, because text takes less memory than a parsed value.
pub(super) enum Content {
    /// A line of JSON Lines, not yet decoded.
    Line(Vec<u8>),
    /// JSON text in UTF-8, from an array or a table.
    Json(Vec<u8>),
    /// The reason why the item cannot be run.
    Invalid(String),
}

impl Item {
    /// Returns roughly how many bytes the item holds.
    pub fn size(&self) -> usize {
        let cells = self.cells.iter().flatten().map(|(name, cell)| name.len() + cell.as_str().map_or(0, str::len));
        self.content.bytes().len() + cells.sum::<usize>()
    }

    /// Returns the input, or a message that says why it is invalid.
    pub fn parse(&self) -> Result<Value, String> {
        let line = match &self.content {
            Content::Invalid(why) => return Err(why.clone()),
            Content::Json(text) => return json::parse(text).map_err(|error| error.to_string()),
            Content::Line(line) => decode(line).map_err(|why| match why {
                Undecodable::Binary | Undecodable::Zero { .. } => "the line is not text".to_owned(),
                why => format!("{why}; {}", why.remedy()),
            })?,
        };
        json::parse(line.trim_end()).map_err(|error| match error {
            ParseError::LossyValue(lossy) => lossy.to_string(),
            // The line was cut at a line feed, so any that is inside it was a carriage return before decoding.
            _ if line.trim_end().contains('\n') => "lines end in CR alone; save the file with LF or CRLF".to_owned(),
            ParseError::Invalid(error) => format!(
                "not valid JSON at column {}: {}; each line must hold one JSON value",
                error.column(),
                without_position(&error)
            ),
        })
    }

    /// Returns the JSON text that `--output` writes beside the item's result: the cells of a table's row, or else the
    /// parsed input, or else the raw text as a string.
    pub fn into_display_json(self, parsed: &Result<Value, String>) -> String {
        match (self.cells, parsed) {
            (Some(cells), _) => Value::Object(cells).to_string(),
            (None, Ok(input)) => input.to_string(),
            (None, Err(_)) => Value::from(String::from_utf8_lossy(self.content.bytes().trim_ascii())).to_string(),
        }
    }
}

impl Content {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Line(bytes) | Self::Json(bytes) => bytes,
            Self::Invalid(_) => &[],
        }
    }
}

/// Returns the parser's message without its position, which counts from the start of one input and not of the file.
pub(super) fn without_position(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&position).to_owned()
}
