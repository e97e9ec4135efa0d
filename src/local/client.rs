//! Joining a project's supervisor, and starting one when there is none.

use std::fs::{self, File};
use std::path::{self, Path};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, future};

use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::install::OVERRIDE;
use super::log::tell;
use super::protocol::{Answer, Line, Report};
use super::state_dir::{POLL, StateDir};
use super::{Need, ProgramExit, nats_server};
use crate::error::{Error, ErrorKind};
use crate::process::describe_exit;
use crate::text::printable;

/// Longer than a `muster dev` can take to stop.
const ATTACH_LIMIT: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(4);
/// Longer than an on-demand supervisor can take to stop.
const LEAVE_LIMIT: Duration = Duration::from_secs(15);

/// Keeps the local system running. Dropping it leaves too, without waiting.
#[derive(Debug)]
pub(crate) struct Attachment {
    pub url: String,
    /// Whether this is a `muster dev`, which carries on after we leave.
    pub dev: bool,
    /// `None` once the supervisor is gone.
    line: Option<Line>,
    /// The supervisor, if we started it.
    started: Option<Child>,
}

impl Attachment {
    /// If this was the last client of an on-demand supervisor, returns only when every process is gone.
    pub(crate) async fn leave(mut self) {
        let Some(mut line) = self.line else { return };
        let farewell = async {
            line.close().await;
            while let Ok(Some(report)) = line.receive().await {
                if let (Report::Exiting, Some(supervisor)) = (report, &mut self.started) {
                    let _ = supervisor.wait().await;
                }
            }
        };
        let _ = timeout(LEAVE_LIMIT, farewell).await;
    }

    /// The next time that a program ends unasked. Cancel-safe.
    ///
    /// The end of the supervisor, which takes all programs with it, is reported once as [`ProgramExit::SUPERVISOR`].
    pub(crate) async fn trouble(&mut self) -> ProgramExit {
        let Some(line) = &mut self.line else { return future::pending().await };
        if let Ok(Some(Report::ProgramExit(trouble))) = line.receive().await {
            return trouble;
        }
        self.line = None;
        let who = if self.dev { "`muster dev`" } else { "the local supervisor" };
        let last_lines = format!("{who} has stopped, and the broker and the agents with it");
        ProgramExit { label: ProgramExit::SUPERVISOR.into(), code: None, last_lines }
    }
}

pub(crate) async fn dev_is_running(root: &Path) -> bool {
    let Ok(state) = StateDir::of(root) else { return false };
    matches!(Line::call(&state).await, Ok(Some((_, greeting))) if greeting.dev)
}

/// Joins the project's supervisor, or starts one. On return the broker accepts connections; programs may still be
/// starting.
pub(crate) async fn attach(root: &Path, manifest: &Path, need: Need) -> Result<Attachment, Error> {
    let state = StateDir::create(root)?;
    let (mut server, mut starting) = (None, None::<Starting>);
    let (mut since, mut told) = (Instant::now(), false);
    while since.elapsed() < ATTACH_LIMIT {
        if let Some((mut line, greeting)) = Line::call(&state).await? {
            let started = starting.take().map(|starting| starting.child);
            line.send(&need).await;
            // No answer means that it was stopping just as we called.
            let Some(answer) = line.receive::<Answer>().await? else { continue };
            let mut attachment = Attachment { url: String::new(), dev: greeting.dev, line: Some(line), started };
            match answer.into_url() {
                Ok(url) => attachment.url = url,
                Err(error) => {
                    attachment.leave().await;
                    return Err(error);
                }
            }
            return Ok(attachment);
        }
        match (&mut starting, &server) {
            // Found here and not by the supervisor, so that the user sees why a first start is slow.
            (_, None) => {
                server = Some(nats_server().await?);
                since = Instant::now();
                continue;
            }
            (None, Some(server)) => starting = Starting::if_vacant(&state, manifest, server)?,
            (Some(ours), _) => match ours.child.try_wait() {
                Ok(None) => {}
                Ok(Some(status)) if !status.success() => return Err(ours.failure(&state, status)),
                // It lost to a `muster dev`, or another client came and went before we called.
                _ => starting = None,
            },
        }
        if !told && since.elapsed() > PATIENCE {
            tell("waiting for this project's supervisor to start or stop");
            told = true;
        }
        sleep(POLL).await;
    }
    Err(Error::system(format!("no supervisor answered in {} within {ATTACH_LIMIT:?}", state.root.display()))
        .help(format!("end any suspended muster command of this project, and see {}", state.log_path().display())))
}

/// A supervisor that we have started and that does not answer yet.
struct Starting {
    child: Child,
    /// Where its output begins in the log.
    log_offset: u64,
    _turn: File,
}

impl Starting {
    /// `None` if a supervisor is there already, or another client is starting one.
    fn if_vacant(state: &StateDir, manifest: &Path, server: &Path) -> Result<Option<Self>, Error> {
        let Some(turn) = state.try_start_lock()? else { return Ok(None) };
        if state.try_lock()?.is_none() {
            return Ok(None);
        }
        let log = state.open_log()?;
        let log_offset = log.metadata().map_or(0, |file| file.len());
        let spawn = || {
            // It may outlive us, so it must hold none of our streams, nor get the Ctrl-C that is meant for us.
            Command::new(env::current_exe()?)
                .arg("--manifest")
                .arg(path::absolute(manifest)?)
                .arg("supervise")
                .env(OVERRIDE, server)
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
        Ok(Some(Self { child, log_offset, _turn: turn }))
    }

    fn failure(&self, state: &StateDir, status: ExitStatus) -> Error {
        let log = fs::read(state.log_path()).unwrap_or_default();
        let output = usize::try_from(self.log_offset).ok().and_then(|offset| log.get(offset..)).unwrap_or_default();
        let output: Vec<_> = String::from_utf8_lossy(output).lines().map(printable).collect();
        let kind = if status.code() == Some(2) { ErrorKind::Usage } else { ErrorKind::System };
        let message = format!("the local supervisor {}\n{}", describe_exit(status), output.join("\n"));
        Error::new(kind, message.trim_end()).help("fix what it reports; `muster dev` runs the same in the foreground")
    }
}
