//! Where this program is installed.

use std::path::PathBuf;

/// The folder above the `bin` that holds this program, such as a virtual environment.
pub(crate) fn prefix() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let bin = program.parent().filter(|folder| folder.ends_with("bin"))?;
    Some(bin.parent()?.to_owned())
}

/// The nats-server that came in the same wheel as this program. It is not in `bin`, where it would hide the machine's
/// own from whoever activates the environment.
#[cfg(feature = "cli")]
pub(crate) fn bundled_server() -> Option<PathBuf> {
    Some(prefix()?.join("libexec/muster/nats-server")).filter(|server| server.is_file())
}
