//! `muster-agent`: serves one `exec`, `worker` or `model` agent of the manifest.
//!
//! Under the name of one of the brief pipeline's agents, it acts as that program. Nearly all of such a program is the
//! library, so the wheel holds this one in place of all four.

// Each of the three is also a program of its own, and so declares the modules that they share.
#![allow(clippy::duplicate_mod)]

#[path = "researcher/main.rs"]
mod researcher;
#[path = "reviewer/main.rs"]
mod reviewer;
#[path = "writer/main.rs"]
mod writer;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Termination};

fn main() -> ExitCode {
    let words: Vec<OsString> = env::args_os().collect();
    if let [_, flag, name, arguments @ ..] = &words[..]
        && flag == "--as"
    {
        return restart_as(name, arguments);
    }
    match words.first().and_then(|program| Path::new(program).file_name()?.to_str()) {
        Some("muster-researcher") => researcher::main().report(),
        Some("muster-reviewer") => reviewer::main().report(),
        Some("muster-writer") => writer::main().report(),
        _ => muster::programs::agent(),
    }
}

/// Replaces this process with itself under another name, which `ps` then shows. The wheel's scripts ask for this,
/// since a POSIX shell cannot choose the name of a program.
fn restart_as(name: &OsStr, arguments: &[OsString]) -> ExitCode {
    let error = match env::current_exe() {
        Ok(program) => Command::new(program).arg0(name).args(arguments).exec(),
        Err(error) => error,
    };
    eprintln!("error: cannot start {}: {error}", name.display());
    ExitCode::FAILURE
}
