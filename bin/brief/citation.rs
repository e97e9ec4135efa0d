//! A citation: the file and the lines that a claim or a statement comes from.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A range of lines in one document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Citation {
    /// The path from the documents folder, with `/` between its parts.
    #[schemars(length(min = 1))]
    pub file: String,
    /// The first line, counted from 1.
    #[schemars(range(min = 1))]
    pub line: usize,
    /// The last line, included.
    #[schemars(range(min = 1))]
    pub end_line: usize,
}

impl Citation {
    /// The form that a reply's sources take: `file:line`.
    pub fn source(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Citation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.source())?;
        if self.end_line == self.line { Ok(()) } else { write!(f, "-{}", self.end_line) }
    }
}
