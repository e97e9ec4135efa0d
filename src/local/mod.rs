//! Running a project on this machine with no set-up: a broker and the project's programs, under one supervisor.
//!
//! The supervisor holds a lock in `.muster/` and listens on a socket there. A client stays connected for as long as
//! it needs the system, so the kernel reports its end however it comes.

mod apt;
mod broker;
mod client;
mod connection;
mod find;
mod install;
mod log;
mod programs;
mod protocol;
mod running;
mod state_dir;
mod stop;
mod supervisor;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use self::client::{Attachment, attach, dev_is_running};
pub(crate) use self::find::find_program;
pub(crate) use self::install::nats_server;
pub(crate) use self::supervisor::{BROKER_WAIT, supervise};

/// One process to keep running, in the project's root and with `NATS_URL` added to its environment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Program {
    /// Its name in logs, such as `leader` or `writer.2`.
    pub label: String,
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// The variables that it does not inherit.
    pub hidden: Vec<String>,
}

/// All the programs of a project. They are restarted when the fingerprint changes.
#[derive(Clone, Debug)]
pub(crate) struct Fleet {
    pub programs: Vec<Program>,
    pub fingerprint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// In the foreground, with everything started, until a signal.
    Dev,
    /// In the background, with what its clients ask for, until the last of them is gone.
    OnDemand,
}

/// What a client wants running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Need {
    Broker,
    Everything,
}

/// A program exited without being asked to, or could not be started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProgramExit {
    pub label: String,
    /// `None` if a signal ended it or it never started.
    pub code: Option<i32>,
    /// The end of its output, safe to print.
    pub last_lines: String,
}

impl ProgramExit {
    /// The label when the supervisor itself has ended. Nothing is restarted after that.
    pub(crate) const SUPERVISOR: &str = "supervisor";
}
