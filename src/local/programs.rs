//! Keeps the project's programs running, and replaces them when the project changes.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::backoff::Backoff;
use super::captured::{CapturedProcess, describe_status};
use super::output::MergedOutput;
use super::shutdown::Shutdown;
use super::types::{Mode, Program, ProgramExit, ProgramSet};

/// What the supervisor shares with the tasks that run its programs and serve its clients.
#[derive(Clone)]
pub(super) struct Context {
    pub root: PathBuf,
    pub mode: Mode,
    pub output: MergedOutput,
    /// Reports each unexpected exit of a program to the clients.
    pub exits: broadcast::Sender<ProgramExit>,
}

impl Context {
    /// How long a program has to exit before it is killed. Under `muster dev`, a replica has time to finish its tasks.
    /// On demand, it hands them back at once, because a user is waiting for the command to end.
    pub(super) fn grace_period(&self) -> Duration {
        match self.mode {
            Mode::Dev => Duration::from_secs(35),
            Mode::OnDemand => Duration::from_secs(3),
        }
    }
}

/// The handle to the task that keeps one program running.
struct SupervisedProgram {
    label: String,
    shutdown: Shutdown,
    /// Cancelled when the program has stopped for good.
    exited: CancellationToken,
}

/// Runs the current set of programs, and tracks those of earlier sets that are still stopping. The supervisor calls
/// `update` each time that it reads the project, and `stop` once, at its end.
pub(super) struct ProgramManager {
    context: Context,
    shutdown: Shutdown,
    fingerprint: Option<String>,
    supervised: Vec<SupervisedProgram>,
}

impl ProgramManager {
    pub(super) fn new(context: Context, shutdown: Shutdown) -> Self {
        Self { context, shutdown, fingerprint: None, supervised: Vec::new() }
    }

    /// Replaces the running programs with `set`, unless its fingerprint is the same as theirs.
    pub(super) fn update(&mut self, set: ProgramSet, url: &str) {
        if self.fingerprint.as_ref() == Some(&set.fingerprint) {
            return;
        }
        let labels: Vec<_> = set.programs.iter().map(|program| program.label.as_str()).collect();
        let verb = if self.fingerprint.is_some() { "the project changed; restarting" } else { "starting" };
        self.context.output.note(format!("{verb} {}", labels.join(", ")));
        self.fingerprint = Some(set.fingerprint);
        self.request_stop();

        let mut started = Vec::new();
        for program in set.programs {
            // A program waits for earlier ones with the same label, which may hold a port. It does not wait for those
            // with other labels.
            let same_label = self.supervised.iter().filter(|other| other.label == program.label);
            let predecessors: Vec<_> = same_label.map(|other| other.exited.clone()).collect();
            let shutdown = self.shutdown.for_part();
            let exited = CancellationToken::new();
            started.push(SupervisedProgram {
                label: program.label.clone(),
                shutdown: shutdown.clone(),
                exited: exited.clone(),
            });
            let context = self.context.clone();
            let url = url.to_owned();
            tokio::spawn(async move {
                let _exited = exited.drop_guard();
                wait_for_all(predecessors).await;
                keep_running(&program, &url, &context, &shutdown).await;
            });
        }
        self.supervised.extend(started);
    }

    /// Resolves when the programs that have been asked to stop so far have exited.
    pub(super) fn wait_for_stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        let stopping = self.supervised.iter().filter(|program| program.shutdown.requested.is_cancelled());
        wait_for_all(stopping.map(|program| program.exited.clone()).collect())
    }

    pub(super) async fn stop(mut self) {
        self.request_stop();
        self.wait_for_stopping().await;
    }

    fn request_stop(&mut self) {
        self.supervised.retain(|program| !program.exited.is_cancelled());
        for program in &self.supervised {
            program.shutdown.requested.cancel();
        }
    }
}

async fn wait_for_all(tokens: Vec<CancellationToken>) {
    for exited in tokens {
        exited.cancelled().await;
    }
}

/// Runs a program, and restarts it each time that it exits, until a shutdown is requested.
async fn keep_running(program: &Program, url: &str, context: &Context, shutdown: &Shutdown) {
    let label = &program.label;
    let mut backoff = Backoff::new();
    while !shutdown.requested.is_cancelled() {
        let started = CapturedProcess::start(build_command(program, url, context), label, &context.output, |_| true);
        let (cause, exit) = match started {
            Ok(mut process) => {
                let exited = shutdown.requested.run_until_cancelled(process.exited()).await;
                let last_lines = process.finish(context.grace_period(), shutdown).await;
                let Some(status) = exited else { return };
                let code = status.and_then(|status| status.code());
                (describe_status(status), ProgramExit { label: label.clone(), code, last_lines })
            }
            Err(error) => {
                let reason = format!("cannot run {}: {error}", program.command.display());
                (
                    format!("did not start ({reason})"),
                    ProgramExit { label: label.clone(), code: None, last_lines: reason },
                )
            }
        };
        // Sending fails only when no client is listening.
        let _ = context.exits.send(exit);
        let pause = backoff.next_delay(Instant::now());
        context.output.note(format!("{label} {cause}; restarting it in {pause:?}"));
        shutdown.requested.run_until_cancelled(sleep(pause)).await;
    }
}

fn build_command(program: &Program, url: &str, context: &Context) -> Command {
    let mut command = Command::new(&program.command);
    command.args(&program.args).current_dir(&context.root).stdin(Stdio::null());
    for name in &program.hidden {
        command.env_remove(name);
    }
    command.envs(program.env.iter().cloned()).env("NATS_URL", url);
    if context.mode == Mode::OnDemand {
        // A command that starts a system for its own work must not set off the runs of schedules.
        command.env("MUSTER_DRAIN", "0s").env("MUSTER_SCHEDULES", "off");
    }
    command
}
