//! One life of a worker: its process and its three pipes.

use std::io::Write;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::link::Link;
use super::wire::{self, Event, Line, Ready};
use crate::agent::kinds::exec::GRACE;
use crate::error::{Error, Result};
use crate::manifest::command::UserCommand;
use crate::process::{ChildProcess, LastLines, Pipe, describe_exit};
use crate::spec::Limits;
use crate::sync::lock;
use crate::text::printable;

pub(super) struct Child {
    pub link: Arc<Link>,
    program: String,
    process: ChildProcess,
    log: Arc<Log>,
    feeder: AbortOnDropHandle<()>,
    /// Those of standard output and of standard error.
    readers: [AbortOnDropHandle<()>; 2],
}

impl Child {
    /// Returns once the worker has said `ready`, however long that takes.
    pub async fn start(command: &UserCommand, limits: &Limits) -> Result<(Self, Ready)> {
        let program = command.program().to_owned();
        let mut command = command.build();
        command.env("MUSTER_WORKER", wire::VERSION.to_string());
        let mut process =
            ChildProcess::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
                .map_err(|error| Error::system(format!("cannot run `{program}`: {error}")))?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (process.child.stdin.take(), process.child.stdout.take(), process.child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let ((outbox, lines), (greet, greeting)) = (mpsc::unbounded_channel(), oneshot::channel());
        let (link, log) = (Arc::new(Link::new(outbox)), Arc::new(Log::default()));
        // A result has an output and changes, each a payload, and its sources and caveats.
        let longest = limits.payload.0.saturating_mul(2).saturating_add(1 << 20);
        let readers = [
            tokio::spawn(listen(process.until_stopped(stdout), longest, greet, link.clone(), log.clone())),
            tokio::spawn(relay(process.until_stopped(stderr), log.clone())),
        ]
        .map(AbortOnDropHandle::new);
        let feeder = AbortOnDropHandle::new(tokio::spawn(feed(stdin, lines)));
        let mut child = Self { link, program, process, log, feeder, readers };

        let ready = tokio::select! {
            ready = greeting => ready.ok(),
            _ = child.process.child.wait() => None,
        };
        match ready {
            Some(Ok(ready)) if ready.protocol == wire::VERSION => {
                if ready.cache {
                    child.link.enable_cache();
                }
                Ok((child, ready))
            }
            Some(Ok(Ready { protocol, .. })) => {
                let cause = format!("the worker speaks protocol {protocol}, and this host speaks {}", wire::VERSION);
                Err(Error::usage(cause).help("use an SDK and a `muster-agent` of the same release"))
            }
            Some(Err(why)) => Err(Error::usage(why).help("see `ready` in docs/reference/workers.md")),
            None => Err(Error::system(format!("the worker never got ready: {}", child.end().await))
                .help("mend what it reports; a Python agent must end by calling `serve()`")),
        }
    }

    /// Resolves once the worker is of no more use.
    pub async fn failing(&mut self) {
        tokio::select! {
            _ = self.process.child.wait() => {}
            _ = &mut self.readers[0] => {}
            () = self.link.stuck.cancelled() => {}
        }
    }

    /// Closes its input, then insists. Returns how it ended, with its last lines.
    pub async fn end(mut self) -> String {
        drop(self.feeder);
        let _ = timeout(GRACE, self.process.child.wait()).await;
        self.process.stop(GRACE).await;
        // Results that it wrote before it died still count.
        for reader in self.readers.into_iter().filter(|reader| !reader.is_finished()) {
            let _ = reader.await;
        }
        let ended = match self.process.child.wait().await {
            _ if self.link.stuck.is_cancelled() => "did not answer a cancel within `limits.drain`".to_owned(),
            Ok(status) => describe_exit(status),
            Err(error) => format!("was lost ({error})"),
        };
        let said = printable(&lock(&self.log.0).to_string());
        format!("`{}` {ended}\n{said}", self.program).trim_end().to_owned()
    }
}

/// The last lines that a worker wrote for people. They belong to no one task, so all go to the host's standard error.
#[derive(Default)]
struct Log(Mutex<LastLines>);

impl Log {
    fn add(&self, line: &[u8]) {
        lock(&self.0).push(line);
        // Of a line that is redrawn, only the last state.
        let shown = line.trim_ascii_end().rsplit(|byte| *byte == b'\r').next().unwrap_or_default();
        if !shown.is_empty() {
            let text = printable(&String::from_utf8_lossy(&shown[..shown.len().min(LONGEST_LOGGED)]));
            let _ = writeln!(std::io::stderr(), "{text}");
        }
    }
}

const LONGEST_LOGGED: usize = 16 * 1024;

async fn feed(mut stdin: ChildStdin, mut lines: mpsc::UnboundedReceiver<String>) {
    while let Some(line) = lines.recv().await
        && stdin.write_all((line + "\n").as_bytes()).await.is_ok()
    {}
}

async fn relay(stderr: Pipe<ChildStderr>, log: Arc<Log>) {
    let mut stderr = BufReader::new(stderr);
    while let Some(line) = read_line(&mut stderr, LONGEST_LOGGED as u64).await {
        log.add(&line);
    }
}

async fn listen(
    stdout: Pipe<ChildStdout>,
    longest: u64,
    greet: oneshot::Sender<Result<Ready, String>>,
    link: Arc<Link>,
    log: Arc<Log>,
) {
    let (mut stdout, mut greet) = (BufReader::with_capacity(1 << 16, stdout), Some(greet));
    while let Some(line) = read_line(&mut stdout, longest).await {
        let is_whole = line.ends_with(b"\n");
        if !is_whole && (line.len() as u64) < longest {
            // It died in mid-line, which is for its death to explain.
            return log.add(&line);
        }
        match wire::parse(&line, !is_whole) {
            Line::About(id, event @ Event::Misplaced(_)) => {
                log.add(&line);
                link.dispatch(id, event);
            }
            Line::About(id, event) => link.dispatch(id, event),
            Line::Ready(ready) if greet.is_some() => _ = greet.take().is_some_and(|greet| greet.send(ready).is_ok()),
            Line::Ready(_) | Line::Stray => log.add(&line),
        }
        if !is_whole {
            while read_line(&mut stdout, 1 << 16).await.is_some_and(|rest| !rest.ends_with(b"\n")) {}
        }
    }
}

/// With its line feed, if that is among its first `most` bytes.
async fn read_line(from: &mut (impl AsyncBufRead + Unpin), most: u64) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    from.take(most).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0).then_some(line)
}
