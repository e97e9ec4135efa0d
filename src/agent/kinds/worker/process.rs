//! One worker process, from its start to its exit, and the tasks that serve its three pipes.

use std::io::Write;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::connection::Connection;
use super::from_worker::{self, Event, Line, PROTOCOL_VERSION, Ready};
use crate::agent::host::job::STOP_GRACE;
use crate::error::{Error, Result};
use crate::manifest::command::UserCommand;
use crate::process::{ChildProcess, LastLines, Pipe, describe_exit};
use crate::spec::Limits;
use crate::sync::lock;
use crate::text::printable;

const MAX_LOGGED_BYTES: usize = 16 * 1024;

/// The supervisor calls `start`, waits in `await_failure` while the worker does jobs, and then calls `stop`. A restart
/// makes a new value.
pub(super) struct WorkerProcess {
    pub connection: Arc<Connection>,
    program: String,
    process: ChildProcess,
    diagnostics: Arc<Diagnostics>,
    stdin_writer: AbortOnDropHandle<()>,
    stdout_reader: AbortOnDropHandle<()>,
    stderr_reader: AbortOnDropHandle<()>,
}

impl WorkerProcess {
    /// Returns once the worker has said `ready`, however long that takes.
    pub async fn start(command: &UserCommand, limits: &Limits) -> Result<(Self, Ready)> {
        let program = command.program().to_owned();
        let mut command = command.build();
        command.env("MUSTER_WORKER", PROTOCOL_VERSION.to_string());
        let mut process =
            ChildProcess::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
                .map_err(|error| Error::system(format!("cannot run `{program}`: {error}")))?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (process.child.stdin.take(), process.child.stdout.take(), process.child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let (outbox, lines) = mpsc::unbounded_channel();
        let (ready_sender, ready_receiver) = oneshot::channel();
        let connection = Arc::new(Connection::new(outbox));
        let diagnostics = Arc::new(Diagnostics(connection.last_lines.clone()));
        // The longest line is a result. It has two payloads, the output and the changes, plus sources and caveats.
        let max_line_bytes = limits.payload.0.saturating_mul(2).saturating_add(1 << 20);
        let stdout = process.until_stopped(stdout);
        let stdout_reader = AbortOnDropHandle::new(tokio::spawn(read_stdout(
            stdout,
            max_line_bytes,
            ready_sender,
            connection.clone(),
            diagnostics.clone(),
        )));
        let stderr = process.until_stopped(stderr);
        let stderr_reader = AbortOnDropHandle::new(tokio::spawn(read_stderr(stderr, diagnostics.clone())));
        let stdin_writer = AbortOnDropHandle::new(tokio::spawn(write_stdin(stdin, lines)));
        let mut worker = Self { connection, program, process, diagnostics, stdin_writer, stdout_reader, stderr_reader };

        let ready = tokio::select! {
            ready = ready_receiver => ready.ok(),
            _ = worker.process.child.wait() => None,
        };
        match ready {
            Some(Ok(ready)) if ready.protocol == PROTOCOL_VERSION => {
                if ready.cache {
                    worker.connection.enable_cache();
                }
                Ok((worker, ready))
            }
            Some(Ok(Ready { protocol, .. })) => {
                let cause = format!("the worker speaks protocol {protocol}, and this host speaks {PROTOCOL_VERSION}");
                Err(Error::usage(cause).help("use an SDK and a `muster-agent` of the same release"))
            }
            Some(Err(why)) => Err(Error::usage(why).help("see `ready` in docs/reference/workers.md")),
            None => {
                // The rest of the report is the worker's output, which has just been shown.
                let report = worker.stop().await;
                Err(Error::system(format!("the worker never got ready: {}", report.lines().next().unwrap_or_default()))
                    .help("mend what it reports above; a Python agent must end by calling `serve()`"))
            }
        }
    }

    /// Returns once the worker has exited, has closed its standard output, or is stuck.
    pub async fn await_failure(&mut self) {
        tokio::select! {
            _ = self.process.child.wait() => {}
            _ = &mut self.stdout_reader => {}
            () = self.connection.stuck.cancelled() => {}
        }
    }

    /// Closes the worker's standard input, and sends SIGTERM and then SIGKILL if it does not exit. Returns a report of
    /// how it ended, with its last lines of output.
    pub async fn stop(mut self) -> String {
        drop(self.stdin_writer);
        let _ = timeout(STOP_GRACE, self.process.child.wait()).await;
        self.process.stop(STOP_GRACE).await;
        // Results that the worker wrote before it died still count, so its output is read to the end.
        for reader in [self.stdout_reader, self.stderr_reader].into_iter().filter(|reader| !reader.is_finished()) {
            let _ = reader.await;
        }
        let ended = match self.process.child.wait().await {
            _ if self.connection.stuck.is_cancelled() => "did not answer a cancel within `limits.drain`".to_owned(),
            Ok(status) => describe_exit(status),
            Err(error) => format!("was lost ({error})"),
        };
        let last_lines = printable(&lock(&self.diagnostics.0).to_string());
        format!("`{}` {ended}\n{last_lines}", self.program).trim_end().to_owned()
    }
}

/// What a worker writes outside the protocol. These lines belong to no single task, so they all go to the host's
/// standard error. The last ones are kept for the report of the worker's exit.
struct Diagnostics(Arc<Mutex<LastLines>>);

impl Diagnostics {
    fn add(&self, line: &[u8]) {
        lock(&self.0).push(line);
        // For a line that is redrawn with carriage returns, only the last version is shown.
        let shown = line.trim_ascii_end().rsplit(|byte| *byte == b'\r').next().unwrap_or_default();
        if !shown.is_empty() {
            let text = printable(&String::from_utf8_lossy(&shown[..shown.len().min(MAX_LOGGED_BYTES)]));
            let _ = writeln!(std::io::stderr(), "{text}");
        }
    }
}

async fn write_stdin(mut stdin: ChildStdin, mut lines: mpsc::UnboundedReceiver<String>) {
    while let Some(line) = lines.recv().await
        && stdin.write_all((line + "\n").as_bytes()).await.is_ok()
    {}
}

async fn read_stderr(stderr: Pipe<ChildStderr>, diagnostics: Arc<Diagnostics>) {
    let mut stderr = BufReader::new(stderr);
    while let Some(line) = read_line(&mut stderr, MAX_LOGGED_BYTES as u64).await {
        diagnostics.add(&line);
    }
}

async fn read_stdout(
    stdout: Pipe<ChildStdout>,
    max_line_bytes: u64,
    ready_sender: oneshot::Sender<Result<Ready, String>>,
    connection: Arc<Connection>,
    diagnostics: Arc<Diagnostics>,
) {
    let mut stdout = BufReader::with_capacity(1 << 16, stdout);
    let mut ready_sender = Some(ready_sender);
    while let Some(line) = read_line(&mut stdout, max_line_bytes).await {
        let is_whole = line.ends_with(b"\n");
        if !is_whole && (line.len() as u64) < max_line_bytes {
            // The worker died in the middle of a line. The report of its exit explains that better than a parse error.
            return diagnostics.add(&line);
        }
        match from_worker::parse(&line, !is_whole) {
            Line::Job(id, event @ Event::Misplaced(_)) => {
                diagnostics.add(&line);
                connection.route_event(id, event);
            }
            Line::Job(id, event) => connection.route_event(id, event),
            Line::Ready(ready) => match ready_sender.take() {
                Some(sender) => _ = sender.send(ready),
                None => diagnostics.add(&line),
            },
            Line::Stray => diagnostics.add(&line),
        }
        if !is_whole {
            // Skip the rest of a line that is too long.
            while read_line(&mut stdout, 1 << 16).await.is_some_and(|rest| !rest.ends_with(b"\n")) {}
        }
    }
}

/// Reads a line with its line feed, or only the first `limit` bytes of a longer one. Returns `None` at the end.
async fn read_line(from: &mut (impl AsyncBufRead + Unpin), limit: u64) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    from.take(limit).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0).then_some(line)
}
