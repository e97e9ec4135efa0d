//! The characters that may separate the cells of a table.

/// The delimiters that are tried when neither the user nor the file names one.
pub(crate) const DELIMITERS: [u8; 4] = *b",;\t|";

/// Returns a delimiter as the user would type it after `--delimiter`.
pub(super) fn delimiter_name(delimiter: u8) -> String {
    if delimiter == b'\t' { "tab".to_owned() } else { format!("'{}'", char::from(delimiter)) }
}
