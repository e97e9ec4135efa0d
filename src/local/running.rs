//! One life of a supervised process, and the pause before the next.

use std::collections::VecDeque;
use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::log::Log;
use super::stop::Stop;
use crate::process::{ChildProcess, describe_exit};
use crate::text::printable;

/// Longer lines are split, so that output with no line ends cannot fill our memory.
const LONGEST_LINE: u64 = 8192;
const LINES_KEPT: usize = 20;
/// The output closes with the process, unless a daemon that it started holds on to it.
const OUTPUT_WAIT: Duration = Duration::from_millis(500);

/// A tethered process whose output goes to the log.
pub(super) struct Running {
    process: ChildProcess,
    reader: AbortOnDropHandle<()>,
    tail: watch::Receiver<VecDeque<String>>,
}

impl Running {
    /// `wanted` sees each line, and decides whether it is logged.
    pub(super) fn start(
        mut command: Command,
        label: &str,
        log: &Log,
        mut wanted: impl FnMut(&str) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        // One pipe for both streams keeps their lines in order.
        let (output, input) = io::pipe()?;
        let process = ChildProcess::spawn(command.stdout(input.try_clone()?).stderr(input))?;
        let mut output = BufReader::new(pipe::Receiver::from_owned_fd(output.into())?);
        let (keep, tail) = watch::channel(VecDeque::new());
        let (label, log) = (label.to_owned(), log.clone());
        let reader = tokio::spawn(async move {
            let mut bytes = Vec::new();
            while let Ok(1..) = (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut bytes).await {
                let line = printable(&console::strip_ansi_codes(String::from_utf8_lossy(&bytes).trim_end()));
                bytes.clear();
                if wanted(&line) {
                    keep.send_modify(|tail| {
                        if tail.len() == LINES_KEPT {
                            tail.pop_front();
                        }
                        tail.push_back(line.clone());
                    });
                    log.line(&label, line).await;
                }
            }
        });
        Ok(Self { process, reader: AbortOnDropHandle::new(reader), tail })
    }

    /// Cancel-safe.
    pub(super) async fn exited(&mut self) -> Option<ExitStatus> {
        self.process.child.wait().await.ok()
    }

    /// Ends the process and its descendants, and returns its last lines.
    pub(super) async fn finish(mut self, grace: Duration, stop: &Stop) -> String {
        if stop.now.run_until_cancelled(self.process.stop(grace)).await.is_none() {
            self.process.stop(Duration::ZERO).await;
        }
        let _ = timeout(OUTPUT_WAIT, self.reader).await;
        Vec::from(self.tail.borrow().clone()).join("\n")
    }
}

pub(super) fn describe(status: Option<ExitStatus>) -> String {
    status.map_or_else(|| "ended".into(), describe_exit)
}

/// Pauses that double while a process keeps dying young.
pub(super) struct Backoff {
    next: Duration,
    last_start: Instant,
}

impl Backoff {
    const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(5);
    const HEALTHY_AFTER: Duration = Duration::from_secs(10);

    pub(super) fn new() -> Self {
        Self { next: Self::SHORTEST, last_start: Instant::now() }
    }

    pub(super) fn pause_after_death(&mut self, now: Instant) -> Duration {
        let pause = if now - self.last_start >= Self::HEALTHY_AFTER { Self::SHORTEST } else { self.next };
        *self = Self { next: (pause * 2).min(Self::LONGEST), last_start: now + pause };
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_reset_after_a_healthy_life() {
        let (mut backoff, now) = (Backoff::new(), Instant::now());
        let pauses = [(); 8].map(|()| backoff.pause_after_death(now).as_millis());
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        assert_eq!(backoff.pause_after_death(now + Duration::from_secs(60)), Backoff::SHORTEST);
    }
}
