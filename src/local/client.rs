//! Attaches a command to its project's supervisor, and starts one when there is none.

use std::fs::{self, File};
use std::path::{self, Path};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, future};

use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::install::{SERVER_VARIABLE, nats_server};
use super::output::print_notice;
use super::protocol::{AttachReply, Channel, Notice};
use super::state_dir::{POLL_INTERVAL, StateDir};
use super::types::{Need, ProgramExit};
use crate::error::{Error, ErrorKind};
use crate::process::describe_exit;
use crate::text::printable;

/// This is longer than a `muster dev` can take to stop.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
/// After this long, the user is told what the command is waiting for.
const NOTICE_AFTER: Duration = Duration::from_secs(4);
/// This is longer than an on-demand supervisor can take to stop.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(15);

/// A client's hold on the local system, which keeps running for as long as any client has one. [`attach`] returns it,
/// and `leave` ends it. Dropping it leaves too, but without waiting for the system to stop.
#[derive(Debug)]
pub(crate) struct Attachment {
    /// The broker's URL.
    pub url: String,
    /// Whether the supervisor is a `muster dev`, which keeps running after its clients have left.
    pub dev: bool,
    /// `None` once the supervisor is gone.
    channel: Option<Channel>,
    /// The supervisor's process, if this client started it.
    started: Option<Child>,
}

impl Attachment {
    /// If this was the last client of an on-demand supervisor, returns only when every process is gone.
    pub(crate) async fn leave(mut self) {
        let Some(mut channel) = self.channel else { return };
        let wait_for_close = async {
            channel.close().await;
            while let Ok(Some(notice)) = channel.receive().await {
                if let (Notice::Exiting, Some(supervisor)) = (notice, &mut self.started) {
                    let _ = supervisor.wait().await;
                }
            }
        };
        let _ = timeout(LEAVE_TIMEOUT, wait_for_close).await;
    }

    /// Waits until a program exits without having been asked to. Cancel-safe.
    ///
    /// The end of the supervisor, which ends all programs too, is reported once, with the label
    /// [`ProgramExit::SUPERVISOR`].
    pub(crate) async fn next_program_exit(&mut self) -> ProgramExit {
        let Some(channel) = &mut self.channel else { return future::pending().await };
        if let Ok(Some(Notice::ProgramExit(exit))) = channel.receive().await {
            return exit;
        }
        self.channel = None;
        let who = if self.dev { "`muster dev`" } else { "the local supervisor" };
        let last_lines = format!("{who} has stopped, and the broker and the agents with it");
        ProgramExit { label: ProgramExit::SUPERVISOR.into(), code: None, last_lines, waits_for_edit: false }
    }
}

pub(crate) async fn dev_is_running(root: &Path) -> bool {
    let Ok(state) = StateDir::locate(root) else { return false };
    matches!(Channel::connect(&state).await, Ok(Some((_, greeting))) if greeting.dev)
}

/// Joins the project's supervisor, or starts one. On return the broker accepts connections; programs may still be
/// starting.
pub(crate) async fn attach(root: &Path, manifest: &Path, need: Need) -> Result<Attachment, Error> {
    let state = StateDir::create(root)?;
    let mut server = None;
    let mut starting: Option<StartingSupervisor> = None;
    let mut since = Instant::now();
    let mut has_printed_notice = false;
    while since.elapsed() < ATTACH_TIMEOUT {
        if let Some((mut channel, greeting)) = Channel::connect(&state).await? {
            let started = starting.take().map(|starting| starting.child);
            channel.send(&need).await;
            // No reply means that the supervisor was stopping just as this client connected.
            let Some(reply) = channel.receive::<AttachReply>().await? else { continue };
            let mut attachment = Attachment { url: String::new(), dev: greeting.dev, channel: Some(channel), started };
            match reply.into_url() {
                Ok(url) => attachment.url = url,
                Err(error) => {
                    attachment.leave().await;
                    return Err(error);
                }
            }
            return Ok(attachment);
        }
        match (&mut starting, &server) {
            // The search for nats-server is done here, and not in the supervisor, so that the user sees why a first
            // start is slow.
            (_, None) => {
                server = Some(nats_server().await?);
                since = Instant::now();
                continue;
            }
            (None, Some(server)) => starting = StartingSupervisor::spawn_if_none(&state, manifest, server)?,
            (Some(ours), _) => match ours.child.try_wait() {
                Ok(None) => {}
                Ok(Some(status)) if !status.success() => return Err(ours.failure(&state, status)),
                // A `muster dev` took the lock first, or another client came and left before this one connected.
                _ => starting = None,
            },
        }
        if !has_printed_notice && since.elapsed() > NOTICE_AFTER {
            print_notice("waiting for this project's supervisor to start or stop");
            has_printed_notice = true;
        }
        sleep(POLL_INTERVAL).await;
    }
    Err(Error::system(format!("no supervisor answered in {} within {ATTACH_TIMEOUT:?}", state.root.display()))
        .help(format!("end any suspended muster command of this project, and see {}", state.log_path().display())))
}

/// A supervisor that this client has started, and that does not answer yet.
struct StartingSupervisor {
    child: Child,
    /// Where the supervisor's output begins in `local.log`.
    log_offset: u64,
    _start_lock: File,
}

impl StartingSupervisor {
    /// Starts a supervisor. Returns `None` if there is one already, or if another client is starting one.
    fn spawn_if_none(state: &StateDir, manifest: &Path, server: &Path) -> Result<Option<Self>, Error> {
        let Some(start_lock) = state.try_lock_start()? else { return Ok(None) };
        if state.try_lock()?.is_none() {
            return Ok(None);
        }
        let log = state.open_log()?;
        let log_offset = log.metadata().map_or(0, |file| file.len());
        let spawn = || {
            // The supervisor may outlive this command. So it must not hold the command's standard streams, or get a
            // Ctrl-C that is meant for the command.
            Command::new(env::current_exe()?)
                .arg("--manifest")
                .arg(path::absolute(manifest)?)
                .arg("supervise")
                .env(SERVER_VARIABLE, server)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(log)
                .process_group(0)
                .spawn()
        };
        let child = spawn().map_err(|error| {
            Error::system(format!("cannot start the local supervisor: {error}"))
                .help("try again, or run `muster dev` in another terminal")
        })?;
        Ok(Some(Self { child, log_offset, _start_lock: start_lock }))
    }

    /// Makes the error for a supervisor that has exited with a failure, from what it wrote to `local.log`.
    fn failure(&self, state: &StateDir, status: ExitStatus) -> Error {
        let log = fs::read(state.log_path()).unwrap_or_default();
        let output = usize::try_from(self.log_offset).ok().and_then(|offset| log.get(offset..)).unwrap_or_default();
        let output: Vec<_> = String::from_utf8_lossy(output).lines().map(printable).collect();
        let kind = if status.code() == Some(2) { ErrorKind::Usage } else { ErrorKind::System };
        let message = format!("the local supervisor {}\n{}", describe_exit(status), output.join("\n"));
        Error::new(kind, message.trim_end()).help("fix what it reports; `muster dev` runs the same in the foreground")
    }
}
