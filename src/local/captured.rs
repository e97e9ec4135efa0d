//! A child process whose output is captured and passed to the merged output.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::output::MergedOutput;
use super::shutdown::Shutdown;
use crate::process::{ChildProcess, describe_exit};
use crate::text::printable;

/// Longer lines are split, so that output with no line ends cannot fill the memory.
const MAX_LINE_BYTES: u64 = 8192;
/// This is enough for a usual traceback.
const LINES_KEPT: usize = 100;
/// How long to wait for the pipe to close after the process has ended. A daemon that the process started may keep it
/// open.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);

/// One start of a supervised program. After `start`, the caller waits on `exited` until the process ends or is to be
/// stopped, and then calls `finish`. As a [`ChildProcess`], it does not outlive the supervisor.
pub(super) struct CapturedProcess {
    process: ChildProcess,
    reader: AbortOnDropHandle<()>,
    tail: watch::Receiver<VecDeque<String>>,
}

impl CapturedProcess {
    /// `should_show` is called with each line of output, and decides whether the line is shown and kept.
    ///
    /// `shown_before` is the output of an earlier start that failed. Lines are held back for as long as they only
    /// repeat it, so that the same failure is not shown twice.
    pub(super) fn start(
        mut command: Command,
        label: &str,
        output: &MergedOutput,
        shown_before: &str,
        mut should_show: impl FnMut(&str) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        // One pipe for both streams keeps their lines in order.
        let (pipe_reader, pipe_writer) = io::pipe()?;
        let process = ChildProcess::spawn(command.stdout(pipe_writer.try_clone()?).stderr(pipe_writer))?;
        let mut pipe_reader = BufReader::new(pipe::Receiver::from_owned_fd(pipe_reader.into())?);
        let (tail_sender, tail) = watch::channel(VecDeque::new());
        let label = label.to_owned();
        let output = output.clone();
        let mut shown_before: HashSet<String> = shown_before.lines().map(str::to_owned).collect();
        let reader = tokio::spawn(async move {
            let mut held = Vec::new();
            let mut bytes = Vec::new();
            while let Ok(1..) = (&mut pipe_reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).await {
                let line = printable(&console::strip_ansi_codes(String::from_utf8_lossy(&bytes).trim_end()));
                bytes.clear();
                if should_show(&line) {
                    tail_sender.send_modify(|tail| {
                        if tail.len() == LINES_KEPT {
                            tail.pop_front();
                        }
                        tail.push_back(line.clone());
                    });
                    let is_repeat = shown_before.contains(&line) && held.len() < LINES_KEPT;
                    held.push(line);
                    if !is_repeat {
                        shown_before.clear();
                        for line in held.drain(..) {
                            output.line(&label, line).await;
                        }
                    }
                }
            }
        });
        Ok(Self { process, reader: AbortOnDropHandle::new(reader), tail })
    }

    /// Waits for the process to exit. Cancel-safe.
    pub(super) async fn exited(&mut self) -> Option<ExitStatus> {
        self.process.child.wait().await.ok()
    }

    /// Ends the process and its descendants, and returns its last lines.
    pub(super) async fn finish(mut self, grace: Duration, shutdown: &Shutdown) -> String {
        if shutdown.forced.run_until_cancelled(self.process.stop(grace)).await.is_none() {
            self.process.stop(Duration::ZERO).await;
        }
        let _ = timeout(OUTPUT_TIMEOUT, self.reader).await;
        Vec::from(self.tail.borrow().clone()).join("\n")
    }
}

pub(super) fn describe_status(status: Option<ExitStatus>) -> String {
    status.map_or_else(|| "ended".into(), describe_exit)
}
