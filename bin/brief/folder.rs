//! Finds the folder of documents that the manifest names, and reads its files.

use std::fs;
use std::path::{Path, PathBuf};

use muster::{Failure, Task};
use serde::Deserialize;

const MAX_FILE_BYTES: u64 = 32 << 20;
/// The end of every error about the folder.
pub const REMEDY: &str = "set `config.docs` in the manifest (or `--docs` of `muster demo`) to a folder of Markdown, reStructuredText or plain text files";

#[derive(Deserialize)]
struct Config {
    docs: PathBuf,
}

/// The folder's path with its links resolved, so that callers can test whether another path is inside it.
pub fn locate<I>(task: &Task<I>) -> Result<PathBuf, Failure> {
    let path = task.dir().join(task.config::<Config>()?.docs);
    let cause = match path.canonicalize() {
        Ok(root) if root.is_dir() => return Ok(root),
        Ok(_) => "it is a file".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Failure::permanent(format!("cannot open the documents folder {}: {cause}; {REMEDY}", path.display())))
}

/// The text of a file, or why there is none.
pub fn read(path: &Path) -> Result<String, String> {
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    // Opening a pipe would block for ever.
    if !metadata.is_file() {
        return Err("not a regular file".to_owned());
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(format!("larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    let bytes = fs::read(path).map_err(|error| error.to_string())?;
    muster::decode_text(&bytes).ok_or_else(|| "not text in UTF-8, UTF-16 or Latin-1".to_owned())
}
