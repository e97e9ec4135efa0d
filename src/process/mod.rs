//! Child processes that cannot outlive this one.
//!
//! Start commands through `ChildProcess`, in this file. `pipe` makes a child's output end when the child does, and
//! `last_lines` keeps the end of that output for an error message. `installation` says where this program is.

pub(crate) mod installation;
mod last_lines;
mod pipe;

use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

pub(crate) use last_lines::LastLines;
pub(crate) use pipe::Pipe;

/// The guard's script. Nothing is ever written to the guard, so `read` returns only when this process's end of the pipe
/// is closed. The guard ignores the signals that scripts send to their own group, and terminals to background groups.
const GUARD: &str = "trap '' HUP INT QUIT TERM USR1 USR2 TSTP TTIN TTOU; read -r line; kill -s KILL 0";

/// A child that, with its descendants, ends when this value is dropped or this process dies, even of `kill -9`.
///
/// The child shares a new process group with a guard, a shell that kills the group once this process is gone. So Ctrl-C
/// at the terminal does not reach the child, and a descendant that moves to a group of its own (a daemon) is not
/// killed.
///
/// After `spawn`, take the pipes from `child` and wrap the outputs with `until_stopped`. Call `stop` for an orderly
/// end; a drop kills at once.
#[derive(Debug)]
pub(crate) struct ChildProcess {
    pub child: Child,
    guard: Child,
    /// Cancelled after the group has been killed, by `stop` or by a drop. No process of the group can write any more
    /// then.
    stopped: CancellationToken,
}

impl ChildProcess {
    /// Starts the command with the stdio that the caller has set.
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        // The guard comes first, so that there is no moment at which the child runs unguarded.
        let guard = Command::new("/bin/sh")
            .args(["-c", GUARD, "muster-guard"])
            .env_clear()
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot start /bin/sh: {error}")))?;
        let group = pid(&guard).ok_or_else(|| io::Error::other("/bin/sh has no process id"))?;
        let child = command.process_group(group.as_raw_nonzero().get()).spawn()?;
        Ok(Self { child, guard, stopped: CancellationToken::new() })
    }

    /// Makes the child's standard output or error end when the child is stopped, even if a daemon still holds the pipe
    /// open.
    pub(crate) fn until_stopped<R: tokio::io::AsyncRead>(&self, pipe: R) -> Pipe<R> {
        Pipe::new(pipe, self.stopped.clone())
    }

    /// Sends SIGTERM to the child, waits up to `grace` for it, and then kills whatever is left of the group.
    ///
    /// It may be called again, and after the child has exited.
    pub(crate) async fn stop(&mut self, grace: Duration) {
        if let Some(child) = pid(&self.child) {
            let _ = kill_process(child, Signal::TERM);
            let _ = tokio::time::timeout(grace, self.child.wait()).await;
        }
        self.kill();
        let _ = self.child.wait().await;
        let _ = self.guard.wait().await;
        self.stopped.cancel();
    }

    /// Errors are ignored, since they mean that the target is already gone.
    fn kill(&mut self) {
        if let Some(group) = pid(&self.guard) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        // The child may have left the group.
        let _ = self.child.start_kill();
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
        self.stopped.cancel();
    }
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// Describes how a process ended, as the rest of a sentence that starts with its name.
pub(crate) fn describe_exit(status: ExitStatus) -> String {
    status.code().map_or_else(|| format!("was ended by {status}"), |code| format!("exited with {code}"))
}

/// Returns `None` once the process has been reaped, since its id may then be given to another process.
fn pid(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use tokio::io::AsyncReadExt;
    use tokio::process::ChildStdout;

    use super::*;

    const LONG: Duration = Duration::from_secs(20);

    /// Returns once the script has printed its first byte.
    async fn start(script: &str) -> (ChildProcess, ChildStdout) {
        let mut process = ChildProcess::spawn(Command::new("sh").args(["-c", script]).stdout(Stdio::piped())).unwrap();
        let mut output = process.child.stdout.take().unwrap();
        output.read_u8().await.unwrap();
        (process, output)
    }

    /// Every descendant inherits the pipe, so it closes only when the last one is gone.
    async fn all_gone(mut output: ChildStdout) {
        tokio::time::timeout(LONG, output.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn stop_lets_the_child_finish_and_ends_its_descendants() {
        let (mut process, output) = start("trap 'exit 7' TERM; sleep 60 & echo; wait").await;
        process.stop(LONG).await;
        assert_eq!(process.child.wait().await.unwrap().code(), Some(7));
        all_gone(output).await;
        process.stop(LONG).await;
    }

    #[tokio::test]
    async fn a_child_that_ignores_sigterm_is_killed_after_the_grace() {
        let (mut process, output) = start("trap '' TERM; echo; sleep 60").await;
        process.stop(Duration::from_millis(20)).await;
        assert_eq!(process.child.wait().await.unwrap().signal(), Some(9));
        all_gone(output).await;
    }

    #[tokio::test]
    async fn drop_ends_the_descendants_of_a_child_that_has_exited() {
        let (mut process, output) = start("sleep 60 & echo").await;
        process.child.wait().await.unwrap();
        drop(process);
        all_gone(output).await;
    }

    #[tokio::test]
    async fn the_guard_ends_the_group_when_the_pipe_closes() {
        let (mut process, output) = start("sleep 60 & echo; wait").await;
        drop(process.guard.stdin.take());
        all_gone(output).await;
    }

    #[tokio::test]
    async fn a_missing_command_is_not_found() {
        let error = ChildProcess::spawn(&mut Command::new("/no/such/command")).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::NotFound);
    }
}
