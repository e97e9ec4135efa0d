//! Keeps the project's programs running, and replaces those that an edit concerns.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::{broadcast, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::backoff::Backoff;
use super::captured::{CapturedProcess, describe_status};
use super::output::MergedOutput;
use super::shutdown::Shutdown;
use super::types::{Mode, Program, ProgramExit};
use crate::manifest::env::DEBUGGER_VARIABLE;
use crate::replica::READY;

/// What the supervisor shares with the tasks that run its programs and serve its clients.
#[derive(Clone)]
pub(super) struct Context {
    pub root: PathBuf,
    pub mode: Mode,
    pub output: MergedOutput,
    /// Reports each unexpected exit of a program to the clients.
    pub exits: broadcast::Sender<ProgramExit>,
    /// Tells the programs that wait for an edit to try again. What they lack may be outside the project's files.
    pub retries: watch::Sender<()>,
    /// The label of the program that is being debugged, and the address of the debugger.
    pub debugged: Option<(String, PathBuf)>,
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
    program: Program,
    shutdown: Shutdown,
    /// Cancelled when the program has stopped for good.
    exited: CancellationToken,
}

/// Runs the current programs, and tracks the outdated ones that are still stopping. The supervisor calls
/// `update` each time that it reads the project, and `stop` once, at its end.
pub(super) struct ProgramManager {
    context: Context,
    shutdown: Shutdown,
    supervised: Vec<SupervisedProgram>,
}

impl ProgramManager {
    pub(super) fn new(context: Context, shutdown: Shutdown) -> Self {
        Self { context, shutdown, supervised: Vec::new() }
    }

    /// Stops the programs that are not among `wanted`, and starts those of `wanted` that are not running.
    pub(super) fn update(&mut self, mut wanted: Vec<Program>, url: &str) {
        self.supervised.retain(|supervised| !supervised.exited.is_cancelled());
        let mut outdated = Vec::new();
        for running in self.supervised.iter().filter(|running| !running.shutdown.requested.is_cancelled()) {
            if let Some(index) = wanted.iter().position(|program| *program == running.program) {
                wanted.remove(index);
            } else {
                running.shutdown.requested.cancel();
                outdated.push(&running.program.label);
            }
        }
        let (replaced, added): (Vec<_>, Vec<_>) =
            wanted.iter().map(|program| &program.label).partition(|label| outdated.contains(label));
        outdated.retain(|label| !replaced.contains(label));
        for (verb, labels) in
            [("stopping", outdated), ("the project changed; restarting", replaced), ("starting", added)]
        {
            if !labels.is_empty() {
                let labels: Vec<_> = labels.into_iter().map(String::as_str).collect();
                self.context.output.note(format!("{verb} {}", labels.join(", ")));
            }
        }
        for program in wanted {
            self.start(program, url);
        }
    }

    fn start(&mut self, program: Program, url: &str) {
        // A program waits for earlier ones with the same label, which may hold a port. It does not wait for those with
        // other labels.
        let same_label = self.supervised.iter().filter(|other| other.program.label == program.label);
        let predecessors: Vec<_> = same_label.map(|other| other.exited.clone()).collect();
        let shutdown = self.shutdown.for_part();
        let exited = CancellationToken::new();
        self.supervised.push(SupervisedProgram {
            program: program.clone(),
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

    /// Resolves when the programs that have been asked to stop so far have exited.
    pub(super) fn wait_for_stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        let stopping = self.supervised.iter().filter(|program| program.shutdown.requested.is_cancelled());
        wait_for_all(stopping.map(|program| program.exited.clone()).collect())
    }

    pub(super) async fn stop(self) {
        for program in &self.supervised {
            program.shutdown.requested.cancel();
        }
        self.wait_for_stopping().await;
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
    let mut failed_start = None;
    while !shutdown.requested.is_cancelled() {
        let shown_before = failed_start.take();
        let ended = run_once(program, url, context, shutdown, shown_before.as_deref().unwrap_or_default()).await;
        let Some((cause, exit)) = ended.filter(|_| !shutdown.requested.is_cancelled()) else { return };
        // This comes first, so that a client which misses the report causes another try.
        let mut retries = context.retries.subscribe();
        // Sending fails only when no client is listening.
        let _ = context.exits.send(exit.clone());
        if exit.waits_for_edit {
            if shown_before.as_ref() != Some(&exit.last_lines) {
                context
                    .output
                    .note(format!("{label} does not start; it is tried again after an edit, or for a new run"));
            }
            failed_start = Some(exit.last_lines);
            shutdown.requested.run_until_cancelled(retries.changed()).await;
        } else {
            let pause = backoff.next_delay(Instant::now());
            context.output.note(format!("{label} {cause}; restarting it in {pause:?}"));
            shutdown.requested.run_until_cancelled(sleep(pause)).await;
        }
    }
}

/// Runs a program until it exits, and returns how that came about, in words and as a report. Returns `None` if the
/// program was stopped.
async fn run_once(
    program: &Program,
    url: &str,
    context: &Context,
    shutdown: &Shutdown,
    shown_before: &str,
) -> Option<(String, ProgramExit)> {
    let label = program.label.clone();
    let was_ready = Arc::new(AtomicBool::new(false));
    let ready = was_ready.clone();
    let note_ready = move |line: &str| {
        ready.fetch_or(line.contains(READY), Ordering::Relaxed);
        true
    };
    let command = build_command(program, url, context);
    let mut process = match CapturedProcess::start(command, &label, &context.output, shown_before, note_ready) {
        Ok(process) => process,
        Err(error) => {
            let last_lines = format!("cannot run {}: {error}", program.command.display());
            let cause = format!("did not start ({last_lines})");
            return Some((cause, ProgramExit { label, code: None, last_lines, waits_for_edit: false }));
        }
    };
    let exited = shutdown.requested.run_until_cancelled(process.exited()).await;
    let last_lines = process.finish(context.grace_period(), shutdown).await;
    let status = exited?;
    let code = status.and_then(|status| status.code());
    let waits_for_edit = program.waits_for_edit && matches!(code, Some(1 | 2)) && !was_ready.load(Ordering::Relaxed);
    Some((describe_status(status), ProgramExit { label, code, last_lines, waits_for_edit }))
}

fn build_command(program: &Program, url: &str, context: &Context) -> Command {
    let mut command = Command::new(&program.command);
    command.args(&program.args).current_dir(&context.root).stdin(Stdio::null());
    for name in &program.hidden {
        command.env_remove(name);
    }
    command.envs(program.env.iter().cloned()).env("NATS_URL", url).env_remove("NATS_JS_DOMAIN");
    if context.mode == Mode::OnDemand {
        // A command that starts a system for its own work must not set off the runs of schedules.
        command.env("MUSTER_DRAIN", "0s").env("MUSTER_SCHEDULES", "off");
    }
    match &context.debugged {
        // A task at a breakpoint would not finish within a drain, so it is handed back at once.
        Some((label, address)) if *label == program.label => {
            command.env(DEBUGGER_VARIABLE, address).env("MUSTER_DRAIN", "0s")
        }
        _ => command.env_remove(DEBUGGER_VARIABLE),
    };
    command
}
