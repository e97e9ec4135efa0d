//! Reading and writing the files of a project, and naming them in messages.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Error, Result};
use crate::text::decode;

/// Reads a text file in any common encoding.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|error| {
        Error::usage(format!("cannot read {}: {error}", display_path(path))).help("check the path and its permissions")
    })?;
    decode(&bytes).map_err(|why| {
        Error::usage(format!("{} is not a text file that can be read: {}", display_path(path), why.located()))
            .help(why.remedy())
    })
}

/// Replaces a file in one step, so that a reader finds either all of the new text or none of it, even after a crash.
pub(crate) fn write_atomically(file: &Path, text: &str, mode: u32) -> io::Result<()> {
    let temporary = file.with_extension(format!("{}.tmp", std::process::id()));
    let mut out = File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
    out.write_all(text.as_bytes())?;
    out.sync_all()?;
    fs::rename(temporary, file)
}

/// Formats a path as the user would type it from the current folder.
pub(crate) fn display_path(path: &Path) -> String {
    let current = std::env::current_dir().unwrap_or_default();
    let relative = path.strip_prefix(current).ok().filter(|rest| *rest != Path::new(""));
    relative.unwrap_or(path).display().to_string()
}
