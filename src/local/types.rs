//! The values that commands, clients and the supervisor pass to each other.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// One process to keep running, in the project's root and with `NATS_URL` added to its environment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Program {
    /// The program's name in the merged output, such as `leader` or `writer.2`.
    pub label: String,
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// The environment variables that the program must not inherit.
    pub hidden: Vec<String>,
    /// Stands for what the program reads as it starts. It is restarted when this, or any other field, changes.
    pub fingerprint: String,
    /// Whether a failure to start lies in the project, so that only an edit or a new command is a reason to try again.
    pub waits_for_edit: bool,
}

/// All the programs of a project.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProgramSet {
    pub programs: Vec<Program>,
    /// Changes when a client must load the project again.
    pub fingerprint: String,
}

/// What `muster dev` adds to a supervisor.
#[derive(Default)]
pub(crate) struct DevHooks {
    /// The label of a program that may use the terminal.
    pub debugged: Option<String>,
    /// Notified for each new fingerprint of the project, once the outdated programs take no more work.
    pub reloaded: watch::Sender<()>,
}

/// How a supervisor runs.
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
    /// The end of the program's output, with control characters escaped.
    pub last_lines: String,
    /// Whether the program has failed to start, and is left alone until an edit or a new command.
    #[serde(default)]
    pub waits_for_edit: bool,
}

impl ProgramExit {
    /// The label when the supervisor itself has ended. Nothing is restarted after that.
    pub(crate) const SUPERVISOR: &str = "supervisor";
}
