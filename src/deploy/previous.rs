//! What the files that are already in the output folder say about a deployment that may be running.

use std::fs;
use std::path::Path;

use super::files::{FileKind, Files};
use crate::error::{Error, Result};
use crate::manifest::display_path;

/// Lists the options that the files were written with, one to a line.
const OPTIONS_FILE: &str = "options.txt";

/// Records the options, each a flag and its value. Fails if the files in `folder` were written with a flag that is
/// missing now, because leaving one out by mistake could shrink the store, or move the system to an empty broker.
pub(crate) fn record_options(files: &mut Files, folder: &Path, options: &[(&str, String)]) -> Result<()> {
    let path = folder.join(OPTIONS_FILE);
    let recorded = fs::read_to_string(&path).unwrap_or_default();
    let given: Vec<String> = options.iter().map(|(flag, value)| format!("{flag} {value}\n")).collect();
    let is_given = |line: &str| given.iter().any(|option| setting_of(option) == setting_of(line));
    let missing: Vec<&str> = recorded.lines().filter(|line| line.starts_with("--") && !is_given(line)).collect();
    if !missing.is_empty() {
        let cause = format!("the files in {} were written with {}", display_path(folder), missing.join(" "));
        let remedy = format!("give that again, or remove from {} what you no longer want", display_path(&path));
        return Err(Error::usage(cause).help(remedy));
    }
    if options.is_empty() {
        files.remove(OPTIONS_FILE);
    } else {
        files.add(OPTIONS_FILE, given.concat(), FileKind::Generated);
    }
    Ok(())
}

/// What an option sets, without its value. `--scale` is given once for each agent, so its agent belongs to that.
fn setting_of(option: &str) -> Option<&str> {
    option.split(if option.starts_with("--scale ") { '=' } else { ' ' }).next()
}

/// Whether `folder` has the broker's configuration of a release that set no store limit, and ran NATS 2.10.
pub(crate) fn has_broker_without_limits(folder: &Path) -> bool {
    ["nats.conf", "nats/nats.conf", "base/nats/nats.conf"]
        .iter()
        .any(|file| fs::read_to_string(folder.join(file)).is_ok_and(|text| !text.contains("max_file_store")))
}
