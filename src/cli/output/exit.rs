//! The exit codes of commands.

use crate::run::RunStatus;

/// The line that `--help` shows for each command that follows a run.
pub(crate) const EXIT_CODES: &str =
    "Exit codes: 0 complete, 1 failed or cancelled, 2 bad usage or input, 3 not finished, 4 partial";

/// How a command ended. The number is the exit code of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Success = 0,
    Failed = 1,
    Usage = 2,
    Unfinished = 3,
    Partial = 4,
    Interrupted = 130,
}

impl From<RunStatus> for Exit {
    fn from(status: RunStatus) -> Self {
        match status {
            RunStatus::Complete => Self::Success,
            RunStatus::Partial => Self::Partial,
            RunStatus::Failed | RunStatus::Cancelled => Self::Failed,
            RunStatus::Pending | RunStatus::Running | RunStatus::Waiting => Self::Unfinished,
        }
    }
}
