//! Reads the JSON of an option such as `--input` or `--payload`.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::cli::output::shell_quoted;
use crate::error::{Error, Result};
use crate::manifest::read_json;

/// Reads the value of the option named `option`. `source` is JSON text, `@FILE`, or `-` for standard input.
pub(crate) fn read_json_argument(option: &str, source: &str) -> Result<Value> {
    if let Some(file) = source.strip_prefix('@') {
        return read_json(Path::new(file));
    }
    let text = if source == "-" { read_standard_input()? } else { source.to_owned() };
    crate::json::check(text.as_bytes()).map_err(|lossy| lossy.into_error(option))?;
    serde_json::from_str(&text).map_err(|error| {
        let cause = match source {
            "-" if text.trim().is_empty() => "standard input is empty".to_owned(),
            "-" => format!("standard input is not valid JSON: {error}"),
            _ => format!("{option} is not valid JSON: {error}"),
        };
        let remedy = if Path::new(source).is_file() {
            format!("to read that file, write {option} {}", shell_quoted(&format!("@{source}")))
        } else {
            "give JSON such as '{\"key\": \"value\"}', or @FILE, or - for standard input".to_owned()
        };
        Error::usage(cause).help(remedy)
    })
}

fn read_standard_input() -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::io::stdin().read_to_end(&mut bytes);
    read.map_err(|error| Error::usage(format!("cannot read standard input: {error}")))?;
    crate::text::decode(&bytes)
        .map_err(|why| Error::usage(format!("standard input is not text: {}", why.located())).help(why.remedy()))
}
