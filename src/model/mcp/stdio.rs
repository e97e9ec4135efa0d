//! An MCP server that is a child process, with one message on each line.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio::io::{AsyncBufReadExt, BufReader, Empty};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::connection::last_words;
use super::incoming::{MAX_MESSAGE_BYTES, Pending};
use crate::chat::RawJson;
use crate::model::ModelError;
use crate::process::{ChildProcess, Pipe, describe_exit};

/// How far apart a server's exit and the end of its output may be.
const LINGER: Duration = Duration::from_millis(500);
const PIPE_BYTES: usize = 64 << 10;
/// How much is kept of either end of a line that is too long. The id is at one of them.
const END_BYTES: usize = 1024;

pub(super) struct Pipes {
    /// Only writes.
    input: AsyncRwTransport<RoleClient, Empty, ChildStdin>,
    messages: mpsc::Receiver<ServerJsonRpcMessage>,
    pending: Pending,
}

/// Dropping it kills the server.
pub(super) struct ServerProcess {
    stop: CancellationToken,
    ending: watch::Receiver<Option<Ending>>,
    _supervisor: AbortOnDropHandle<()>,
}

#[derive(Clone, Default)]
struct Ending {
    /// `None` if it was stopped.
    cause: Option<String>,
    last_words: String,
}

pub(super) fn spawn(command: &mut Command) -> io::Result<(Pipes, ServerProcess)> {
    let mut process = ChildProcess::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let child = &mut process.child;
    let (Some(input), Some(output), Some(log)) = (child.stdin.take(), child.stdout.take(), child.stderr.take()) else {
        unreachable!("all three are piped");
    };
    let (pending, stop) = (Pending::default(), CancellationToken::new());
    let (deliver, messages) = mpsc::channel(16);
    let (publish, ending) = watch::channel(None);
    let last_words = tokio::spawn(last_words(process.until_stopped(log)));
    let mut reading = tokio::spawn(read_lines(process.until_stopped(output), pending.clone(), deliver.clone()));
    let stopped = stop.clone();
    let supervisor = tokio::spawn(async move {
        let otherwise = tokio::select! {
            _ = process.child.wait() => None,
            _ = &mut reading => Some("it closed its standard output".to_owned()),
            () = stopped.cancelled() => None,
        };
        let status = timeout(LINGER, process.child.wait()).await.ok().and_then(Result::ok);
        let cause = status.map(|status| format!("it {}", describe_exit(status))).or(otherwise);
        process.stop(Duration::from_secs(1)).await;
        publish.send_replace(Some(Ending { cause, last_words: last_words.await.unwrap_or_default() }));
        // Only now does `rmcp` close the server's input, which would have given it another cause to end.
        drop(deliver);
    });
    let pipes = Pipes { input: AsyncRwTransport::new(tokio::io::empty(), input), messages, pending };
    Ok((pipes, ServerProcess { stop, ending, _supervisor: AbortOnDropHandle::new(supervisor) }))
}

impl ServerProcess {
    /// Stops the server if it still runs, and adds to the error how it ended and what it said last.
    pub async fn explain(&self, error: ModelError) -> ModelError {
        self.stop.cancel();
        let ending = self.ending.clone().wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone());
        let Ending { cause, last_words } = ending.unwrap_or_default();
        // A server that has refused us ends only because we hang up.
        let cause = cause.filter(|_| matches!(error, ModelError::Retryable(_)));
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        error.reword(|words| format!("{words}{cause}\n{last_words}").trim_end().to_owned())
    }
}

impl Transport<RoleClient> for Pipes {
    type Error = io::Error;

    fn send(&mut self, message: ClientJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.pending.note(&message);
        self.input.send(message)
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.messages.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.input.close().await
    }
}

async fn read_lines(output: Pipe<ChildStdout>, pending: Pending, deliver: mpsc::Sender<ServerJsonRpcMessage>) {
    let (mut output, mut line) = (BufReader::with_capacity(PIPE_BYTES, output), Line::default());
    while let Ok(bytes @ [_, ..]) = output.fill_buf().await {
        let length = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1);
        line.push(&bytes[..length]);
        output.consume(length);
        if line.is_whole() {
            for message in std::mem::take(&mut line).messages(&pending) {
                // Nobody listens after a failed start, and the server must still not block on a full pipe.
                let _ = deliver.send(message).await;
            }
        }
    }
}

#[derive(Default)]
struct Line {
    bytes: Vec<u8>,
    is_oversized: bool,
}

impl Line {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.is_oversized |= self.bytes.len() > MAX_MESSAGE_BYTES;
        if self.is_oversized {
            self.bytes.drain(END_BYTES..self.bytes.len() - END_BYTES);
        }
    }

    /// A server may forget the line feed after a message, or indent one over several lines.
    fn is_whole(&self) -> bool {
        match self.bytes.strip_suffix(b"\n") {
            Some(lines) if lines.starts_with(b"{\n") && !self.is_oversized => {
                !lines.rsplit(|byte| *byte == b'\n').next().is_some_and(|last| last.starts_with(b" "))
            }
            Some(line) => line != b"{",
            None if self.is_oversized || !self.bytes.ends_with(b"}") => false,
            None => RawJson::new(&String::from_utf8_lossy(&self.bytes)).is_ok(),
        }
    }

    fn messages(self, pending: &Pending) -> Vec<ServerJsonRpcMessage> {
        let text = String::from_utf8_lossy(&self.bytes);
        if self.is_oversized { pending.refuse_oversized(&text, None) } else { pending.read(&text, None) }
    }
}
